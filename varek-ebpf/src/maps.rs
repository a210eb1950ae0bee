//! The maps, and the values that the daemon fixes at load.

use aya_ebpf::bindings::{BPF_F_INNER_MAP, BPF_F_MMAPABLE, BPF_F_NO_PREALLOC, BPF_F_RDONLY_PROG};
use aya_ebpf::btf_maps::{Array, ArrayOfMaps, HashMap, InodeStorage, LpmTrie, LruHashMap, RingBuf};
use aya_ebpf::macros::btf_map;
use varek_common::container::Container;
use varek_common::kernel::{Field, Offsets, SHIFTING_HOOKS};
use varek_common::named;
use varek_common::ring::Memory;
use varek_common::run::{
    Estate, Grant, GrantKey, Host, LinkMark, RUN_SLOTS, Run, SUBJECT_ENTRIES, Subject, TABLE_SLOTS,
};
use varek_common::table::CHUNK_CELLS;

use crate::cache::{CACHE_ENTRIES, Entry, Watch};
use crate::memo::Memo;

pub type Chunks = Array<[u32; CHUNK_CELLS], 1, { (BPF_F_INNER_MAP | BPF_F_RDONLY_PROG) as usize }>;

#[btf_map]
pub static RUNS: Array<Run, RUN_SLOTS, { BPF_F_MMAPABLE as usize }> = Array::new();
#[btf_map]
pub static TABLES: ArrayOfMaps<Chunks, TABLE_SLOTS> = ArrayOfMaps::new();
#[btf_map]
pub static RINGS: ArrayOfMaps<Array<Memory, 1, { BPF_F_MMAPABLE as usize }>, RUN_SLOTS> = ArrayOfMaps::new();
#[btf_map]
pub static BELLS: ArrayOfMaps<RingBuf<u64, 4096>, RUN_SLOTS> = ArrayOfMaps::new();
#[btf_map]
pub static ESTATES: ArrayOfMaps<Array<Estate, 1>, RUN_SLOTS> = ArrayOfMaps::new();
#[btf_map]
pub static ADDRESSES: ArrayOfMaps<LpmTrie<[u32; 7], u32, { named::MAX_ENTRIES }>, RUN_SLOTS> =
    ArrayOfMaps::new();
#[btf_map]
pub static GRANTS: LruHashMap<GrantKey, Grant, 8192> = LruHashMap::new();
#[btf_map]
pub static SUBJECTS: HashMap<u64, Subject, SUBJECT_ENTRIES, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();
#[btf_map]
pub static CONTAINERS: HashMap<u64, Container, RUN_SLOTS, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();
#[btf_map]
pub static BRANCHES: Array<u64, RUN_SLOTS, { BPF_F_MMAPABLE as usize }> = Array::new();
#[btf_map]
pub static LINK_MARKS: InodeStorage<LinkMark> = InodeStorage::new();
#[btf_map]
pub static FOLDERS: Array<Entry, CACHE_ENTRIES> = Array::new();
#[btf_map]
pub static WATCHES: Array<Watch, CACHE_ENTRIES> = Array::new();
#[btf_map]
pub static NAMES: Array<Memo, CACHE_ENTRIES> = Array::new();

#[unsafe(no_mangle)]
static OFFSETS: Offsets = [0; Field::ALL.len()];
#[unsafe(no_mangle)]
static DENTRY_ARGUMENTS: [u32; SHIFTING_HOOKS.len()] = [0; SHIFTING_HOOKS.len()];
#[unsafe(no_mangle)]
static HOST: Host = Host { runs_cgroup: 0, hash_key: 0, watches_moves: 0 };

/// Reads what the loader wrote over a static. The verifier sees a constant; the compiler must not.
#[inline(always)]
fn loaded<T: Copy>(value: &'static T) -> T {
    // SAFETY: a reference is valid to read.
    unsafe { core::ptr::read_volatile(value) }
}

#[inline(always)]
pub fn offset(field: Field) -> u32 {
    loaded(&OFFSETS[field as usize])
}

/// Which argument of one of the [`SHIFTING_HOOKS`] is the dentry.
#[inline(always)]
pub fn dentry_argument(hook: usize) -> u32 {
    loaded(&DENTRY_ARGUMENTS[hook])
}

#[inline(always)]
pub fn runs_cgroup() -> u64 {
    loaded(&HOST.runs_cgroup)
}

#[inline(always)]
pub fn hash_key() -> u64 {
    loaded(&HOST.hash_key)
}

#[inline(always)]
pub fn watches_moves() -> bool {
    loaded(&HOST.watches_moves) != 0
}
