//! The programs, a file for each family. A program is named after its hook.

mod attributes;
mod files;
mod folders;
mod launch;
mod links;
mod names;
mod network;
mod processes;

use aya_ebpf::programs::LsmContext;

use crate::kernel::Typed;

#[inline(always)]
fn pointer(context: &LsmContext, index: usize) -> Typed {
    Typed(context.arg(index))
}
