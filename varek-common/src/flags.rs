//! Open flags as policies and records spell them: x86-64's values on every architecture.

pub const ACCESS_MODE: u32 = 0x3;
pub const WRONLY: u32 = 0x1;
pub const RDWR: u32 = 0x2;
pub const CREAT: u32 = 0x40;
pub const EXCL: u32 = 0x80;
pub const NOCTTY: u32 = 0x100;
pub const TRUNC: u32 = 0x200;
pub const APPEND: u32 = 0x400;
pub const NONBLOCK: u32 = 0x800;
pub const DSYNC: u32 = 0x1000;
pub const ASYNC: u32 = 0x2000;
pub const DIRECT: u32 = 0x4000;
pub const LARGEFILE: u32 = 0x8000;
pub const DIRECTORY: u32 = 0x1_0000;
pub const NOFOLLOW: u32 = 0x2_0000;
pub const NOATIME: u32 = 0x4_0000;
pub const CLOEXEC: u32 = 0x8_0000;
pub const SYNC: u32 = 0x10_0000;
pub const PATH: u32 = 0x20_0000;
pub const TMPFILE: u32 = 0x40_0000;

/// Every bit that a rule can speak of.
pub const KNOWN: u32 = 0x7f_ffc3;
/// A word is `readonly` when all of these are clear.
pub const WRITING: u32 = ACCESS_MODE | CREAT | TRUNC;
/// An open with none of these cannot change a file that exists.
pub const CHANGING: u32 = ACCESS_MODE | TRUNC;
/// Bits that the kernel strips or forces before `file_open`. The hook reads them as clear.
pub const HIDDEN_FROM_HOOK: u32 = CLOEXEC | LARGEFILE;

/// The words under which calls other than opens are decided.
pub const REMOVE: u32 = WRONLY | TRUNC;
pub const MAKE: u32 = WRONLY | CREAT | EXCL;
pub const RENAME_FROM: u32 = RDWR | TRUNC;
pub const RENAME_TO: u32 = WRONLY | CREAT | TRUNC;
pub const EXCHANGE: u32 = RDWR | CREAT | TRUNC;
pub const LINK_FROM: u32 = RDWR;
pub const CHANGE_METADATA: u32 = WRONLY;

/// Whether any rule could hold for this word; every other word is UNKNOWN.
#[inline(always)]
pub const fn decidable(flags: u32) -> bool {
    flags & !KNOWN == 0 && flags & ACCESS_MODE != ACCESS_MODE
}
