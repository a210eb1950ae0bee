//! The supervisor's end of seccomp-notify.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use nix::errno::Errno;

use super::thread::without_interrupts;

const SET_FLAGS: libc::Ioctl = nix::request_code_write!(b'!', 4, size_of::<u64>());
const SYNC_WAKE_UP: libc::c_ulong = 1;

/// A system call that waits for an answer.
#[derive(Clone, Copy, Debug)]
pub struct Notification {
    pub id: u64,
    /// The calling thread, in the receiver's PID namespace.
    pub tid: u32,
    pub number: i64,
    pub args: [u64; 6],
}

#[derive(Debug)]
pub struct Listener(OwnedFd);

impl Listener {
    /// Also asks that caller and receiver hand one CPU back and forth. Kernels before 6.6 decline, and are slower.
    pub fn new(fd: OwnedFd) -> Self {
        // SAFETY: this request takes its flags by value, so the kernel touches none of our memory.
        unsafe { libc::ioctl(fd.as_raw_fd(), SET_FLAGS, SYNC_WAKE_UP) };
        Self(fd)
    }

    /// Waits for a call. `ENOENT` means that its caller withdrew it, or that no caller is left.
    pub fn receive(&self) -> nix::Result<Notification> {
        let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
        // SAFETY: the request's number holds the size of `seccomp_notif`, which is all that the kernel writes.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) })?;
        Ok(Notification { id: call.id, tid: call.pid, number: call.data.nr.into(), args: call.data.args })
    }

    /// Whether the caller still waits, and so whether its thread id has meant that thread all along.
    pub fn is_waiting(&self, id: u64) -> bool {
        // SAFETY: this request reads one `u64`.
        unsafe { self.submit(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &id) }.is_ok()
    }

    /// Ends the call with this return value; a failure is a negated error number.
    pub fn answer(&self, id: u64, value: i64) -> nix::Result<()> {
        let (val, error) = if value < 0 { (0, value as i32) } else { (value, 0) };
        self.send(&libc::seccomp_notif_resp { id, val, error, flags: 0 })
    }

    /// Lets the kernel run the call, which reads its arguments afresh.
    pub fn pass_on(&self, id: u64) -> nix::Result<()> {
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        self.send(&libc::seccomp_notif_resp { id, val: 0, error: 0, flags })
    }

    /// Ends the call by returning a copy of `file`. After a failure the call still waits.
    pub fn answer_with_file(&self, id: u64, file: BorrowedFd, close_on_exec: bool) -> nix::Result<()> {
        // Many kernels count the call as answered even if a signal then takes the file back: it would return 0.
        without_interrupts(|| self.add_file(id, file, libc::SECCOMP_ADDFD_FLAG_SEND as u32, 0, close_on_exec))
    }

    /// Puts a copy of `file` in the place of the caller's descriptor `at`.
    pub fn replace_file(&self, id: u64, at: RawFd, file: BorrowedFd, close_on_exec: bool) -> nix::Result<()> {
        self.add_file(id, file, libc::SECCOMP_ADDFD_FLAG_SETFD as u32, at as u32, close_on_exec)
    }

    fn send(&self, response: &libc::seccomp_notif_resp) -> nix::Result<()> {
        // SAFETY: this request reads one `seccomp_notif_resp`.
        unsafe { self.submit(libc::SECCOMP_IOCTL_NOTIF_SEND, response) }
    }

    fn add_file(&self, id: u64, file: BorrowedFd, flags: u32, newfd: u32, cloexec: bool) -> nix::Result<()> {
        let newfd_flags = if cloexec { libc::O_CLOEXEC as u32 } else { 0 };
        let request =
            libc::seccomp_notif_addfd { id, flags, srcfd: file.as_raw_fd() as u32, newfd, newfd_flags };
        // SAFETY: this request reads one `seccomp_notif_addfd`.
        unsafe { self.submit(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &request) }
    }

    /// # Safety
    /// `request` must do no more with its argument than read one `T`.
    unsafe fn submit<T>(&self, request: libc::Ioctl, argument: &T) -> nix::Result<()> {
        loop {
            // SAFETY: `argument` is a live `T`, and the caller vouches for the request.
            match Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), request, argument) }) {
                Err(Errno::EINTR) => {}
                result => return result.map(drop),
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether this kernel can keep signals from withdrawing a call that has been received.
pub fn has_killable_wait() -> bool {
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: there is no program, so the call fails: on the flags if it does not know them, or else on the pointer.
    let result = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, 0usize) };
    Errno::result(result) == Err(Errno::EFAULT)
}
