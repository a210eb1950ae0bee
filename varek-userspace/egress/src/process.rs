//! The egress process, from its first order to its last.

use std::io::{self, BufReader};
use std::os::fd::AsFd;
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

use crate::names::{self, Lookup, Names};
use crate::proxy::{self, Connections, Inspector};
use crate::rules::Rules;
use crate::secrets::{Credentials, keep_leases};
use crate::shared::{Reporter, Shared};
use crate::wire::{self, Order, Report};
use crate::{Config, Event, Failure, Ready, lock};

const NOBODY: u32 = 65534;
/// How long the process may outlive its warden, to revoke leases.
const LAST_RITES: Duration = Duration::from_secs(5);
/// Two sockets, and a pipe in each direction.
const DESCRIPTORS_PER_CONNECTION: u64 = 6;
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
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (lookup, credentials) =
            (Arc::new(Lookup::new(config.options.dns_server)), Credentials::default());
        let Config { subjects, settings, mut options } = *config;
        let rules = Rules::new(subjects, settings.proxy.as_ref());
        let prepared = async {
            let mut ready =
                credentials.fetch(&settings.credentials, options.secrets_conf, lookup.clone()).await?;
            // It holds the values of `env:` credentials, which must not outlast a revocation.
            varek_sys::process::wipe_environment()?;
            let inspector = match settings.proxy.as_ref().filter(|proxy| proxy.inspect) {
                Some(proxy) => {
                    Some(Inspector::new(options.trust_bundle, rules.inspected_names(proxy), &mut ready)?)
                }
                None => None,
            };
            options.limits.connections = options.limits.connections.min(room_for_connections()?);
            drop_privileges().map_err(|error| format!("the egress process cannot give up root: {error}"))?;
            Ok::<(Ready, _), Failure>((ready, inspector))
        };
        let (ready, inspector) = match prepared.await {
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
            credentials,
            inspector,
            reporter,
            started: Instant::now(),
        });
        let _ = shared.reporter.send(&Report::Started(Ok(ready)));
        let ended = obey(&shared, orders).await;
        shared.revoked.store(true, Ordering::Relaxed);
        shared.credentials.wipe();
        shared.connections.close("closed", |_| true);
        if let Some(event) = shared.credentials.revoke_leases().await {
            shared.reporter.note(event);
        }
        ended
    })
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
        match order {
            None => return Ok(()),
            Some(Order::Start(_)) => return Err("it was started twice".into()),
            Some(Order::Serve { stub, proxies }) => serve(shared, stub, proxies)?,
            Some(Order::Connection { source, destination, caller }) => {
                shared.connections.announce(source, destination, caller);
            }
            Some(Order::Asker { source, caller }) => shared.names.add_asker(source, caller),
            Some(Order::Seen(generation)) => _ = shared.names.seen.send_replace(generation),
            Some(Order::Reload(subjects)) => {
                let rules = Arc::new(Rules::new(subjects, shared.settings.proxy.as_ref()));
                *lock(&shared.rules) = rules.clone();
                shared.reporter.note(Event::Reloaded);
                shared.connections.close("reloaded", |open| !open.is_allowed_by(&rules));
                std::mem::replace(&mut names, tokio::spawn(names::maintain(shared.clone()))).abort();
            }
            Some(Order::Revoke) => {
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
        while matches!(
            wire::receive(&mut socket).map(|order| order.map(|order| sender.send(order))),
            Ok(Some(_))
        ) {}
        drop(sender);
        std::thread::sleep(LAST_RITES);
        std::process::exit(1)
    })?;
    Ok(receiver)
}

fn serve(shared: &Arc<Shared>, stub: bool, proxies: usize) -> Result<(), Failure> {
    let (_, mut sockets) =
        varek_sys::descriptors::receive(shared.reporter.socket.as_fd(), &mut [0], 1 + proxies)?;
    if sockets.len() != usize::from(stub) + proxies {
        return Err("the run's sockets did not arrive".into());
    }
    if stub {
        let socket = std::net::UdpSocket::from(sockets.remove(0));
        socket.set_nonblocking(true)?;
        tokio::spawn(names::stub::serve(shared.clone(), socket.try_into()?));
    }
    for listener in sockets.into_iter().map(std::net::TcpListener::from) {
        listener.set_nonblocking(true)?;
        tokio::spawn(proxy::serve(shared.clone(), listener.try_into()?));
    }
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
