//! The egress process, from its first order to its last.

use std::io::{self, BufReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::{self, Gid, Uid};
use tokio::sync::{Notify, mpsc};
use varek_sys::diag::Diag;

use crate::names::{self, AskerKey, Lookup, Names};
use crate::proxy::{self, Asks, Connections, Inspector};
use crate::rules::Rules;
use crate::secrets::{Credentials, Fetcher, Tokens, Way, keep_leases};
use crate::shared::{Reporter, Shared};
use crate::wire::{self, Order, Report};
use crate::{Config, Event, Failure, Ready, lock};

const NOBODY: u32 = 65534;
/// How long the process may outlive its warden, to revoke leases.
const LAST_RITES: Duration = Duration::from_secs(5);
/// Two sockets, a pipe in each direction, and under `ask` rules a copy of one socket.
const DESCRIPTORS_PER_CONNECTION: u64 = 7;
const SPARE_DESCRIPTORS: u64 = 256;

/// The whole life of the process that [`crate::Egress::start`] launches.
pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("varek: the egress process failed: {error}; only `varek run` starts it");
            ExitCode::from(2)
        }
    }
}

fn run() -> Result<(), Failure> {
    varek_sys::bpf::close_inherited();
    prctl::set_name(c"varek-proxy")?;
    prctl::set_dumpable(false)?;
    // A signal to the warden's whole session or cgroup must leave time to revoke the leases.
    for signal in [Signal::SIGPIPE, Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM] {
        varek_sys::process::set_ignored(signal, true)?;
    }
    let mut orders = BufReader::new(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?));
    let reporter =
        Reporter { socket: io::stdout().as_fd().try_clone_to_owned()?.into(), lost: Notify::new() };
    let Some(Order::Start(config)) = wire::receive(&mut orders)? else {
        return Err("it got no settings".into());
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let ended = runtime.block_on(async {
        let (lookup, credentials) =
            (Arc::new(Lookup::new(config.options.dns_server)), Credentials::default());
        let Config { subjects, settings, mut options } = *config;
        let rules = Rules::new(subjects, settings.proxy.as_ref());
        let (log, mut fetches) = mpsc::unbounded_channel();
        let prepared = async {
            let mut ready = credentials
                .fetch(&settings.credentials, options.secrets_conf.clone(), lookup.clone())
                .await?;
            // It holds the values of `env:` credentials, which must not outlast a revocation.
            varek_sys::process::wipe_environment()?;
            let inspector = match settings.proxy.as_ref().filter(|proxy| proxy.inspect) {
                Some(proxy) => Some(Inspector::new(
                    options.trust_bundle.clone(),
                    rules.inspected_names(proxy),
                    &mut ready,
                )?),
                None => None,
            };
            let (resources, proxy) = (&settings.mcp_resources, settings.proxy.as_ref());
            let mut fetchers = None;
            if let Some(inspector) = inspector.as_ref().filter(|_| !resources.is_empty()) {
                let watched = |fetcher: Fetcher| fetcher.through(proxy).watched(rules.ceilings(), &log);
                let issuers = watched(Fetcher::new(&options)?);
                ready.trusted_files.extend_from_slice(issuers.trusted_files());
                fetchers =
                    Some((watched(Fetcher::trusting(&inspector.trust, Way::new(lookup.clone()))), issuers));
            }
            options.limits.connections = options.limits.connections.min(room_for_connections()?);
            drop_privileges().map_err(|error| format!("the egress process cannot give up root: {error}"))?;
            let mut tokens = Tokens::new(options.user_token_sha256.take());
            if let Some((servers, issuers)) = fetchers {
                tokens.trust(resources, servers, issuers).await?;
            }
            credentials.check_audiences(&tokens)?;
            Ok::<(Ready, _, _), Failure>((ready, inspector, tokens))
        };
        let (ready, inspector, tokens) = match prepared.await {
            Ok(prepared) => prepared,
            Err(error) => {
                credentials.revoke_leases().await;
                return Ok(reporter.send(&Report::Started(Err(error.to_string())))?);
            }
        };
        let shared = Arc::new(Shared {
            settings,
            limits: options.limits,
            rules: Mutex::new(Arc::new(rules)),
            revoked: false.into(),
            names: Names::new(lookup),
            connections: Connections::default(),
            asks: Asks::default(),
            credentials,
            tokens,
            inspector,
            reporter,
            started: Instant::now(),
        });
        let _ = shared.reporter.send(&Report::Started(Ok(ready)));
        let record_fetches = async {
            while let Some(event) = fetches.recv().await {
                shared.reporter.note(event);
            }
        };
        // `log` keeps the first from ending.
        let ended = tokio::select! {
            biased;
            () = record_fetches => Ok(()),
            ended = obey(&shared, orders) => ended,
        };
        shared.revoked.store(true, Ordering::Relaxed);
        shared.credentials.wipe();
        shared.connections.close("closed", |_| true);
        if let Some(event) = shared.credentials.revoke_leases().await {
            shared.reporter.note(event);
        }
        ended
    });
    // Nothing waits for an issuer that is slow to give its keys.
    runtime.shutdown_background();
    ended
}

async fn obey(shared: &Arc<Shared>, orders: BufReader<UnixStream>) -> Result<(), Failure> {
    let mut orders = listen(orders)?;
    let (mut names, leases) =
        (tokio::spawn(names::maintain(shared.clone())), tokio::spawn(keep_leases(shared.clone())));
    loop {
        let order = tokio::select! {
            order = orders.recv() => order,
            () = shared.reporter.lost.notified() => None,
        };
        let Some(order) = order else { return Ok(()) };
        match order {
            Order::Start(_) => return Err("it was started twice".into()),
            Order::Serve(key) => serve(shared, key)?,
            Order::Connection { cookie, destination, caller } => {
                shared.connections.announce(cookie, destination, caller);
            }
            Order::Seen(generation) => _ = shared.names.seen.send_replace(generation),
            Order::Reload(subjects) => {
                let rules = Arc::new(Rules::new(subjects, shared.settings.proxy.as_ref()));
                *lock(&shared.rules) = rules.clone();
                shared.reporter.note(Event::Reloaded);
                shared.asks.void();
                shared.connections.close("reloaded", |open| !open.is_allowed_by(&rules));
                std::mem::replace(&mut names, tokio::spawn(names::maintain(shared.clone()))).abort();
            }
            Order::Answer(ask, answer) => shared.asks.answer(ask, answer),
            Order::Revoke => {
                shared.revoked.store(true, Ordering::Relaxed);
                leases.abort();
                shared.credentials.wipe();
                let connections = shared.connections.close("revoked", |_| true);
                // The closed connections' tasks are dropped first, and their sockets with them.
                tokio::task::yield_now().await;
                shared.reporter.note(Event::RevocationProxy { connections });
                if let Some(event) = shared.credentials.revoke_leases().await {
                    shared.reporter.note(event);
                }
            }
        }
    }
}

/// Reads orders on a thread of its own, so that the warden can write while this process waits to report.
fn listen(mut socket: BufReader<UnixStream>) -> io::Result<mpsc::UnboundedReceiver<Order>> {
    let (sender, receiver) = mpsc::unbounded_channel();
    std::thread::Builder::new().spawn(move || {
        while let Ok(Some(order)) = wire::receive(&mut socket) {
            let _ = sender.send(order);
        }
        drop(sender);
        std::thread::sleep(LAST_RITES);
        std::process::exit(1)
    })?;
    Ok(receiver)
}

fn serve(shared: &Arc<Shared>, key: AskerKey) -> Result<(), Failure> {
    let (_, sockets) = varek_sys::descriptors::receive(shared.reporter.socket.as_fd(), &mut [0], 3)?;
    let [stub, proxy, diag] =
        <[OwnedFd; 3]>::try_from(sockets).map_err(|_| "the run's sockets did not arrive")?;
    let (stub, proxy) = (std::net::UdpSocket::from(stub), std::net::TcpListener::from(proxy));
    stub.set_nonblocking(true)?;
    proxy.set_nonblocking(true)?;
    tokio::spawn(names::stub::serve(shared.clone(), stub.try_into()?, key));
    tokio::spawn(proxy::serve(shared.clone(), proxy.try_into()?, Diag::new(diag)));
    Ok(())
}

fn room_for_connections() -> nix::Result<usize> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    Ok((most.saturating_sub(SPARE_DESCRIPTORS) / DESCRIPTORS_PER_CONNECTION).max(1) as usize)
}

/// Called while there is one thread, since capabilities are each thread's own.
fn drop_privileges() -> nix::Result<()> {
    if Uid::effective().is_root() {
        let (user, group) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
        let changed = unistd::setgroups(&[])
            .and_then(|()| unistd::setresgid(group, group, group))
            .and_then(|()| unistd::setresuid(user, user, user));
        // A user namespace that maps only root, or a root without the right to change ids, has nobody else to be.
        if !matches!(changed, Err(Errno::EINVAL | Errno::EPERM)) {
            changed?;
        }
    }
    varek_sys::process::clear_capabilities()?;
    prctl::set_no_new_privs()?;
    prctl::set_dumpable(false)
}
