# shellcheck shell=sh
# Runs inside the unpacked packages. Leaves vmlinux, modules.tar and the initrd's drivers in /out.
set -eu
mkdir /out
version=$(ls /usr/lib/modules)
vmlinuz=/boot/vmlinuz-$version

# The x86 boot protocol's header says where the compressed ELF lies. Its last four bytes are a length.
header_field() { od -An -j "$(($1))" -N "$2" -t "u$2" "$vmlinuz"; }
start=$((($(header_field 0x1f1 1) + 1) * 512 + $(header_field 0x248 4)))
length=$(($(header_field 0x24c 4) - 4))
dd if="$vmlinuz" bs=1M iflag=skip_bytes,count_bytes skip="$start" count="$length" status=none |
    zstd -d >/out/vmlinux

depmod "$version"
tar -C "/usr/lib/modules/$version" --sort=name --mtime="$vmlinuz" -cf /out/modules.tar .

modprobe --set-version "$version" --show-depends --all \
    virtio_mmio virtio_blk erofs overlay virtio_net virtio_balloon vmw_vsock_virtio_transport >/load-order
position=10
while read -r action path _; do
    name=$(basename "$path" .ko.xz)
    # crc32c-intel refuses to load on some processors, and the generic driver is built in.
    if [ "$action" = insmod ] && [ "$name" != crc32c-intel ] && ! [ -e "/seen-$name" ]; then
        touch "/seen-$name"
        xz -dc "$path" >"/out/$position-$name.ko"
        position=$((position + 1))
    fi
done </load-order
