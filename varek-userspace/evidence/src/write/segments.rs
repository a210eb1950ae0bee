//! A stream's files: creation, rotation, and compression of closed segments.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};

use flate2::{Compression, write::GzEncoder};
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, open, openat, renameat};
use nix::sys::stat::Mode;
use nix::sys::statvfs::fstatvfs;
use nix::unistd::{UnlinkatFlags, linkat, unlinkat};

use crate::error::{Doing, Error};
use crate::files::{COMPRESSED, is_locked, segment_path, with_suffix};

/// A run that has filled a segment stops when the disk has room for fewer than this many more.
const RESERVED_SEGMENTS: u64 = 4;

pub struct Segments {
    pub path: PathBuf,
    /// The open segment's number, from 1, and its length.
    pub number: u32,
    pub length: u64,
    name: PathBuf,
    folder: Arc<Folder>,
    file: File,
    compressing: Option<JoinHandle<()>>,
}

/// Held open, so that nothing renamed or planted during the run can redirect a later segment.
struct Folder {
    handle: OwnedFd,
    closed_bytes: AtomicU64,
}

impl Segments {
    pub fn create(path: PathBuf) -> Result<Self, Error> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name().map(PathBuf::from)) else {
            return Err(Error::file(&path, "cannot hold a stream; name a file"));
        };
        if name.as_os_str().as_encoded_bytes().ends_with(COMPRESSED.as_bytes()) {
            return Err(Error::file(&path, "would be taken for a compressed file; choose another name"));
        }
        let handle = open(parent, OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty());
        let folder = Folder { handle: handle.doing("open the folder", parent)?, closed_bytes: 0.into() };
        let file = match folder.create(&name) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                folder.remove_old_stream(&name, &path)?;
                folder.create(&name)
            }
            created => created,
        };
        let file = file.doing("create the stream", &path)?;
        Ok(Self { path, number: 1, length: 0, name, folder: Arc::new(folder), file, compressing: None })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.length += bytes.len() as u64;
        self.file.write_all(bytes).doing("write the stream", &self.path)
    }

    /// A closed segment counts in full until it is compressed.
    pub fn bytes_on_disk(&self) -> u64 {
        self.folder.closed_bytes.load(Ordering::Relaxed) + self.length
    }

    pub fn wait_for_compression(&mut self) {
        self.compressing.take().map(JoinHandle::join);
    }

    /// Marks the run as ended.
    pub fn close(&mut self) {
        self.wait_for_compression();
        // Closing is not enough while a forked child still has the descriptor.
        let _ = self.file.unlock();
    }

    /// At every instant the stream's name leads to a locked file, and no record is without a name.
    pub fn rotate(&mut self) -> Result<(), Error> {
        let disk = fstatvfs(&self.file).doing("measure the disk of", &self.path)?;
        let free = disk.blocks_available().saturating_mul(disk.fragment_size());
        if disk.blocks() != 0 && free < RESERVED_SEGMENTS * self.length {
            return Err(Error::DiskFull(self.path.clone()));
        }
        let (closed, next) = (segment_path(&self.name, self.number), with_suffix(&self.name, ".next"));
        let handle = &self.folder.handle;
        let _ = self.folder.remove(&next);
        let file = self.folder.create(&next).doing("start a segment of", &self.path)?;
        linkat(handle, &self.name, handle, &closed, AtFlags::empty())
            .and_then(|()| renameat(handle, &next, handle, &self.name))
            .doing("close a segment of", &self.path)?;
        self.folder.closed_bytes.fetch_add(self.length, Ordering::Relaxed);
        (self.file, self.length) = (file, 0);
        self.number += 1;

        let (folder, earlier) = (self.folder.clone(), self.compressing.take());
        let compress = move || {
            earlier.map(JoinHandle::join);
            folder.compress(&closed);
        };
        // With no thread to be had, the segment stays as it is: still valid, and counted against the quota.
        self.compressing = thread::Builder::new().name("compress".into()).spawn(compress).ok();
        Ok(())
    }
}

impl Drop for Segments {
    fn drop(&mut self) {
        self.close();
    }
}

impl Folder {
    /// `O_EXCL` follows no link and reuses no file that someone else has open.
    fn create(&self, name: &Path) -> io::Result<File> {
        let file = self.open(name, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?;
        file.lock()?;
        Ok(file)
    }

    fn open(&self, name: &Path, flags: OFlag) -> nix::Result<File> {
        let flags = flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        openat(&self.handle, name, flags, Mode::S_IRUSR | Mode::S_IWUSR).map(File::from)
    }

    fn remove(&self, name: &Path) -> nix::Result<()> {
        unlinkat(&self.handle, name, UnlinkatFlags::NoRemoveDir)
    }

    /// Only an empty file or an ended run's stream is replaced.
    fn remove_old_stream(&self, name: &Path, path: &Path) -> Result<(), Error> {
        let found =
            self.open(name, OFlag::O_PATH).doing("examine", path)?.metadata().doing("examine", path)?;
        if found.is_symlink() {
            return Err(Error::file(path, "is a symbolic link, and a stream is never written through one"));
        } else if !found.is_file() {
            return Err(Error::file(path, "is not a regular file; choose another name for the stream"));
        }
        let file = self.open(name, OFlag::O_RDONLY | OFlag::O_NONBLOCK).doing("open", path)?;
        if is_locked(&file) {
            return Err(Error::file(path, "is the stream of a live run; choose another name"));
        }
        let (opening, mut start) = (b"{\"event\":\"", Vec::new());
        file.take(opening.len() as u64).read_to_end(&mut start).doing("read", path)?;
        if !opening.starts_with(&start) {
            return Err(Error::file(path, "exists and is not a stream; remove it or choose another name"));
        }
        for closed in (1..).map(|number| segment_path(name, number)) {
            match (self.remove(&closed), self.remove(&with_suffix(&closed, COMPRESSED))) {
                (Err(Errno::ENOENT), Err(Errno::ENOENT)) => break,
                (Ok(()) | Err(Errno::ENOENT), Ok(()) | Err(Errno::ENOENT)) => {}
                _ => return Err(Error::file(path, "has old segments that cannot be removed")),
            }
        }
        self.remove(name).doing("replace", path)
    }

    /// A failure leaves the plain segment in place.
    fn compress(&self, closed: &Path) {
        let (draft, done) = (with_suffix(closed, ".part"), with_suffix(closed, COMPRESSED));
        let _ = self.remove(&draft);
        let attempt = || -> io::Result<()> {
            let mut packer = GzEncoder::new(self.create(&draft)?, Compression::fast());
            let plain = self.open(closed, OFlag::O_RDONLY)?;
            let before = io::copy(&mut io::BufReader::with_capacity(1 << 17, plain), &mut packer)?;
            let packed = packer.finish()?;
            packed.sync_data()?;
            let after = packed.metadata()?.len();
            renameat(&self.handle, &draft, &self.handle, &done)?;
            self.remove(closed)?;
            self.closed_bytes.fetch_add(after.wrapping_sub(before), Ordering::Relaxed);
            Ok(())
        };
        if attempt().is_err() {
            let _ = self.remove(&draft);
        }
    }
}
