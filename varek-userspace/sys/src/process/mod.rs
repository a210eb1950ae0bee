//! Creating and confining processes.

mod confine;
mod descriptors;
mod lifecycle;
mod mounts;
mod procfs;
mod signals;

pub use confine::*;
pub use descriptors::*;
pub use lifecycle::*;
pub use mounts::*;
pub use procfs::*;
pub use signals::*;

/// Has all threads share two heaps. Each would otherwise keep the most that it ever needed, and threads come and go.
pub fn share_heaps() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the arguments are integers, and the call takes the allocator's lock.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2)
    };
}
