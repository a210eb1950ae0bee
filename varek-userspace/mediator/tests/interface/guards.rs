//! What is refused although no rule on the call's own path denies it.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use nix::fcntl::{OFlag, open};
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::{Mode, SFlag, mknod};
use nix::unistd::setsid;
use varek_evidence::Reason;

use crate::{ALLOW_ALL, Setup};

pub fn a_device_on_tmpfs_keeps_its_name_and_mode(_: &Path) {
    let set_attribute = format!("my @a = qw(node user.a b); syscall({}, @a, 1, 0)", libc::SYS_setxattr);
    let calls = [
        "chmod 0600, q(node)",
        "chown -1, -1, q(node)",
        "unlink q(node)",
        "rename q(node), q(new)",
        "rename q(other), q(node)",
        "link q(node), q(new)",
        &set_attribute,
        "utime undef, undef, q(node)",
    ];
    for call in calls {
        for kind in [SFlag::S_IFCHR, SFlag::S_IFIFO] {
            let folder = tempfile::tempdir_in("/dev/shm").unwrap();
            // Anyone may make the device 0:0.
            mknod(&folder.path().join("node"), kind, Mode::S_IRWXU, 0).unwrap();
            fs::write(folder.path().join("other"), "").unwrap();
            let setup = Setup::new(ALLOW_ALL);
            let errno = setup.status(folder.path(), &format!("perl -e '$! = 0; {call}; exit $!'"));
            let is_refused = kind == SFlag::S_IFCHR && !call.starts_with("utime");
            // The kernel keeps users' attributes off both kinds.
            let usual = if call == set_attribute { libc::EPERM } else { 0 };
            assert_eq!(i32::from(errno), if is_refused { libc::EACCES } else { usual }, "{call}: {kind:?}");
            assert_eq!(setup.log.reasons_for("node").contains(&Reason::ProtectedObject), is_refused);
        }
    }
}

pub fn a_loader_must_be_readable_or_launchable(folder: &Path) {
    // A copy of `true` whose loader is `tool`, a copy of the real one.
    let mut program = fs::read("/bin/true").unwrap();
    let start = program.windows(4).position(|bytes| bytes == b"/lib").unwrap();
    let loader = program[start..].split(|&byte| byte == 0).next().unwrap();
    fs::copy(str::from_utf8(loader).unwrap(), folder.join("tool")).unwrap();
    symlink("tool", folder.join("ld")).unwrap();
    program[start..start + 3].copy_from_slice(b"ld\0");
    fs::write(folder.join("program"), program).unwrap();

    let launchable = "allow exec prefix /usr/\nallow exec prefix /lib\nallow exec prefix /bin/\nallow exec suffix /program";
    // The loader of a program that cannot be read is found only once the kernel has launched it.
    for (mode, refused) in [(0o755, 126), (0o111, 128 + 9)] {
        fs::set_permissions(folder.join("program"), Permissions::from_mode(mode)).unwrap();
        for (rules, status) in [
            ("deny path suffix /tool", refused),
            ("deny path suffix /tool write", 0),
            ("deny path suffix /tool\nallow exec suffix /tool", 0),
        ] {
            let policy = format!("{rules}\nallow path /\n{launchable}");
            assert_eq!(Setup::new(&policy).status(folder, "./program; exit $?"), status, "{mode:o}: {rules}");
        }
    }
}

pub fn a_memfd_inherited_for_reading_is_not_changed(folder: &Path) {
    for (access, errno, size) in [(OFlag::O_RDONLY, libc::EACCES, 4), (OFlag::O_RDWR, 0, 0)] {
        let mut memfd = File::from(memfd_create("handed", MFdFlags::MFD_CLOEXEC).unwrap());
        memfd.write_all(b"text").unwrap();
        let link = |number: i32| format!("/proc/self/fd/{number}");
        let handed = open(link(memfd.as_raw_fd()).as_str(), access, Mode::empty()).unwrap();
        let path = link(handed.as_raw_fd());
        let setup = Setup { handed: Some(handed), ..Setup::new(ALLOW_ALL) };
        for call in [format!("truncate q({path}), 0"), format!("chmod 0600, q({path})")] {
            let status = setup.status(folder, &format!("perl -e '$! = 0; {call}; exit $!'"));
            assert_eq!(i32::from(status), errno, "{call}");
        }
        assert_eq!(memfd.metadata().unwrap().len(), size);
    }
}

pub fn the_hosts_ipc_objects_are_not_listed(folder: &Path) {
    let script = "true </proc/sysvipc/shm && exit 1; ipcmk -M 12345 >/dev/null && ipcs -m | grep -qw 12345";
    assert_eq!(Setup::new(ALLOW_ALL).status(folder, script), 0);
}

/// Leaves this process with a terminal of its own.
pub fn the_sandboxs_own_processes_are_hidden(folder: &Path) {
    // Without a terminal, the third process is the agent's.
    assert_eq!(Setup::new(ALLOW_ALL).status(folder, "cat /proc/3/maps >/dev/null; exit $?"), 0);
    if setsid().is_err() {
        return varek_tests::skip("the leader of a process group cannot take a new terminal");
    }
    let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
    grantpt(&master).and(unlockpt(&master)).unwrap();
    let terminal = File::options().read(true).write(true).open(ptsname_r(&master).unwrap()).unwrap();
    // Closing these would hang up on us.
    std::mem::forget((master, terminal));
    let script = "kill -0 3 || exit 1
                  for name in 1/maps 3/maps 3/task/3/maps 3/cwd/secret; do true </proc/$name && exit 2; done
                  true </proc/2/maps && true </proc/2/cwd/secret";
    assert_eq!(Setup::new(ALLOW_ALL).status(folder, script), 0);
}
