//! The steps of a container's run, in order.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::thread;

use nix::unistd::{Pid, alarm};
use serde_json::json;
use varek_daemon::{Backend, Client, Entrance, Home, Lease, Opened};
use varek_mediator::Mediator;
use varek_policy::Places;
use varek_sandbox::{Spec, filter};

use super::config::{self, Config};
use super::hook::State;
use super::init::Init;
use super::mediators::{Inlet, Latecomers};
use super::order::explain;
use super::stage::Stage;
use super::{Order, inside, terms};
use crate::control::{self, Door};
use crate::egress::Started;
use crate::limits::Monitor;
use crate::orders::Steering;
use crate::sockets::Sockets;
use crate::steps::{Parts, Seat, conclude, describe, go_live, mediation};
use crate::watch::{Live, Watch};
use crate::{Error, Request};

const READY_SECONDS: u32 = 300;

/// A container that its runtime is still building, and that can launch nothing.
pub struct Claimed {
    // Dropped in this order, so that nothing is left to clear away when the runtime sees the container stop.
    inlet: Inlet,
    pub stage: Stage,
    pub init: Init,
    pub state: State,
    pub config: Config,
    pub order: Order,
    pub places: Places,
    daemon: Client,
}

/// A container whose rules are in the kernel, and whose first process is still held.
struct Ready {
    request: Request,
    live: Arc<Live>,
    lease: Lease,
    mediator: Mediator,
    door: Door,
    watch: Watch,
    _resolver_port: Option<OwnedFd>,
}

impl Claimed {
    /// Refuses all that can be known by now, since here the runtime still passes the reason on.
    pub fn new(places: &Places, folder: &Path, state: State) -> Result<Self, Error> {
        varek_sys::process::share_heaps();
        let (stage, order) = Stage::take(folder, places)?;
        let (config, pid): (Config, _) = (config::read(&state.bundle)?, Pid::from_raw(state.pid));
        config.ensure_fit(&state.bundle, places, &stage)?;
        Init::ensure_apart(pid)?;
        let foreseen = terms::foresee(&stage, places, &order)?;
        terms::rules(&foreseen, places, &order)?.1.keep();

        let daemon = Client::never_starting(Home::new(&places.runtime_dir));
        let inlet = Inlet::open(daemon.home(), &state.id).map_err(Error::during("listen for the daemon"))?;
        daemon.claim(state.pid, &foreseen.settings.limits).map_err(explain)?;
        let init = Init::seize(pid, &stage.bare_root())
            .map_err(Error::during("hold the container's first process"))?;
        Ok(Self { inlet, stage, init, state, config, order, places: places.clone(), daemon })
    }

    /// Sees the container to its end. Returns what its operator should hear.
    pub fn attend(self) -> Result<Vec<String>, Error> {
        if !self.init.hold_at_launch().map_err(Error::during("follow the container's runtime"))? {
            return Ok(Vec::new());
        }
        // A FIFO in the image could hold the warden, and with it the container, for ever.
        alarm::set(READY_SECONDS);
        let Ready { request, live, lease, mediator, door, watch, _resolver_port } =
            self.make_ready().inspect_err(|error| self.init.tell(&error.to_string()))?;
        alarm::cancel();
        let latecomers = Latecomers::default();
        let steering = Steering { live: &live, mediator: &mediator, request: &request, has_landlock: false };
        let obey = |order, uid| match order {
            control::Order::Reload { .. } => Err("a container keeps the policy that it began with".into()),
            order => latecomers.between_calls(|| steering.obey(order, uid)),
        };
        let mediate = |listener| Ok(Mediator::start(mediation(&request, &live, self.seat()?, listener)?)?);
        let outcome = thread::scope(|scope| {
            let named = |name: &str| thread::Builder::new().name(name.into());
            let started = named("varek-control").spawn_scoped(scope, || door.serve(obey)).and_then(|_| {
                named("varek-inlet").spawn_scoped(scope, || latecomers.serve(&self.inlet, mediate))
            });
            let outcome = started.and_then(|_| steering.watch_expiry(scope)).map(|_expiry| {
                self.init.release(|| live.sockets.processes());
                self.init.wait()
            });
            door.close();
            self.inlet.close();
            outcome
        });
        let outcome = outcome.map_err(Error::during("start a thread"))?;
        live.sockets.await_end();
        drop(latecomers);
        let notes = [request.policy.notices.clone(), mediator.finish().lines()].concat();
        let ended = conclude(&live, watch, lease, outcome, notes)?;
        Ok(ended.notes.into_iter().chain([format!("ended; its run is {}", ended.summary.run)]).collect())
    }

    fn make_ready(&self) -> Result<Ready, Error> {
        let Self { init, order, places, daemon, .. } = self;
        let program = varek_sys::bpf::filters::newest_filter(init.pid);
        let program = program.map_err(Error::during("read the container's seccomp filter back"))?;
        let user = &self.config.process.user;
        let entrant = filter::check_compiled(&program, user.uid, user.gid)?.0;
        let listener = self.inlet.first().map_err(Error::during("get the container's seccomp listener"))?;

        let seat = self.seat()?;
        let request = self.request(&seat.root)?;
        let (rules, table) = terms::rules(&request.policy, places, order)?;
        let egress = Started::for_run(&request)?;
        let mut spec = self.spec(&request, egress.as_ref(), &seat.root)?;
        let mut start = describe(&spec, Backend::Bpf, &rules);
        let doors = spec.egress.as_mut().map(inside::listen).transpose();
        let doors = doors.map_err(Error::during("listen in the container's network"))?.unwrap_or_default();
        if let Some(view) = &spec.egress {
            inside::show(&view.files, &self.stage.generated(), seat.root.as_fd(), init.handle())?;
        }
        let entrance = Entrance { entrant, resolver: spec.egress.and_then(|egress| egress.resolver) };
        let _resolver_port = entrance.resolver.map(inside::occupy).transpose();
        let _resolver_port = _resolver_port.map_err(Error::during("listen in the container's network"))?;
        let stated = &request.policy.settings.limits;
        let (Opened { cgroup, hooks, limits, ticket }, lease) =
            daemon.open_container(&table.source(), rules.mode(), stated, entrance).map_err(explain)?;
        table.keep();

        let held = init.inherited().map_err(Error::during("examine a descriptor"))?;
        if held.len() > varek_common::run::MAX_INHERITED {
            return Err(Error::TooManyInherited(held.len()));
        }
        start.isolation = json!({
            "container": { "id": self.state.id, "labels": order.labels, "filter_instructions": program.len() },
            "namespaces": self.config.own_namespaces(), "user_namespace": false,
            "uid": user.uid, "gid": user.gid, "landlock": varek_sandbox::Landlock::Unused, "noexec_mounts": [],
            "killable_wait": false, "hooks": true, "tracer": false, "mappings_race_proof": true, "limits": limits,
        });
        let sockets = Sockets::new(init.pid, None, held.iter().map(|held| held.inode).collect())?;
        let sockets =
            sockets.of_container(cgroup.as_ref()).map_err(Error::during("open the container's cgroup"))?;
        let monitor = Monitor::new(limits, cgroup, &seat.root, init.pid);
        let parts = Parts {
            killer: init.killer.clone(),
            hooks,
            ticket,
            egress,
            doors,
            monitor,
            sockets,
            daemon: daemon.clone(),
        };
        let live = go_live(&request, start, &Arc::new(rules), &held, parts)?;
        let inherited = held.into_iter().map(|held| held.copy).collect();
        let mediator = Mediator::start(varek_mediator::Config {
            inherited,
            ..mediation(&request, &live, seat, listener)?
        })?;
        let door = Door::open(places, live.scribe.desk().stream.run_id())?;
        live.scribe.desk().meter.report.started =
            Some((Backend::Bpf, request.began.elapsed().as_micros() as u64));
        Ok(Ready { watch: Watch::start(&live)?, request, live, lease, mediator, door, _resolver_port })
    }

    /// The container as a sandbox would be described, with the files that lead its programs to the egress process.
    fn spec(&self, request: &Request, egress: Option<&Started>, root: &OwnedFd) -> Result<Spec, Error> {
        inside::as_user(root.as_fd(), self.init.handle(), &request.account.identity, || {
            if egress.is_some() && !inside::is_plain_or_missing("/etc/nsswitch.conf") {
                return Err(config::unfit("have a plain file, or none, at /etc/nsswitch.conf"));
            }
            let mut spec = Spec { env: request.set.clone(), ..request.spec()? };
            egress.iter().for_each(|egress| egress.furnish(&mut spec));
            Ok(spec)
        })
    }

    fn seat(&self) -> Result<Seat, Error> {
        Ok(Seat {
            root: self.init.root().map_err(Error::during("open the container's root"))?,
            sock_diag: varek_sys::diag::socket().map_err(Error::during("reach the container's network"))?,
            agent: self.init.pid,
        })
    }
}
