//! The agent's environment.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use crate::Account;

const ALWAYS_KEPT: [&str; 7] = ["PATH", "TERM", "COLORTERM", "LANG", "LANGUAGE", "TZ", "NO_COLOR"];
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// The agent's variables, sorted by name. Later sources win: those that describe `account`; the caller's `PATH`,
/// terminal and locale settings, with the names in `keep`; the pairs in `set`.
pub fn scrubbed_environment(
    caller: impl IntoIterator<Item = (OsString, OsString)>,
    account: &Account,
    keep: &[OsString],
    set: &[(OsString, OsString)],
) -> Vec<(OsString, OsString)> {
    let own: [(&str, &OsStr); 6] = [
        ("PATH", DEFAULT_PATH.as_ref()),
        ("HOME", account.home.as_ref()),
        ("USER", account.name.as_ref()),
        ("LOGNAME", account.name.as_ref()),
        ("SHELL", account.shell.as_ref()),
        ("TMPDIR", "/tmp".as_ref()),
    ];
    let mut variables = BTreeMap::from(own.map(|(name, value)| (name.into(), value.to_owned())));
    variables.extend(caller.into_iter().filter(|(name, _)| {
        ALWAYS_KEPT.iter().any(|kept| name == kept)
            || name.as_encoded_bytes().starts_with(b"LC_")
            || keep.contains(name)
    }));
    variables.extend(set.iter().cloned());
    variables.into_iter().collect()
}
