//! The stream, end to end, with the real solver and checker.

mod exports;
mod fixture;
mod forgery;
mod redaction;
mod tampering;
mod traffic;
mod upstream;
mod writing;
