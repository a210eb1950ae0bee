//! The reading end of a BPF ring buffer.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use nix::sys::mman::ProtFlags;
use nix::unistd::{SysconfVar, sysconf};

use super::Map;
use super::mapping::Mapping;

const HEADER: usize = 8;
const BUSY: u32 = 1 << 31;
const DISCARDED: u32 = 1 << 30;

pub struct Ring {
    map: Map,
    /// One page, which starts with the reader's position.
    consumer: Mapping,
    /// A page that starts with the writers' position, then the data twice over, so that no record wraps.
    producer: Mapping,
    page: usize,
    position: u64,
}

impl Ring {
    /// There must be no other reader.
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        let map = Map::new(fd)?;
        let page = sysconf(SysconfVar::PAGE_SIZE)?.ok_or(io::ErrorKind::Unsupported)? as usize;
        let consumer = Mapping::new(&map, 0, page, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
        let producer = Mapping::new(&map, page, page + 2 * map.entries(), ProtFlags::PROT_READ)?;
        let position = position_in(&consumer).load(Ordering::Relaxed);
        Ok(Self { map, consumer, producer, page, position })
    }

    /// How many bytes are written or reserved, and not yet read.
    pub fn backlog(&self) -> usize {
        position_in(&self.producer).load(Ordering::Acquire).wrapping_sub(self.position) as usize
    }

    /// Passes up to `limit` finished records to `take`, in order. Returns how many it moved past.
    pub fn read(&mut self, limit: usize, mut take: impl FnMut(&[u8])) -> usize {
        let size = self.map.entries();
        let mut count = 0;
        while count < limit && self.backlog() > 0 {
            let header = self.producer.start().wrapping_add(self.page + self.position as usize % size);
            // SAFETY: a record starts here, 8-aligned and inside the mapping; the kernel writes its length atomically.
            let word = unsafe { AtomicU32::from_ptr(header.cast()) }.load(Ordering::Acquire);
            let len = (word & !(BUSY | DISCARDED)) as usize;
            if word & BUSY != 0 || HEADER + len > size {
                break;
            }
            if word & DISCARDED == 0 {
                // SAFETY: the record ends inside the second copy, and is left alone until our position passes it.
                take(unsafe { std::slice::from_raw_parts(header.add(HEADER), len) });
            }
            self.position += (HEADER + len).next_multiple_of(8) as u64;
            count += 1;
        }
        position_in(&self.consumer).store(self.position, Ordering::Release);
        count
    }
}

fn position_in(mapping: &Mapping) -> &AtomicU64 {
    // SAFETY: both mappings are page-aligned and start with a position that the kernel accesses atomically.
    unsafe { AtomicU64::from_ptr(mapping.start().cast()) }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}
