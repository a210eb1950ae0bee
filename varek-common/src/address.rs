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
    pub fn key(&self) -> [u8; KEY_LEN] {
        let words = self.key_words().map(u64::to_le_bytes);
        core::array::from_fn(|index| words[index / 8][index % 8])
    }

    /// The key as little-endian words, eight digits at a time, since a hook pays for every instruction.
    #[inline(always)]
    pub fn key_words(&self) -> [u64; 5] {
        let address = u128::from_le_bytes(self.address);
        let part = |index: u32| hex_digits((address >> (32 * index)) as u32);
        [part(0), part(1), part(2), part(3), hex_digits(self.port.swap_bytes().into())]
    }
}

/// The digits of four bytes, both in little-endian order.
#[inline(always)]
const fn hex_digits(bytes: u32) -> u64 {
    const EACH: u64 = 0x0101_0101_0101_0101;
    const LOW_NIBBLES: u64 = 0x000f_000f_000f_000f;
    let pairs = (bytes as u64 | (bytes as u64) << 16) & 0x0000_ffff_0000_ffff;
    let spread = (pairs | pairs << 8) & 0x00ff_00ff_00ff_00ff;
    let nibbles = (spread >> 4 & LOW_NIBBLES) | (spread & LOW_NIBBLES) << 8;
    let is_letter = (nibbles + 6 * EACH) >> 4 & EACH;
    nibbles + b'0' as u64 * EACH + is_letter * (b'a' - b'0' - 10) as u64
}

pub const fn hex_digit(nibble: u8) -> u8 {
    (hex_digits(nibble as u32) >> 8) as u8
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_the_address_and_then_the_port_in_hex() {
        let key = |text: &str| Endpoint::from(text.parse::<SocketAddr>().unwrap()).key();
        assert_eq!(&key("10.9.171.255:443"), b"00000000000000000000ffff0a09abff01bb");
        assert_eq!(
            &key("[123:4567:89ab:cdef:fedc:ba98:7654:3210]:65534"),
            b"0123456789abcdeffedcba9876543210fffe"
        );
    }
}
