# shellcheck shell=bash
# verify.sh ARCHIVE DEB RPM FROM_GIT: installs VAREK in each way in a throwaway guest, and uses it as a plain user.
set -euo pipefail
archive=$1 deb=$2 rpm=$3 from_git=$4
export PATH=/usr/local/bin:/usr/sbin:/usr/bin
passed=0 failed=0

as_user() {
    setpriv --reuid dev --regid dev --clear-groups env -i -C /home/dev/project HOME=/home/dev PATH="$PATH" "$@"
}

# `git status` works, a secret is refused, and the stream passes its audit.
confines_on() {
    as_user varek run --backend "$1" -- git status | grep 'Untracked files'
    as_user varek run -- git status --short | grep -x '?? notes.txt'
    as_user cat .env
    (as_user varek run -- cat .env 2>&1 || true) | grep "on $1: .* 1 refused"
    as_user varek audit
}

await_daemon() {
    timeout 120 sh -c 'until varek status | grep -q "hooks attached"; do sleep 1; done'
}

has_its_files_under() {
    for file in man/man1/varek{,-run}.1.gz bash-completion/completions/varek fish/vendor_completions.d/varek.fish \
        varek/apparmor/varek doc/varek/copyright; do
        [ -s "$1/share/$file" ]
    done
    [ -s "$(echo "$1"/share/zsh/*/_varek)" ]
}

no_bpf_tools_are_here() {
    [ -z "$(command -v bpf-linker bpftool clang llc llvm-objcopy rustc varek)" ]
}

cargo_install_from_git() {
    install "$from_git" /usr/local/bin/varek
    confines_on notify
    rm /usr/local/bin/varek
}

the_static_binary() {
    tar -xf "$archive" -C /usr/local
    ldd /usr/local/bin/varek | grep 'statically linked'
    has_its_files_under /usr/local
    confines_on notify
    systemctl enable --now varek
    await_daemon
    confines_on bpf
    systemctl disable --now varek
}

only_the_dynamic_binary_loads_name_service_modules() {
    echo '#include <unistd.h>
        __attribute__((constructor)) void loaded(void) { write(2, "module loaded", 13); }' |
        gcc -w -shared -x c -o /usr/lib/libnss_loud.so.2 -
    echo 'passwd: loud files' >/etc/nsswitch.conf
    cd /home/dev/project
    "$from_git" run --run-as dev --backend notify -- true 2>&1 | grep 'module loaded'
    output=$(varek run --run-as dev --backend notify -- true 2>&1)
    [[ $output != *'module loaded'* ]]
    rm /usr/lib/libnss_loud.so.2
}

the_deb() {
    dpkg --install "$deb"
    [ -z "$(dpkg --verify varek)" ]
    has_its_files_under /usr
    systemctl is-enabled varek
    await_daemon
    confines_on bpf
    # An older AppArmor would fail on the profile at every boot.
    [ ! -e /etc/apparmor.d/varek ]
}

upgrading_and_purging_the_deb() {
    before=$(systemctl show --value -p MainPID varek)
    install -D /dev/null /etc/apparmor.d/abi/4.0
    dpkg --install "$deb"
    grep userns /etc/apparmor.d/varek
    await_daemon
    [ "$(systemctl show --value -p MainPID varek)" != "$before" ]
    dpkg --purge varek
    [ "$(systemctl is-active varek)" = inactive ]
    [ -z "$(find /etc/systemd /etc/apparmor.d /usr/bin /usr/share -name '*varek*')" ]
}

the_rpm() {
    # rpm's database knows nothing of Debian's libc.
    rpm --install --nodeps "$rpm"
    rpm --verify --nodeps varek
    rpm --query --requires varek | grep GLIBC
    has_its_files_under /usr
    systemctl enable --now varek
    await_daemon
    confines_on bpf
    rpm --erase varek
    [ "$(systemctl is-active varek)" = inactive ]
    [ -z "$(find /etc/systemd /usr/bin /usr/share -name '*varek*')" ]
}

check() {
    # Not in a condition, where bash would ignore `set -e`.
    set +e
    (set -ex && "$1") >/var/log/check 2>&1
    local status=$?
    set -e
    if [ $status = 0 ]; then
        echo "PASS $1"
        passed=$((passed + 1))
    else
        echo "FAIL $1"
        tail -n 30 /var/log/check
        failed=$((failed + 1))
    fi
}

useradd --create-home dev
install -d -o dev /home/dev/project
as_user sh -c 'git init --quiet; echo SECRET=1 >.env; echo .env >.git/info/exclude; touch notes.txt'

check no_bpf_tools_are_here
check cargo_install_from_git
check the_static_binary
check only_the_dynamic_binary_loads_name_service_modules
tar -tf "$archive" | (cd /usr/local && xargs rm -f)
check the_deb
check upgrading_and_purging_the_deb
check the_rpm
echo "$passed passed, $failed failed, 0 skipped"
[ $failed = 0 ]
