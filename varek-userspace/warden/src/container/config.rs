//! What the warden reads of a container's `config.json`, and which containers it can carry.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use varek_daemon::Home;
use varek_evidence::display_path;
use varek_policy::Places;

use super::stage::{NODE_CONFIG, Stage};
use crate::Error;

pub const FILE: &str = "config.json";
const PROPAGATIONS: [&str; 4] = ["shared", "rshared", "slave", "rslave"];

#[derive(Deserialize)]
pub struct Config {
    pub process: Process,
    root: Root,
    mounts: Option<Vec<Mount>>,
    hooks: Option<Hooks>,
    linux: Linux,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Process {
    pub args: Vec<String>,
    pub env: Option<Vec<String>>,
    pub cwd: PathBuf,
    pub user: User,
    capabilities: Option<BTreeMap<String, Option<Vec<String>>>>,
    no_new_privileges: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct User {
    #[serde(default)]
    pub uid: u32,
    #[serde(default)]
    pub gid: u32,
    pub additional_gids: Option<Vec<u32>>,
}

#[derive(Deserialize)]
struct Root {
    path: PathBuf,
}

#[derive(Deserialize)]
struct Mount {
    destination: PathBuf,
    source: Option<PathBuf>,
    options: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Hooks {
    start_container: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
struct Linux {
    seccomp: Option<Seccomp>,
    namespaces: Vec<Namespace>,
}

#[derive(Deserialize)]
struct Namespace {
    #[serde(rename = "type")]
    kind: String,
    /// Of one that the container joins.
    path: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Seccomp {
    listener_path: Option<PathBuf>,
}

pub fn read<T: DeserializeOwned>(bundle: &Path) -> Result<T, Error> {
    let file = bundle.join(FILE);
    let parsed = std::fs::read(&file).and_then(|text| Ok(serde_json::from_slice(&text)?));
    parsed.map_err(Error::during(format_args!("read {}", display_path(&file))))
}

impl Config {
    /// Not those that it shares with its pod.
    pub fn own_namespaces(&self) -> Vec<&str> {
        let own = self.linux.namespaces.iter().filter(|it| it.path.as_deref().unwrap_or_default().is_empty());
        own.map(|namespace| namespace.kind.as_str()).collect()
    }

    /// Refuses early, and with a reason, what the hooks or the check of the filter would refuse at the launch.
    pub fn ensure_fit(&self, bundle: &Path, places: &Places, stage: &Stage) -> Result<(), Error> {
        let Process { user, capabilities, no_new_privileges, args, .. } = &self.process;
        let listener = self.linux.seccomp.as_ref().and_then(|seccomp| seccomp.listener_path.clone());
        let needs = [
            (!args.is_empty(), "name a command"),
            (user.uid != 0, "run as a user other than root"),
            (
                capabilities.iter().flatten().all(|(_, set)| set.iter().all(Vec::is_empty)),
                "drop all capabilities",
            ),
            (*no_new_privileges == Some(true), "forbid gaining privileges (`noNewPrivileges`)"),
            (
                self.hooks.iter().flat_map(|hooks| &hooks.start_container).all(Vec::is_empty),
                "have no `startContainer` hook",
            ),
            (
                listener == Some(Home::new(&places.runtime_dir).listener_socket()),
                "have VAREK's seccomp profile; start its runtime through `varek container wrap`",
            ),
        ];
        match needs.iter().find(|(is_met, _)| !is_met) {
            Some((_, need)) => Err(unfit(need)),
            None => self.ensure_mounts_fit(bundle, places, stage),
        }
    }

    /// Rules know a file by its name in the container, so the keystone could not shut the node's own there.
    fn ensure_mounts_fit(&self, bundle: &Path, places: &Places, stage: &Stage) -> Result<(), Error> {
        let Places { state_dir, log_dir, runtime_dir, key, .. } = places;
        let own = [state_dir, log_dir, runtime_dir, key, Path::new(NODE_CONFIG)].map(varek_policy::resolve);
        let root = Mount { destination: "/".into(), source: Some(self.root.path.clone()), options: None };
        for Mount { destination, source, options } in self.mounts.iter().flatten().chain([&root]) {
            let place = display_path(destination);
            if options.iter().flatten().any(|option| PROPAGATIONS.contains(&option.as_str())) {
                return Err(unfit(format_args!("have no mount propagation, as it does at {place}")));
            }
            let source =
                source.as_ref().filter(|source| ![stage.policies(), stage.generated()].contains(source));
            let Some(source) = source.and_then(|source| bundle.join(source).canonicalize().ok()) else {
                continue;
            };
            if let Some(own) = own.iter().find(|own| own.starts_with(&source) || source.starts_with(own)) {
                let own = display_path(own);
                return Err(unfit(format_args!("not be given VAREK's own {own}, as it is at {place}")));
            }
        }
        Ok(())
    }
}

pub fn unfit(need: impl std::fmt::Display) -> Error {
    Error::Unmet(format!("a confined container must {need}"))
}
