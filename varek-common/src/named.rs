//! A run's named addresses: a longest-prefix map that its warden writes and the network hooks read.
//!
//! Each subject's entries form a book. An address that a name holds has one entry there that refuses it, and longer
//! ones that allow blocks of ports. Any other address is left to the table. Book 0 says which book a ticket reads.

use bytemuck::{Pod, Zeroable};

use crate::address::Endpoint;
use crate::run::Ticket;

/// The most entries in one run's map. It takes memory only for those that it has.
pub const MAX_ENTRIES: usize = 1 << 16;

const BOOK_BITS: u32 = u32::BITS;

#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Key {
    /// How much of the rest counts.
    bits: u32,
    book: u32,
    address: [u64; 2],
    /// In its first two bytes, most significant first.
    port: u64,
}

impl Key {
    /// The ports of an address that share their first `port_bits` with the endpoint's.
    #[inline(always)]
    pub fn ports(book: u32, Endpoint { address, port }: Endpoint, port_bits: u32) -> Self {
        let address = u128::from_le_bytes(address);
        Self {
            bits: BOOK_BITS + u128::BITS + port_bits,
            book,
            address: [address as u64, (address >> 64) as u64],
            port: port.swap_bytes().into(),
        }
    }

    /// Its value is the number of a book.
    #[inline(always)]
    pub const fn ticket(ticket: Ticket) -> Self {
        Self { bits: BOOK_BITS + u64::BITS, book: 0, address: [ticket.serial(), 0], port: 0 }
    }

    /// Its value is the book of each ticket that has no entry of its own.
    pub const OTHER_TICKETS: Self = Self { bits: BOOK_BITS, book: 0, address: [0; 2], port: 0 };
}

/// The value of an entry for ports.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Entry(pub u32);

impl Entry {
    /// Stands for an address that has no entry.
    pub const UNNAMED: Self = Self(0);

    pub const fn new(naming: u32, allows: bool) -> Self {
        Self(naming << 1 | allows as u32)
    }

    /// The warden's number, from 1, for the names that held the address. The hook puts it in its record.
    #[inline(always)]
    pub const fn naming(self) -> u32 {
        self.0 >> 1
    }

    #[inline(always)]
    pub const fn allows(self) -> bool {
        self.0 & 1 != 0
    }
}
