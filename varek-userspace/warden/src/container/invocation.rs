//! What a command line of runc or crun asks for.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

const CREATING: [&str; 3] = ["create", "run", "restore"];
const OTHER_COMMANDS: [&str; 13] = [
    "checkpoint",
    "delete",
    "events",
    "exec",
    "features",
    "kill",
    "list",
    "pause",
    "ps",
    "resume",
    "start",
    "state",
    "update",
];
/// The options before the command whose value could be taken for one.
const VALUED: [&str; 3] = ["root", "log", "criu"];

/// What the arguments of runc or crun ask for.
#[derive(Debug, Default, PartialEq)]
pub struct Invocation {
    /// If they make a container.
    pub bundle: Option<PathBuf>,
    /// Whether its processes would come from a checkpoint, or its configuration from another file.
    pub is_roundabout: bool,
    /// Where the runtime's caller looks for the reason of a failure.
    pub log: Option<PathBuf>,
}

impl Invocation {
    pub fn of(words: &[OsString]) -> Self {
        let is = |at: usize, commands: &[&str]| {
            let is_value =
                at > 0 && option(&words[at - 1]).is_some_and(|name| VALUED.iter().any(|it| name == *it));
            !is_value && commands.iter().any(|command| words[at] == *command)
        };
        let at = (0..words.len()).find(|&at| is(at, &CREATING) || is(at, &OTHER_COMMANDS));
        let (before, rest) = words.split_at(at.unwrap_or(words.len()));
        let creates = at.is_some_and(|at| is(at, &CREATING));
        Self {
            bundle: creates.then(|| value(rest, &["bundle", "b"]).unwrap_or(".".into())),
            is_roundabout: creates && (rest[0] == "restore" || value(rest, &["config", "f"]).is_some()),
            log: value(before, &["log"]),
        }
    }
}

/// Go's programs take one dash or two.
fn option(word: &OsStr) -> Option<&OsStr> {
    let name = word.as_bytes().strip_prefix(b"-")?;
    Some(OsStr::from_bytes(name.strip_prefix(b"-").unwrap_or(name)))
}

/// The last that is given.
fn value(words: &[OsString], names: &[&str]) -> Option<PathBuf> {
    let given = |at: usize, name: &str| match option(&words[at])?.as_bytes().strip_prefix(name.as_bytes())? {
        [] => words.get(at + 1).map(PathBuf::from),
        [b'=', value @ ..] => Some(OsStr::from_bytes(value).into()),
        value @ [b'/' | b'.', ..] => Some(OsStr::from_bytes(value).into()),
        _ => None,
    };
    (0..words.len()).rev().find_map(|at| names.iter().find_map(|name| given(at, name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bundle_is_found_however_the_runtime_is_asked_to_make_a_container() {
        let read = |line: &str| Invocation::of(&line.split(' ').map(OsString::from).collect::<Vec<_>>());
        let cases = [
            ("--root /r --log /l --log-format json create --bundle /b --pid-file /p id", Some("/b")),
            ("--systemd-cgroup run -d -b /a -bundle=/b id", Some("/b")),
            ("--root kill --cgroup-manager cgroupfs run -b/b exec", Some("/b")),
            ("run id", Some(".")),
            ("--root run exec id create", None),
            ("--version", None),
        ];
        for (line, bundle) in cases {
            assert_eq!(read(line).bundle, bundle.map(PathBuf::from), "{line}");
            assert!(!read(line).is_roundabout, "{line}");
        }
        assert_eq!(read(cases[0].0).log, Some("/l".into()));
        assert!(read("restore id").is_roundabout && read("run --config other.json id").is_roundabout);
    }
}
