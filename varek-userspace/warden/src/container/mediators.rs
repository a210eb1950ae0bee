//! A container's mediators. Each process that its runtime starts has a filter, and so a listener, of its own.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{Shutdown, shutdown};
use varek_daemon::{Channel, Home};
use varek_mediator::Mediator;

use crate::{Error, lock};

const PATIENCE: Duration = Duration::from_secs(30);

/// The socket to which the daemon passes the listeners on.
pub struct Inlet {
    socket: UnixListener,
    path: PathBuf,
}

impl Inlet {
    pub fn open(home: &Home, id: &str) -> io::Result<Self> {
        let path = home.warden_socket(std::process::id() as i32, id);
        Ok(Self { socket: Channel::listen(&path)?, path })
    }

    /// The runtime has sent it by the time that it launches the command.
    pub fn first(&self) -> io::Result<OwnedFd> {
        let patience = PollTimeout::try_from(PATIENCE).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], patience)? {
            0 => Err(ErrorKind::TimedOut.into()),
            _ => self.next(),
        }
    }

    pub fn close(&self) {
        let _ = shutdown(self.socket.as_raw_fd(), Shutdown::Both);
    }

    fn next(&self) -> io::Result<OwnedFd> {
        let ((), mut listeners) = Channel::new(self.socket.accept()?.0, PATIENCE).receive()?;
        listeners.pop().ok_or(ErrorKind::InvalidData.into())
    }
}

impl Drop for Inlet {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

/// Those of the processes that came after the first, each with a copy of its listener.
#[derive(Default)]
pub struct Latecomers(Mutex<Vec<(OwnedFd, Mediator)>>);

impl Latecomers {
    /// Starts a mediator for each listener, until [`Inlet::close`]. Without one, the calls that need it fail.
    pub fn serve(&self, inlet: &Inlet, start: impl Fn(OwnedFd) -> Result<Mediator, Error>) {
        loop {
            let next = inlet.next().and_then(|listener| Ok((listener.try_clone()?, listener)));
            if next.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidInput) {
                return;
            }
            let mut all = lock(&self.0);
            all.retain(|(listener, _)| !is_unused(listener));
            let next = next.map_err(Error::during("take a seccomp listener"));
            match next.and_then(|(copy, listener)| Ok((copy, start(listener)?))) {
                Ok(started) => all.push(started),
                Err(error) => {
                    eprintln!("varek: {error}");
                    std::thread::sleep(Duration::from_millis(10));
                }
            }
        }
    }

    /// Does `work` while none of them is in the middle of a call.
    pub fn between_calls<T>(&self, work: impl FnOnce() -> T) -> T {
        fn within<T>(rest: &[(OwnedFd, Mediator)], work: impl FnOnce() -> T) -> T {
            match rest {
                [(_, first), rest @ ..] => first.between_calls(|| within(rest, work)),
                [] => work(),
            }
        }
        within(&lock(&self.0), work)
    }
}

fn is_unused(listener: &OwnedFd) -> bool {
    let mut polled = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
    poll(&mut polled, PollTimeout::ZERO).is_ok()
        && polled[0].revents().is_some_and(|seen| seen.contains(PollFlags::POLLHUP))
}
