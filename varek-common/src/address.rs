//! IP endpoints as text for the automaton, so that one table and one proof cover paths and addresses.

use core::net::{IpAddr, SocketAddr};

/// 32 hex digits of address, IPv4 in its mapped form, then 4 of port.
pub const KEY_LEN: usize = 36;

const MAPPED_V4: u128 = 0xffff << 32;

/// An address, as IPv6 or mapped IPv4, and a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: [u8; 16],
    pub port: u16,
}

impl Endpoint {
    #[inline(always)]
    pub fn v4(address: [u8; 4], port: u16) -> Self {
        let [a, b, c, d] = address;
        Self { address: [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, a, b, c, d], port }
    }

    /// Whether the address is `0.0.0.0` or `::`.
    #[inline(always)]
    pub fn is_unspecified(&self) -> bool {
        matches!(u128::from_be_bytes(self.address), 0 | MAPPED_V4)
    }

    /// Where a packet for this endpoint really goes: the kernel takes `0.0.0.0` and `::` for loopback.
    #[inline(always)]
    pub fn as_destination(self) -> Self {
        match u128::from_be_bytes(self.address) {
            0 => Self { address: 1u128.to_be_bytes(), ..self },
            MAPPED_V4 => Self::v4([127, 0, 0, 1], self.port),
            _ => self,
        }
    }

    /// The bytes that rules match and the table walks.
    #[inline(always)]
    pub fn key(&self) -> [u8; KEY_LEN] {
        let mut key = [0; KEY_LEN];
        let port = self.port.to_be_bytes();
        for (pair, byte) in key.chunks_exact_mut(2).zip(self.address.iter().chain(&port)) {
            pair[0] = hex_digit(byte >> 4);
            pair[1] = hex_digit(byte & 0xf);
        }
        key
    }
}

/// Branch-free, which keeps the verifier's work linear.
#[inline(always)]
pub const fn hex_digit(nibble: u8) -> u8 {
    b'0' + nibble + ((nibble + 6) >> 4) * (b'a' - b'0' - 10)
}

impl From<SocketAddr> for Endpoint {
    fn from(socket: SocketAddr) -> Self {
        match socket.ip() {
            IpAddr::V4(address) => Self::v4(address.octets(), socket.port()),
            IpAddr::V6(address) => Self { address: address.octets(), port: socket.port() },
        }
    }
}

impl From<Endpoint> for SocketAddr {
    fn from(endpoint: Endpoint) -> Self {
        Self::new(IpAddr::from(endpoint.address).to_canonical(), endpoint.port)
    }
}
