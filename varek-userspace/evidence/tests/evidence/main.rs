//! The stream, end to end, with the real solver and checker.

mod approvals;
mod exports;
mod fixture;
mod forgery;
mod identity;
mod redaction;
mod tampering;
mod traffic;
mod upstream;
mod writing;
