//! Confining a container from outside.
//!
//! Before the container exists, [`prepare`] stages its [`Order`] and says what its configuration must gain: a seccomp
//! profile, a hook and a mount or two. The runtime calls that [`hook`] as it builds the container, and the hook leaves
//! a warden behind, which holds the first process back until its rules are in the kernel.

mod bundle;
mod companions;
mod config;
mod hook;
mod init;
mod inside;
mod invocation;
mod life;
mod mediators;
mod order;
mod request;
mod stage;
mod terms;

pub use self::invocation::Invocation;
pub use bundle::Bundle;
pub use hook::hook;
pub use order::{Additions, Hook, Mount, Order, prepare, profile, stage};
pub use varek_sandbox::filter::{Argument, Profile, Syscalls};
