//! Where a stream goes, and what it says first.

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use varek_policy::{Confined, Layers, Role, Rule, Settings};

use super::Retention;
use crate::redact::{redact, redact_argv};
use crate::{DecisionRecord, OnBehalfOf};

#[derive(Clone, Debug)]
pub struct Options {
    /// The log folder, made on first use.
    pub folder: PathBuf,
    /// Write the stream here, and leave only a link to it in the log folder. Segments get names that start with it.
    pub file: Option<PathBuf>,
    /// The signing key, made on first use. With `None` the stream is only chained.
    pub key: Option<PathBuf>,
    pub anchor: Option<PathBuf>,
    /// The most decision records between two checkpoints.
    pub checkpoint_every: u32,
    pub segment_bytes: u64,
    /// The most that the run's segments may take on disk.
    pub quota_bytes: u64,
    pub retention: Retention,
}

impl Options {
    pub fn new(folder: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            file: None,
            key: Some(key.into()),
            anchor: None,
            checkpoint_every: 1024,
            segment_bytes: 32 << 20,
            quota_bytes: 2 << 30,
            retention: Retention::default(),
        }
    }
}

/// The rules in force, at the start or after a reload.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// The file, or a name such as `baseline`.
    pub path: String,
    /// Of the file's bytes, in hex; see [`crate::sha256_hex`].
    pub sha256: String,
    pub layers: Arc<Layers>,
    /// In a dry run, the layers whose refusals are only recorded.
    pub shadow: Option<Arc<Layers>>,
    pub confined: Vec<Confined>,
    pub settings: Settings,
    /// In hex. Empty when no table was loaded.
    pub table_digest: String,
    pub placement: Value,
}

#[derive(Clone, Debug, Default)]
pub struct RunStart {
    pub command: Vec<Vec<u8>>,
    /// The folder in which the command starts.
    pub workspace: Vec<u8>,
    pub backend: String,
    pub policy: Policy,
    /// What the sandbox really enforces.
    pub isolation: Value,
    /// Names only.
    pub env_names: Vec<String>,
    /// The audit accepts [`crate::Reason::InheritedDescriptor`] for these objects alone.
    pub inherited: Vec<Inherited>,
    pub operator: Operator,
    pub on_behalf_of: OnBehalfOf,
}

/// A descriptor that the command starts with.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inherited {
    /// As records will name it: redacted, and with invalid UTF-8 replaced.
    pub path: String,
    pub read: bool,
    pub write: bool,
}

impl Inherited {
    /// `flags` are the descriptor's, as `F_GETFL` gives them.
    pub fn new(path: &[u8], flags: u32) -> Self {
        use varek_common::flags::{ACCESS_MODE, PATH, WRONLY};
        let (path, usable) = (String::from_utf8_lossy(&redact(path)).into_owned(), flags & PATH == 0);
        Self {
            path,
            read: usable && flags & ACCESS_MODE != WRONLY,
            write: usable && flags & ACCESS_MODE != 0,
        }
    }
}

/// Who started the run. The default is this process's user.
#[derive(Clone, Debug)]
pub struct Operator {
    pub uid: u32,
    pub login: Option<String>,
    /// How that is known: `process` or `sudo`.
    pub source: &'static str,
}

impl Default for Operator {
    fn default() -> Self {
        Self { uid: nix::unistd::getuid().as_raw(), login: None, source: "process" }
    }
}

impl Policy {
    /// The layers that a record's rule is counted in.
    pub fn deciding(&self, enforced: bool) -> &Layers {
        self.shadow.as_ref().filter(|_| !enforced).unwrap_or(&self.layers)
    }

    /// The layers that decide for a subject, by its number. `None` if there is no such subject.
    pub fn layers_of(&self, subject: u32, enforced: bool) -> Option<&Layers> {
        match subject.checked_sub(1) {
            None => Some(self.deciding(enforced)),
            Some(index) => self.confined.get(index as usize).map(|confined| &*confined.layers),
        }
    }

    /// The rule of the run's own policy that an allowed record's certificate names.
    pub(crate) fn allowing(&self, record: &DecisionRecord) -> Option<&Rule> {
        let own = self.layers_of(record.subject, true)?.0.iter().find(|layer| layer.role == Role::Policy)?;
        own.rules.get(usize::try_from(record.cert_rule?).ok()?)
    }

    /// A confined sub-agent's name, by its number.
    pub fn name_of(&self, subject: u32) -> Option<&str> {
        Some(&self.confined.get(subject.checked_sub(1)? as usize)?.name)
    }

    /// Everything but the rules, which are too many to pass through a [`Value`].
    pub(super) fn fields(&self) -> Value {
        let own = self.deciding(false).0.iter().filter(|layer| layer.role == Role::Policy);
        json!({
            "policy_path": self.path,
            "policy_rules": own.map(|layer| layer.rules.len()).sum::<usize>(),
            "policy_sha256": self.sha256,
            "mode": if self.shadow.is_some() { "dry_run" } else { "enforcing" },
            "settings": self.settings,
            "table_digest": self.table_digest,
            "placement": self.placement,
        })
    }
}

impl RunStart {
    pub(super) fn fields(&self, run: &str) -> Value {
        let Operator { uid, login, source } = &self.operator;
        let mut on_behalf_of = self.on_behalf_of.clone();
        on_behalf_of.agent.run = run.into();
        let command = redact_argv(&self.command).map(|word| String::from_utf8_lossy(&word).into_owned());
        json!({
            "warden": env!("CARGO_PKG_VERSION"),
            "arch": std::env::consts::ARCH,
            "host": nix::unistd::gethostname().unwrap_or_default().to_string_lossy(),
            "warden_pid": std::process::id(),
            "command": command.collect::<Vec<_>>(),
            "workspace": String::from_utf8_lossy(&self.workspace),
            "backend": self.backend,
            "isolation": self.isolation,
            "agent_env": self.env_names,
            "inherited": self.inherited,
            "on_behalf_of": on_behalf_of,
            "operator": { "uid": uid, "login": login, "source": source, "verified": false },
        })
    }
}
