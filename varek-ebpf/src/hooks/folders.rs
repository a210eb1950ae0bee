//! Keeping the folder cache true, whoever moves or removes a folder.

use aya_ebpf::macros::{fexit, lsm};
use aya_ebpf::programs::{FExitContext, LsmContext};
use varek_common::kernel::Field;

use super::pointer;
use crate::cache;
use crate::kernel::{Kernel, S_IFDIR, Typed};
use crate::run::{Answer, PASS};

/// `__d_move` covers renames, exchanges, and moves that a lookup discovers. It runs under `rename_lock`, with
/// preemption off, so this program is never skipped for being already active.
#[fexit(function = "__d_move")]
fn d_move(context: FExitContext) -> i32 {
    for index in [0, 1] {
        let inode = Typed(context.arg(index)).follow(Field::DentryInode);
        if inode.file_type() == S_IFDIR {
            cache::folder_moved(inode.get(Field::InodeNumber));
        }
    }
    0
}

#[lsm(hook = "inode_free_security")]
fn inode_free_security(context: LsmContext) -> Answer {
    let inode = pointer(&context, 0);
    if inode.file_type() == S_IFDIR {
        cache::folder_freed(inode.address());
    }
    PASS
}
