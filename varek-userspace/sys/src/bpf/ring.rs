//! The reading end of a BPF ring buffer.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use nix::sys::mman::ProtFlags;
use nix::unistd::{SysconfVar, sysconf};

use super::Map;
use super::mapping::Mapping;

const HEADER: usize = 8;
const BUSY: u32 = 1 << 31;
const DISCARDED: u32 = 1 << 30;

pub struct Ring {
    gauge: Gauge,
    position: u64,
}

/// Tells any thread how full a ring is. It becomes readable when a program wakes the reader.
#[derive(Clone)]
pub struct Gauge(Arc<Shared>);

struct Shared {
    map: Map,
    /// One page, which starts with the reader's position.
    consumer: Mapping,
    /// A page that starts with the writers' position, then the data twice over, so that no record wraps.
    producer: Mapping,
    page: usize,
}

impl Gauge {
    /// The share of the ring that is written or reserved, and not yet read.
    pub fn fill(&self) -> f64 {
        let read = position_in(&self.0.consumer).load(Ordering::Acquire);
        let written = position_in(&self.0.producer).load(Ordering::Acquire);
        written.wrapping_sub(read) as f64 / self.0.map.entries() as f64
    }
}

impl Ring {
    /// There must be no other reader.
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        let map = Map::new(fd)?;
        let page = sysconf(SysconfVar::PAGE_SIZE)?.ok_or(io::ErrorKind::Unsupported)? as usize;
        let consumer = Mapping::new(&map, 0, page, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
        let producer = Mapping::new(&map, page, page + 2 * map.entries(), ProtFlags::PROT_READ)?;
        let position = position_in(&consumer).load(Ordering::Relaxed);
        Ok(Self { gauge: Gauge(Arc::new(Shared { map, consumer, producer, page })), position })
    }

    pub fn gauge(&self) -> Gauge {
        self.gauge.clone()
    }

    /// How many bytes have been read, and how many written or reserved.
    pub fn positions(&self) -> (u64, u64) {
        (self.position, position_in(&self.gauge.0.producer).load(Ordering::Acquire))
    }

    /// Passes up to `limit` finished records to `take`, in order. Returns how many it moved past.
    pub fn read(&mut self, limit: usize, mut take: impl FnMut(&[u8])) -> usize {
        let Shared { map, consumer, producer, page } = &*self.gauge.0;
        let (size, (_, written)) = (map.entries(), self.positions());
        let mut count = 0;
        while count < limit && self.position < written {
            let header = producer.start().wrapping_add(page + (self.position as usize & (size - 1)));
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
        position_in(consumer).store(self.position, Ordering::Release);
        count
    }
}

fn position_in(mapping: &Mapping) -> &AtomicU64 {
    // SAFETY: both mappings are page-aligned and start with a position that the kernel accesses atomically.
    unsafe { AtomicU64::from_ptr(mapping.start().cast()) }
}

impl AsFd for Gauge {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.map.as_fd()
    }
}
