//! A live run's egress process: its reports go to the scribe, and the mediator's and the user's orders go to it.

mod named;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::Value;
use varek_egress::{Caller, Egress, Event, Events, Ready, Sockets, is_synthetic};
use varek_mediator::{Doors, Egress as _, Holders, Visitor};
use varek_policy::{Effective, Kind, Verb};

use super::asks::Asks;
use super::books::Books;
use super::denied::Denied;
use super::hosts::Hosts;
use super::{Started, fitness, records, subjects};
use crate::scribe::Scribe;
use crate::{Error, lock};

/// For the first lookup of names that are only allowed, and for an order to be carried out.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Link {
    process: Egress,
    ready: Ready,
    doors: Doors,
    scribe: Arc<Scribe>,
    asks: Arc<Asks>,
    /// On `bpf`.
    books: Option<Mutex<Books>>,
    /// The hooks know every name that holds an address.
    is_in_kernel: AtomicBool,
    denies_names: AtomicBool,
    denied: Mutex<Denied>,
    is_gone: AtomicBool,
    is_finishing: AtomicBool,
    /// Told when the reports reach the point where an order took effect. They go on once what it gets is dropped.
    orderer: Mutex<Option<Sender<Sender<()>>>>,
    pump: Mutex<Option<JoinHandle<bool>>>,
}

impl Link {
    pub(super) fn new(
        Started { process, ready, events, denied }: Started,
        descriptors: Vec<OwnedFd>,
        policy: &Effective,
        scribe: Arc<Scribe>,
        books: Option<Books>,
        asks: Arc<Asks>,
    ) -> Result<Arc<Self>, Error> {
        let (mut doors, mut hosts) = (Doors::default(), None);
        match <[OwnedFd; 3]>::try_from(descriptors) {
            Ok([stub, proxy, diag]) => {
                let sockets = Sockets { stub: stub.into(), proxy: proxy.into(), diag };
                doors = find_doors(&sockets, policy).map_err(Error::during("examine the run's sockets"))?;
                process.serve(sockets)?;
            }
            Err(mut files) => {
                let file = files.pop().ok_or(io::ErrorKind::NotFound.into());
                hosts = Some(
                    file.and_then(|file| Hosts::new(file.into()))
                        .map_err(Error::during("open the run's /etc/hosts"))?,
                );
            }
        }
        let link = Arc::new(Self {
            process,
            ready,
            doors,
            scribe,
            asks,
            is_in_kernel: books.is_some().into(),
            books: books.map(Mutex::new),
            denies_names: denies_names(policy).into(),
            denied: Mutex::new(denied),
            is_gone: false.into(),
            is_finishing: false.into(),
            orderer: Mutex::default(),
            pump: Mutex::default(),
        });
        let own = link.clone();
        let pump = thread::Builder::new().name("varek-egress".into()).spawn(move || own.pump(events, hosts));
        *lock(&link.pump) = Some(pump.map_err(Error::during("start a thread"))?);
        link.await_names(policy);
        let failure = link.scribe.desk().failure.clone();
        failure.map_or(Ok(link), |why| Err(Error::Unmet(why)))
    }

    /// When this returns, the values are wiped, the connections are closed, and all that was allowed is recorded.
    pub fn revoke(&self) {
        self.at_the_switch(|| self.process.revoke(), || ());
    }

    pub fn check_reload(&self, policy: &Effective) -> Result<(), String> {
        if self.is_gone() && named::denies_ahead_of_allows(policy) {
            return Err(
                "the run has lost its resolver, so it cannot look up denied names; start a new run".into()
            );
        }
        fitness::ensure_shut(policy, &self.ready.secret_files, &self.ready.trusted_files)?;
        let known = lock(&self.denied).clone();
        known.next(policy).ensure_answered(Some(&known))
    }

    /// Does `adopt` after the last record of the old policy, and before the first of the new one.
    pub fn reload(&self, policy: &Effective, adopt: impl FnOnce()) {
        self.denies_names.store(denies_names(policy), SeqCst);
        let adopt = || {
            let mut denied = lock(&self.denied);
            *denied = denied.next(policy);
            adopt();
        };
        self.at_the_switch(|| self.process.reload(subjects(policy)), adopt);
        self.await_names(policy);
    }

    fn take(self: &Arc<Self>, event: &Event, hosts: &mut Option<Hosts>) {
        let record = |approval| self.scribe.write(|desk| records::write(desk, event, approval));
        match *event {
            Event::Resolution { ref name, ref addresses, ref grace, .. } => {
                self.publish(name, addresses, grace, hosts.as_mut(), || record(None));
            }
            Event::Decision(ref decision) => record(decision.ask.and_then(|ask| self.asks.end(ask))),
            Event::Ask { number, ref decision } => {
                let link = self.clone();
                return self
                    .asks
                    .put(number, decision, move |answer| _ = link.process.answer(number, answer));
            }
            Event::AskEnded(number) => drop(self.asks.end(number)),
            Event::DeniedNameUnknown { ref name, ref why } => {
                record(None);
                self.or_stop(lock(&self.denied).do_without(name, why));
            }
            _ => record(None),
        }
    }

    /// Ends the process and records its last reports. Returns what the user should hear.
    pub fn finish(&self) -> Option<String> {
        self.is_finishing.store(true, SeqCst);
        self.process.shut_down();
        let was_lost = lock(&self.pump).take().is_some_and(|pump| pump.join().unwrap_or(true));
        was_lost.then(|| {
            "the egress process ended early; from then on names and proxied traffic were refused".into()
        })
    }

    fn at_the_switch(&self, order: impl FnOnce() -> Result<(), varek_egress::Error>, work: impl FnOnce()) {
        let (orderer, reached) = mpsc::channel();
        *lock(&self.orderer) = Some(orderer);
        if self.is_gone() {
            return work();
        }
        // This fails only if the process has gone, and the channel closes once its last report is recorded.
        let _ = order();
        let held = reached.recv_timeout(PATIENCE);
        if let Err(RecvTimeoutError::Timeout) = held {
            self.scribe.write(|_| Err("its egress process did not carry out an order"));
        }
        work();
    }

    /// Says whether the process ended before it was told to.
    fn pump(self: &Arc<Self>, events: Events, mut hosts: Option<Hosts>) -> bool {
        // Whatever the cause, nothing more is recorded, and so nothing more is forwarded.
        let _ = events.pump(|event| {
            self.take(&event, &mut hosts);
            if self.scribe.desk().failure.is_some() {
                return Err(io::Error::other("the run was stopped"));
            }
            if let Event::Reloaded | Event::RevocationProxy { .. } = event {
                let (hold, released) = mpsc::channel();
                let orderer = lock(&self.orderer).take();
                drop(orderer.map(move |orderer| orderer.send(hold)));
                let _ = released.recv();
            }
            Ok(())
        });
        self.is_gone.store(true, SeqCst);
        self.asks.end_all();
        lock(&self.orderer).take();
        let was_lost = !self.is_finishing.load(SeqCst);
        if was_lost {
            self.or_stop(self.with_books(|books| books.close().map(|()| books.catch_up())));
            self.scribe.write(|desk| desk.stream.event("egress_lost", Value::Null));
        }
        was_lost
    }
}

impl varek_mediator::Egress for Link {
    fn doors(&self) -> &Doors {
        &self.doors
    }

    fn holders(&self, address: IpAddr, is_allowed: bool) -> Holders {
        let resolutions = self.process.resolutions();
        let mut names = resolutions.names(address);
        let is_synthetic = is_synthetic(address) && !self.doors.proxied_ports.is_empty() && !names.is_empty();
        // One slow name must not hold up a connect to another, unless it could turn out to be denied.
        let is_known = (is_allowed || !names.is_empty()) && !self.denies_names.load(SeqCst);
        if !(is_synthetic || is_known || self.is_gone()) {
            self.await_lookups();
            names = resolutions.names(address);
        }
        Holders { names, is_synthetic, is_in_kernel: self.is_in_kernel.load(SeqCst) && !self.is_gone() }
    }

    fn is_gone(&self) -> bool {
        self.is_gone.load(SeqCst)
    }

    fn announce(&self, socket: BorrowedFd, destination: SocketAddr, visitor: Visitor) -> io::Result<()> {
        self.process.register(socket, destination, caller(visitor)).map_err(io::Error::other)
    }

    fn announce_asker(&self, socket: BorrowedFd, visitor: Visitor) -> io::Result<()> {
        self.process.register_asker(socket, caller(visitor)).map_err(io::Error::other)
    }
}

fn caller(visitor: Visitor) -> Caller {
    Caller { pid: visitor.pid, subject: visitor.subject as usize, tag: visitor.actor.into() }
}

fn find_doors(Sockets { stub, proxy, .. }: &Sockets, policy: &Effective) -> io::Result<Doors> {
    let SocketAddr::V4(proxy) = proxy.local_addr()? else { return Err(io::ErrorKind::InvalidInput.into()) };
    let proxied_ports = policy.settings.proxy.iter().flat_map(|proxy| proxy.ports.clone()).collect();
    Ok(Doors {
        resolver: Some(stub.local_addr()?),
        proxy: Some(proxy),
        proxied_ports,
        is_dry: policy.shadow.is_some(),
    })
}

fn denies_names(policy: &Effective) -> bool {
    let mut rules = policy.subjects().flat_map(|(_, layers)| layers.rules());
    rules.any(|rule| (rule.verb, rule.kind) == (Verb::Deny, Kind::Name))
}
