//! Adding VAREK to a bundle's configuration. No hook can do that, since a runtime has read the file before it calls any.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use varek_evidence::display_path;
use varek_policy::Places;
use varek_sandbox::GENERATED_FOLDER;

use super::order::HOOK_WORDS;
use super::stage::{POLICIES, Stage};
use super::{Additions, Order, config, prepare, profile};
use crate::Error;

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

pub struct Bundle {
    folder: PathBuf,
    config: serde_json::Map<String, Value>,
}

impl Bundle {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        Ok(Self { folder: folder.into(), config: config::read(folder)? })
    }

    pub fn annotations(&self) -> BTreeMap<String, String> {
        let all = self.config.get("annotations").and_then(Value::as_object).into_iter().flatten();
        all.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.into()))).collect()
    }

    /// Whether it has a hook whose order is still to be carried out.
    pub fn is_prepared(&self) -> bool {
        let hooks = self.config.get("hooks").and_then(|hooks| hooks["createRuntime"].as_array());
        hooks.into_iter().flatten().filter_map(staged_folder).any(Stage::is_waiting)
    }

    /// For a bundle that was prepared by one who could not change its profile.
    pub fn give_profile(mut self, places: &Places) -> Result<(), Error> {
        *self.at(&["linux", "seccomp"]) = json!(profile(places));
        self.save()
    }

    /// Prepares it for one container, in place of any earlier preparation.
    pub fn prepare(mut self, places: &Places, program: &Path, order: &Order) -> Result<(), Error> {
        let given = self.list(&["process", "env"]).iter().filter_map(Value::as_str).map(String::from);
        let Additions { seccomp, hook, mounts, env } =
            prepare(places, program, order, &Vec::from_iter(given))?;
        *self.at(&["linux", "seccomp"]) = json!(seccomp);
        let hooks = self.list(&["hooks", "createRuntime"]);
        hooks.retain(|hook| staged_folder(hook).is_none());
        hooks.push(json!(hook));
        let all = self.list(&["mounts"]);
        all.retain(|mount| mount["destination"] != POLICIES && mount["destination"] != GENERATED_FOLDER);
        all.extend(mounts.iter().map(|mount| json!(mount)));
        for (name, value) in env {
            let (all, start) = (self.list(&["process", "env"]), format!("{name}="));
            all.retain(|pair| !pair.as_str().is_some_and(|pair| pair.starts_with(&start)));
            all.push((start + &value).into());
        }
        self.save()
    }

    /// Makes what is missing on the way.
    fn at(&mut self, path: &[&str]) -> &mut Value {
        path[1..].iter().fold(self.config.entry(path[0]).or_insert(Value::Null), |value, name| {
            if !value.is_object() {
                *value = json!({});
            }
            &mut value[name]
        })
    }

    fn list(&mut self, path: &[&str]) -> &mut Vec<Value> {
        let value = self.at(path);
        if !value.is_array() {
            *value = json!([]);
        }
        value.as_array_mut().expect("it was just made an array")
    }

    fn save(self) -> Result<(), Error> {
        let file = self.folder.join(config::FILE);
        std::fs::write(&file, Value::Object(self.config).to_string())
            .map_err(Error::during(format_args!("write {}", display_path(&file))))
    }
}

fn staged_folder(hook: &Value) -> Option<&Path> {
    match &hook["args"].as_array()?[..] {
        [_, words @ .., folder] if words == HOOK_WORDS => folder.as_str().map(Path::new),
        _ => None,
    }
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
