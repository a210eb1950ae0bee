//! A BPF ring buffer that carries nothing but wake-ups.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::mman::ProtFlags;
use nix::unistd::{SysconfVar, sysconf};

use super::Map;
use super::mapping::Mapping;

/// Readable from when a program writes to it until it is silenced.
pub struct Bell {
    map: Map,
    /// Each is one page, which starts with a position.
    consumer: Mapping,
    producer: Mapping,
}

impl Bell {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        let map = Map::new(fd)?;
        let page = sysconf(SysconfVar::PAGE_SIZE)?.ok_or(io::ErrorKind::Unsupported)? as usize;
        let consumer = Mapping::new(&map, 0, page, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
        Ok(Self { producer: Mapping::new(&map, page, page, ProtFlags::PROT_READ)?, consumer, map })
    }

    pub fn silence(&self) {
        position_in(&self.consumer)
            .store(position_in(&self.producer).load(Ordering::Relaxed), Ordering::SeqCst);
    }
}

fn position_in(mapping: &Mapping) -> &AtomicU64 {
    // SAFETY: both mappings are page-aligned and start with a position that the kernel accesses atomically.
    unsafe { AtomicU64::from_ptr(mapping.start().cast()) }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}
