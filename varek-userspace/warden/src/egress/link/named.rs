//! Passing resolutions on to the hooks and to the run's `/etc/hosts`.

use std::cell::Cell;
use std::io;
use std::net::IpAddr;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use varek_common::run::Ticket;
use varek_policy::{Effective, Kind, Layer, Verb};

use super::{Books, Hosts, Link, PATIENCE};
use crate::lock;
use crate::rules::Rules;

impl Link {
    /// A resolution is recorded, then known to the hooks, and only then to the run's programs.
    pub(super) fn publish(
        &self,
        name: &str,
        addresses: &[IpAddr],
        grace: &[IpAddr],
        hosts: Option<&mut Hosts>,
        record: impl Fn(),
    ) {
        if self.books.is_none() {
            record();
        }
        self.or_stop(self.with_books(|books| {
            books.catch_up();
            record();
            books.change(self.process.resolutions().changes(name, &[addresses, grace].concat()))
        }));
        let written = hosts.map_or(Ok(()), |hosts| hosts.set(name, addresses));
        self.or_stop(written.map_err(|error| format!("cannot write the run's /etc/hosts: {error}")));
    }

    /// Call this before the hooks get the table of these rules.
    pub fn stage(&self, rules: &Rules) -> Result<Staged<'_>, String> {
        let staged = Staged { link: self, ticket: Cell::default() };
        self.with_books(|books| books.stage(rules)).map(|()| staged)
    }

    /// Holds the run back until its exact names are known, if it needs them or no mediator would wait for them.
    pub(super) fn await_names(&self, policy: &Effective) {
        let could_pass =
            !lock(&self.denied).is_empty() || (self.books.is_some() && denies_ahead_of_allows(policy));
        if could_pass || self.doors.resolver.is_none() {
            self.await_lookups();
        }
    }

    /// To go on before a denied name was tried would let its addresses through. The egress process ends this wait
    /// when the name servers fall silent, and records what it could not learn.
    pub(super) fn await_lookups(&self) {
        let limit = if self.denies_names.load(SeqCst) { Duration::MAX } else { PATIENCE };
        self.process.resolutions().wait_until_settled(limit);
    }

    pub(super) fn with_books(&self, work: impl FnOnce(&mut Books) -> io::Result<()>) -> Result<(), String> {
        let Some(mut books) = self.books.as_ref().map(lock) else { return Ok(()) };
        let done = work(&mut books);
        self.is_in_kernel.fetch_and(!books.has_overflowed, SeqCst);
        done.map_err(|error| format!("cannot give the hooks the run's named addresses: {error}"))
    }

    pub(super) fn or_stop(&self, outcome: Result<(), String>) {
        self.scribe.write(|_| outcome);
    }
}

/// A reload's named addresses, ready in the kernel. When this is dropped, the book that is not in force goes.
pub struct Staged<'a> {
    link: &'a Link,
    ticket: Cell<Option<Ticket>>,
}

impl Staged<'_> {
    /// The hooks now decide under this ticket.
    pub fn switched(&self, ticket: Ticket) {
        self.ticket.set(Some(ticket));
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        self.link.or_stop(self.link.with_books(|books| books.unstage(self.ticket.get())));
    }
}

/// Whether the hooks could allow an address that a denied name turns out to hold.
pub(super) fn denies_ahead_of_allows(policy: &Effective) -> bool {
    let does = |layer: &Layer| {
        let mut rules = layer.rules.iter().filter(|rule| !rule.patterns.is_empty());
        rules.any(|rule| rule.verb == Verb::Deny && rule.exact_name().is_some())
            && rules.any(|rule| rule.verb == Verb::Allow && matches!(rule.kind, Kind::Address | Kind::Name))
    };
    policy.subjects().any(|(_, layers)| layers.0.iter().any(does))
}
