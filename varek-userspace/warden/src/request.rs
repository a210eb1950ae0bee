//! What a run is asked to be, and what follows from that alone.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::Instant;

use nix::unistd::{Gid, Uid, geteuid, setfsgid, setfsuid};
use varek_evidence::Operator;
use varek_policy::Effective;
use varek_sandbox::{Account, Spec, find_program, scrubbed_environment};

use crate::disposable::Mode;
use crate::{Choice, Error, Gate};

pub struct Request {
    /// What `policy` was assembled from. Its command must not be empty.
    pub sources: varek_policy::Request,
    pub policy: Effective,
    /// The run's plan, decided under `policy`.
    pub gate: Option<Gate>,
    pub asking: crate::Asking,
    pub account: Account,
    /// Nobody, until [`Request::identify`].
    pub principal: crate::identity::Principal,
    pub backend: Choice,
    pub workspace_mode: Mode,
    /// The caller's variables to pass on, and those to set, besides the policy's.
    pub keep: Vec<OsString>,
    pub set: Vec<(OsString, OsString)>,
    pub egress: varek_egress::Options,
    pub evidence: varek_evidence::Options,
    /// When `varek run` began, for the start-up metric.
    pub began: Instant,
}

impl Request {
    /// The part of the sandbox's description that no backend changes.
    pub(crate) fn spec(&self) -> Result<Spec, Error> {
        let (policy, command) = (&self.policy, &self.sources.command);
        let cwd: PathBuf =
            self.sources.workspace.canonicalize().map_err(Error::during("find the workspace"))?;
        let keep = [&policy.keep_env[..], &self.keep].concat();
        let as_typed = [("PWD".into(), self.sources.workspace.clone().into())];
        let set = [&as_typed[..], &policy.set_env, &self.set].concat();
        let env = scrubbed_environment(std::env::vars_os(), &self.account, &keep, &set);
        let path = env.iter().find(|(name, _)| name == "PATH").map(|(_, value)| value.as_os_str());
        let program = match find_program(&command[0], path.unwrap_or_default(), &cwd) {
            // The earlier run may have made it. Init looks again, in the view.
            Err(_) if matches!(self.workspace_mode, Mode::Resume(_)) => cwd.join(&command[0]),
            found => found?,
        };
        // The run's own /tmp would hide a command that lies in the host's.
        let spellings = [cwd.join(&program), varek_policy::resolve(&cwd.join(&program))];
        Ok(Spec {
            program,
            argv: command.clone(),
            env,
            cwd,
            user: self.account.identity.clone(),
            network: policy.settings.network,
            egress: None,
            host_tmp: [&policy.host_tmp[..], &spellings].concat(),
            placement: Default::default(),
            backstop: None,
            cgroup: None,
            overlays: Vec::new(),
            tmp_size: None,
            open_files: None,
        })
    }

    /// Makes the caches and state folders that the policy names, as the agent's user: root must not follow its links.
    pub(crate) fn make_folders(&self) {
        let identity = &self.account.identity;
        let own = (setfsgid(Gid::from_raw(identity.gid)), setfsuid(Uid::from_raw(identity.uid)));
        for folder in &self.policy.folders {
            // A home that cannot be written is no reason not to run; the tool that wants the folder will say so.
            let _ = fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
        }
        setfsuid(own.1);
        setfsgid(own.0);
    }
}

pub fn operator() -> Operator {
    let by_sudo =
        std::env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok()).filter(|_| geteuid().is_root());
    match by_sudo {
        Some(uid) => Operator { uid, login: std::env::var("SUDO_USER").ok(), source: "sudo" },
        None => Operator { login: std::env::var("LOGNAME").ok(), ..Operator::default() },
    }
}
