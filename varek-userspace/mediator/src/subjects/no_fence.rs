//! Stands in for `fence.rs`, which rewrites x86-64's registers, on other processors. No process is fenced there.

use crate::caller::Caller;

#[derive(Default)]
pub struct Fences;

impl Fences {
    pub fn begin(&mut self, _: u32) {}

    pub fn holds(&self, _: u32) -> bool {
        false
    }

    pub fn forget(&mut self, _: u32) {}

    pub fn advance(&mut self, _: Caller) -> nix::Result<()> {
        Err(nix::Error::ENOSYS)
    }
}
