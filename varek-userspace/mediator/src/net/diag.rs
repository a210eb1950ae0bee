//! Asks a network namespace which socket a packet would reach.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Mutex;

use nix::Result;
use nix::sys::socket::{MsgFlags, recv, send};
use varek_sys::mediate::sockets;

use crate::request::lock;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// An `nlmsghdr` and an `inet_diag_req_v2`.
const REQUEST_SIZE: u32 = 16 + 56;
/// In a reply: past the header, four bytes of state and most of the socket's id.
const COOKIE_AT: usize = 16 + 4 + 40;

pub struct Diag(Mutex<OwnedFd>);

impl Diag {
    pub fn new(socket: OwnedFd) -> Self {
        Self(Mutex::new(socket))
    }

    pub fn of_host() -> Result<Self> {
        sockets::socket(libc::AF_NETLINK, libc::SOCK_RAW, libc::NETLINK_SOCK_DIAG).map(Self::new)
    }

    /// The cookie of the TCP listener, or unconnected UDP socket, that serves this local address.
    pub fn receiver(&self, is_stream: bool, address: SocketAddr) -> Option<u64> {
        let socket = lock(&self.0);
        send(socket.as_raw_fd(), &request(is_stream, address), MsgFlags::empty()).ok()?;
        // The kernel has answered by the time that `send` returns.
        let mut reply = [0; 128];
        let length = recv(socket.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT).ok()?;
        let half = |at: usize| {
            reply[..length].get(at..)?.first_chunk().map(|&bytes| u64::from(u32::from_ne_bytes(bytes)))
        };
        (reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes())
            .then(|| Some(half(COOKIE_AT)? | half(COOKIE_AT + 4)? << 32))?
    }
}

fn request(is_stream: bool, address: SocketAddr) -> Vec<u8> {
    let mut ip = [0; 16];
    let family = match address.ip() {
        IpAddr::V4(v4) => {
            ip[..4].copy_from_slice(&v4.octets());
            libc::AF_INET
        }
        IpAddr::V6(v6) => {
            ip = v6.octets();
            libc::AF_INET6
        }
    };
    // TCP takes the local end as the source, and UDP as the destination.
    let (local, nobody) = ((address.port().to_be_bytes(), ip), ([0; 2], [0; 16]));
    let (protocol, source, destination) =
        if is_stream { (libc::IPPROTO_TCP, local, nobody) } else { (libc::IPPROTO_UDP, nobody, local) };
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
    use std::net::{TcpListener, UdpSocket};
    use std::os::fd::AsFd;

    use super::super::socket::cookie;
    use super::*;

    #[test]
    fn finds_a_socket_only_while_it_is_open() {
        let diag = Diag::of_host().unwrap();
        let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
        let (tcp_address, udp_address) = (tcp.local_addr().unwrap(), udp.local_addr().unwrap());
        let cookies = [cookie(tcp.as_fd()), cookie(udp.as_fd())].map(|cookie| Some(cookie.unwrap()));
        let found = || [diag.receiver(true, tcp_address), diag.receiver(false, udp_address)];
        assert_eq!(found(), cookies);
        drop((tcp, udp));
        assert_eq!(found(), [None, None]);
    }
}
