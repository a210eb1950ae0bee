//! Socket addresses, read from our copy of the caller's bytes as the kernel will read them.

use std::net::{IpAddr, SocketAddr};

use nix::Result;
use nix::errno::Errno;
use varek_common::address::Endpoint;

use crate::program::until_nul;

const V4: std::ops::Range<usize> = 4..8;
const V6: std::ops::Range<usize> = 8..24;
const SOCKADDR_IN: usize = size_of::<libc::sockaddr_in>();

pub fn family(address: &[u8]) -> Result<i32> {
    address.first_chunk().map(|&bytes| u16::from_ne_bytes(bytes).into()).ok_or(Errno::EINVAL)
}

/// `AF_UNSPEC` is IPv4, as it is to `bind` and `sendmsg`. A mapped address comes out as IPv4.
pub fn ip(address: &[u8]) -> Result<SocketAddr> {
    let ip = match family(address)? {
        libc::AF_INET | libc::AF_UNSPEC if address.len() >= SOCKADDR_IN => {
            octets::<4>(address, V4.start)?.into()
        }
        libc::AF_INET6 => IpAddr::from(octets::<16>(address, V6.start)?).to_canonical(),
        libc::AF_INET | libc::AF_UNSPEC => return Err(Errno::EINVAL),
        _ => return Err(Errno::EAFNOSUPPORT),
    };
    Ok(SocketAddr::new(ip, u16::from_be_bytes(octets(address, 2)?)))
}

/// As [`ip`], with "any address" rewritten as loopback: where the kernel sends that depends on the socket.
pub fn destination(address: &mut [u8]) -> Result<SocketAddr> {
    let endpoint = Endpoint::from(ip(address)?).as_destination();
    match family(address)? {
        libc::AF_INET6 => address[V6].copy_from_slice(&endpoint.address),
        _ => address[V4].copy_from_slice(&endpoint.address[12..]),
    }
    Ok(endpoint.into())
}

fn octets<const N: usize>(address: &[u8], start: usize) -> Result<[u8; N]> {
    address.get(start..).and_then(<[u8]>::first_chunk).copied().ok_or(Errno::EINVAL)
}

#[derive(Debug, PartialEq, Eq)]
pub enum Unix<'a> {
    Path(&'a [u8]),
    /// A name in the socket's own network namespace; empty to have the kernel choose one.
    Abstract(&'a [u8]),
}

pub fn unix(address: &[u8]) -> Result<Unix<'_>> {
    if family(address)? != libc::AF_UNIX || address.len() > size_of::<libc::sockaddr_un>() {
        return Err(Errno::EINVAL);
    }
    Ok(match &address[2..] {
        [] => Unix::Abstract(b""),
        [0, name @ ..] => Unix::Abstract(name),
        path => Unix::Path(until_nul(path)),
    })
}

pub fn of_unix_path(path: &[u8]) -> Vec<u8> {
    [&(libc::AF_UNIX as u16).to_ne_bytes(), path].concat()
}

/// Netlink may be used to ask the kernel, never to reach another process or a group.
pub fn ensure_kernel(address: &[u8]) -> Result<()> {
    if octets(address, 4)? == [0; 8] { Ok(()) } else { Err(Errno::EPERM) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn v6(ip: &str) -> Vec<u8> {
        let ip: std::net::Ipv6Addr = ip.parse().unwrap();
        [&(libc::AF_INET6 as u16).to_ne_bytes()[..], &[0, 80], &[0; 4], &ip.octets(), &[0; 4]].concat()
    }

    #[test]
    fn any_address_is_decided_and_sent_as_loopback() {
        for (asked, sent, decided) in
            [("::", "::1", "[::1]:80"), ("::ffff:0.0.0.0", "::ffff:127.0.0.1", "127.0.0.1:80")]
        {
            let mut address = v6(asked);
            assert_eq!(destination(&mut address), Ok(decided.parse().unwrap()));
            assert_eq!(address, v6(sent));
        }
    }

    #[test]
    fn short_addresses_are_invalid() {
        for length in 0..V6.end {
            assert_eq!(ip(&v6("::1")[..length]), Err(Errno::EINVAL));
        }
        assert!(ip(&v6("::1")[..V6.end]).is_ok());
    }
}
