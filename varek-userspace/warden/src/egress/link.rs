//! A live run's egress process: its reports go to the scribe, and the mediator's and the user's orders go to it.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::Value;
use varek_egress::{Caller, Egress, Event, Events, Ready, is_synthetic};
use varek_mediator::{Doors, Egress as _, Holders, Visitor};
use varek_policy::{Effective, Kind, Verb};

use super::{Started, fitness, records, subjects};
use crate::scribe::Scribe;
use crate::{Error, lock};

/// For the first lookup of the policy's names, and for an order to be carried out.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Link {
    process: Egress,
    ready: Ready,
    doors: Doors,
    scribe: Arc<Scribe>,
    denies_names: AtomicBool,
    is_gone: AtomicBool,
    is_finishing: AtomicBool,
    /// Told when the reports reach the point where an order took effect. They go on once what it gets is dropped.
    orderer: Mutex<Option<Sender<Sender<()>>>>,
    pump: Mutex<Option<JoinHandle<bool>>>,
}

impl Link {
    pub(super) fn new(
        Started { process, ready, events }: Started,
        [resolver, proxy]: [OwnedFd; 2],
        policy: &Effective,
        scribe: Arc<Scribe>,
    ) -> Result<Arc<Self>, Error> {
        let (resolver, proxy) = (UdpSocket::from(resolver), TcpListener::from(proxy));
        let doors = doors(&resolver, &proxy, policy).map_err(Error::during("examine the run's sockets"))?;
        process.serve(Some(resolver), vec![proxy])?;
        let link = Arc::new(Self {
            process,
            ready,
            doors,
            scribe,
            denies_names: denies_names(policy).into(),
            is_gone: false.into(),
            is_finishing: false.into(),
            orderer: Mutex::default(),
            pump: Mutex::default(),
        });
        let own = link.clone();
        let pump = thread::Builder::new().name("varek-egress".into()).spawn(move || own.pump(events));
        *lock(&link.pump) = Some(pump.map_err(Error::during("start a thread"))?);
        Ok(link)
    }

    /// When this returns, the values are wiped, the connections are closed, and all that was allowed is recorded.
    pub fn revoke(&self) {
        self.at_the_switch(|| self.process.revoke(), || ());
    }

    pub fn check_reload(&self, policy: &Effective) -> Result<(), String> {
        fitness::ensure_shut(policy, &self.ready)
    }

    /// Does `adopt` after the last record of the old policy, and before the first of the new one.
    pub fn reload(&self, policy: &Effective, adopt: impl FnOnce()) {
        self.denies_names.store(denies_names(policy), SeqCst);
        self.at_the_switch(|| self.process.reload(subjects(policy)), adopt);
    }

    /// Ends the process and records its last reports. Returns what the user should hear.
    pub fn finish(&self) -> Option<String> {
        self.is_finishing.store(true, SeqCst);
        self.process.shut_down();
        let was_lost = lock(&self.pump).take()?.join().unwrap_or(true);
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
    fn pump(&self, events: Events) -> bool {
        // Whatever the cause, nothing more is recorded, and so nothing more is forwarded.
        let _ = events.pump(|event| {
            self.scribe.write(|desk| records::write(desk, &event));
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
        lock(&self.orderer).take();
        let was_lost = !self.is_finishing.load(SeqCst);
        if was_lost {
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
        let names = resolutions.names(address);
        let is_synthetic = is_synthetic(address) && !self.doors.proxied_ports.is_empty() && !names.is_empty();
        // One slow name must not hold up a connect to another, unless it could turn out to be denied.
        let is_known = (is_allowed || !names.is_empty()) && !self.denies_names.load(SeqCst);
        if is_synthetic || is_known || self.is_gone() {
            return Holders { names, is_synthetic };
        }
        resolutions.wait_until_settled(PATIENCE);
        Holders { names: resolutions.names(address), is_synthetic }
    }

    fn is_gone(&self) -> bool {
        self.is_gone.load(SeqCst)
    }

    fn announce(&self, source: SocketAddr, destination: SocketAddr, visitor: Visitor) -> io::Result<()> {
        let caller =
            Caller { pid: visitor.pid, subject: visitor.subject as usize, tag: visitor.actor.into() };
        let announced = if destination == self.doors.resolver {
            self.process.register_asker(source, caller)
        } else {
            self.process.register(source, destination, caller)
        };
        announced.map_err(io::Error::other)
    }
}

fn doors(resolver: &UdpSocket, proxy: &TcpListener, policy: &Effective) -> io::Result<Doors> {
    let SocketAddr::V4(proxy) = proxy.local_addr()? else { return Err(io::ErrorKind::InvalidInput.into()) };
    let proxied_ports = policy.settings.proxy.iter().flat_map(|proxy| proxy.ports.clone()).collect();
    Ok(Doors { resolver: resolver.local_addr()?, proxy, proxied_ports, is_dry: policy.shadow.is_some() })
}

fn denies_names(policy: &Effective) -> bool {
    let mut rules = policy.subjects().flat_map(|(_, layers)| layers.rules());
    rules.any(|rule| (rule.verb, rule.kind) == (Verb::Deny, Kind::Name))
}
