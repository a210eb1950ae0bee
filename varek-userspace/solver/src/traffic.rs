//! The questions about names, requests and MCP calls.

use std::net::SocketAddr;

use varek_checker::Witness;
use varek_common::address::Endpoint;
use varek_policy::{Kind, Layer, Pattern, Probe, Role, Verb, Verdict, is_special};

use crate::decide::Found;
use crate::{Ruling, Solver, glob};

/// Which kinds of rule a layer has, where having none means something.
pub struct Speaks {
    role: Role,
    of_requests: bool,
    of_mcp: bool,
}

impl Speaks {
    pub fn of(layer: &Layer) -> Self {
        let has = |kind| layer.rules.iter().any(|rule| rule.kind == kind);
        Self { role: layer.role, of_requests: has(Kind::Request), of_mcp: has(Kind::Mcp) }
    }

    fn is_outer(&self) -> bool {
        matches!(self.role, Role::Keystone | Role::Ceiling)
    }

    pub fn passes_mcp(&self) -> bool {
        self.is_outer() && !self.of_requests && !self.of_mcp
    }

    pub fn passes_requests(&self) -> bool {
        self.passes_mcp() || (self.role == Role::Plan && !self.of_requests)
    }
}

impl Solver {
    /// As [`Solver::decide`], but a request or an MCP call is refused if its connection is.
    pub fn probe(&self, probe: &Probe) -> Ruling {
        let connection = probe.connection().map(|host| self.decide(&host.question()));
        let own = self.decide(&probe.question());
        let goes_first = |first: &Ruling| match first.asks() {
            true => own.verdict == Verdict::Satisfied,
            false => first.verdict != Verdict::Satisfied,
        };
        connection.filter(goes_first).unwrap_or(own)
    }

    pub(crate) fn dial(&self, address: SocketAddr, names: &[String]) -> Option<Ruling> {
        let mut found = self.find(&[Kind::Address], &Endpoint::from(address).as_destination().key())?;
        found.matches.iter_mut().for_each(|found| found.witness = Witness::Plain);
        let special = is_special(address.ip());
        for name in names {
            let named = self.find(&[Kind::Name], format!("{name}:{}", address.port()).as_bytes())?.matches;
            found.matches.extend(named.into_iter().filter(|found| !special || found.rule.verb == Verb::Deny));
        }
        found.matches.sort_by_key(|found| found.id);
        Some(found.combine(|layer| found.matches.iter().find(|found| found.id.layer == layer), |_| false))
    }

    pub(crate) fn request(&self, object: &[u8]) -> Option<Ruling> {
        let found = self.find_request(object)?;
        let first = |layer| found.first(layer, Kind::Request, |_| true);
        self.hold_credential(found.combine(first, |layer| self.speaks[layer].passes_requests()))
    }

    pub(crate) fn mcp(&self, object: &[u8]) -> Option<Ruling> {
        let url = object.split(|&byte| byte == b'#').next().filter(|_| count(object, b'#') == 2)?;
        let mut found = self.find(&[Kind::Mcp], object)?;
        found.matches.extend(self.find_request(&[b"POST ", url].concat())?.matches);
        let first = |layer: u32| {
            let speaks = &self.speaks[layer as usize];
            let call = found.first(layer, Kind::Mcp, |_| true);
            match found.first(layer, Kind::Request, |_| speaks.is_outer()) {
                post if !speaks.of_mcp => post,
                Some(post) if post.rule.verb == Verb::Deny && call.is_none_or(|call| post.id < call.id) => {
                    Some(post)
                }
                _ => call,
            }
        };
        self.hold_credential(found.combine(first, |layer| self.speaks[layer].passes_mcp()))
    }

    fn find_request(&self, object: &[u8]) -> Option<Found<'_>> {
        let mut found = self.find(&[Kind::Request], object)?;
        let spells_query =
            |pattern: &Pattern| pattern.covers_queries() && glob::witness(pattern, object).is_some();
        match count(object, b'?') {
            0 => {}
            1 => found.matches.retain(|found| found.rule.patterns.iter().any(spells_query)),
            _ => return None,
        }
        Some(found)
    }

    /// `None` if the allowing rule carries a credential that a plan does not name.
    fn hold_credential(&self, ruling: Ruling) -> Option<Ruling> {
        let allowing = ruling.rule.filter(|_| ruling.verdict == Verdict::Satisfied);
        let Some(credential) = allowing.and_then(|id| self.layers().rule(id)?.options.credential.as_ref())
        else {
            return Some(ruling);
        };
        let found = self.find(&[Kind::Credential], credential.name.as_bytes())?;
        let first = |layer| found.first(layer, Kind::Credential, |_| true);
        let planned = found.combine(first, |layer| self.speaks[layer].role != Role::Plan);
        (planned.verdict == Verdict::Satisfied).then_some(ruling)
    }
}

fn count(text: &[u8], wanted: u8) -> usize {
    text.iter().filter(|&&byte| byte == wanted).count()
}
