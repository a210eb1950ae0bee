//! The warden's side of the protocol.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::unistd::geteuid;
use varek_common::run::Ticket;
use varek_policy::Limits;

use crate::cgroup::{Cgroup, Runs, without_cgroup};
use crate::error::{Doing, Error};
use crate::protocol::{Channel, Entrance, Envelope, Offer, Reply, Request, SubAgent, TableKey, VERSION};
use crate::{Backend, Home, Report, nested};

/// Covers waiting behind other runs' tables on a busy host.
const PATIENCE: Duration = Duration::from_secs(300);
/// How long a call waits for a daemon that is restarting.
const RESTART_PATIENCE: Duration = Duration::from_secs(3);
const REPORT_PATIENCE: Duration = Duration::from_secs(2);

/// A compiled table, as the daemon is offered it.
pub struct TableSource<'a> {
    /// The layers, as JSON.
    pub layers: &'a [u8],
    pub layers_digest: &'a str,
    pub cells: &'a [u8],
    pub cells_digest: &'a str,
    pub certificate: &'a [u8],
}

impl TableSource<'_> {
    fn parts(&self) -> [&[u8]; 3] {
        [self.layers, self.cells, self.certificate]
    }

    fn offer(&self) -> Offer {
        let key = TableKey { layers: self.layers_digest.to_owned(), table: self.cells_digest.to_owned() };
        Offer { key, lengths: self.parts().map(<[u8]>::len) }
    }
}

/// A run that the daemon has admitted.
pub struct Opened {
    pub ticket: Ticket,
    /// The limits in force.
    pub limits: Limits,
    pub cgroup: Option<OwnedFd>,
    /// On `bpf`.
    pub hooks: Option<Handles>,
}

pub struct Handles {
    /// The run's `cgroup.freeze`.
    pub freezer: File,
    pub ring: OwnedFd,
    pub bell: OwnedFd,
    pub addresses: OwnedFd,
}

impl Opened {
    pub fn backend(&self) -> Backend {
        if self.hooks.is_some() { Backend::Bpf } else { Backend::Notify }
    }
}

/// A run's hold on its cgroup and its place with the daemon. If it is only dropped, the daemon clears up when this
/// process ends.
pub struct Lease {
    client: Client,
    is_on_bpf: bool,
    /// A cgroup made without a daemon.
    own: Option<(Runs, Cgroup)>,
}

impl Lease {
    pub fn nest(&self) -> Nest {
        Nest { client: self.client.clone(), own: self.own.as_ref().map(|(_, cgroup)| cgroup.clone()) }
    }

    /// Returns how many calls were refused because the ring was full. On `bpf`, root restarts a dead daemon for this,
    /// so that the run's cgroup and maps are cleared away.
    pub fn end(self) -> Result<u64, Error> {
        if self.is_on_bpf {
            return number(self.client.call_or_start(Request::Close, None, &[])?);
        }
        let _ = self.client.call(&envelope(Request::Close), None, &[], REPORT_PATIENCE);
        Ok(0)
    }
}

impl Drop for Lease {
    /// With no daemon, runs clear up after those that were killed.
    fn drop(&mut self) {
        if let Some((runs, cgroup)) = &self.own {
            let _ = cgroup.destroy();
            runs.sweep();
        }
    }
}

/// The way to give a run's sub-agents cgroups of their own.
pub struct Nest {
    client: Client,
    own: Option<Cgroup>,
}

impl Nest {
    /// Returns whether the process got a cgroup. Only on `bpf`, where it has a table, does anything depend on that.
    pub fn settle(&self, subagent: SubAgent, table: Option<&TableSource>) -> Result<bool, Error> {
        let request = Request::Settle { subagent, table: table.map(TableSource::offer) };
        Ok(match (&self.own, table) {
            (_, Some(_)) => self.client.call_or_wait(request, table, &[]).map(|_| true)?,
            (Some(run), None) => nested::settle(run, subagent.number, subagent.pid).is_ok(),
            (None, None) => self.client.call(&envelope(request), None, &[], REPORT_PATIENCE).is_ok(),
        })
    }
}

#[derive(Clone)]
pub struct Client {
    home: Home,
    /// Whether it starts a daemon when there is none.
    may_start: bool,
}

impl Client {
    pub fn new(home: Home) -> Self {
        Self { home, may_start: geteuid().is_root() }
    }

    /// For a container's warden, whose network and cgroup are no place for the node's daemon.
    pub fn never_starting(home: Home) -> Self {
        Self { home, may_start: false }
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    /// Succeeds if a daemon with working hooks answers. Root starts one if there is none.
    pub fn ensure_hooks(&self) -> Result<(), Error> {
        self.call_or_start(Request::Status, None, &[]).map(drop)
    }

    /// Like [`Client::ensure_hooks`], but never starts a daemon.
    pub fn check_hooks(&self) -> Result<(), Error> {
        self.call(&envelope(Request::Status), None, &[], PATIENCE).map(drop)
    }

    /// Begins this process's run: on `bpf` if it has a table. A run without one needs no daemon.
    pub fn open(
        &self,
        table: Option<&TableSource>,
        mode: u64,
        limits: &Limits,
    ) -> Result<(Opened, Lease), Error> {
        let request = Request::Open { table: table.map(TableSource::offer), mode, limits: *limits };
        let answer = match table {
            Some(_) => self.call_or_start(request, table, &[]),
            None => self.call(&envelope(request), None, &[], PATIENCE),
        };
        match answer {
            Err(Error::NoDaemon) if table.is_none() => self.open_alone(limits),
            answer => self.opened(answer?, table.is_some()),
        }
    }

    /// Begins this process's run in the cgroup of a container's first process, where nothing can now be launched.
    pub fn claim(&self, init: i32, limits: &Limits) -> Result<(), Error> {
        self.call(&envelope(Request::Claim { init, limits: *limits }), None, &[], PATIENCE).map(drop)
    }

    /// Puts the container that this process has claimed under a table.
    pub fn open_container(
        &self,
        table: &TableSource,
        mode: u64,
        limits: &Limits,
        entrance: Entrance,
    ) -> Result<(Opened, Lease), Error> {
        let request = Request::OpenContainer { table: table.offer(), mode, limits: *limits, entrance };
        self.opened(self.call_or_wait(request, Some(table), &[])?, true)
    }

    fn opened(
        &self,
        (reply, descriptors): (Reply, Vec<OwnedFd>),
        is_on_bpf: bool,
    ) -> Result<(Opened, Lease), Error> {
        let Reply::Opened { ticket, limits } = reply else { return Err(unexpected()) };
        let mut descriptors = descriptors.into_iter();
        let cgroup = descriptors.next();
        let hooks = <[OwnedFd; 4]>::try_from(Vec::from_iter(descriptors)).ok();
        let hooks = hooks.map(|[freezer, ring, bell, addresses]| Handles {
            freezer: freezer.into(),
            ring,
            bell,
            addresses,
        });
        if hooks.is_some() != is_on_bpf {
            return Err(unexpected());
        }
        let lease = Lease { client: self.clone(), is_on_bpf, own: None };
        Ok((Opened { ticket: Ticket(ticket), limits, cgroup, hooks }, lease))
    }

    /// Root makes the run's cgroup itself, where one would enforce anything.
    fn open_alone(&self, stated: &Limits) -> Result<(Opened, Lease), Error> {
        let mut lease = Lease { client: self.clone(), is_on_bpf: false, own: None };
        let is_useful = geteuid().is_root() && Runs::host_has_controllers();
        let (limits, cgroup) = match is_useful.then(|| Runs::open(&self.home, Backend::Notify).ok()).flatten()
        {
            Some(runs) => {
                let cgroup = runs.create(std::process::id() as i32)?;
                let (runs, cgroup) = lease.own.insert((runs, cgroup));
                (runs.limit(cgroup, stated, std::process::id() as i32)?, Some(cgroup.folder()?.into()))
            }
            None => (without_cgroup(stated)?, None),
        };
        Ok((Opened { ticket: Ticket(0), limits, cgroup, hooks: None }, lease))
    }

    pub fn adopt(&self, agent: i32) -> Result<(), Error> {
        self.call_or_wait(Request::Adopt { agent }, None, &[]).map(drop)
    }

    pub fn grant(&self, thread: u32, inodes: &[u64]) -> Result<(), Error> {
        self.call_or_wait(Request::Grant { thread, inodes: inodes.to_vec() }, None, &[]).map(drop)
    }

    /// How many of a file's links the run accounts for.
    pub fn links_made(&self, file: BorrowedFd) -> Result<u64, Error> {
        number(self.call_or_wait(Request::LinksMade, None, &[file])?)
    }

    pub fn revoke(&self) -> Result<(), Error> {
        self.call_or_wait(Request::Revoke, None, &[]).map(drop)
    }

    pub fn reload(&self, table: &TableSource, mode: u64) -> Result<Ticket, Error> {
        number(self.call_or_wait(Request::Reload { table: table.offer(), mode }, Some(table), &[])?)
            .map(Ticket)
    }

    pub fn report(&self, report: &Report) -> Result<(), Error> {
        self.call(&envelope(Request::Report(report.clone())), None, &[], REPORT_PATIENCE).map(drop)
    }

    fn call_or_wait(&self, request: Request, table: Option<&TableSource>, files: &[BorrowedFd]) -> Answer {
        if self.may_start {
            return self.call_or_start(request, table, files);
        }
        let (request, began) = (envelope(request), Instant::now());
        loop {
            match self.call(&request, table, files, PATIENCE) {
                Err(Error::NoDaemon) if began.elapsed() < RESTART_PATIENCE => pause(),
                answer => return answer,
            }
        }
    }

    fn call_or_start(&self, request: Request, table: Option<&TableSource>, files: &[BorrowedFd]) -> Answer {
        let (request, began) = (envelope(request), Instant::now());
        loop {
            match self.call(&request, table, files, PATIENCE) {
                Err(Error::NoDaemon) if self.may_start && began.elapsed() < PATIENCE => {
                    self.start_daemon()?
                }
                answer => return answer,
            }
        }
    }

    /// Returns when the daemon that it started is ready, or shortly if another is starting or stopping.
    fn start_daemon(&self) -> Result<(), Error> {
        let is_taken = || File::open(self.home.pid_file()).is_ok_and(|file| file.try_lock_shared().is_err());
        if !is_taken() {
            let mut daemon = Command::new("/proc/self/exe");
            daemon
                .args(["daemon", "--on-demand"])
                .arg(self.home.runtime_dir())
                .env_clear()
                .stdin(Stdio::null());
            let said = std::os::unix::process::CommandExt::arg0(&mut daemon, "varek").output();
            match serde_json::from_slice(&said.doing("start the daemon")?.stdout) {
                Ok(Reply::Done) => return Ok(()),
                Ok(Reply::NoBpf(why)) => return Err(Error::NoBpf(why)),
                Ok(Reply::Refused(why)) => return Err(Error::Refused(why)),
                Ok(_) | Err(_) => {}
            }
        }
        pause();
        Ok(())
    }

    fn call(
        &self,
        request: &Envelope,
        table: Option<&TableSource>,
        files: &[BorrowedFd],
        patience: Duration,
    ) -> Answer {
        let began = Instant::now();
        loop {
            return match self.exchange(request, table, files, patience) {
                Ok((Reply::Busy, _)) if began.elapsed() < patience => {
                    pause();
                    continue;
                }
                Ok((Reply::Busy, _)) => {
                    Err(Error::Refused("the daemon has too many of your requests".into()))
                }
                Ok((Reply::NoBpf(why), _)) => Err(Error::NoBpf(why)),
                Ok((Reply::Refused(why), _)) => Err(Error::Refused(why)),
                Ok(answer) => Ok(answer),
                Err(error) if is_absence(&error) => Err(Error::NoDaemon),
                Err(error) => Err(error).doing("talk to the daemon"),
            };
        }
    }

    fn exchange(
        &self,
        request: &Envelope,
        table: Option<&TableSource>,
        files: &[BorrowedFd],
        patience: Duration,
    ) -> io::Result<(Reply, Vec<OwnedFd>)> {
        let mut channel = Channel::connect(&self.home.socket(), patience)?;
        // Whoever else listens there could claim to confine a run and do nothing.
        if channel.peer()?.uid() != 0 && !matches!(request.request, Request::Report(_) | Request::Close) {
            return Err(io::ErrorKind::NotFound.into());
        }
        // A busy daemon answers and hangs up without reading.
        let sent = channel.send(request, files);
        match (channel.receive().map_err(|error| sent.err().unwrap_or(error))?, table) {
            ((Reply::SendTable, _), Some(table)) => {
                table.parts().iter().try_for_each(|part| channel.write_all(part))?;
                channel.receive()
            }
            (answer, _) => Ok(answer),
        }
    }
}

type Answer = Result<(Reply, Vec<OwnedFd>), Error>;

/// What a daemon started on demand prints for the run that started it, before it closes its output.
pub fn start_notice(outcome: Result<(), &Error>) -> String {
    let reply = match outcome {
        Ok(()) => Reply::Done,
        Err(Error::AlreadyRunning(_)) => Reply::Busy,
        Err(Error::NoBpf(why)) => Reply::NoBpf(why.clone()),
        Err(other) => Reply::Refused(other.to_string()),
    };
    serde_json::to_string(&reply).unwrap_or_default()
}

fn envelope(request: Request) -> Envelope {
    Envelope { version: VERSION, request }
}

/// Whether there is no daemon, or it died during the call.
fn is_absence(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(
        error.kind(),
        NotFound | PermissionDenied | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof
    )
}

fn number((reply, _): (Reply, Vec<OwnedFd>)) -> Result<u64, Error> {
    if let Reply::Number(number) = reply { Ok(number) } else { Err(unexpected()) }
}

fn unexpected() -> Error {
    Error::Refused("the daemon's reply does not fit the request".into())
}

fn pause() {
    std::thread::sleep(Duration::from_millis(50));
}
