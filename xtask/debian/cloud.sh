# shellcheck shell=bash
# Turns the bare root that it runs in into a cloud image's: a kernel without 9p, systemd, cloud-init and a boot
# loader, and the tools that the suite uses.
set -euo pipefail
apt-get install -qq --no-install-recommends >/dev/null \
    cloud-init dbus grub-pc-bin linux-image-cloud-amd64 systemd-sysv udev zstd \
    containerd crun curl gcc git iproute2 libc6-dev make openssl procps python3-venv rpm runc
apt-get clean
rm /usr/sbin/policy-rc.d
systemctl --quiet disable containerd.service apt-daily.timer apt-daily-upgrade.timer
echo 'datasource_list: [NoCloud]' >/etc/cloud/cloud.cfg.d/90-seed-only.cfg
echo '/dev/vda1 / ext4 defaults 0 0' >/etc/fstab
printf '127.0.0.1 localhost\n::1 localhost\n' >/etc/hosts
: >/etc/resolv.conf

# The first sector loads those that follow it, where GRUB lies with its whole configuration.
# Feature 141 is cmpxchg16b, which qemu 7.2 gets wrong.
cat >/run/grub.cfg <<END
linux /vmlinuz root=/dev/vda1 rw console=ttyS0 quiet cryptomgr.notests norandmaps clearcpuid=141
initrd /initrd.img
boot
END
grub-mkimage --format i386-pc --prefix '(hd0,msdos1)/' --config /run/grub.cfg --output /run/core.img \
    biosdisk part_msdos ext2 linux boot
cat /usr/lib/grub/i386-pc/boot.img /run/core.img >/boot/first-sectors
