//! What the daemon needs to try its hooks and stay out of the way.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

/// Spawns a command that first joins the cgroup whose `cgroup.procs` is given.
pub fn launch_in_cgroup(mut command: Command, procs: File) -> io::Result<Child> {
    // SAFETY: the closure only calls `write`, which is safe between `fork` and `exec`.
    unsafe { command.pre_exec(move || (&procs).write_all(b"0")) }.spawn()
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
