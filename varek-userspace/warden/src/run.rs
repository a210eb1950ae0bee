//! The steps of a run, in order.

use std::ffi::OsString;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use nix::fcntl::{FcntlArg, fcntl};
use nix::unistd::{Gid, Pid, Uid, geteuid, setfsgid, setfsuid};
use serde_json::json;
use varek_daemon::{Backend, Client, Home, Lease, Opened};
use varek_evidence::{Inherited, Operator, RunStart, Stream, Summary};
use varek_mediator::Mediator;
use varek_policy::{Effective, Places};
use varek_sandbox::{Account, Outcome, Paused, Spec, find_program, scrubbed_environment};
use varek_sys::process::{pidfd_getfd, pidfd_open};

use crate::hooks::Hooks;
use crate::kernel::Kernel;
use crate::rules::Rules;
use crate::scribe::Scribe;
use crate::table::Table;
use crate::watch::{Live, Watch};
use crate::{Choice, Error};

pub struct Request {
    /// Not empty.
    pub command: Vec<OsString>,
    pub workspace: PathBuf,
    pub account: Account,
    pub policy: Effective,
    pub places: Places,
    pub backend: Choice,
    /// The caller's variables to pass on, and those to set, besides the policy's.
    pub keep: Vec<OsString>,
    pub set: Vec<(OsString, OsString)>,
    pub evidence: varek_evidence::Options,
    /// When `varek run` began, for the start-up metric.
    pub began: Instant,
}

/// A run that reached its end with its stream whole.
pub struct Ended {
    pub outcome: Outcome,
    pub backend: Backend,
    pub summary: Summary,
    /// What else the user should hear, a sentence each.
    pub notes: Vec<String>,
}

/// Runs the command to its end. The caller must have one thread.
pub fn run(request: Request) -> Result<Ended, Error> {
    let daemon = Client::new(Home::new(&request.places.runtime_dir));
    let mut spec = specify(&request)?;
    let backend = request.backend.settle(&daemon, request.policy.settings.network)?;
    let (rules, tabled) = Rules::new(&request.policy, backend, &request.places.state_dir)?;
    let mut notes = Vec::new();
    let table = tabled.and_then(|table| {
        table.inspect_err(|why| notes.push(format!("the mediator decided every call, because {why}"))).ok()
    });
    let backend = if table.is_some() { Backend::Bpf } else { Backend::Notify };
    make_folders(&request);

    let limits = &request.policy.settings.limits;
    let source = table.as_ref().map(Table::source);
    let (Opened { cgroup, freezer_and_ring, limits, .. }, lease) =
        daemon.open(source.as_ref(), rules.mode(), limits)?;
    // Only root may start a process in a cgroup that is not its own.
    let needs_adoption = cgroup.is_some() && !geteuid().is_root();
    spec.cgroup = cgroup.filter(|_| !needs_adoption);
    spec.placement = rules.placement.clone();
    spec.backstop = table.is_none().then(|| request.policy.enforced.clone());
    (spec.tmp_size, spec.open_files) = (limits.tmp, limits.files);
    let env_names = spec.env.iter().map(|(name, _)| name.to_string_lossy().into_owned()).collect();
    let mut paused = varek_sandbox::start(spec)?;
    if needs_adoption {
        daemon.adopt(paused.agent_pid().as_raw())?;
    }

    let held = Held::by(&paused)?;
    let mut isolation = json!(paused.isolation());
    (isolation["hooks"], isolation["tracer"]) =
        (table.is_some().into(), rules.placement.needs_tracer().into());
    isolation["limits"] = json!(limits);
    let start = RunStart {
        command: request.command.iter().map(|word| word.as_bytes().to_vec()).collect(),
        workspace: request.workspace.as_os_str().as_bytes().to_vec(),
        backend: backend.name().into(),
        policy: rules.recorded.clone(),
        isolation,
        env_names,
        inherited: held.iter().map(|held| Inherited::new(&held.path, held.flags)).collect(),
        operator: operator(),
    };
    let (rules, stream) = (Arc::new(rules), Stream::create(request.evidence, start)?);
    let scribe = Arc::new(Scribe::new(stream, rules.clone(), paused.killer()));
    let paths = || held.iter().map(|held| (held.number, held.path.clone())).collect();
    let kernel = freezer_and_ring.map(|handles| Kernel::new(handles, paths()).map(Arc::new)).transpose()?;
    let live = Arc::new(Live { scribe, kernel, daemon });
    let hooks = live.kernel.as_ref().map(|_| Hooks::new(&live.daemon, &rules.placement)).transpose()?;
    let mediator = Mediator::start(varek_mediator::Config {
        listener: paused.take_listener(),
        root: paused.root().map_err(Error::during("open the run's root"))?,
        agent_pid: paused.agent_pid().as_raw() as u32,
        identity: request.account.identity,
        sock_diag: paused.sock_diag().map_err(Error::during("reach the run's network"))?,
        inherited: held.into_iter().map(|held| held.copy).collect(),
        solver: rules.solver.clone(),
        checker: rules.checker.clone(),
        settings: request.policy.settings,
        placement: rules.placement.clone(),
        recorder: live.scribe.clone(),
        hooks: hooks.map(|hooks| Arc::new(hooks) as _),
    })?;
    let watch = Watch::start(&live)?;
    live.scribe.desk().meter.report.started = Some((backend, request.began.elapsed().as_micros() as u64));

    let running = paused.release();
    table.into_iter().for_each(Table::keep);
    let outcome = running.wait();

    notes.extend(mediator.finish().lines());
    live.drain();
    watch.finish();
    notes.extend(close(lease, &live));
    let mut desk = live.scribe.desk();
    if let Some(failure) = desk.failure.take() {
        return Err(Error::Stopped(failure));
    }
    let summary = desk.stream.finish(outcome.exit_code().into())?;
    Ok(Ended { outcome, backend, summary, notes })
}

/// The part of the sandbox's description that no backend changes.
fn specify(request: &Request) -> Result<Spec, Error> {
    let policy = &request.policy;
    let keep = [&policy.keep_env[..], &request.keep].concat();
    let set = [&policy.set_env[..], &request.set].concat();
    let env = scrubbed_environment(std::env::vars_os(), &request.account, &keep, &set);
    let path =
        env.iter().find(|(name, _)| name == "PATH").map(|(_, value)| value.as_os_str()).unwrap_or_default();
    Ok(Spec {
        program: find_program(&request.command[0], path, &request.workspace)?,
        argv: request.command.clone(),
        env,
        cwd: request.workspace.clone(),
        user: request.account.identity.clone(),
        network: policy.settings.network,
        host_tmp: policy.host_tmp.clone(),
        placement: Default::default(),
        backstop: None,
        cgroup: None,
        tmp_size: None,
        open_files: None,
    })
}

/// Makes the caches and state folders that the policy names, as the agent's user: root must not follow its links.
fn make_folders(request: &Request) {
    let identity = &request.account.identity;
    let own = (setfsgid(Gid::from_raw(identity.gid)), setfsuid(Uid::from_raw(identity.uid)));
    for folder in &request.policy.folders {
        // A home that cannot be written is no reason not to run; the tool that wants the folder will say so.
        let _ = fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
    }
    setfsuid(own.1);
    setfsgid(own.0);
}

/// A descriptor that the agent inherits.
struct Held {
    number: i32,
    copy: OwnedFd,
    path: Vec<u8>,
    flags: u32,
}

impl Held {
    fn by(paused: &Paused) -> Result<Vec<Self>, Error> {
        let own = pidfd_open(Pid::this()).map_err(Error::during("examine the inherited descriptors"))?;
        let held = |&number: &i32| -> std::io::Result<Self> {
            let copy = pidfd_getfd(own.as_fd(), number)?;
            let path = fs::read_link(format!("/proc/self/fd/{number}"))?.into_os_string().into_vec();
            Ok(Self { number, flags: fcntl(&copy, FcntlArg::F_GETFL)? as u32, copy, path })
        };
        paused
            .inherited()
            .iter()
            .map(held)
            .collect::<Result<_, _>>()
            .map_err(Error::during("examine a descriptor"))
    }
}

fn operator() -> Operator {
    let by_sudo =
        std::env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok()).filter(|_| geteuid().is_root());
    match by_sudo {
        Some(uid) => Operator { uid, login: std::env::var("SUDO_USER").ok(), source: "sudo" },
        None => Operator { login: std::env::var("LOGNAME").ok(), ..Operator::default() },
    }
}

/// Tells the daemon that the run is over, and records the calls that its hooks refused for want of room.
fn close(lease: Lease, live: &Live) -> Option<String> {
    let (lost, note) = match lease.end() {
        Ok(0) => return None,
        Ok(lost) => {
            (Some(lost), format!("{lost} calls were refused because there was no room to record them"))
        }
        Err(_) => (None, "the daemon is gone, so calls refused for want of room could not be counted".into()),
    };
    live.scribe.write(|desk| desk.stream.event("ring_full", json!({ "refused": lost })));
    Some(note)
}
