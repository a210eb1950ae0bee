//! What the resolver and the proxy both use.

use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio::sync::Notify;
use varek_checker::Call;
use varek_evidence::Reason;
use varek_policy::Settings;

use crate::names::Names;
use crate::proxy::{Asks, Connections, Inspector};
use crate::refusal::Refusal;
use crate::rules::{Judgement, Rules};
use crate::secrets::{Credentials, Tokens};
use crate::wire::{self, Report};
use crate::{Event, Limits, lock};

/// One thread runs every task, so nothing comes between a decision and its report unless the task waits.
pub struct Shared {
    pub settings: Settings,
    pub limits: Limits,
    pub rules: Mutex<Arc<Rules>>,
    pub revoked: AtomicBool,
    pub names: Names,
    pub connections: Connections,
    pub asks: Asks,
    pub credentials: Credentials,
    pub tokens: Tokens,
    pub inspector: Option<Inspector>,
    pub reporter: Reporter,
    pub started: Instant,
}

impl Shared {
    pub fn rules(&self) -> Arc<Rules> {
        lock(&self.rules).clone()
    }

    pub fn is_revoked(&self) -> bool {
        self.revoked.load(Ordering::Relaxed)
    }

    pub fn judge<C: Call + Clone>(&self, subject: usize, call: C) -> Judgement<C> {
        match self.is_revoked() {
            true => Judgement::refused(Refusal::revoked()),
            false => self.rules().judge(subject, call),
        }
    }

    pub fn is_proxied(&self, port: u16) -> bool {
        self.settings.proxy.as_ref().is_some_and(|proxy| proxy.ports.contains(&port))
    }
}

/// The way to the warden's records. It blocks when the warden is behind, which slows the run and loses nothing.
pub struct Reporter {
    pub socket: UnixStream,
    /// Signalled when the warden no longer listens.
    pub lost: Notify,
}

impl Reporter {
    /// For what must not happen unless it is recorded.
    pub fn record(&self, event: Event) -> Result<(), Refusal> {
        self.send(&Report::Event(event))
    }

    /// For what has already happened. A failure ends the process all the same.
    pub fn note(&self, event: Event) {
        let _ = self.record(event);
    }

    pub fn send(&self, report: &Report) -> Result<(), Refusal> {
        wire::send(&self.socket, report).map_err(|_| {
            self.lost.notify_one();
            Refusal::new(Reason::RingFull, "the decision could not be recorded")
        })
    }
}
