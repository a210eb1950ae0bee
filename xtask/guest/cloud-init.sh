#!/bin/sh
# What cloud-init runs in a disk image. Such a kernel may have neither 9p nor virtiofs, so the job comes on the disk
# that carries this script, and its output leaves through virtio ports. A failure powers the guest off.
set -eu
exec >/run/vm.log 2>&1
trap 'cat /run/vm.log >/dev/console; poweroff --force' EXIT

# /run itself may be noexec.
mkdir /run/vm
mount -t tmpfs -o mode=755 vm /run/vm
mkdir /run/vm/seed /run/vm/job
mount -o ro /dev/disk/by-label/cidata /run/vm/seed
cd /run/vm/seed
cp -r busybox bin /run/vm/
cp command.sh /run/vm/job/
./busybox tar -x -o -f carried.tar -C /
[ -e /usr/bin/dash ] || cp dash /usr/bin/
mkdir -p /var/lib/home "$(cat folder)"

for name in stdout stderr status; do
    udevadm settle --exit-if-exists="/dev/virtio-ports/$name"
    [ -c "/dev/virtio-ports/$name" ]
    ln -s "/dev/virtio-ports/$name" /run/vm/job/
done
# As on Debian's kernels: the emulator can then reuse translated code.
echo 0 >/proc/sys/kernel/randomize_va_space
echo 1 >/proc/sys/kernel/panic_on_oops
echo -1 >/proc/sys/kernel/panic
# shellcheck source=/dev/null
. /etc/os-release
echo "xtask: $PRETTY_NAME, Linux $(uname -r), $(cat /sys/kernel/security/lsm)" >/run/vm/job/stderr
cd /
exec /run/vm/busybox sh /run/vm/seed/supervise.sh
