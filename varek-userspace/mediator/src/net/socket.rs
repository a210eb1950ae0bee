//! A caller's socket, and its twin in the host's network.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, IPPROTO_UDP, SOL_SOCKET};
use nix::Result;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::socket::{SockaddrStorage, getsockname};
use varek_sys::mediate::sockets;

const SO_NETNS_COOKIE: i32 = 71;
const TCP_CLOSE: u8 = 7;

/// What programs set before they connect or bind. Nothing here can change where a packet goes.
#[rustfmt::skip]
const COPIED_OPTIONS: [(i32, &[i32]); 5] = [
    (SOL_SOCKET, &[
        libc::SO_REUSEADDR, libc::SO_REUSEPORT, libc::SO_KEEPALIVE, libc::SO_BROADCAST, libc::SO_LINGER,
        libc::SO_OOBINLINE, libc::SO_RCVTIMEO, libc::SO_SNDTIMEO, libc::SO_RCVLOWAT, libc::SO_RCVBUF, libc::SO_SNDBUF,
        libc::SO_TIMESTAMP, libc::SO_TIMESTAMPNS,
    ]),
    (IPPROTO_IP, &[
        libc::IP_TOS, libc::IP_TTL, libc::IP_MTU_DISCOVER, libc::IP_RECVERR, libc::IP_RECVTOS, libc::IP_PKTINFO,
    ]),
    (IPPROTO_IPV6, &[
        libc::IPV6_V6ONLY, libc::IPV6_TCLASS, libc::IPV6_UNICAST_HOPS, libc::IPV6_MTU_DISCOVER, libc::IPV6_RECVERR,
        libc::IPV6_RECVTCLASS, libc::IPV6_RECVPKTINFO,
    ]),
    (IPPROTO_TCP, &[
        libc::TCP_NODELAY, libc::TCP_CORK, libc::TCP_KEEPIDLE, libc::TCP_KEEPINTVL, libc::TCP_KEEPCNT, libc::TCP_SYNCNT,
        libc::TCP_USER_TIMEOUT, libc::TCP_DEFER_ACCEPT, libc::TCP_NOTSENT_LOWAT, libc::TCP_MAXSEG, libc::TCP_CONGESTION,
    ]),
    (IPPROTO_UDP, &[libc::UDP_SEGMENT, libc::UDP_GRO]),
];

pub struct Socket {
    pub fd: OwnedFd,
    /// The caller's number for it.
    pub number: RawFd,
    pub domain: i32,
    pub kind: i32,
}

impl Socket {
    pub fn new(fd: OwnedFd, number: RawFd) -> Result<Self> {
        let integer = |name| option(fd.as_fd(), SOL_SOCKET, name).map(i32::from_ne_bytes);
        Ok(Self { domain: integer(libc::SO_DOMAIN)?, kind: integer(libc::SO_TYPE)?, fd, number })
    }

    pub fn is_stream(&self) -> bool {
        self.kind == libc::SOCK_STREAM
    }

    pub fn blocks(&self) -> Result<bool> {
        Ok(fcntl(&self.fd, FcntlArg::F_GETFL)? & libc::O_NONBLOCK == 0)
    }

    /// Whether a TCP socket is connected, connecting or listening.
    pub fn is_engaged(&self) -> bool {
        option(self.as_fd(), IPPROTO_TCP, libc::TCP_INFO).is_ok_and(|[state]| state != TCP_CLOSE)
    }

    pub fn local_address(&self) -> Result<std::net::SocketAddr> {
        let name: SockaddrStorage = getsockname(self.fd.as_raw_fd())?;
        let (v4, v6) = (name.as_sockaddr_in(), name.as_sockaddr_in6());
        let address = v4.map(|&v4| std::net::SocketAddr::from(v4)).or(v6.map(|&v6| v6.into()));
        address.map(|local| (local.ip().to_canonical(), local.port()).into()).ok_or(nix::Error::EAFNOSUPPORT)
    }

    /// A new socket of the host's network, set up like this one.
    pub fn twin(&self) -> Result<Self> {
        let waiting = if self.blocks()? { 0 } else { libc::SOCK_NONBLOCK };
        let twin = Self { fd: sockets::socket(self.domain, self.kind | waiting, 0)?, ..*self };
        let applies = |level| match level {
            IPPROTO_IPV6 => self.domain == libc::AF_INET6,
            IPPROTO_TCP => self.is_stream(),
            IPPROTO_UDP => !self.is_stream(),
            _ => true,
        };
        for (level, names) in COPIED_OPTIONS.into_iter().filter(|&(level, _)| applies(level)) {
            // An option that this kernel lacks cannot have been set.
            names.iter().for_each(|&name| _ = self.copy_option(&twin, level, name));
        }
        Ok(twin)
    }

    /// Setting an option to its default is not idle: a buffer's size, for one, is then no longer tuned.
    fn copy_option(&self, twin: &Self, level: i32, name: i32) -> Result<()> {
        let mut value = [0; 16];
        let length = sockets::option(self.as_fd(), level, name, &mut value)?;
        if option(twin.as_fd(), level, name)? == value {
            return Ok(());
        }
        if let (SOL_SOCKET, libc::SO_RCVBUF | libc::SO_SNDBUF, Some(size)) =
            (level, name, value.first_chunk_mut())
        {
            // The kernel reports double what it was given.
            *size = (i32::from_ne_bytes(*size) / 2).to_ne_bytes();
        }
        sockets::set_option(twin.as_fd(), level, name, &value[..length])
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// The number of a socket's network namespace.
pub fn namespace_cookie(socket: BorrowedFd) -> Result<u64> {
    option(socket, SOL_SOCKET, SO_NETNS_COOKIE).map(u64::from_ne_bytes)
}

fn option<const N: usize>(socket: BorrowedFd, level: i32, name: i32) -> Result<[u8; N]> {
    let mut value = [0; N];
    sockets::option(socket, level, name, &mut value).map(|_| value)
}
