//! File calls. Each raises the errors that the kernel would before its own hooks, then decides, then acts.

mod devices;
mod folders;
mod hard_links;
mod lookup;
mod metadata;
mod names;
mod open;
mod rename;
mod terminal;

use std::ffi::CString;

use nix::Result;
use nix::errno::Errno;

pub use hard_links::HardLinks;
pub use metadata::Times;
pub use names::Node;
#[cfg(target_arch = "x86_64")]
pub use open::policy_word;

use crate::request::Request;

const MAX_XATTR_NAME: usize = 255;
/// The kernel's limit on an attribute's value, and on a list of names.
const MAX_XATTR_SIZE: u64 = 65536;

/// The flags that say how an `at` call finds its object.
pub const FINDING: i32 = libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH;

/// Refuses flags beyond `known`, as the kernel does before it looks at a path.
pub fn only(flags: i32, known: i32) -> Result<i32> {
    if flags & !known == 0 { Ok(flags) } else { Err(Errno::EINVAL) }
}

impl Request<'_> {
    fn xattr_name(&self, address: u64) -> Result<CString> {
        let name = self.caller.read_string(address, MAX_XATTR_NAME, Errno::ERANGE)?;
        CString::new(name).ok().filter(|name| !name.is_empty()).ok_or(Errno::ERANGE)
    }
}
