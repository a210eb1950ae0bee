#!/busybox sh
# shellcheck shell=dash
# The initramfs: load the drivers, then follow the job's instructions. Any failure panics the guest.
set -eu
/busybox mkdir -p /bin /proc /dev /job
/busybox mount -t proc proc /proc
/busybox mount -t devtmpfs dev /dev
for module in /*.ko; do
    /busybox insmod "$module"
done
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 job /job
exec /busybox sh /job/setup.sh
