//! The `bpf` system call's map commands.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bytemuck::{Pod, bytes_of};

const MAP_CREATE: u32 = 0;
const MAP_LOOKUP_ELEM: u32 = 1;
const MAP_UPDATE_ELEM: u32 = 2;
const MAP_DELETE_ELEM: u32 = 3;
const MAP_GET_NEXT_KEY: u32 = 4;
const OBJ_PIN: u32 = 6;
const OBJ_GET: u32 = 7;
const MAP_GET_FD_BY_ID: u32 = 14;
const OBJ_GET_INFO_BY_FD: u32 = 15;
const MAP_FREEZE: u32 = 22;

#[derive(Clone, Copy)]
pub enum MapKind<'a> {
    /// An array whose values are maps like this one.
    OfMaps {
        like: &'a Map,
        entries: usize,
    },
    Array {
        value_size: usize,
        entries: usize,
    },
    /// One value, which can be mapped into memory.
    Shared {
        bytes: usize,
    },
    /// An array that programs cannot write, and that fits a map of maps whatever its length.
    ReadOnlyArray {
        value_size: usize,
        entries: usize,
    },
    Ring {
        bytes: usize,
    },
    /// Finds the longest prefix. A key starts with its length in bits, as a `u32`.
    Trie {
        key_size: usize,
        value_size: usize,
        entries: usize,
    },
}

/// A map whose key and value sizes are known, so that every access can be checked against them.
/// Per-CPU maps, whose values are larger than they say, are refused.
pub struct Map {
    fd: OwnedFd,
    id: u32,
    key_size: usize,
    value_size: usize,
    entries: usize,
}

/// # Safety
/// Every address in `attributes` must be valid for what `command` does with it.
unsafe fn bpf<T>(command: u32, attributes: &mut T) -> io::Result<RawFd> {
    // SAFETY: the kernel touches at most the given size of `attributes`; the caller vouches for the addresses in it.
    match unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(attributes), size_of::<T>()) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as RawFd),
    }
}

impl Map {
    pub fn create(kind: MapKind) -> io::Result<Self> {
        const ARRAY: usize = 2;
        const LPM_TRIE: usize = 11;
        const ARRAY_OF_MAPS: usize = 12;
        const RINGBUF: usize = 27;
        const NO_PREALLOC: usize = 1;
        const MMAPABLE: usize = 1 << 10;
        const RDONLY_PROG_INNER_MAP: usize = 1 << 7 | 1 << 12;
        let attributes = match kind {
            MapKind::Array { value_size, entries } => [ARRAY, 4, value_size, entries, 0, 0],
            MapKind::ReadOnlyArray { value_size, entries } => {
                [ARRAY, 4, value_size, entries, RDONLY_PROG_INNER_MAP, 0]
            }
            MapKind::Shared { bytes } => [ARRAY, 4, bytes, 1, MMAPABLE, 0],
            MapKind::Ring { bytes } => [RINGBUF, 0, 0, bytes, 0, 0],
            MapKind::Trie { key_size, value_size, entries } => {
                [LPM_TRIE, key_size, value_size, entries, NO_PREALLOC, 0]
            }
            MapKind::OfMaps { like, entries } => {
                [ARRAY_OF_MAPS, 4, 4, entries, 0, like.fd.as_raw_fd() as usize]
            }
        };
        // SAFETY: the attributes hold no address, and the result is a new descriptor that nothing else owns.
        Self::new(unsafe {
            OwnedFd::from_raw_fd(bpf(MAP_CREATE, &mut attributes.map(|field| field as u32))?)
        })
    }

    pub fn open_pinned(path: &Path) -> io::Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the path outlives the call, and the result is a new descriptor that nothing else owns.
        Self::new(unsafe { OwnedFd::from_raw_fd(bpf(OBJ_GET, &mut [path.as_ptr() as u64, 0])?) })
    }

    pub fn pin(&self, path: &Path) -> io::Result<()> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the path outlives the call.
        unsafe { bpf(OBJ_PIN, &mut [path.as_ptr() as u64, self.fd.as_raw_fd() as u64]) }.map(drop)
    }

    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        const PER_CPU: [u32; 4] = [5, 6, 10, 21];
        #[repr(C)]
        struct Request {
            fd: RawFd,
            len: u32,
            info: *mut [u32; 5],
        }
        let mut info = [0; 5];
        let mut request = Request { fd: fd.as_raw_fd(), len: size_of_val(&info) as u32, info: &raw mut info };
        // SAFETY: `info` has the length given, and outlives the call.
        unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut request) }?;
        let [kind, id, key_size, value_size, entries] = info;
        if PER_CPU.contains(&kind) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(Self {
            fd,
            id,
            key_size: key_size as usize,
            value_size: value_size as usize,
            entries: entries as usize,
        })
    }

    pub fn id(&self) -> u32 {
        self.id
    }

    /// Whether anything still holds the map with this id.
    pub fn exists(id: u32) -> bool {
        // SAFETY: the attributes hold no address, and the result is a new descriptor that nothing else owns.
        let opened = unsafe { bpf(MAP_GET_FD_BY_ID, &mut [id, 0, 0]).map(|fd| OwnedFd::from_raw_fd(fd)) };
        !opened.is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    pub fn entries(&self) -> usize {
        self.entries
    }

    pub fn value_size(&self) -> usize {
        self.value_size
    }

    /// Returns whether the key was there.
    pub fn read(&self, key: &impl Pod, value: &mut [u8]) -> io::Result<bool> {
        self.check_value(value)?;
        // SAFETY: `value` has the map's value size, and is ours to write.
        unsafe { self.on_element(MAP_LOOKUP_ELEM, key, value.as_mut_ptr()) }
    }

    /// In a map of maps, this returns only after an RCU grace period.
    pub fn write(&self, key: &impl Pod, value: &[u8]) -> io::Result<()> {
        self.check_value(value)?;
        // SAFETY: `value` has the map's value size, and this command only reads it.
        let found = unsafe { self.on_element(MAP_UPDATE_ELEM, key, value.as_ptr().cast_mut()) }?;
        if found { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
    }

    /// Returns whether the key was there.
    pub fn remove(&self, key: &impl Pod) -> io::Result<bool> {
        // SAFETY: this command takes no value.
        unsafe { self.on_element(MAP_DELETE_ELEM, key, std::ptr::null_mut()) }
    }

    /// Nothing may be removed meanwhile, or keys can come twice.
    pub fn keys<K: Pod>(&self) -> io::Result<Vec<K>> {
        if size_of::<K>() != self.key_size {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let mut keys: Vec<K> = Vec::new();
        loop {
            let mut next = K::zeroed();
            let last = keys.last().map_or(std::ptr::null(), std::ptr::from_ref);
            let mut attributes = [self.fd.as_raw_fd() as u64, last as u64, &raw mut next as u64];
            // SAFETY: both keys have the map's key size and outlive the call; a null one asks for the first.
            match unsafe { bpf(MAP_GET_NEXT_KEY, &mut attributes) } {
                Ok(_) => keys.push(next),
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(keys),
                Err(error) => return Err(error),
            }
        }
    }

    /// Forbids every later write from userspace.
    pub fn freeze(&self) -> io::Result<()> {
        // SAFETY: the attributes hold no address.
        unsafe { bpf(MAP_FREEZE, &mut self.fd.as_raw_fd()) }.map(drop)
    }

    fn check_value(&self, value: &[u8]) -> io::Result<()> {
        if value.len() == self.value_size { Ok(()) } else { Err(io::ErrorKind::InvalidInput.into()) }
    }

    /// # Safety
    /// `value` must be valid for what `command` does with one value of this map.
    unsafe fn on_element(&self, command: u32, key: &impl Pod, value: *mut u8) -> io::Result<bool> {
        let key = bytes_of(key);
        if key.len() != self.key_size {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let mut attributes = [self.fd.as_raw_fd() as u64, key.as_ptr() as u64, value as u64, 0];
        // SAFETY: the key has the map's key size, and the caller vouches for the value.
        match unsafe { bpf(command, &mut attributes) } {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        }
    }
}

impl From<Map> for OwnedFd {
    fn from(map: Map) -> Self {
        map.fd
    }
}

impl AsFd for Map {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
