# shellcheck shell=sh
# Runs a command, ends its process group if standard input closes first, and removes TMPDIR afterwards.
# The kernel closes that pipe however the caller dies, so not even SIGKILL leaves a build running.
umask 022
exec 3<&0 4<"$TMPDIR" </dev/null
flock --shared 4
{
    read -r _ <&3
    kill 0
} >/dev/null 2>&1 &
watchdog=$!
trap : TERM
"$@" 3<&- 4<&-
status=$?
kill "$watchdog" 2>/dev/null
wait
rm -rf --one-file-system "$TMPDIR"
exit "$status"
