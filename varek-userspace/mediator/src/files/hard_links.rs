//! Which files owe all their extra names to the run. Any other name may lie where the rules forbid writing.

use std::collections::HashMap;
use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;

use nix::Result;
use nix::errno::Errno;
use varek_sys::mediate::files::{Inode, Status};

use crate::request::{Run, lock};
use crate::view::Object;

#[derive(Default)]
pub struct HardLinks(Mutex<HashMap<Inode, Mark>>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mark {
    /// The run made every extra name, and the file has had at most this many.
    Own(u32),
    /// The run has removed one of several names that it did not make. A count of one may now mean another's.
    Thinned,
}

impl HardLinks {
    /// Runs `link`. Nobody sees the new name of a file that `is_own` without its mark.
    pub fn make(
        &self,
        file: &Object,
        (folder, name): (BorrowedFd, &CStr),
        is_own: bool,
        link: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut marks = lock(&self.0);
        let names = Status::of(file.fd.as_fd())?.links;
        if file.status.links == 0 && names > 0 {
            // It was decided as a file with no name, and another thread has given it one since.
            return Err(Errno::EXDEV);
        }
        link()?;
        // Overlayfs may just have copied the file, and then gives its names different numbers.
        let numbers = [Status::of(file.fd.as_fd()), Status::at(folder, name)].into_iter().flatten();
        for Status { inode, .. } in numbers.filter(|_| is_own) {
            let known = if let Some(&Mark::Own(known)) = marks.get(&inode) { known } else { 0 };
            marks.insert(inode, Mark::Own(known.max(names + 1)));
        }
        Ok(())
    }

    /// Runs `remove`, which takes a name from `file`. The caller keeps names steady from before it read that status.
    pub fn remove(&self, file: &Status, remove: impl FnOnce() -> Result<()>) -> Result<()> {
        if file.links > 1 && !file.is(libc::S_IFDIR) {
            lock(&self.0).entry(file.inode).or_insert(Mark::Thinned);
        }
        remove()?;
        if file.links == 1 {
            lock(&self.0).remove(&file.inode);
        }
        Ok(())
    }
}

impl Run {
    /// Whether the file has a name, other than the one it was found by, that the run did not make.
    pub fn has_foreign_links(&self, file: &Object) -> bool {
        if file.status.is(libc::S_IFDIR) {
            return false;
        }
        let has_others = |links: u32, is_deleted: bool| links > u32::from(!is_deleted);
        let seems_shared = has_others(file.status.links, file.is_deleted);
        if let Some(hooks) = self.hooks.as_ref().filter(|_| !self.placement.changes) {
            // The kernel removes names without telling us, so look again now that the count has been read.
            let is_shared = seems_shared || has_others(file.status.links, self.view.is_deleted(file));
            return is_shared && !hooks.run_made_links(file.fd.as_fd());
        }
        let mark = lock(&self.hard_links.0).get(&file.status.inode).copied();
        match mark {
            None => seems_shared,
            Some(Mark::Own(known)) => known < file.status.links,
            Some(Mark::Thinned) => {
                let _frozen = self.view.freeze_names();
                Status::of(file.fd.as_fd())
                    .map_or(true, |now| has_others(now.links, self.view.is_deleted(file)))
            }
        }
    }
}
