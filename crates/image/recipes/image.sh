# shellcheck shell=sh
# Runs inside the default image once its packages are installed.
set -eu

useradd --create-home --uid 1000 --user-group --groups sudo --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 0440 /etc/sudoers.d/user
echo 'LANG=C.UTF-8' >/etc/default/locale

# A sandbox is disposable, so pip may install anywhere.
rm /usr/lib/python3*/EXTERNALLY-MANAGED
cat >/etc/pip.conf <<END
[global]
disable-pip-version-check = true
root-user-action = ignore
END
# Without a list of its files, pip refuses to upgrade a package of Debian's, itself included. With an empty
# one it installs the new release in front of the old.
for package in /usr/lib/python3/dist-packages/*.dist-info; do
    touch "$package/RECORD"
done
python3 -m compileall -q /usr/lib/python3* /etc/python3*

# Packages installed later follow the same rules. Some of them expect the man directories to exist.
cat >/etc/dpkg/dpkg.cfg.d/sandfork <<END
path-exclude=/usr/lib/python3*/EXTERNALLY-MANAGED
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*
path-exclude=/usr/share/man/*
path-include=/usr/share/man/man[1-9]
END
find /usr/share/doc -type f ! -name copyright -delete
find /usr/share/doc -xtype l -delete
find /usr/share/man /var/log ! -type d -delete
rm -rf /usr/share/info/* /usr/share/locale/* /var/cache/debconf/*-old /var/lib/dpkg/*-old
# Translations of the package lists are slow to fetch and to parse.
echo 'Acquire::Languages "none";' >/etc/apt/apt.conf.d/no-languages

# Keep nothing of the build host, nor the password of its mirror.
: >/etc/hostname
: >/etc/resolv.conf
rm /etc/dpkg/dpkg.cfg.d/99mmdebstrap
sed -i 's|://[^/ ]*@|://|' /etc/apt/sources.list
