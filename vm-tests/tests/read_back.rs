//! libbpf, a second implementation, reads back what aya loaded.

use std::collections::BTreeSet;
use std::os::fd::AsFd;

use libbpf_rs::btf::types::{Composite, Func, MemberAttr, Struct};
use libbpf_rs::query::{LinkTypeInfo, ProgInfoIter, ProgInfoQueryOptions};
use libbpf_rs::{Btf, Link, MapCore, MapFlags, MapHandle, Program};
use varek_common::kernel::ABSENT;
use varek_common::table::MAGIC;
use varek_tests::{Backend, Site};
use varek_vm_tests::{entries, needs_vm, pins_of};

const BPF_F_RDONLY_PROG: u32 = 1 << 7;
/// Hooks without which the others could be walked round.
const NEEDED_HOOKS: [&str; 12] = [
    "file_open",
    "bprm_check_security",
    "socket_connect",
    "socket_sendmsg",
    "unix_stream_connect",
    "path_mknod",
    "path_unlink",
    "path_rename",
    "path_link",
    "path_chmod",
    "inode_getattr",
    "mmap_file",
];

#[test]
fn libbpf_and_aya_agree_on_the_programs_their_maps_and_their_offsets() {
    needs_vm!();
    let site = Site::new(Backend::Bpf);
    let agent = site.agent("");
    let (pins, btf) = (pins_of(&agent), Btf::from_vmlinux().unwrap());
    let options = ProgInfoQueryOptions::default().include_map_ids(true);
    let loaded: Vec<_> = ProgInfoIter::with_query_opts(options).collect();

    let (mut attached_to, mut maps) = (BTreeSet::new(), BTreeSet::new());
    for pin in entries(pins.join("programs"), "") {
        let id = Program::id_from_fd(Program::fd_from_pinned_path(&pin).unwrap().as_fd()).unwrap();
        let (theirs, ours) =
            (loaded.iter().find(|it| it.id == id).unwrap(), aya::programs::ProgramInfo::from_pin(&pin));
        let ours = ours.unwrap();
        assert_eq!((ours.id(), ours.name_as_str()), (theirs.id, theirs.name.to_str()));
        assert_eq!(ours.tag(), u64::from_be_bytes(theirs.tag.0));
        assert_eq!(ours.map_ids().unwrap().as_ref(), Some(&theirs.map_ids));
        assert_eq!(theirs.recursion_misses, 0, "{pin:?} was skipped");
        maps.extend(&theirs.map_ids);

        let name = pin.file_name().unwrap();
        let link = Link::open(pins.join("links").join(name)).unwrap().info().unwrap();
        let LinkTypeInfo::Tracing(target) = link.info else {
            panic!("{name:?} is not attached to a function")
        };
        let function = btf.type_by_id::<Func>(target.target_btf_id.into()).unwrap();
        let hook =
            function.name().unwrap().to_str().unwrap().trim_start_matches("bpf_lsm_").trim_start_matches('_');
        assert!(
            link.prog_id == id && name.to_str().unwrap().starts_with(&format!("{hook}-")),
            "{name:?}: {hook}"
        );
        attached_to.insert(hook.to_owned());
    }
    assert!(NEEDED_HOOKS.iter().all(|&hook| attached_to.contains(hook)), "{attached_to:?}");

    let mut constants = Vec::new();
    for &id in &maps {
        let (theirs, ours) = (MapHandle::from_map_id(id).unwrap(), aya::maps::MapInfo::from_id(id).unwrap());
        let shape = (ours.map_type().unwrap() as u32, ours.key_size(), ours.value_size(), ours.max_entries());
        assert_eq!(
            shape,
            (theirs.map_type().into(), theirs.key_size(), theirs.value_size(), theirs.max_entries())
        );
        assert_eq!(ours.name_as_str(), theirs.name().to_str());
        if theirs.name().to_string_lossy().contains("rodata") {
            constants.extend(theirs.lookup(&[0; 4], MapFlags::ANY).unwrap().unwrap());
        }
    }
    for pin in ["RUNS", "TABLES", "RINGS", "GRANTS"].map(|name| pins.join("maps").join(name)) {
        let id = MapHandle::from_pinned_path(&pin).unwrap().info().unwrap().info.id;
        assert!(maps.contains(&id), "no program uses {pin:?}");
    }

    let mut list = Vec::new();
    for used in varek_daemon::offsets().unwrap() {
        let offset = offset_of(&btf, used.structure, used.path).unwrap_or(ABSENT);
        assert_eq!(used.offset, offset, "{}.{}", used.structure, used.path);
        list.extend(offset.to_ne_bytes());
    }
    assert!(
        constants.windows(list.len()).any(|window| window == list),
        "the programs were given other offsets"
    );
}

#[test]
fn a_loaded_table_cannot_be_changed_even_by_root() {
    needs_vm!();
    let site = Site::new(Backend::Bpf);
    let agent = site.agent("");
    let tables = MapHandle::from_pinned_path(pins_of(&agent).join("maps/TABLES")).unwrap();
    let mut loaded = tables.keys().filter_map(|slot| tables.lookup(&slot, MapFlags::ANY).unwrap());
    let table =
        MapHandle::from_map_id(u32::from_ne_bytes(loaded.next().unwrap().try_into().unwrap())).unwrap();

    let cells = table.lookup(&[0; 4], MapFlags::ANY).unwrap().unwrap();
    assert_eq!(cells[..4], MAGIC.to_le_bytes());
    assert_ne!(table.info().unwrap().info.map_flags & BPF_F_RDONLY_PROG, 0);
    let refusal = table.update(&[0; 4], &cells, MapFlags::ANY).unwrap_err();
    assert_eq!(refusal.kind(), libbpf_rs::ErrorKind::PermissionDenied);
}

/// In bytes, for member names joined by dots.
fn offset_of(btf: &Btf, structure: &str, path: &str) -> Option<u32> {
    let (mut outer, mut bits) = (*btf.type_by_name::<Struct>(structure)?, 0);
    for name in path.split('.') {
        let (offset, inner) = member(btf, outer.try_into().ok()?, name)?;
        (outer, bits) = (inner, bits + offset);
    }
    Some(bits / 8)
}

fn member<'b>(btf: &'b Btf, outer: Composite<'b>, name: &str) -> Option<(u32, libbpf_rs::btf::BtfType<'b>)> {
    outer.iter().find_map(|candidate| {
        let (MemberAttr::Normal { offset } | MemberAttr::BitField { offset, .. }) = candidate.attr;
        let inner = btf.type_by_id::<libbpf_rs::btf::BtfType>(candidate.ty)?.skip_mods_and_typedefs();
        match candidate.name {
            Some(found) => (found == name).then_some((offset, inner)),
            None => member(btf, inner.try_into().ok()?, name).map(|(within, found)| (offset + within, found)),
        }
    })
}
