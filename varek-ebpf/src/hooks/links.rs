//! Which hard links are a run's own. A file with others may have a name that the run must not write.

use varek_common::kernel::Field;
use varek_common::run::LinkMark;

use crate::kernel::{Kernel, S_IFDIR, Typed};
use crate::machine::{opaque, word};
use crate::maps::LINK_MARKS;
use crate::run::{Answer, PASS, REFUSE, Run};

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
    if inode.file_type() == S_IFDIR {
        return false;
    }
    // Counted before the mark is read, and a removal is marked before it lowers the count.
    let links = names(dentry, inode);
    // SAFETY: the hook's caller holds the inode, and its storage lives as long.
    let Some(mark) = (unsafe { LINK_MARKS.get_ptr_mut(inode.0.cast_mut().cast()).as_ref() }) else {
        return links > 1;
    };
    let is_going =
        mark.removals > mark.removed.len() as u64 || mark.removed.iter().any(|&it| it == dentry.address());
    is_going || (links > 1 && (mark.cgroup != run.cgroup().get() || mark.links < links))
}

#[inline(always)]
fn mark(dentry: Typed) -> Option<*mut LinkMark> {
    let inode = dentry.follow(Field::DentryInode).present()?.0.cast_mut().cast();
    // SAFETY: as in `are_foreign`. Of two threads that make the mark at once, one fails, and then finds it.
    let found = unsafe {
        LINK_MARKS.get_or_insert_ptr_mut(inode, None);
        LINK_MARKS.get_ptr_mut(inode)
    };
    (!found.is_null()).then_some(found)
}

/// Notes that the run is about to add a link.
#[inline(always)]
pub fn add(run: Run, dentry: Typed) {
    if let Some(mark) = (!are_foreign(run, dentry)).then(|| mark(dentry)).flatten() {
        let cgroup = run.cgroup().get();
        let known = if word!(mark, cgroup).get() == cgroup { word!(mark, links).get() } else { 0 };
        word!(mark, links).set(known.max(names(dentry, dentry.follow(Field::DentryInode)) + 1));
        word!(mark, cgroup).set(cgroup);
    }
}

/// Notes that the run is about to remove a name. The kernel lowers the count of links before it unhashes the dentry,
/// and in between, a file with a foreign link would look like one with none.
#[inline(always)]
pub fn remove(run: Run, dentry: Typed) -> Answer {
    if count(dentry.follow(Field::DentryInode)) <= 1 || !are_foreign(run, dentry) {
        return PASS;
    }
    let Some(mark) = mark(dentry) else { return REFUSE };
    if let index @ 0..4 = opaque(word!(mark, removals).fetch_add(1)) {
        word!(mark, removed[index as usize]).publish(dentry.address());
    }
    PASS
}
