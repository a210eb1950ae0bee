# shellcheck shell=dash
# Builds the guest's file tree over the host's, and switches to it. Any failure panics the guest.
set -eu
mkdir /host /new /disk
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,ro,cache=loose root /host
mount --bind /host /new
mount -t ext4 -o noinit_itable /dev/vda /disk

mkdir -m 1777 /disk/tmp /disk/var-tmp
mkdir -p /disk/var-lib/home /disk/var-log
mount --bind /disk/tmp /new/tmp
for folder in tmp lib log; do
    mount --bind "/disk/var-$folder" "/new/var/$folder"
done
# Root's key is made in /etc/varek, which the host may lack, or fill with settings that are not the guest's.
mkdir -p /disk/etc /disk/etc-work /disk/etc-varek /disk/etc/varek
mount -t overlay -o lowerdir=/host/etc,upperdir=/disk/etc,workdir=/disk/etc-work etc /new/etc
mount --bind /disk/etc-varek /new/etc/varek
mount -t tmpfs -o mode=755 run /new/run
mkdir -p /new/run/vm/job /new/run/lock
cp -r /busybox /job/bin /new/run/vm/

# What the job needs of the host's files beneath those folders.
while IFS= read -r path; do
    if [ -d "/host$path" ]; then
        mkdir -p "/new$path"
        mount --bind "/host$path" "/new$path"
    elif [ -f "/host$path" ]; then
        cp -p "/host$path" "/new$path"
    fi
done </job/hidden

mount -t sysfs sys /new/sys
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
mount -t bpf bpf /new/sys/fs/bpf
mount -t securityfs securityfs /new/sys/kernel/security
mount -t tracefs tracefs /new/sys/kernel/tracing
mkdir /dev/pts /dev/shm
mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts /dev/pts
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s /proc/self/fd/0 /dev/stdin
ln -s /proc/self/fd/1 /dev/stdout
ln -s /proc/self/fd/2 /dev/stderr
ip link set lo up
hostname localhost

umount /host /disk
mount --move /job /new/run/vm/job
mount --move /dev /new/dev
mount -t proc proc /new/proc
exec /busybox switch_root /new /run/vm/busybox sh /run/vm/job/supervise.sh
