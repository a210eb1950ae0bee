//! The steps that a sandbox's run and a container's share.

use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use nix::unistd::Pid;
use serde_json::json;
use varek_daemon::{Backend, Client, Lease};
use varek_evidence::{Inherited, RunStart, Stream, Summary};
use varek_sandbox::{Killer, Outcome, Spec};

use crate::egress::Started;
use crate::hooks::Hooks;
use crate::kernel::Kernel;
use crate::limits::Monitor;
use crate::request::operator;
use crate::rules::Rules;
use crate::scribe::Scribe;
use crate::sockets::Sockets;
use crate::watch::{Live, Watch};
use crate::{Error, Request, inherited};

/// A run that reached its end with its stream whole.
pub struct Ended {
    pub outcome: Outcome,
    pub backend: Backend,
    pub summary: Summary,
    /// What else the user should hear, a sentence each.
    pub notes: Vec<String>,
}

/// What a sandbox and a container each bring to a run.
pub(crate) struct Parts {
    pub killer: Killer,
    pub hooks: Option<varek_daemon::Handles>,
    pub ticket: varek_common::run::Ticket,
    pub egress: Option<Started>,
    /// With `egress`: see [`Paused::take_egress_descriptors`].
    pub doors: Vec<OwnedFd>,
    pub monitor: Monitor,
    pub sockets: Sockets,
    pub daemon: Client,
}

/// Opens the stream, and joins to it all that reports there but the mediator.
pub(crate) fn go_live(
    request: &Request,
    mut start: RunStart,
    rules: &Arc<Rules>,
    held: &[inherited::Held],
    Parts { killer, hooks, ticket, egress, doors, monitor, sockets, daemon }: Parts,
) -> Result<Arc<Live>, Error> {
    start.inherited = held.iter().map(|held| Inherited::new(&held.path, held.flags)).collect();
    start.on_behalf_of = crate::identity::on_behalf_of(&request.principal);
    let workspace = String::from_utf8_lossy(&start.workspace).into_owned();
    let mut stream = Stream::create(request.evidence.clone(), start)?;
    request.gate.iter().try_for_each(|gate| gate.record(&mut stream))?;
    let paths = || held.iter().map(|held| (held.number, held.path.clone())).collect();
    let scribe = Arc::new(Scribe::new(stream, rules.clone(), killer));
    let office = crate::approvals::open_office(request, workspace, &scribe)?;
    let kernel = hooks.map(|handles| Kernel::new(handles, paths()).map(Arc::new)).transpose()?;
    let hooks = kernel.clone().map(|kernel| (kernel, ticket));
    let live = Arc::new(Live {
        egress: egress
            .map(|egress| egress.link(doors, &request.policy, &scribe, &office, hooks))
            .transpose()?,
        office,
        scribe,
        kernel,
        monitor,
        sockets,
        daemon,
    });
    Ok(live)
}

/// From where a mediator sees its run.
pub(crate) struct Seat {
    pub root: OwnedFd,
    pub sock_diag: OwnedFd,
    pub agent: Pid,
}

/// A mediator for one listener. A container has a listener for each process that its runtime starts.
pub(crate) fn mediation(
    request: &Request,
    live: &Live,
    Seat { root, sock_diag, agent }: Seat,
    listener: OwnedFd,
) -> Result<varek_mediator::Config, Error> {
    let rules = live.scribe.desk().rules.clone();
    let errands = live.kernel.as_ref().map(|_| Hooks::new(&live.daemon, &rules.placement)).transpose()?;
    Ok(varek_mediator::Config {
        listener,
        killable_wait: false,
        root,
        agent_pid: agent.as_raw() as u32,
        identity: request.account.identity.clone(),
        sock_diag,
        inherited: Vec::new(),
        solver: rules.solver.clone(),
        checker: rules.checker.clone(),
        settings: request.policy.settings.clone(),
        placement: rules.placement.clone(),
        recorder: live.scribe.clone(),
        egress: live.egress.clone().map(|egress| egress as _),
        hooks: errands.map(|hooks| Arc::new(hooks) as _),
        office: Some(live.office.clone()),
        subagents: None,
    })
}

/// The part of `run_start` that is known before the sandbox exists.
pub(crate) fn describe(spec: &Spec, backend: Backend, rules: &Rules) -> RunStart {
    RunStart {
        command: spec.argv.iter().map(|word| word.as_bytes().to_vec()).collect(),
        workspace: spec.cwd.as_os_str().as_bytes().to_vec(),
        backend: backend.name().into(),
        policy: rules.recorded.clone(),
        env_names: spec.env.iter().map(|(name, _)| name.to_string_lossy().into_owned()).collect(),
        operator: operator(),
        ..RunStart::default()
    }
}

/// Records what is left and ends the stream, once the run's processes and its mediator have gone.
pub(crate) fn conclude(
    live: &Live,
    watch: Watch,
    lease: Lease,
    outcome: Outcome,
    mut notes: Vec<String>,
) -> Result<Ended, Error> {
    let backend = live.backend();
    notes.extend(live.egress.as_ref().and_then(|egress| egress.finish()));
    watch.finish();
    notes.extend(live.office.note());
    notes.extend(crate::identity::notes(&live.scribe));
    notes.extend(live.monitor.notes().into_iter().chain(close(lease, live)));
    let mut desk = live.scribe.desk();
    if let Some(failure) = desk.failure.take() {
        return Err(Error::Stopped(failure));
    }
    let summary = desk.stream.finish(outcome.exit_code().into())?;
    Ok(Ended { outcome, backend, summary, notes })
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
