//! Whether a stream keeps to what its start says of the user and the agent.
//!
//! No token is recorded, so no signature can be checked again here. The stream's own signature vouches for that.

use varek_policy::{Settings, Trust, TrustedIssuer};

use crate::redact::redact_str;
use crate::{DecisionRecord, EXPIRED, Event, OnBehalfOf, OnExpiry, display_safe, utc};

const SECOND: u64 = 1_000_000_000;
/// How long a busy warden may take to act on an expiry.
const GRACE: u64 = 10;

pub struct Identity {
    behalf: OnBehalfOf,
    /// The proofs whose expiry has no event yet.
    unexpired: Vec<(&'static str, u64)>,
    /// After this, no call may be allowed.
    last_allow_ns: u64,
}

fn overdue_ns(expires: u64) -> u64 {
    expires.saturating_add(GRACE).saturating_mul(SECOND)
}

impl Identity {
    pub fn new(start: &Event) -> Self {
        let behalf = OnBehalfOf::of(start);
        let unexpired = behalf.expiries();
        let first = unexpired.first().filter(|_| behalf.on_expiry != Some(OnExpiry::Record));
        Self { last_allow_ns: first.map_or(u64::MAX, |&(_, expires)| overdue_ns(expires)), behalf, unexpired }
    }

    /// Returns what a reader should know of the event.
    pub fn event(&mut self, event: &Event, settings: &Settings) -> Result<Option<String>, String> {
        match &*event.name {
            "run_start" => self.check_start(event).and_then(|()| self.check_trust(settings))?,
            "policy_reloaded" => self.check_trust(settings)?,
            "run_end" => {
                if let Some((who, _)) = self.unexpired.iter().find(|it| event.time_ns() > overdue_ns(it.1)) {
                    return Err(format!("the {who}'s proof expired during the run, and no event says so"));
                }
            }
            EXPIRED => {
                let named = (event.text("who").unwrap_or_default(), event.number("expires").unwrap_or(0));
                let found = self.unexpired.iter().position(|proof| *proof == named);
                let (who, expires) =
                    self.unexpired.remove(found.ok_or("the run has no such proof to expire")?);
                return Ok(Some(format!(
                    "the {who}'s proof expired at {}",
                    utc(expires.saturating_mul(SECOND))
                )));
            }
            _ => {}
        }
        let links =
            event.fields["obo"].as_array().map(|links| links.iter().map(|link| link.as_str().unwrap_or("")));
        links.map_or(Ok(()), |links| self.check_head(links)).map(|()| None)
    }

    pub fn decision(&self, record: &DecisionRecord) -> Result<(), String> {
        if record.allowed() && record.time_ns > self.last_allow_ns {
            return Err("a call was allowed after the run's token or SVID had expired".into());
        }
        self.check_head(record.obo.iter().map(|link| &*link.0))
    }

    /// The head, and then only sub-agents.
    fn check_head<'a>(&self, mut links: impl Iterator<Item = &'a str>) -> Result<(), String> {
        let head = self.behalf.head();
        match head.iter().all(|&due| links.next() == Some(due)) && links.all(|it| it.starts_with("subagent:"))
        {
            true => Ok(()),
            false => Err(format!("`obo` should be {}, and then any sub-agents", head.join(", "))),
        }
    }

    fn check_start(&self, start: &Event) -> Result<(), String> {
        let OnBehalfOf { user, actors, agent, on_expiry } = &self.behalf;
        let is_digest = |text: &str| text.len() == 64 && hex::decode(text).is_ok();
        let is_whole = user
            .as_ref()
            .map_or(actors.is_empty(), |it| !it.subject.is_empty() && is_digest(&it.token_sha256))
            && agent.spiffe_id.is_some() == agent.expires.is_some()
            && on_expiry.is_some() != self.unexpired.is_empty();
        if Some(&*agent.run) != start.text("run") {
            Err("`on_behalf_of` names another run".into())
        } else if !is_whole {
            Err("`on_behalf_of` is incomplete".into())
        } else if let Some((who, _)) = self.unexpired.iter().find(|it| start.time_ns() > overdue_ns(it.1)) {
            Err(format!("the {who}'s proof had expired before the run began"))
        } else {
            Ok(())
        }
    }

    fn check_trust(&self, settings: &Settings) -> Result<(), String> {
        let trust = &settings.trust;
        if let Some(user) = &self.behalf.user {
            let audiences = || user.ceiling_audiences.iter().chain([&user.audience]);
            let accepts = |line: &TrustedIssuer| {
                redact_str(&line.url) == user.issuer
                    && audiences().any(|it| redact_str(&line.audience) == *it)
            };
            if settings.revoke_at_expiry && self.behalf.on_expiry == Some(OnExpiry::Record) {
                return Err("a ceiling requires a user, yet the run could outlive its token".into());
            } else if !all_accept(trust, |layer| &layer.issuers, accepts) {
                let (issuer, audience) = (display_safe(&user.issuer), display_safe(&user.audience));
                return Err(format!("the run's rules do not trust the issuer {issuer} for {audience}"));
            }
        } else if settings.require_user {
            return Err("the run's rules require a verified user, and it had none".into());
        }
        let Some(id) = &self.behalf.agent.spiffe_id else { return Ok(()) };
        match all_accept(
            trust,
            |layer| &layer.domains,
            |line| id.starts_with(&format!("spiffe://{}/", line.name)),
        ) {
            true => Ok(()),
            false => Err(format!("the run's rules do not trust the domain of {}", display_safe(id))),
        }
    }
}

/// Whether some layer has lines of a kind, and each such layer has one that accepts.
fn all_accept<T>(trust: &[Trust], lines: fn(&Trust) -> &[T], accepts: impl Fn(&T) -> bool) -> bool {
    let mut layers = trust.iter().map(lines).filter(|lines| !lines.is_empty()).peekable();
    layers.peek().is_some() && layers.all(|lines| lines.iter().any(&accepts))
}
