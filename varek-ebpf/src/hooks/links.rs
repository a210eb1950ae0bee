//! Which hard links are a run's own. A file with others may have a name that the run must not write.

use varek_common::kernel::Field;
use varek_common::run::LinkMark;

use crate::kernel::{Kernel, S_IFDIR, Typed};
use crate::maps::LINK_MARKS;
use crate::run::Run;

#[inline(always)]
pub fn count(inode: Typed) -> u64 {
    inode.present().map_or(0, |inode| inode.get::<u32>(Field::InodeLinks).into())
}

/// A name that has been removed still leads to its file while a descriptor holds it, so it counts as one more.
#[inline(always)]
fn names(dentry: Typed, inode: Typed) -> u64 {
    count(inode) + u64::from(dentry.follow(Field::DentryHashed).address() == 0)
}

#[inline(always)]
pub fn are_foreign(run: Run, dentry: Typed) -> bool {
    let Some(inode) = dentry.follow(Field::DentryInode).present() else { return false };
    let links = names(dentry, inode);
    if links <= 1 || inode.file_type() == S_IFDIR {
        return false;
    }
    // SAFETY: the hook's caller holds the inode, and its storage lives as long.
    let mark = unsafe { LINK_MARKS.get_ptr_mut(inode.0.cast_mut().cast()).as_ref() };
    mark.is_none_or(|mark| mark.cgroup != run.cgroup().get() || mark.links < links)
}

/// Notes that the run is about to add a link.
#[inline(always)]
pub fn add(run: Run, dentry: Typed) {
    let Some(inode) = dentry.follow(Field::DentryInode).present().filter(|_| !are_foreign(run, dentry))
    else {
        return;
    };
    // SAFETY: as in `are_foreign`.
    let mark = unsafe { LINK_MARKS.get_or_insert_ptr_mut(inode.0.cast_mut().cast(), None).as_mut() };
    if let Some(mark) = mark {
        let cgroup = run.cgroup().get();
        let known = if mark.cgroup == cgroup { mark.links } else { 0 };
        *mark = LinkMark { cgroup, links: known.max(names(dentry, inode) + 1) };
    }
}
