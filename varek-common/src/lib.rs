//! What the kernel programs and userspace share: the table, the walk over it, and event records.
#![no_std]

mod action;
pub mod address;
pub mod container;
pub mod event;
pub mod flags;
pub mod kernel;
pub mod named;
pub mod ring;
pub mod run;
pub mod table;

pub use action::Action;

/// The longest object that can be SATISFIED, in bytes.
pub const MAX_PATH: usize = 4095;

/// The name of the sibling with which a new symbolic link's name is compared.
pub const ORDINARY_NAME: &[u8] = b"\x01";
