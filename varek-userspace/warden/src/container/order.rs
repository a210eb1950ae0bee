//! What a container is to be held to, and what its configuration must gain for that.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use varek_daemon::{Client, Home};
use varek_policy::Places;
use varek_sandbox::GENERATED_FOLDER;
use varek_sandbox::filter::Profile;

use super::stage::{POLICIES, Stage};
use super::terms;
use crate::Error;

/// What follows the program in the hook's arguments, before its folder.
pub(super) const HOOK_WORDS: [&str; 2] = ["container", "hook"];
/// Covers compiling a large policy on a busy node.
const HOOK_SECONDS: u32 = 300;
/// They say where the node keeps its state, and a runtime gives a hook no variables of its own.
const PASSED_ON: [&str; 2] = ["VAREK_STATE_DIR", "VAREK_CONFIG"];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Order {
    /// For the stream and for messages.
    pub policy_name: String,
    /// Without this text, the policy is the node's pack of that name.
    pub policy: Option<String>,
    pub dry_run: bool,
    /// The container is held to it.
    pub plan: Option<String>,
    pub flow_policy: Option<String>,
    /// In PEM: the authorities that the proxy verifies servers against.
    pub trust_bundle: Option<String>,
    /// Where its names are looked up. On a node with a ceiling, the container's own `resolv.conf` does not count.
    pub dns_server: Option<std::net::SocketAddr>,
    /// A user's token.
    pub on_behalf_of: Option<String>,
    /// Whose container it is. They go into the stream.
    pub labels: BTreeMap<String, String>,
}

/// Each part serialises as the runtime specification spells it.
#[derive(Clone, Debug, Serialize)]
pub struct Additions {
    /// In place of the container's own.
    pub seccomp: Profile,
    /// The last of `hooks.createRuntime`.
    pub hook: Hook,
    /// After the container's own.
    pub mounts: Vec<Mount>,
    /// To set, or to replace.
    pub env: Vec<(String, String)>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Hook {
    pub path: PathBuf,
    pub args: Vec<String>,
    pub env: Vec<String>,
    pub timeout: u32,
}

#[derive(Clone, Debug, Serialize)]
pub struct Mount {
    pub destination: PathBuf,
    pub source: PathBuf,
    #[serde(rename = "type")]
    pub kind: String,
    pub options: Vec<String>,
}

/// The same for every container of a node.
pub fn profile(places: &Places) -> Profile {
    Profile::new(Home::new(&places.runtime_dir).listener_socket())
}

/// Needs root and a running daemon. `program` is `varek` as the runtime will find it; `env` is the container's.
pub fn prepare(places: &Places, program: &Path, order: &Order, env: &[String]) -> Result<Additions, Error> {
    Client::new(Home::new(&places.runtime_dir)).check_hooks().map_err(explain)?;
    stage(places, program, order, env)
}

/// [`prepare`], without asking whether the daemon is there. The hook asks again.
pub fn stage(places: &Places, program: &Path, order: &Order, env: &[String]) -> Result<Additions, Error> {
    let stage = Stage::create(places, order)?;
    let policy = terms::foresee(&stage, places, order)?;
    let mut mounts = vec![Mount::read_only(stage.policies(), POLICIES)];
    mounts.extend(policy.needs_egress().then(|| Mount::read_only(stage.generated(), GENERATED_FOLDER)));

    let pairs = env.iter().filter_map(|pair| pair.split_once('='));
    let given: BTreeMap<OsString, OsString> =
        pairs.map(|(name, value)| (name.into(), value.into())).collect();
    let mut wanted = given.clone();
    if policy.settings.proxy.is_some_and(|proxy| proxy.inspect) {
        crate::egress::point_at_authority(&mut wanted);
    }
    wanted.retain(|name, value| given.get(name) != Some(value));
    let text = |text: OsString| text.to_string_lossy().into_owned();

    let folder = text(stage.keep().into());
    let hook = Hook {
        path: program.into(),
        args: ["varek"].into_iter().chain(HOOK_WORDS).map(String::from).chain([folder]).collect(),
        env: PASSED_ON
            .iter()
            .filter_map(|name| Some(format!("{name}={}", absolute(name)?.display())))
            .collect(),
        timeout: HOOK_SECONDS,
    };
    let env = wanted.into_iter().map(|(name, value)| (text(name), text(value))).collect();
    Ok(Additions { seccomp: profile(places), hook, mounts, env })
}

/// The daemon's usual advice is for `varek run`.
pub(super) fn explain(error: varek_daemon::Error) -> Error {
    match error {
        varek_daemon::Error::NoDaemon => Error::Unmet(
            "this node's daemon is not running, so this container cannot start; start `varek daemon`".into(),
        ),
        varek_daemon::Error::NoBpf(why) => Error::Unmet(format!(
            "containers need BPF-LSM, and this node cannot run it: {why}. Ask `varek doctor` for the fix"
        )),
        other => other.into(),
    }
}

fn absolute(variable: &str) -> Option<PathBuf> {
    std::path::absolute(std::env::var_os(variable)?).ok()
}

impl Mount {
    fn read_only(source: PathBuf, destination: &str) -> Self {
        let options = ["bind", "rprivate", "ro", "nosuid", "nodev", "noexec"].map(String::from).into();
        Self { destination: destination.into(), source, kind: "bind".into(), options }
    }
}

impl Additions {
    /// Removes what was staged, for a container that will not come.
    pub fn discard(self) {
        let _ = self.hook.args.last().map(std::fs::remove_dir_all);
    }
}
