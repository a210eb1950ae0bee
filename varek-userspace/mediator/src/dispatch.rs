//! From a system call's number and registers to its handler.

use libc::{AT_FDCWD as CWD, AT_SYMLINK_NOFOLLOW as NOFOLLOW};
use nix::Result;
use nix::errno::Errno;

use crate::files::{FINDING, Node, Times, only};
use crate::request::{Reply, Request, lock};
use crate::resolve::Operand::{self, Held, Opened};

fn path(address: u64, flags: i32) -> Operand {
    Operand::Path { at: CWD, address, flags }
}

fn path_at(at: u64, address: u64, flags: i32) -> Operand {
    Operand::Path { at: at as i32, address, flags }
}

/// To the calls that set times, a null path means the descriptor itself.
fn path_or_descriptor(at: u64, address: u64, flags: i32) -> Result<Operand> {
    if address == 0 && at as i32 != CWD {
        return only(flags, 0).map(|_| Opened(at as i32));
    }
    Ok(path_at(at, address, only(flags, FINDING)?))
}

impl Request<'_> {
    /// The casts drop the upper half of a register where the kernel does.
    pub fn dispatch(&self) -> Result<Reply> {
        let [a, b, c, d, e, f] = self.call.args;
        let fd = a as i32;
        match self.call.number {
            libc::SYS_openat => self.open(fd, b, c as i32, d as u32),

            libc::SYS_newfstatat => {
                let flags = only(d as i32, FINDING | libc::AT_NO_AUTOMOUNT | libc::AT_STATX_SYNC_TYPE)?;
                self.stat(path_at(a, b, flags), c)
            }
            libc::SYS_fstat => self.stat(Held(fd), b),
            libc::SYS_statx => self.statx(fd, b, c as i32, d as u32, e),
            libc::SYS_readlinkat => self.readlink(fd, b, c, d as i32),
            libc::SYS_faccessat => self.access(fd, b, c as i32, 0),
            libc::SYS_faccessat2 => self.access(fd, b, c as i32, d as i32),
            libc::SYS_statfs => self.statfs(path(a, 0), b),
            libc::SYS_fstatfs => self.statfs(Held(fd), b),
            libc::SYS_inotify_add_watch => self.watch(fd, b, c as u32),
            libc::SYS_getxattr => self.get_xattr(path(a, 0), b, c, d),
            libc::SYS_lgetxattr => self.get_xattr(path(a, NOFOLLOW), b, c, d),
            libc::SYS_fgetxattr => self.get_xattr(Opened(fd), b, c, d),
            libc::SYS_listxattr => self.list_xattrs(path(a, 0), b, c),
            libc::SYS_llistxattr => self.list_xattrs(path(a, NOFOLLOW), b, c),
            libc::SYS_flistxattr => self.list_xattrs(Opened(fd), b, c),

            libc::SYS_mkdirat => self.make(fd, b, c as u32, Node::Folder),
            libc::SYS_mknodat => self.make(fd, b, c as u32, Node::Special { device: d as u32 }),
            libc::SYS_unlinkat => self.remove(fd, b, c as i32),
            libc::SYS_symlinkat => self.symlink(a, b as i32, c),
            libc::SYS_linkat => self.link((fd, b), (c as i32, d), e as i32),
            RENAMEAT => self.rename((fd, b), (c as i32, d), 0),
            libc::SYS_renameat2 => self.rename((fd, b), (c as i32, d), e as u32),

            libc::SYS_truncate => self.truncate(path(a, 0), b as i64),
            libc::SYS_ftruncate => self.truncate(Opened(fd), b as i64),
            libc::SYS_fchmod => self.chmod(Opened(fd), b as u32),
            libc::SYS_fchmodat => self.chmod(path_at(a, b, 0), c as u32),
            FCHMODAT2 => self.chmod(path_at(a, b, only(d as i32, FINDING)?), c as u32),
            libc::SYS_fchown => self.chown(Opened(fd), b as u32, c as u32),
            libc::SYS_fchownat => self.chown(path_at(a, b, only(e as i32, FINDING)?), c as u32, d as u32),
            libc::SYS_utimensat => self.set_times(path_or_descriptor(a, b, d as i32), c, Times::Nanoseconds),
            libc::SYS_setxattr => self.set_xattr(path(a, 0), b, c, d, e as i32),
            libc::SYS_lsetxattr => self.set_xattr(path(a, NOFOLLOW), b, c, d, e as i32),
            libc::SYS_fsetxattr => self.set_xattr(Opened(fd), b, c, d, e as i32),
            libc::SYS_removexattr => self.remove_xattr(path(a, 0), b),
            libc::SYS_lremovexattr => self.remove_xattr(path(a, NOFOLLOW), b),
            libc::SYS_fremovexattr => self.remove_xattr(Opened(fd), b),

            libc::SYS_execve => self.launch(CWD, a, (b, c), 0),
            libc::SYS_execveat => self.launch(fd, b, (c, d), e as i32),
            libc::SYS_mmap => self.map(e as i32),
            libc::SYS_mprotect | libc::SYS_pkey_mprotect => self.make_executable(a, b),

            libc::SYS_connect => self.connect(fd, b, c as i32),
            libc::SYS_bind => self.bind(fd, b, c as i32),
            libc::SYS_listen => self.listen(fd, b as i32),
            libc::SYS_sendto => self.send_to(fd, (b, c), d as i32, (e, f as i32)),
            libc::SYS_sendmsg => self.send_message(fd, b, c as i32),
            libc::SYS_sendmmsg => self.send_messages(fd, b, c as u32, d as i32),

            libc::SYS_kill
            | libc::SYS_tkill
            | libc::SYS_tgkill
            | libc::SYS_rt_sigqueueinfo
            | libc::SYS_rt_tgsigqueueinfo
            | libc::SYS_pidfd_send_signal
            | libc::SYS_prlimit64
            | libc::SYS_fcntl
            | libc::SYS_ioctl => self.signal(),

            libc::SYS_ptrace => {
                lock(&self.run.notes).ptrace_refused = true;
                Err(Errno::EPERM)
            }
            _ => self.dispatch_older(),
        }
    }

    #[cfg(target_arch = "x86_64")]
    fn dispatch_older(&self) -> Result<Reply> {
        let [a, b, c, ..] = self.call.args;
        match self.call.number {
            libc::SYS_open => self.open(CWD, a, b as i32, c as u32),
            libc::SYS_creat => self.open(CWD, a, libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC, b as u32),
            libc::SYS_stat => self.stat(path(a, 0), b),
            libc::SYS_lstat => self.stat(path(a, NOFOLLOW), b),
            libc::SYS_readlink => self.readlink(CWD, a, b, c as i32),
            libc::SYS_access => self.access(CWD, a, b as i32, 0),
            libc::SYS_mkdir => self.make(CWD, a, b as u32, Node::Folder),
            libc::SYS_mknod => self.make(CWD, a, b as u32, Node::Special { device: c as u32 }),
            libc::SYS_rmdir => self.remove(CWD, a, libc::AT_REMOVEDIR),
            libc::SYS_unlink => self.remove(CWD, a, 0),
            libc::SYS_symlink => self.symlink(a, CWD, b),
            libc::SYS_link => self.link((CWD, a), (CWD, b), 0),
            libc::SYS_rename => self.rename((CWD, a), (CWD, b), 0),
            libc::SYS_chmod => self.chmod(path(a, 0), b as u32),
            libc::SYS_chown => self.chown(path(a, 0), b as u32, c as u32),
            libc::SYS_lchown => self.chown(path(a, NOFOLLOW), b as u32, c as u32),
            libc::SYS_utime => self.set_times(Ok(path(a, 0)), b, Times::Seconds),
            libc::SYS_utimes => self.set_times(Ok(path(a, 0)), b, Times::Microseconds),
            libc::SYS_futimesat => self.set_times(path_or_descriptor(a, b, 0), c, Times::Microseconds),
            _ => Err(Errno::ENOSYS),
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn dispatch_older(&self) -> Result<Reply> {
        Err(Errno::ENOSYS)
    }
}

/// The libc crate names these on x86-64 only.
const RENAMEAT: i64 = if cfg!(target_arch = "x86_64") { 264 } else { 38 };
const FCHMODAT2: i64 = 452;
