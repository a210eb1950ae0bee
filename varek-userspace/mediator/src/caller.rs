//! The thread that made a call: its memory, descriptors and state.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use varek_common::MAX_PATH;
use varek_sys::mediate::task;
use varek_sys::process::{Fields, pidfd_getfd, pidfd_open};

/// No page is smaller, so a read that stays within such a block succeeds or fails whole.
const BLOCK: u64 = 4096;
/// Most paths fit in one read of this size.
const FIRST_READ: usize = 256;
const CACHED_HANDLES: usize = 8;

thread_local! {
    static HANDLES: RefCell<VecDeque<Handle>> = const { RefCell::new(VecDeque::new()) };
}

#[derive(Clone, Copy)]
pub struct Caller<'a> {
    /// The host's `/proc`.
    pub proc: BorrowedFd<'a>,
    pub tid: u32,
}

impl Caller<'_> {
    pub fn read_into(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        whole(process_vm_readv(self.pid(), &mut [IoSliceMut::new(bytes)], &remote), remote[0].len)
    }

    /// The caller bounds `length`.
    pub fn read(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.read_into(address, &mut bytes).map(|()| bytes)
    }

    /// A structure of `N` pointers, sizes or times.
    pub fn read_words<const N: usize>(&self, address: u64) -> Result<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.read_into(address, words.as_flattened_mut())?;
        Ok(words.map(u64::from_ne_bytes))
    }

    /// The bytes before a NUL, or `too_long` if there are more than `limit`.
    pub fn read_string(&self, address: u64, limit: usize, too_long: Errno) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        while text.len() <= limit {
            let start = text.len();
            let at = address.checked_add(start as u64).ok_or(Errno::EFAULT)?;
            let length =
                ((BLOCK - at % BLOCK) as usize).min(FIRST_READ.max(start * 4)).min(limit + 1 - start);
            text.resize(start + length, 0);
            self.read_into(at, &mut text[start..])?;
            if let Some(end) = text[start..].iter().position(|&byte| byte == 0) {
                text.truncate(start + end);
                return Ok(text);
            }
        }
        Err(too_long)
    }

    pub fn read_path(&self, address: u64) -> Result<Vec<u8>> {
        self.read_string(address, MAX_PATH, Errno::ENAMETOOLONG)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        whole(process_vm_writev(self.pid(), &[IoSlice::new(bytes)], &remote), bytes.len())
    }

    /// The very open file that the caller holds as `fd`.
    pub fn take(&self, fd: RawFd) -> Result<OwnedFd> {
        HANDLES.with_borrow_mut(|handles| {
            if let Some(index) = handles.iter().position(|handle| handle.tid == self.tid) {
                match handles[index].take(fd) {
                    // An earlier thread had this id.
                    Err(Errno::ESRCH) => handles.remove(index),
                    result => return result,
                };
            }
            handles.truncate(CACHED_HANDLES - 1);
            handles.push_front(Handle::open(self)?);
            handles[0].take(fd)
        })
    }

    /// The object behind the caller's `fd`, or its working folder for `AT_FDCWD`.
    pub fn locate(&self, fd: RawFd) -> Result<OwnedFd> {
        if fd == libc::AT_FDCWD {
            return self.open("cwd", OFlag::O_PATH);
        }
        // Before 6.9 descriptors are taken through the process's leader, which may have exited.
        self.take(fd).or_else(|errno| self.open(&format!("fd/{fd}"), OFlag::O_PATH).or(Err(errno)))
    }

    /// Opens an entry of the caller's folder in `/proc`.
    pub fn open(&self, entry: &str, flags: OFlag) -> Result<OwnedFd> {
        openat(self.proc, format!("{}/{entry}", self.tid).as_str(), flags | OFlag::O_CLOEXEC, Mode::empty())
    }

    pub fn contents(&self, entry: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(BLOCK as usize);
        // Through `take`, the library does not ask for a size that `/proc` does not know.
        File::from(self.open(entry, OFlag::O_RDONLY)?)
            .take(u64::MAX)
            .read_to_end(&mut bytes)
            .or(Err(Errno::EIO))?;
        Ok(bytes)
    }

    pub fn status(&self) -> Result<Fields> {
        self.contents("status").map(Fields)
    }

    pub fn closes_on_exec(&self, fd: RawFd) -> Result<bool> {
        let flags = Fields(self.contents(&format!("fdinfo/{fd}"))?).number("flags", 8)?;
        Ok(flags & libc::O_CLOEXEC as u64 != 0)
    }

    /// Gives the present thread the caller's umask, which the kernel then weighs against default ACLs.
    pub fn lend_umask(&self) -> Result<()> {
        nix::sys::stat::umask(Mode::from_bits_truncate(self.status()?.number("Umask", 8)? as u32));
        Ok(())
    }

    /// Sends a signal that the kernel would have raised in the caller had it made the call itself.
    pub fn raise(&self, signal: i32) -> Result<()> {
        task::signal_thread(self.process()?, self.tid, signal)
    }

    fn process(&self) -> Result<u32> {
        Ok(self.status()?.number("Tgid", 10)? as u32)
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.tid.cast_signed())
    }
}

fn whole(copied: Result<usize>, wanted: usize) -> Result<()> {
    match copied? {
        length if length == wanted => Ok(()),
        _ => Err(Errno::EFAULT),
    }
}

/// A pidfd through which a thread's descriptors are taken.
struct Handle {
    tid: u32,
    pidfd: OwnedFd,
    /// Set if the pidfd is that of the thread's leader, and so outlives the thread.
    leader: Option<u32>,
}

impl Handle {
    fn open(caller: &Caller) -> Result<Self> {
        let tid = caller.tid;
        if let Ok(pidfd) = task::open_thread(tid).or_else(|_| pidfd_open(caller.pid())) {
            return Ok(Self { tid, pidfd, leader: None });
        }
        let leader = caller.process()?;
        Ok(Self { tid, pidfd: pidfd_open(Pid::from_raw(leader.cast_signed()))?, leader: Some(leader) })
    }

    fn take(&self, fd: RawFd) -> Result<OwnedFd> {
        if let Some(leader) = self.leader {
            task::signal_thread(leader, self.tid, 0)?;
        }
        pidfd_getfd(self.pidfd.as_fd(), fd)
    }
}
