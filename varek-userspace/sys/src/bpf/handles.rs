//! What the daemon needs to try its hooks and stay out of the way.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;

/// Whether a child that joins the cgroup whose `cgroup.procs` is given is refused a look at `/`.
pub fn is_refused_in_cgroup(procs: File) -> io::Result<bool> {
    let attempt = move || -> io::Result<()> {
        (&procs).write_all(b"0")?;
        let opened = nix::fcntl::open(c"/", OFlag::O_RDONLY, Mode::empty());
        // SAFETY: ending the child runs none of the parent's code. It could not report otherwise: sends are refused too.
        unsafe { libc::_exit(opened.is_err_and(|errno| errno == Errno::EACCES).into()) }
    };
    let mut child = Command::new("/proc/self/exe");
    // SAFETY: the closure only makes system calls, which is safe between `fork` and `exec`.
    Ok(unsafe { child.pre_exec(attempt) }.status()?.code() == Some(1))
}

/// Closes the descriptors past the standard three that came through `exec`. Ours are all marked close-on-exec.
pub fn close_inherited() {
    let names = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    for fd in names.filter_map(|entry| entry.file_name().to_str()?.parse::<RawFd>().ok()).filter(|fd| *fd > 2)
    {
        // SAFETY: a descriptor without the mark was never opened by this program, so nothing here owns it.
        unsafe {
            if libc::fcntl(fd, libc::F_GETFD) == 0 {
                libc::close(fd);
            }
        }
    }
}

/// Lets the calling thread run ahead of every ordinary one, if the process may ask for that.
pub fn hurry_this_thread() {
    // SAFETY: the arguments are integers. On Linux, this sets the priority of one thread.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -20) };
}
