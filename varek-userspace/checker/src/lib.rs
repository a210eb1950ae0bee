//! The independent checker of tables, decisions and seccomp programs.
#![forbid(unsafe_code)]

pub mod filter;
