//! Links' targets, times and extended attributes: the hooks that get a dentry but no mount.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;
use varek_common::event::Outcome;
use varek_common::kernel::Field;
use varek_common::run::mode;
use varek_common::table::Rights;
use varek_common::{Action, flags};

use super::links;
use crate::cache::Place;
use crate::estate::{Inheritance, under_every_name};
use crate::kernel::{Kernel, Raw, Typed, credentials_overridden, is_host_device};
use crate::machine::load_word;
use crate::maps::dentry_argument;
use crate::run::{Answer, PASS, Run, confine};
use crate::table::WORD_ALLOWED;

macro_rules! hooks {
    ($($name:ident $hook:literal: $action:ident, $dentry:expr;)*) => {$(
        #[lsm(hook = $hook)]
        fn $name(context: LsmContext) -> Answer {
            confine(|run| decide(run, Action::$action, argument(&context, $dentry)))
        }
    )*};
}

hooks! {
    inode_readlink "inode_readlink": Readlink, 0;
    inode_getxattr "inode_getxattr": ReadXattr, 0;
    inode_listxattr "inode_listxattr": ReadXattr, 0;
    inode_get_acl "inode_get_acl": ReadXattr, 1;
    inode_setxattr "inode_setxattr": WriteXattr, dentry_argument(1);
    inode_removexattr "inode_removexattr": WriteXattr, dentry_argument(2);
    inode_set_acl "inode_set_acl": WriteXattr, 1;
    inode_remove_acl "inode_remove_acl": WriteXattr, 1;
}

#[lsm(hook = "inode_setattr")]
fn inode_setattr(context: LsmContext) -> Answer {
    const ATTR_TIMES_SET: u32 = 1 << 16;
    const ATTR_TOUCH: u32 = 1 << 17;
    confine(|run| {
        let first = dentry_argument(0);
        let changes = argument(&context, first + 1).get::<u32>(Field::IattrValid);
        // Size, mode and owner have hooks that know the mount.
        match changes & (ATTR_TIMES_SET | ATTR_TOUCH) {
            0 => PASS,
            _ => decide(run, Action::Utime, argument(&context, first)),
        }
    })
}

/// The verifier wants a fixed offset in each load from the context. It drops the branches that this kernel never takes.
#[inline(always)]
fn argument(context: &LsmContext, index: u32) -> Typed {
    match index {
        0 => Typed(load_word::<0>(context.as_ptr())),
        1 => Typed(load_word::<8>(context.as_ptr())),
        _ => Typed(load_word::<16>(context.as_ptr())),
    }
}

#[inline(always)]
fn decide(run: Run, action: Action, dentry: Typed) -> Answer {
    // Overlayfs repeats the call on a layer, after it has been decided on the overlay.
    if credentials_overridden() || (action.is_lookup() && run.has(mode::PASS_LOOKUPS)) {
        return PASS;
    }
    let word = if action.is_lookup() { 0 } else { flags::CHANGE_METADATA };
    let right = if action.is_lookup() { Rights::LOOKUP } else { WORD_ALLOWED };
    let inode = dentry.follow(Field::DentryInode);
    let (mut outcome, place) = under_every_name(run, dentry.raw(), right);
    if place == Place::NONE && is_nameless(dentry) {
        outcome = Outcome::Nameless;
    } else if action.is_lookup() && !outcome.allows() && Inheritance::of(run, Raw(0), inode.raw()).exists() {
        outcome = Outcome::Inherited;
    } else if !action.is_lookup() && outcome.allows() && links::are_foreign(run, dentry) {
        outcome = Outcome::ForeignLinks;
    } else if action == Action::WriteXattr && outcome.allows() && is_host_device(dentry) {
        outcome = Outcome::HostDevice;
    }
    run.conclude_at(action, word, place, outcome)
}

/// A pipe's or a memfd's dentry is its own parent without being the root of its file system.
#[inline(always)]
fn is_nameless(dentry: Typed) -> bool {
    let root = dentry.follow(Field::DentrySuperblock).follow(Field::SuperblockRoot);
    dentry.follow(Field::DentryParent).address() == dentry.address() && root.address() != dentry.address()
}
