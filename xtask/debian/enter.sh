# shellcheck shell=bash
# enter.sh ROOT [FOLDER PLACE]... -- COMMAND...
# Runs a command with ROOT as its root, and the host's folders at those places. It must be started in mount and
# PID namespaces of its own. A chroot would not do: the kernel gives no user namespace to a process in one.
set -euo pipefail
root=$1
shift
mount --bind "$root" "$root"
while [ "$1" != -- ]; do
    mkdir -p "$root$2"
    mount --bind "$1" "$root$2"
    shift 2
done
shift
mount --rbind /dev "$root/dev"
mount --rbind /sys "$root/sys"
mount -t proc proc "$root/proc"
mount -t tmpfs -o mode=755 run "$root/run"

# Packages and crates are reached as the host reaches them.
cp --remove-destination /etc/hosts /etc/resolv.conf "$root/etc/"
cp /etc/ssl/certs/ca-certificates.crt "$root/run/trusted.crt"
network=({SSL_CERT_FILE,CARGO_HTTP_CAINFO,PIP_CERT}"=/run/trusted.crt")
for name in http_proxy https_proxy no_proxy; do
    [ -z "${!name:-}" ] || network+=("$name=${!name}")
done

cd "$root"
pivot_root . mnt
umount --lazy /mnt
exec /usr/bin/env -i -C / "${network[@]}" HOME=/root LANG=C.UTF-8 DEBIAN_FRONTEND=noninteractive \
    PATH=/root/.cargo/bin:/opt/rust/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$@"
