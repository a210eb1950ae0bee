//! Socket calls. A private network has no route out, so a socket that may leave is swapped for one of the host's.

mod address;
mod egress;
mod ip;
mod message;
mod send;
mod socket;
mod unix;

use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};

use nix::Result;
use nix::errno::Errno;
use varek_sys::diag::Diag;
use varek_sys::mediate::sockets;

pub use self::egress::{Doors, Egress, Holders, Visitor};
use self::socket::Socket;
use crate::request::{Reply, Request};

/// The size of `sockaddr_storage`.
const MAX_ADDRESS: i32 = 128;

pub struct Network {
    /// `None` when the run shares the host's network.
    private: Option<Private>,
    egress: Option<Arc<dyn Egress>>,
    published: Mutex<ip::Published>,
    own_unix: Mutex<unix::OwnSockets>,
}

struct Private {
    cookie: u64,
    diag: Diag,
}

impl Network {
    pub fn new(
        sock_diag: OwnedFd,
        setting: varek_policy::Network,
        egress: Option<Arc<dyn Egress>>,
    ) -> Result<Self> {
        let private = match setting {
            varek_policy::Network::Shared => None,
            varek_policy::Network::Private => Some(Private {
                cookie: socket::namespace_cookie(sock_diag.as_fd())?,
                diag: Diag::new(sock_diag),
            }),
        };
        Ok(Self { private, egress, published: Mutex::default(), own_unix: Mutex::default() })
    }

    /// The run's own network, if the socket belongs to it.
    fn home_of(&self, socket: &Socket) -> Option<&Private> {
        self.private.as_ref().filter(|private| socket::namespace_cookie(socket.as_fd()) == Ok(private.cookie))
    }
}

impl Request<'_> {
    pub fn connect(&self, fd: RawFd, address: u64, length: i32) -> Result<Reply> {
        let socket = self.socket(fd)?;
        let address = self.read_address(address, length)?;
        match socket.domain {
            libc::AF_INET | libc::AF_INET6 => self.connect_ip(&socket, address),
            libc::AF_UNIX if self.run.hooks.is_some() && self.peer_asks(&address) => {
                self.connect_unix(&socket, &address)
            }
            _ if self.run.hooks.is_some() => Ok(self.leave_to_hooks()),
            libc::AF_UNIX => self.connect_unix(&socket, &address),
            libc::AF_NETLINK => {
                address::ensure_kernel(&address)?;
                sockets::connect(socket.as_fd(), &address).map(Reply::zero)
            }
            _ => Err(Errno::EACCES),
        }
    }

    pub fn bind(&self, fd: RawFd, address: u64, length: i32) -> Result<Reply> {
        let socket = self.socket(fd)?;
        let address = self.read_address(address, length)?;
        match socket.domain {
            libc::AF_INET | libc::AF_INET6 => self.bind_ip(&socket, &address),
            _ if self.run.hooks.is_some() => Ok(Reply::PassOn),
            libc::AF_UNIX => self.bind_unix(&socket, &address),
            libc::AF_NETLINK => sockets::bind(socket.as_fd(), &address).map(Reply::zero),
            _ => Err(Errno::EACCES),
        }
    }

    pub fn listen(&self, fd: RawFd, backlog: i32) -> Result<Reply> {
        if self.run.hooks.is_some() && self.policy.solver.approved().is_none() {
            return Ok(Reply::PassOn);
        }
        let socket = self.socket(fd)?;
        match socket.domain {
            libc::AF_INET | libc::AF_INET6 => self.listen_ip(&socket, backlog),
            _ if self.run.hooks.is_some() => Ok(Reply::PassOn),
            libc::AF_UNIX | libc::AF_NETLINK => sockets::listen(socket.as_fd(), backlog).map(Reply::zero),
            _ => Err(Errno::EACCES),
        }
    }

    /// For a call that may then wait in the kernel.
    fn leave_to_hooks(&self) -> Reply {
        self.note_real_wait();
        Reply::PassOn
    }

    fn socket(&self, number: RawFd) -> Result<Socket> {
        Socket::new(self.caller.take(number)?, number)
    }

    fn read_address(&self, address: u64, length: i32) -> Result<Vec<u8>> {
        if !(0..=MAX_ADDRESS).contains(&length) {
            return Err(Errno::EINVAL);
        }
        let bytes = self.caller.read(address, length as usize)?;
        self.ensure_waiting().map(|()| bytes)
    }
}
