//! Memory shared with the kernel's programs.

use std::ffi::c_void;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

use super::Map;

pub(super) struct Mapping {
    start: NonNull<c_void>,
    len: usize,
}

// SAFETY: a mapping is only an address range; its users reach it through atomics, or read what no one is writing.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(map: &Map, offset: usize, len: usize, protection: ProtFlags) -> io::Result<Self> {
        let length = NonZeroUsize::new(len).ok_or(io::ErrorKind::InvalidInput)?;
        // SAFETY: the kernel picks the address, so no memory of ours is replaced.
        let start = unsafe { mmap(None, length, protection, MapFlags::MAP_SHARED, map, offset as i64) }?;
        Ok(Self { start, len })
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr().cast()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's, and every reference into it borrows `self`.
        let _ = unsafe { munmap(self.start, self.len) };
    }
}

/// The values of an array made with `BPF_F_MMAPABLE`, as words that can be changed under running programs.
pub struct SharedWords(Mapping);

impl SharedWords {
    pub fn new(array: &Map) -> io::Result<Self> {
        let len = array.entries() * array.value_size();
        Mapping::new(array, 0, len, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE).map(Self)
    }
}

impl Deref for SharedWords {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, writable and this long, and atomics may change under a reference.
        unsafe { std::slice::from_raw_parts(self.0.start().cast(), self.0.len / size_of::<u64>()) }
    }
}
