//! Typed wrappers for the system calls that nix and aya lack. No other userspace crate holds `unsafe`.

pub mod bpf;
pub mod mediate;
pub mod process;
