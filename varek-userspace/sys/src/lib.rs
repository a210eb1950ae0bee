//! Typed wrappers for the system calls that nix and aya lack. No other userspace crate holds `unsafe`.

pub mod bpf;
pub mod descriptors;
pub mod diag;
pub mod mediate;
pub mod name_service;
#[cfg(feature = "probe")]
pub mod probe;
pub mod process;
