//! What the warden, init and the paused agent tell each other.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::PathBuf;

use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType,
};
use nix::unistd::{self, Pid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Failure, Landlock};

/// From init, or its lookout, to the warden.
#[derive(Serialize, Deserialize)]
pub enum Event {
    Failed(Failure),
    /// Init has given up its privileges and descriptors.
    Ready,
    /// The agent stopped, exited or went on, with this wait status.
    Status(i32),
    /// The terminal sent this signal to the run's process group.
    FromTerminal(i32),
}

/// From the warden to init.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Pass on a signal that the warden got: to the agent, or to its group if the warden's whole group got it.
    Forward(i32),
    SignalGroup(i32),
    /// The warden itself has just sent this signal to its group, and will not forward it.
    Disregard(i32),
    /// Leave the session, so that the kernel treats the agent's group as orphaned.
    Orphan,
}

/// From the agent's process, once confined. The warden copies the descriptors out, because a `sendmsg` would by
/// then wait for the very listener that it carried.
#[derive(Serialize, Deserialize)]
pub struct Confined {
    pub listener: RawFd,
    pub root: RawFd,
    pub sock_diag: RawFd,
    pub egress: Vec<RawFd>,
    pub killable_wait: bool,
    pub landlock: Landlock,
    pub noexec_mounts: Vec<PathBuf>,
}

/// One end of a socket pair or pipe that keeps messages apart.
pub struct Channel(OwnedFd);

impl Channel {
    /// The warden's end and init's.
    pub fn pair() -> nix::Result<(Self, Self)> {
        let (warden, init) =
            socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        socket::setsockopt(&warden, socket::sockopt::PassCred, &true)?;
        Ok((Self(warden), Self(init)))
    }

    /// A reading end and a writing end. The agent uses pipes since, in its cgroup, the hooks judge sockets.
    pub fn pipe() -> nix::Result<(Self, Self)> {
        use nix::fcntl::OFlag;
        unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_DIRECT).map(|(from, to)| (Self(from), Self(to)))
    }

    /// A failure means that the other side has ended, which the next [`Self::receive`] reports.
    pub fn send(&self, message: &impl Serialize) {
        if let Ok(bytes) = serde_json::to_vec(message) {
            while unistd::write(self, &bytes) == Err(Errno::EINTR) {}
        }
    }

    /// `None` once the other side has ended.
    pub fn receive<T: DeserializeOwned>(&self) -> Option<T> {
        let mut bytes = [0; 2 * libc::PATH_MAX as usize];
        loop {
            match unistd::read(self, &mut bytes) {
                // A peer that ends with messages unread is reported once, ahead of what it had sent.
                Err(Errno::EINTR | Errno::ECONNRESET) => {}
                length => return serde_json::from_slice(&bytes[..length.ok()?]).ok(),
            }
        }
    }

    /// Sends a process's number, which the kernel translates into the receiver's PID namespace.
    pub fn send_pid(&self, pid: Pid) -> nix::Result<()> {
        let (uid, gid) = (unistd::geteuid().as_raw(), unistd::getegid().as_raw());
        let credentials = libc::ucred { pid: pid.as_raw(), uid, gid }.into();
        let control = [ControlMessage::ScmCredentials(&credentials)];
        let nothing = [IoSlice::new(b"null")];
        socket::sendmsg::<()>(self.0.as_raw_fd(), &nothing, &control, MsgFlags::MSG_NOSIGNAL, None).map(drop)
    }

    /// The number from [`Self::send_pid`], or the event that came instead.
    pub fn receive_pid(&self) -> Result<Pid, Option<Event>> {
        let mut bytes = [0; 2 * libc::PATH_MAX as usize];
        let mut control = nix::cmsg_space!(libc::ucred);
        let mut buffers = [IoSliceMut::new(&mut bytes)];
        let message =
            socket::recvmsg::<()>(self.0.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::empty())
                .map_err(|_| None)?;
        let (length, attached) = (message.bytes, message.cmsgs().ok().and_then(|mut all| all.next()));
        match (serde_json::from_slice(&bytes[..length]), attached) {
            (Ok(None), Some(ControlMessageOwned::ScmCredentials(sender))) => Ok(Pid::from_raw(sender.pid())),
            (event, _) => Err(event.ok().flatten()),
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
