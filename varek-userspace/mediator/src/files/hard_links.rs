//! Which files owe all their extra names to the run. Any other name may lie where the rules forbid writing.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Mutex;

use nix::Result;
use nix::errno::Errno;
use varek_sys::mediate::files::{Inode, Status};

use crate::request::{Run, lock};
use crate::view::Object;

/// The most names that the run itself has left each such file with.
#[derive(Default)]
pub struct HardLinks(Mutex<HashMap<Inode, u32>>);

impl HardLinks {
    /// Runs `link`. Nobody sees the file's new name without its mark. `unnamed` says that the file was decided
    /// as one with no name, which another link may have changed since.
    pub fn make(&self, file: &Object, unnamed: bool, link: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut marked = lock(&self.0);
        let names = Status::of(file.fd.as_fd())?.links;
        if unnamed && names > 0 {
            return Err(Errno::EXDEV);
        }
        link()?;
        let known = marked.get(&file.status.inode).copied().unwrap_or(1);
        if (1..=known).contains(&names) {
            marked.insert(file.status.inode, known.max(names + 1));
        }
        Ok(())
    }

    /// Called once a name has gone, with the file's status from before.
    pub fn name_removed(&self, file: &Status) {
        if file.links == 1 {
            lock(&self.0).remove(&file.inode);
        }
    }
}

impl Run {
    pub fn has_foreign_links(&self, file: &Object) -> bool {
        if file.status.links <= 1 || file.status.is(libc::S_IFDIR) {
            return false;
        }
        match &self.hooks {
            Some(hooks) if !self.placement.changes => !hooks.run_made_links(file.fd.as_fd()),
            _ => lock(&self.hard_links.0)
                .get(&file.status.inode)
                .is_none_or(|&known| known < file.status.links),
        }
    }
}
