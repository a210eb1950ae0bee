//! Asks a network namespace about its sockets. A socket's cookie is its number among all that the host has had.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use nix::Result;
use nix::sys::socket::{MsgFlags, recv, send};

use crate::mediate::sockets;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// An `nlmsghdr` and an `inet_diag_req_v2`.
const REQUEST_SIZE: u32 = 16 + 56;
/// In a reply: past the header and the family.
const STATE_AT: usize = 16 + 1;
/// In a reply: past the header, four bytes of state and most of the socket's id.
const COOKIE_AT: usize = 16 + 4 + 40;
const TCP_SYN_SENT: u8 = 2;
const TCP_LISTEN: u8 = 10;

/// For a [`Diag`] of the caller's network.
pub fn socket() -> Result<OwnedFd> {
    sockets::socket(libc::AF_NETLINK, libc::SOCK_RAW, libc::NETLINK_SOCK_DIAG)
}

pub fn cookie(socket: BorrowedFd) -> Result<u64> {
    let mut value = [0; 8];
    sockets::option(socket, libc::SOL_SOCKET, libc::SO_COOKIE, &mut value).map(|_| u64::from_ne_bytes(value))
}

pub struct Diag(Mutex<OwnedFd>);

impl Diag {
    pub fn new(socket: OwnedFd) -> Self {
        Self(Mutex::new(socket))
    }

    /// The cookie of the TCP listener, or unconnected UDP socket, that serves this local address.
    pub fn receiver(&self, is_stream: bool, address: SocketAddr) -> Option<u64> {
        // TCP takes the local end as the source, and UDP as the destination.
        let request = match is_stream {
            true => request(libc::IPPROTO_TCP, address, [end(address), NOBODY]),
            false => request(libc::IPPROTO_UDP, address, [NOBODY, end(address)]),
        };
        self.ask(&request).map(|(_, cookie)| cookie)
    }

    /// The cookie of the TCP socket that has connected from one address to the other. It may since have been closed.
    pub fn caller(&self, from: SocketAddr, to: SocketAddr) -> Option<u64> {
        let (state, cookie) = self.ask(&request(libc::IPPROTO_TCP, from, [end(from), end(to)]))?;
        (!matches!(state, TCP_SYN_SENT | TCP_LISTEN)).then_some(cookie)
    }

    /// The state and the cookie of the socket that was found.
    fn ask(&self, request: &[u8]) -> Option<(u8, u64)> {
        let socket = crate::lock(&self.0);
        send(socket.as_raw_fd(), request, MsgFlags::empty()).ok()?;
        // The kernel has answered by the time that `send` returns.
        let mut reply = [0; 128];
        let length = recv(socket.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT).ok()?;
        let half = |at: usize| {
            reply[..length].get(at..)?.first_chunk().map(|&bytes| u64::from(u32::from_ne_bytes(bytes)))
        };
        (reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes())
            .then(|| Some((reply[STATE_AT], half(COOKIE_AT)? | half(COOKIE_AT + 4)? << 32)))?
    }
}

/// A port and an address, as a request holds them.
type End = ([u8; 2], [u8; 16]);

const NOBODY: End = ([0; 2], [0; 16]);

fn end(address: SocketAddr) -> End {
    let mut ip = [0; 16];
    match address.ip() {
        IpAddr::V4(v4) => ip[..4].copy_from_slice(&v4.octets()),
        IpAddr::V6(v6) => ip = v6.octets(),
    }
    (address.port().to_be_bytes(), ip)
}

fn request(protocol: i32, family_of: SocketAddr, [source, destination]: [End; 2]) -> Vec<u8> {
    let family = if family_of.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let (sequence_and_port, any_state, any_interface, any_cookie) = ([0; 8], [0xff; 4], [0; 4], [0xff; 8]);
    [
        &REQUEST_SIZE.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &sequence_and_port,
        &[family as u8, protocol as u8, 0, 0],
        &any_state,
        &source.0,
        &destination.0,
        &source.1,
        &destination.1,
        &any_interface,
        &any_cookie,
    ]
    .concat()
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream, UdpSocket};
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn finds_a_socket_only_while_it_is_open() {
        let diag = Diag::new(socket().unwrap());
        let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
        let (tcp_address, udp_address) = (tcp.local_addr().unwrap(), udp.local_addr().unwrap());
        let cookies = [cookie(tcp.as_fd()), cookie(udp.as_fd())].map(|cookie| Some(cookie.unwrap()));
        let found = || [diag.receiver(true, tcp_address), diag.receiver(false, udp_address)];
        assert_eq!(found(), cookies);
        drop((tcp, udp));
        assert_eq!(found(), [None, None]);
    }

    #[test]
    fn a_caller_is_known_after_it_has_closed() {
        let (diag, listener) = (Diag::new(socket().unwrap()), TcpListener::bind("127.0.0.1:0").unwrap());
        let to = listener.local_addr().unwrap();
        let caller = TcpStream::connect(to).unwrap();
        let (from, wanted) = (caller.local_addr().unwrap(), cookie(caller.as_fd()).ok());
        assert_eq!(diag.caller(from, to), wanted);
        drop(caller);
        assert_eq!(diag.caller(from, to), wanted);
        assert_eq!(diag.caller(to, "127.0.0.1:1".parse().unwrap()), None, "a listener is no caller");
    }
}
