//! Two idle children, which tie a container's end and its warden's together.

use std::io::{self, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::Signal;
use nix::sys::wait::WaitPidFlag;
use nix::unistd::{Pid, chdir, chroot};
use varek_sys::process::{self, pidfd_open, pidfd_send_signal};

/// Dropping them lets the runtime collect the container's first process.
pub struct Companions {
    /// Lives in the container's PID namespace, though not in its cgroup, and is killed as the first process exits.
    /// Until it is collected that process cannot be: so the warden can read its status, and the runtime sees the
    /// container stop only once the stream is whole.
    lodger: Child,
    /// Kills the container if the warden dies. From inside, no signal would reach the first process.
    _watchdog: Child,
    _lifeline: PipeWriter,
}

struct Child {
    pid: Pid,
    handle: OwnedFd,
}

impl Companions {
    /// The caller must have one thread, and be in the container's network. Anyone can read a process's mounts and
    /// network in `/proc`, so the lodger is shut in `cell`, a folder with no mount beneath it.
    pub fn start(init: BorrowedFd, cell: &Path) -> io::Result<Self> {
        let ((warden, lifeline), own) = (io::pipe()?, pidfd_open(Pid::this())?);
        let watchdog = Child::start(&[warden.as_fd(), init], None, || {
            await_end(warden.as_fd());
            let _ = pidfd_send_signal(init, Signal::SIGKILL);
        })?;
        setns(init, CloneFlags::CLONE_NEWPID)?;
        let lodger = Child::start(&[warden.as_fd()], Some(cell), || await_end(warden.as_fd()));
        setns(own, CloneFlags::CLONE_NEWPID)?;
        Ok(Self { lodger: lodger?, _watchdog: watchdog, _lifeline: lifeline })
    }

    /// Returns when the first process is exiting, or someone has killed the lodger.
    pub fn await_exit(&self) {
        await_end(self.lodger.handle.as_fd());
    }

    pub fn exits_within(&self, milliseconds: u8) -> bool {
        poll(&mut [PollFd::new(self.lodger.handle.as_fd(), PollFlags::POLLIN)], milliseconds) == Ok(1)
    }
}

impl Child {
    /// Returns once it has its root and has closed the other descriptors. One that cannot ends, and the container too.
    fn start(keep: &[BorrowedFd], root: Option<&Path>, life: impl FnOnce()) -> io::Result<Self> {
        let (settled, unsettled) = io::pipe()?;
        let fork = || process::fork_into(CloneFlags::empty(), None);
        let mut forked = fork();
        // A thread that has been joined may not be quite gone.
        for _ in 0..1000 {
            if forked != Err(Errno::EINVAL) {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
            forked = fork();
        }
        let Some(pid) = forked? else {
            let shut_in = root.map_or(Ok(()), |root| chdir(root).and_then(|()| chroot(".")));
            process::exit_after_keeping(keep, |closed| shut_in.and(closed).map_or((), |()| life()))
        };
        drop(unsettled);
        await_end(settled.as_fd());
        Ok(Self { pid, handle: pidfd_open(pid)? })
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(self.handle.as_fd(), Signal::SIGKILL);
        let _ = process::wait_for_child(Some(self.pid), WaitPidFlag::empty());
    }
}

/// Of a process, or of a pipe to which nothing is written.
fn await_end(watched: BorrowedFd) {
    while poll(&mut [PollFd::new(watched, PollFlags::POLLIN)], PollTimeout::NONE) == Err(Errno::EINTR) {}
}
