//! The daemon's life: its socket, its requests, and its watch over the wardens.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use varek_common::run::mode;

use crate::error::{Doing, Error};
use crate::metrics::Metrics;
use crate::protocol::{Channel, Envelope, FIRST_VERSION, MAX_TABLE_UPLOAD, Offer, Reply, Request, VERSION};
use crate::registry::{Registry, Run};
use crate::tables::Rejection;
use crate::{Backend, Home, LIVE_FOLDER, http, listeners, lock, nested, programs};

const REQUEST_PATIENCE: Duration = Duration::from_secs(5);
const UPLOAD_PATIENCE: Duration = Duration::from_secs(60);
const CONNECTIONS_PER_USER: usize = 64;
/// One person may have thousands of user ids.
const CONNECTIONS_OF_USERS: usize = 1024;
/// Users other than root take turns at sending a table larger than this.
const LARGE_UPLOAD: usize = 8 << 20;
/// A daemon that a run started ends after this long without one.
const IDLE_LIFE: Duration = Duration::from_secs(600);
const WATCH_INTERVAL_MS: u16 = 200;
const SKIP_CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub struct Options {
    pub home: Home,
    pub metrics: Option<SocketAddr>,
    /// Started by a run: fails without the hooks, does without metrics if the port is taken, and ends when idle.
    pub on_demand: bool,
    /// Another build of the programs.
    pub object: Option<PathBuf>,
}

pub struct Server {
    shared: Arc<Shared>,
    listener: UnixListener,
    /// With the hooks: for container runtimes.
    runtimes: Option<UnixListener>,
    metrics_listener: Option<TcpListener>,
    stop_signals: SignalFd,
    options: Options,
    _pid_file: File,
}

struct Shared {
    registry: Registry,
    metrics: Metrics,
    users: Mutex<HashMap<u32, Arc<User>>>,
    large_upload: Mutex<()>,
    /// Held for reading by each request, and for writing to leave the host.
    in_service: RwLock<()>,
    last_run: Mutex<Instant>,
}

/// Cloned once per open connection, which is how they are counted.
#[derive(Default)]
struct User {
    /// One table at a time bounds the memory and the CPU that a user can take.
    uploading: Mutex<()>,
}

impl Server {
    /// Returns once the daemon is ready: connections made from here on will be served.
    pub fn start(options: Options) -> Result<Self, Error> {
        let home = &options.home;
        let folder = home.runtime_dir().display();
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(home.runtime_dir())
            .doing(format_args!("create {folder}"))?;
        let pid_file = crate::pid_file::claim(home, options.on_demand)?;

        let stop = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
        stop.thread_block().doing("block signals")?;
        let stop_signals = SignalFd::with_flags(&stop, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC);
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).doing("read the limit on open files")?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).doing("raise the limit on open files")?;
        let metrics_listener = match options.metrics.map(|address| (address, TcpListener::bind(address))) {
            Some((_, Err(_))) if options.on_demand => None,
            Some((address, bound)) => Some(bound.doing(format_args!("serve metrics on {address}"))?),
            None => None,
        };

        let object =
            options.object.as_ref().map(|path| fs::read(path).doing(format_args!("read {}", path.display())));
        let registry = Registry::recover(home, object.transpose()?.as_deref().unwrap_or(programs::OBJECT))?;
        if options.on_demand {
            registry.kernel().inspect_err(|_| registry.leave_host())?;
        }
        let listener = Channel::listen(&home.socket()).doing(format_args!("listen in {folder}"))?;
        fs::set_permissions(home.socket(), Permissions::from_mode(0o666))
            .doing("open the socket to all users")?;
        let runtimes = registry.kernel.is_ok().then(|| Channel::listen(&home.listener_socket()));
        let runtimes = runtimes.transpose().doing(format_args!("listen in {folder}"))?;
        // Anyone may leave a link there, and only root may list them.
        let live = home.runtime_dir().join(LIVE_FOLDER);
        let made = fs::create_dir_all(&live)
            .and_then(|()| fs::set_permissions(&live, Permissions::from_mode(0o1733)));
        made.doing(format_args!("create {}", live.display()))?;
        let shared = Shared {
            registry,
            metrics: Metrics::new().map_err(io::Error::other).doing("register the metrics")?,
            users: Mutex::default(),
            large_upload: Mutex::default(),
            in_service: RwLock::default(),
            last_run: Instant::now().into(),
        };
        let stop_signals = stop_signals.doing("watch for signals")?;
        Ok(Self {
            shared: shared.into(),
            listener,
            runtimes,
            metrics_listener,
            stop_signals,
            options,
            _pid_file: pid_file,
        })
    }

    /// Why `bpf` runs will be refused, if they will.
    pub fn bpf_trouble(&self) -> Option<&str> {
        self.shared.registry.kernel.as_ref().err().map(String::as_str)
    }

    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.metrics_listener.as_ref()?.local_addr().ok()
    }

    /// Serves until told to stop. The hooks stay attached if any run is left.
    pub fn serve(self) -> Result<(), Error> {
        let (shared, listener) = (self.shared.clone(), self.listener);
        std::thread::spawn(move || shared.accept(&listener));
        if let Some(runtimes) = self.runtimes {
            let (shared, home) = (self.shared.clone(), self.options.home.clone());
            let pass_on =
                move |runtime| listeners::pass_on(&runtime, &shared.registry.kernel()?.containers, &home);
            std::thread::spawn(move || listeners::serve(&runtimes, pass_on));
        }
        if let Some(listener) = self.metrics_listener {
            let shared = self.shared.clone();
            std::thread::spawn(move || {
                http::serve(&listener, move || shared.metrics.render(&shared.registry))
            });
        }
        let (shared, registry) = (&self.shared, &self.shared.registry);
        let mut checked_for_skips = Instant::now();
        loop {
            for run in registry.take_orphans(WATCH_INTERVAL_MS) {
                shared.metrics.orphans.inc();
                shared.clear_away(run);
            }
            if checked_for_skips.elapsed() > SKIP_CHECK_INTERVAL {
                checked_for_skips = Instant::now();
                shared.stop_if_hooks_were_skipped()?;
            }
            let is_unwanted =
                || lock(&shared.last_run).elapsed() > IDLE_LIFE || !self.options.home.socket().exists();
            let is_stopped = matches!(self.stop_signals.read_signal(), Ok(Some(_)));
            if is_stopped || (self.options.on_demand && is_unwanted() && registry.is_idle()) {
                let _ = fs::remove_file(self.options.home.socket());
                let _ = fs::remove_file(self.options.home.listener_socket());
                // Kept until the process ends, so that no run is admitted after the hooks have gone.
                std::mem::forget(shared.in_service.write());
                registry.leave_host();
                return Ok(());
            }
        }
    }
}

impl Shared {
    fn accept(self: Arc<Self>, listener: &UnixListener) {
        for stream in listener.incoming() {
            let Ok(mut channel) = stream.map(|stream| Channel::new(stream, REQUEST_PATIENCE)) else {
                std::thread::sleep(Duration::from_millis(10));
                continue;
            };
            let Ok(peer) = channel.peer() else { continue };
            let mut users = lock(&self.users);
            users.retain(|_, user| Arc::strong_count(user) > 1);
            let open: usize = users.values().map(|user| Arc::strong_count(user) - 1).sum();
            let user = users.entry(peer.uid()).or_default().clone();
            drop(users);
            if Arc::strong_count(&user) > CONNECTIONS_PER_USER + 1
                || (peer.uid() != 0 && open >= CONNECTIONS_OF_USERS)
            {
                let _ = channel.send(&Reply::Busy, &[]);
                continue;
            }
            let call = Call { shared: self.clone(), channel, pid: peer.pid(), uid: peer.uid(), user };
            // Without a thread the connection closes, and the client asks again.
            let _ = std::thread::Builder::new().spawn(|| call.answer());
        }
    }

    fn clear_away(self: &Arc<Self>, run: Arc<Run>) {
        *lock(&self.last_run) = Instant::now();
        let shared = self.clone();
        let work =
            move || shared.registry.clear_away(&run).unwrap_or_else(|error| eprintln!("varek: {error}"));
        if std::thread::Builder::new().spawn(work.clone()).is_err() {
            work();
        }
    }

    fn stop_if_hooks_were_skipped(&self) -> Result<(), Error> {
        if !self.registry.kernel.as_ref().is_ok_and(|kernel| kernel.programs.were_skipped()) {
            return Ok(());
        }
        std::mem::forget(self.in_service.write());
        self.registry.take_all().iter().try_for_each(|run| self.registry.clear_away(run))?;
        self.registry.leave_host();
        Err(Error::NoBpf("its kernel skipped a hook, so every run has been ended".into()))
    }
}

/// One connection.
struct Call {
    shared: Arc<Shared>,
    channel: Channel,
    pid: i32,
    uid: u32,
    user: Arc<User>,
}

impl Call {
    fn answer(mut self) {
        let (reply, descriptors) = self.handle().unwrap_or_else(|error| match error {
            Error::NoBpf(why) => (Reply::NoBpf(why), Vec::new()),
            other => (Reply::Refused(other.to_string()), Vec::new()),
        });
        self.channel.extend(REQUEST_PATIENCE);
        let _ = self.channel.send(&reply, &descriptors.iter().map(AsFd::as_fd).collect::<Vec<_>>());
    }

    fn handle(&mut self) -> Result<(Reply, Vec<OwnedFd>), Error> {
        let (Envelope { version, request }, files) = self.channel.receive().doing("read the request")?;
        if version != VERSION && (version != FIRST_VERSION || matches!(request, Request::Open { .. })) {
            return Err(Error::Refused(format!(
                "the daemon speaks version {VERSION}, not {version}; restart it"
            )));
        }
        let shared = self.shared.clone();
        let registry = &shared.registry;
        let reply = match request {
            Request::Status => registry.kernel().map(|_| Reply::Done)?,
            Request::Open { table, mode, limits } => {
                let table = table.map(|offer| self.acquire(&offer)).transpose()?;
                let _in_service = shared.in_service.read();
                let run = registry.open(
                    self.pid,
                    self.uid,
                    table.map(|slot| (slot, mode & !(mode::REVOKED | mode::CONTAINER))),
                    &limits,
                )?;
                return Ok((Reply::Opened { ticket: run.ticket, limits: run.limits }, run.descriptors));
            }
            Request::Claim { .. } if self.uid != 0 => {
                return Err(Error::Refused("only root may confine a container".into()));
            }
            Request::Claim { init, limits } => {
                let _in_service = shared.in_service.read();
                registry.claim(self.pid, init, &limits).map(|()| Reply::Done)?
            }
            Request::OpenContainer { table, mode, limits, entrance } => {
                let run = registry.run_of(self.pid, self.uid)?;
                let cgroup =
                    run.cgroup.as_ref().ok_or_else(|| Error::Refused("this run has no cgroup".into()))?;
                let run =
                    registry.open_container(cgroup, (self.acquire(&table)?, mode), &limits, entrance)?;
                return Ok((Reply::Opened { ticket: run.ticket, limits: run.limits }, run.descriptors));
            }
            Request::Report(report) => {
                shared.metrics.add(&report)?;
                registry.meet(self.pid, self.uid);
                Reply::Done
            }
            Request::Close => {
                registry.run_of(self.pid, self.uid)?;
                let run =
                    registry.take(self.pid).ok_or_else(|| Error::Refused("the run has ended".into()))?;
                let on_bpf = registry.kernel.as_ref().ok().filter(|_| run.backend == Backend::Bpf);
                let lost =
                    on_bpf.zip(run.cgroup.as_ref()).map_or(0, |(kernel, it)| kernel.slots.lost(it.id()));
                shared.metrics.lost.inc_by(lost);
                shared.clear_away(run);
                Reply::Number(lost)
            }
            request => self.steer(&*registry.run_of(self.pid, self.uid)?, request, files.first())?,
        };
        Ok((reply, Vec::new()))
    }

    /// The requests about a run that has begun.
    fn steer(&mut self, run: &Run, request: Request, file: Option<&OwnedFd>) -> Result<Reply, Error> {
        let refused = |why: &str| Error::Refused(why.to_owned());
        let cgroup = run.cgroup.as_ref().ok_or_else(|| refused("this run has no cgroup"))?;
        if let Request::Adopt { agent } = request {
            return cgroup.adopt(agent, run.warden, run.owner).map(|()| Reply::Done);
        }
        if let (Request::Settle { subagent, .. }, Backend::Notify) = (&request, run.backend) {
            return nested::settle(cgroup, subagent.number, subagent.pid).map(|()| Reply::Done);
        }
        if run.backend != Backend::Bpf {
            return Err(refused("this run is not on `bpf`"));
        }
        let shared = self.shared.clone();
        let kernel = shared.registry.kernel()?;
        match request {
            Request::Grant { thread, inodes } => kernel.slots.grant(cgroup.id(), thread, &inodes)?,
            Request::Settle { subagent, table: Some(offer) } => {
                kernel.settle(cgroup, &subagent, self.acquire(&offer)?)?;
            }
            Request::Revoke => {
                kernel.slots.revoke(cgroup.id());
                kernel.tables.await_hooks()?;
            }
            Request::LinksMade => {
                let file = file.ok_or_else(|| refused("no file came with the request"))?;
                return Ok(Reply::Number(kernel.slots.links_made(cgroup.id(), file.as_fd())));
            }
            Request::Reload { .. } if cgroup.is_foreign => {
                return Err(refused("a container keeps its policy"));
            }
            Request::Reload { table: offer, mode } => {
                let mode = mode & !mode::CONTAINER;
                return Ok(Reply::Number(kernel.switch_table(cgroup, self.acquire(&offer)?, mode)?.0));
            }
            _ => return Err(refused("the request is out of place")),
        }
        Ok(Reply::Done)
    }

    /// Finds an offered table among those loaded, or asks for it and has it checked.
    fn acquire(&mut self, offer: &Offer) -> Result<u32, Error> {
        let (shared, user) = (self.shared.clone(), self.user.clone());
        let tables = &shared.registry.kernel()?.tables;
        if let Some(slot) = tables.acquire(&offer.key) {
            return Ok(slot);
        }
        let size = offer.lengths.iter().fold(0, |sum: usize, len| sum.saturating_add(*len));
        if size > MAX_TABLE_UPLOAD {
            return Err(Error::Refused(format!(
                "a table may come to {} MiB at most",
                MAX_TABLE_UPLOAD >> 20
            )));
        }
        let _turn = lock(&user.uploading);
        let _large_turn = (size > LARGE_UPLOAD && self.uid != 0).then(|| lock(&shared.large_upload));
        self.channel.extend(UPLOAD_PATIENCE);
        self.channel.send(&Reply::SendTable, &[]).doing("ask for the table")?;
        let [layers, cells, certificate] =
            offer.lengths.map(|len| self.channel.read_bytes(len).doing("read the table"));
        tables.load(&layers?, &cells?, &certificate?, self.uid).map_err(|rejection| match rejection {
            Rejection::Other(error) => error,
            Rejection::Certificate(_) => {
                shared.metrics.certificates_rejected.inc();
                Error::Refused(rejection.to_string())
            }
        })
    }
}
