//! Flag clauses.

use varek_common::flags;

use super::lexer::Word;
use crate::FlagTest;
use crate::error::Fault;

/// The open flags by name, a bit each.
pub const BITS: &[(&str, u32)] = &[
    ("O_CREAT", flags::CREAT),
    ("O_EXCL", flags::EXCL),
    ("O_NOCTTY", flags::NOCTTY),
    ("O_TRUNC", flags::TRUNC),
    ("O_APPEND", flags::APPEND),
    ("O_NONBLOCK", flags::NONBLOCK),
    ("O_DSYNC", flags::DSYNC),
    ("O_ASYNC", flags::ASYNC),
    ("O_DIRECT", flags::DIRECT),
    ("O_LARGEFILE", flags::LARGEFILE),
    ("O_DIRECTORY", flags::DIRECTORY),
    ("O_NOFOLLOW", flags::NOFOLLOW),
    ("O_NOATIME", flags::NOATIME),
    ("O_CLOEXEC", flags::CLOEXEC),
    ("O_SYNC", flags::SYNC),
    ("O_PATH", flags::PATH),
    ("O_TMPFILE", flags::TMPFILE),
];

const fn bits(mask: u32, value: u32) -> FlagTest {
    FlagTest { mask, value, write: false, lookup: false }
}

pub(crate) const LOOKUP: FlagTest = FlagTest { lookup: true, ..bits(0, 0) };

pub(crate) const NAMED: &[(&str, FlagTest)] = &[
    ("readonly", bits(flags::WRITING, 0)),
    ("write", FlagTest { write: true, ..bits(0, 0) }),
    ("lookup", LOOKUP),
    ("access=ro", bits(flags::ACCESS_MODE, 0)),
    ("access=wo", bits(flags::ACCESS_MODE, flags::WRONLY)),
    ("access=rw", bits(flags::ACCESS_MODE, flags::RDWR)),
];

/// `None` if the word is not a flag clause at all.
pub(crate) fn parse(word: &Word) -> Result<Option<FlagTest>, Fault> {
    for (sign, set) in [("+", true), ("-", false)] {
        if let Some(name) = word.after(sign).filter(|name| name.after("O_").is_some()) {
            let unknown = || name.unknown("flag", &BITS.iter().map(|&(name, _)| name).collect::<Vec<_>>());
            let bit = name.lookup(BITS).ok_or_else(unknown)?;
            return Ok(Some(bits(bit, if set { bit } else { 0 })));
        }
    }
    Ok(word.lookup(NAMED))
}

/// The test that holds when both do, or `None` if nothing could pass it.
pub(crate) fn combine(one: FlagTest, other: FlagTest) -> Option<FlagTest> {
    let both = FlagTest {
        mask: one.mask | other.mask,
        value: one.value | other.value,
        write: one.write || other.write,
        lookup: one.lookup || other.lookup,
    };
    let clash = (one.value ^ other.value) & one.mask & other.mask != 0;
    let never_writes = both.mask & flags::WRITING == flags::WRITING && both.value & flags::WRITING == 0;
    let contradiction = clash || (both.write && never_writes) || (both.lookup && both != LOOKUP);
    (!contradiction).then_some(both)
}
