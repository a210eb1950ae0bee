//! File calls made for another process. Results stay in the kernel's own layout, ready to be copied to it.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;

pub const STAT_SIZE: usize = size_of::<libc::stat>();
pub const STATX_SIZE: usize = 256;
pub const STATFS_SIZE: usize = size_of::<libc::statfs>();

/// What tells one inode from every other, even from an earlier one with its number where births are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Inode {
    pub device: (u32, u32),
    pub number: u64,
    birth: (i64, u32),
}

/// The part of an object's metadata on which decisions depend.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    pub inode: Inode,
    pub mount: u64,
    pub mode: u32,
    pub links: u32,
    pub owner: u32,
    pub size: u64,
    /// For a device file, the device's major and minor numbers.
    pub special: (u32, u32),
}

impl Status {
    /// Of `name` in `folder` without following a link, or of `folder` itself if `name` is empty.
    pub fn at(folder: BorrowedFd, name: &CStr) -> nix::Result<Self> {
        let mask =
            libc::STATX_TYPE | libc::STATX_MODE | libc::STATX_NLINK | libc::STATX_UID | libc::STATX_SIZE;
        let mask = mask | libc::STATX_INO | libc::STATX_BTIME | libc::STATX_MNT_ID;
        let bytes = statx_at(folder, name, libc::AT_SYMLINK_NOFOLLOW | libc::AT_NO_AUTOMOUNT, mask)?;
        // SAFETY: `statx` holds only integers, so any bytes of its size are one.
        let status: libc::statx = unsafe { std::mem::transmute(bytes) };
        Ok(Self {
            inode: Inode {
                device: (status.stx_dev_major, status.stx_dev_minor),
                number: status.stx_ino,
                birth: (status.stx_btime.tv_sec, status.stx_btime.tv_nsec),
            },
            mount: status.stx_mnt_id,
            mode: status.stx_mode.into(),
            links: status.stx_nlink,
            owner: status.stx_uid,
            size: status.stx_size,
            special: (status.stx_rdev_major, status.stx_rdev_minor),
        })
    }

    pub fn of(file: BorrowedFd) -> nix::Result<Self> {
        Self::at(file, c"")
    }

    /// Whether the type is `kind`, one of the `S_IF` constants.
    pub fn is(&self, kind: libc::mode_t) -> bool {
        self.mode & libc::S_IFMT == kind
    }
}

pub fn statx(file: BorrowedFd, flags: i32, mask: u32) -> nix::Result<[u8; STATX_SIZE]> {
    statx_at(file, c"", flags, mask)
}

fn statx_at(folder: BorrowedFd, name: &CStr, flags: i32, mask: u32) -> nix::Result<[u8; STATX_SIZE]> {
    let (mut bytes, flags) = ([0; STATX_SIZE], flags | libc::AT_EMPTY_PATH);
    // SAFETY: `name` ends in NUL, and the kernel writes one `statx`, whose size is fixed at 256 bytes.
    let result = unsafe {
        libc::syscall(libc::SYS_statx, folder.as_raw_fd(), name.as_ptr(), flags, mask, bytes.as_mut_ptr())
    };
    Errno::result(result).map(|_| bytes)
}

pub fn stat(file: BorrowedFd) -> nix::Result<[u8; STAT_SIZE]> {
    let mut bytes = [0; STAT_SIZE];
    // SAFETY: the kernel writes one `stat`, which on 64-bit Linux is the C library's.
    Errno::result(unsafe { libc::syscall(libc::SYS_fstat, file.as_raw_fd(), bytes.as_mut_ptr()) })
        .map(|_| bytes)
}

pub fn statfs(file: BorrowedFd) -> nix::Result<[u8; STATFS_SIZE]> {
    let mut bytes = [0; STATFS_SIZE];
    // SAFETY: the kernel writes one `statfs`, which on 64-bit Linux is the C library's.
    Errno::result(unsafe { libc::syscall(libc::SYS_fstatfs, file.as_raw_fd(), bytes.as_mut_ptr()) })
        .map(|_| bytes)
}

/// Whether an open folder has the attribute that makes ext4, F2FS or tmpfs ignore the case of its names.
pub fn has_casefold_attribute(folder: BorrowedFd) -> bool {
    const FS_CASEFOLD_FL: libc::c_long = 0x4000_0000;
    let mut attributes: libc::c_long = 0;
    // SAFETY: this request writes at most one `long`.
    let result = unsafe { libc::ioctl(folder.as_raw_fd(), libc::FS_IOC_GETFLAGS, &mut attributes) };
    result == 0 && attributes & FS_CASEFOLD_FL != 0
}

/// Checks `mode` against the calling thread's file-system ids.
pub fn access(file: BorrowedFd, mode: i32) -> nix::Result<()> {
    let flags = libc::AT_EMPTY_PATH | libc::AT_EACCESS;
    // SAFETY: the only pointer is to a string that ends in NUL.
    Errno::result(unsafe { libc::syscall(libc::SYS_faccessat2, file.as_raw_fd(), c"".as_ptr(), mode, flags) })
        .map(drop)
}

/// `renameat2`, which not every C library has.
pub fn rename(from: (BorrowedFd, &CStr), to: (BorrowedFd, &CStr), flags: u32) -> nix::Result<()> {
    let (old_folder, new_folder) = (from.0.as_raw_fd(), to.0.as_raw_fd());
    // SAFETY: the only pointers are to strings that end in NUL.
    let result = unsafe {
        libc::syscall(libc::SYS_renameat2, old_folder, from.1.as_ptr(), new_folder, to.1.as_ptr(), flags)
    };
    Errno::result(result).map(drop)
}

/// Returns the value's length. An empty `value` only asks for that.
pub fn get_xattr(path: &CStr, name: &CStr, value: &mut [u8]) -> nix::Result<usize> {
    // SAFETY: both strings end in NUL, and the kernel writes at most `value.len()` bytes.
    let length =
        unsafe { libc::getxattr(path.as_ptr(), name.as_ptr(), value.as_mut_ptr().cast(), value.len()) };
    Errno::result(length).map(isize::cast_unsigned)
}

/// Returns the list's length. An empty `list` only asks for that.
pub fn list_xattrs(path: &CStr, list: &mut [u8]) -> nix::Result<usize> {
    // SAFETY: `path` ends in NUL, and the kernel writes at most `list.len()` bytes.
    let length = unsafe { libc::listxattr(path.as_ptr(), list.as_mut_ptr().cast(), list.len()) };
    Errno::result(length).map(isize::cast_unsigned)
}

pub fn set_xattr(path: &CStr, name: &CStr, value: &[u8], flags: i32) -> nix::Result<()> {
    // SAFETY: both strings end in NUL, and the kernel reads `value.len()` bytes.
    Errno::result(unsafe {
        libc::setxattr(path.as_ptr(), name.as_ptr(), value.as_ptr().cast(), value.len(), flags)
    })
    .map(drop)
}

pub fn remove_xattr(path: &CStr, name: &CStr) -> nix::Result<()> {
    // SAFETY: the only pointers are to strings that end in NUL.
    Errno::result(unsafe { libc::removexattr(path.as_ptr(), name.as_ptr()) }).map(drop)
}

/// Adds a watch to an inotify instance and returns its number.
pub fn add_watch(inotify: BorrowedFd, path: &CStr, mask: u32) -> nix::Result<i32> {
    // SAFETY: the only pointer is to a string that ends in NUL.
    Errno::result(unsafe { libc::inotify_add_watch(inotify.as_raw_fd(), path.as_ptr(), mask) })
}
