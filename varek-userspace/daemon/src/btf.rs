//! Field offsets and hook signatures, from the running kernel's BTF.
//!
//! aya parses BTF but keeps the members of a structure private, so this reads the few kinds of record it needs.

use std::collections::HashMap;

use varek_common::kernel::{ABSENT, Field, Location};

use crate::Error;

const VMLINUX: &str = "/sys/kernel/btf/vmlinux";
const MAGIC: u32 = 0xeb9f;

mod kind {
    pub const INT: u32 = 1;
    pub const POINTER: u32 = 2;
    pub const ARRAY: u32 = 3;
    pub const STRUCT: u32 = 4;
    pub const UNION: u32 = 5;
    pub const ENUM: u32 = 6;
    pub const TYPEDEF: u32 = 8;
    pub const RESTRICT: u32 = 11;
    pub const FUNCTION: u32 = 12;
    pub const PROTOTYPE: u32 = 13;
    pub const VARIABLE: u32 = 14;
    pub const SECTION: u32 = 15;
    pub const DECLARATION_TAG: u32 = 17;
    pub const TYPE_TAG: u32 = 18;
    pub const ENUM64: u32 = 19;
}

/// A field that the hooks read, and where this kernel has it.
#[derive(Clone, Copy, Debug)]
pub struct Offset {
    pub field: Field,
    pub structure: &'static str,
    pub path: &'static str,
    /// [`ABSENT`] for an optional field that this kernel lacks.
    pub offset: u32,
}

/// The offsets that the programs are given on this kernel.
pub fn offsets() -> Result<Vec<Offset>, Error> {
    Types::parse(&read()?)?.offsets()
}

pub(crate) fn read() -> Result<Vec<u8>, Error> {
    std::fs::read(VMLINUX).map_err(|error| Error::NoBpf(format!("{VMLINUX} cannot be read ({error})")))
}

pub(crate) struct Types<'a> {
    /// By id, from 1.
    types: Vec<Type<'a>>,
    strings: &'a [u8],
    structures: HashMap<&'a [u8], Type<'a>>,
    functions: HashMap<&'a [u8], Type<'a>>,
}

#[derive(Clone, Copy)]
struct Type<'a> {
    name: u32,
    kind: u32,
    /// Whether a member's offset shares its word with a bit-field's size.
    has_bit_fields: bool,
    target: u32,
    rest: &'a [u8],
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(4 * index..)?.first_chunk()?))
}

impl<'a> Types<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        Self::read(bytes)
            .ok_or_else(|| Error::NoBpf(format!("{VMLINUX} is not BTF that this version can read")))
    }

    fn read(bytes: &'a [u8]) -> Option<Self> {
        if word(bytes, 0)? & 0xffff != MAGIC {
            return None;
        }
        let body = bytes.get(word(bytes, 1)? as usize..)?;
        let section = |at| body.get(word(bytes, at)? as usize..)?.get(..word(bytes, at + 1)? as usize);
        let (mut records, strings) = (section(2)?, section(4)?);
        let mut all =
            Self { types: Vec::new(), strings, structures: HashMap::new(), functions: HashMap::new() };
        while !records.is_empty() {
            let (name, info, target) = (word(records, 0)?, word(records, 1)?, word(records, 2)?);
            let (kind, count) = (info >> 24 & 0x1f, info as usize & 0xffff);
            let len = match kind {
                kind::INT | kind::VARIABLE | kind::DECLARATION_TAG => 4,
                kind::ARRAY => 12,
                kind::STRUCT | kind::UNION | kind::SECTION | kind::ENUM64 => 12 * count,
                kind::ENUM | kind::PROTOTYPE => 8 * count,
                ..=kind::ENUM64 => 0,
                _ => return None,
            };
            let rest;
            (rest, records) = records.get(12..)?.split_at_checked(len)?;
            let parsed = Type { name, kind, has_bit_fields: info >> 31 == 1, target, rest };
            all.types.push(parsed);
            let index = match kind {
                kind::STRUCT => &mut all.structures,
                kind::FUNCTION => &mut all.functions,
                _ => continue,
            };
            index.entry(string(strings, name)?).or_insert(parsed);
        }
        Some(all)
    }

    pub fn offsets(&self) -> Result<Vec<Offset>, Error> {
        let find = |&field: &Field| {
            let Location { structure, paths } = field.location();
            let found = paths.iter().find_map(|path| Some((*path, self.offset_of(structure, path)?)));
            let (path, offset) = found
                .or(field.is_optional().then_some((paths[0], ABSENT)))
                .ok_or_else(|| Error::NoBpf(format!("its `struct {structure}` has no `{}`", paths[0])))?;
            Ok(Offset { field, structure, path, offset })
        };
        Field::ALL.iter().map(find).collect()
    }

    pub fn has_function(&self, name: &str) -> bool {
        self.functions.contains_key(name.as_bytes())
    }

    /// The structure that each of a function's arguments points to, with an empty name for any other argument.
    pub fn pointees(&self, function: &str) -> Option<Vec<&'a [u8]>> {
        let prototype = self.resolve(self.functions.get(function.as_bytes())?.target)?;
        let pointee = |parameter| {
            let pointer = self.resolve(word(parameter, 1)?).filter(|found| found.kind == kind::POINTER)?;
            string(
                self.strings,
                self.resolve(pointer.target).filter(|found| found.kind == kind::STRUCT)?.name,
            )
        };
        Some(prototype.rest.chunks_exact(8).map(|parameter| pointee(parameter).unwrap_or_default()).collect())
    }

    fn offset_of(&self, structure: &str, path: &str) -> Option<u32> {
        let start = (0, *self.structures.get(structure.as_bytes())?);
        let (bits, _) = path.split('.').try_fold(start, |(bits, outer), name| {
            self.member(outer, name.as_bytes()).map(|(offset, inner)| (bits + offset, inner))
        })?;
        (bits % 8 == 0).then_some(bits / 8)
    }

    /// A member's offset in bits, and its type. Looks inside anonymous structures and unions.
    fn member(&self, outer: Type<'a>, wanted: &[u8]) -> Option<(u32, Type<'a>)> {
        if !matches!(outer.kind, kind::STRUCT | kind::UNION) {
            return None;
        }
        outer.rest.chunks_exact(12).find_map(|member| {
            let inner = self.resolve(word(member, 1)?)?;
            let bits = word(member, 2)? & if outer.has_bit_fields { 0xff_ffff } else { u32::MAX };
            match string(self.strings, word(member, 0)?)? {
                b"" => self.member(inner, wanted).map(|(offset, found)| (bits + offset, found)),
                name => (name == wanted).then_some((bits, inner)),
            }
        })
    }

    /// Sees through typedefs and qualifiers.
    fn resolve(&self, id: u32) -> Option<Type<'a>> {
        let found = *self.types.get((id as usize).checked_sub(1)?)?;
        match found.kind {
            kind::TYPEDEF..=kind::RESTRICT | kind::TYPE_TAG => self.resolve(found.target),
            _ => Some(found),
        }
    }
}

fn string(strings: &[u8], offset: u32) -> Option<&[u8]> {
    Some(std::ffi::CStr::from_bytes_until_nul(strings.get(offset as usize..)?).ok()?.to_bytes())
}
