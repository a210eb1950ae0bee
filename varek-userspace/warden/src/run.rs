//! The steps of a run, in order.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use nix::unistd::geteuid;
use serde_json::json;
use varek_daemon::{Backend, Client, Home, Lease, Nest, Opened};
use varek_evidence::SigningKey;
use varek_mediator::Mediator;
use varek_policy::{Layers, Limits, Network, Placement};
use varek_sandbox::{Landlock, Paused, Spec};

use crate::control::Door;
use crate::disposable::{self, View};
use crate::egress::Started;
use crate::limits::{Limit, Monitor};
use crate::orders::Steering;
use crate::output::Diverted;
use crate::rules::Rules;
use crate::sockets::Sockets;
use crate::steps::{Ended, Parts, Seat, conclude, describe, go_live, mediation};
use crate::subjects::{self, Nursery};
use crate::table::Table;
use crate::watch::{Live, Watch};
use crate::{Error, Gate, Request, inherited};

/// Runs the command to its end. The caller must have one thread.
pub fn run(request: &Request) -> Result<Ended, Error> {
    varek_sys::process::share_heaps();
    let mut spec = request.spec()?;
    let mut view = View::open(request, &mut spec)?;
    let egress = Started::for_run(request)?.inspect(|egress| egress.furnish(&mut spec));
    let Admitted { daemon, rules, table, opened, lease, mut notes } = admit(request)?;
    request.make_folders();
    let output =
        opened.limits.output.map(Diverted::new).transpose().map_err(Error::during("count the output"))?;
    let time_limit = opened.limits.time;
    let (paused, live, mediator) =
        assemble(request, spec, Arc::new(rules), opened, lease.nest(), daemon, egress)?;
    let deadline = time_limit.map(|millis| varek_evidence::now_seconds().saturating_add(millis / 1000 + 1));
    let _alarms = deadline.map(crate::alarm::wake_from).transpose().map_err(Error::during("set a timer"))?;
    let backend = live.backend();
    let door = Door::open(&request.sources.places, live.scribe.desk().stream.run_id())?;
    let has_landlock = matches!(paused.isolation().landlock, Landlock::Enforced { .. });
    let steering = Steering { live: &live, mediator: &mediator, request, has_landlock };
    view.begin(&live.scribe)?;
    let watch = Watch::start(&live)?;
    let outcome = thread::scope(|scope| {
        let serve = || door.serve(|order, uid| steering.obey(order, uid));
        let server = thread::Builder::new().name("varek-control".into()).spawn_scoped(scope, serve);
        let expiry = steering.watch_expiry(scope);
        let outcome =
            server.and(expiry).and_then(|it| Ok((it, relay(output, &live)?))).map(|(_expiry, relays)| {
                live.scribe.desk().meter.report.started =
                    Some((backend, request.began.elapsed().as_micros() as u64));
                let running = paused.release();
                table.into_iter().for_each(|table| table.keep());
                let rules = live.scribe.desk().rules.clone();
                rules.subject_tables.iter().skip(1).for_each(Table::keep);
                (running.wait(), relays)
            });
        door.close();
        outcome
    });
    let (outcome, relays) = outcome.map_err(Error::during("start a thread"))?;

    notes.extend(mediator.finish().lines());
    notes.extend(view.end());
    relays.into_iter().for_each(|relay| drop(relay.join()));
    conclude(&live, watch, lease, outcome, notes)
}

/// What a run would be.
#[derive(serde::Serialize)]
pub struct Rehearsal {
    pub backend: Backend,
    pub placement: Placement,
    pub limits: Limits,
}

/// Does all that a run does before it builds its sandbox, and then undoes it.
pub fn rehearse(request: &Request) -> Result<Rehearsal, Error> {
    Started::for_run(request)?;
    if request.workspace_mode != disposable::Mode::Direct {
        View::open(request, &mut request.spec()?)?;
    }
    let Admitted { rules, opened, lease, .. } = admit(request)?;
    lease.end()?;
    request.evidence.key.as_deref().map(SigningKey::load_or_create).transpose()?;
    Ok(Rehearsal { backend: opened.backend(), placement: rules.placement, limits: opened.limits })
}

struct Admitted {
    daemon: Client,
    rules: Rules,
    table: Option<Table>,
    opened: Opened,
    lease: Lease,
    notes: Vec<String>,
}

/// Picks the backend, and gets the run its table and its cgroup.
fn admit(request: &Request) -> Result<Admitted, Error> {
    request.gate.iter().try_for_each(Gate::ensure_passed)?;
    request.ensure_identified(&request.policy)?;
    let places = &request.sources.places;
    let daemon = Client::new(Home::new(&places.runtime_dir));
    let backend = request.backend.settle(&daemon, request.policy.settings.network)?;
    let (mut rules, tabled) = Rules::new(&request.policy, backend, &places.state_dir)?;
    disposable::widen(request, &mut rules);
    let mut notes = Vec::new();
    let table = tabled.and_then(|table| {
        table.inspect_err(|why| notes.push(format!("the mediator decided every call, because {why}"))).ok()
    });
    let source = table.as_ref().map(Table::source);
    let (opened, lease) = daemon.open(source.as_ref(), rules.mode(), &request.policy.settings.limits)?;
    Ok(Admitted { daemon, rules, table, opened, lease, notes })
}

/// Builds the sandbox, and everything that must be there before its first call.
fn assemble(
    request: &Request,
    mut spec: Spec,
    rules: Arc<Rules>,
    opened: Opened,
    nest: Nest,
    daemon: Client,
    egress: Option<Started>,
) -> Result<(Paused, Arc<Live>, Mediator), Error> {
    let backend = opened.backend();
    let Opened { cgroup, hooks, mut limits, ticket } = opened;
    limits.tmp = limits.tmp.or_else(|| nix::sys::sysinfo::sysinfo().ok().map(|host| host.ram_total() / 4));
    // Only root may start a process in a cgroup that is not its own.
    let needs_adoption = cgroup.is_some() && !geteuid().is_root();
    let birthplace = cgroup.as_ref().filter(|_| !needs_adoption).map(|cgroup| cgroup.try_clone());
    spec.cgroup = birthplace.transpose().map_err(Error::during("open the run's cgroup"))?;
    spec.placement = rules.placement.clone();
    spec.backstop = (backend == Backend::Notify).then(|| once_approved(subjects::backstop(&request.policy)));
    (spec.tmp_size, spec.open_files) = (limits.tmp, limits.files);
    let mut start = describe(&spec, backend, &rules);
    let environment = subjects::environment(&spec.env);
    let mut paused = varek_sandbox::start(spec)?;
    if backend == Backend::Bpf && paused.inherited().len() > varek_common::run::MAX_INHERITED {
        return Err(Error::TooManyInherited(paused.inherited().len()));
    }
    if needs_adoption {
        daemon.adopt(paused.agent_pid().as_raw())?;
    }

    let held = inherited::describe(paused.inherited()).map_err(Error::during("examine a descriptor"))?;
    start.isolation = isolation(&paused, backend, &rules, limits);
    let root = paused.root().map_err(Error::during("open the run's root"))?;
    let sock_diag = paused.sock_diag().map_err(Error::during("reach the run's network"))?;
    let inside = (request.policy.settings.network == Network::Private).then(|| sock_diag.as_fd());
    let sockets = Sockets::new(paused.init_pid(), inside, held.iter().map(|held| held.inode).collect())?;
    let monitor = Monitor::new(limits, cgroup, &root, paused.init_pid());
    let (killer, doors) = (paused.killer(), paused.take_egress_descriptors());
    let parts = Parts { killer, hooks, ticket, egress, doors, monitor, sockets, daemon };
    let live = go_live(request, start, &rules, &held, parts)?;
    let seat = Seat { root, sock_diag, agent: paused.agent_pid() };
    let mediator = Mediator::start(varek_mediator::Config {
        killable_wait: true,
        inherited: held.into_iter().map(|held| held.copy).collect(),
        subagents: Nursery { scribe: live.scribe.clone(), nest, ticket }.for_mediator(environment),
        ..mediation(request, &live, seat, paused.take_listener())?
    })?;
    Ok((paused, live, mediator))
}

/// A backstop must leave room for what an answer can allow.
fn once_approved(layers: Arc<Layers>) -> Arc<Layers> {
    if layers.asks().next().is_some() { Arc::new(layers.approved()) } else { layers }
}

fn isolation(paused: &Paused, backend: Backend, rules: &Rules, limits: Limits) -> serde_json::Value {
    let mut isolation = json!(paused.isolation());
    isolation["hooks"] = (backend == Backend::Bpf).into();
    isolation["tracer"] = rules.placement.needs_tracer().into();
    // Landlock has no hook for them, so on `notify` only a `noexec` mount holds against a second thread.
    isolation["mappings_race_proof"] = (!rules.placement.mappings).into();
    isolation["limits"] = json!(limits);
    isolation
}

fn relay(output: Option<Diverted>, live: &Arc<Live>) -> std::io::Result<Vec<JoinHandle<()>>> {
    let live = live.clone();
    let exceeded = move || live.monitor.end_run(Limit::Output, &live.scribe);
    output.map_or(Ok(Vec::new()), |output| output.relay(exceeded))
}
