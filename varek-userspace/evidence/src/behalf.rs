//! For whom a run acts: `on_behalf_of` in its `run_start`.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Event, display_safe};

/// The event that follows the expiry of the user's token or the agent's SVID.
pub const EXPIRED: &str = "on_behalf_of_expired";

/// The default is a run for which nobody was verified.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct OnBehalfOf {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<VerifiedUser>,
    /// The token's `act` chain, the current actor first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub actors: Vec<Delegate>,
    pub agent: Agent,
    /// Set when there is a token or an SVID to expire.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_expiry: Option<OnExpiry>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct VerifiedUser {
    pub issuer: String,
    pub audience: String,
    /// Further ones of the token's, that ceilings asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ceiling_audiences: Vec<String>,
    pub subject: String,
    /// Unix time in seconds.
    pub expires: u64,
    pub token_sha256: String,
    /// Of the issuer's key that verified it (RFC 7638).
    #[serde(skip_serializing_if = "String::is_empty")]
    pub key_thumbprint: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Delegate {
    pub subject: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub issuer: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Agent {
    /// The stream fills it in.
    pub run: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spiffe_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnExpiry {
    Revoke,
    Record,
}

impl OnBehalfOf {
    /// Whatever is absent or of another type is left empty, since other writers' streams are read too.
    pub fn of(start: &Event) -> Self {
        let all = &start.fields["on_behalf_of"];
        let given = |value: &Value| value.as_str().map(String::from);
        let text = |value: &Value| given(value).unwrap_or_default();
        let actors = all["actors"].as_array().into_iter().flatten();
        Self {
            user: all.get("user").map(|user| VerifiedUser {
                issuer: text(&user["issuer"]),
                audience: text(&user["audience"]),
                ceiling_audiences: Vec::deserialize(&user["ceiling_audiences"]).unwrap_or_default(),
                key_thumbprint: text(&user["key_thumbprint"]),
                subject: text(&user["subject"]),
                expires: user["expires"].as_u64().unwrap_or(0),
                token_sha256: text(&user["token_sha256"]),
            }),
            actors: Vec::from_iter(actors.map(|actor| Delegate {
                subject: text(actor.get("subject").unwrap_or(actor)),
                issuer: given(&actor["issuer"]),
            })),
            agent: Agent {
                run: text(&all["agent"]["run"]),
                spiffe_id: given(&all["agent"]["spiffe_id"]),
                expires: all["agent"]["expires"].as_u64(),
            },
            on_expiry: OnExpiry::deserialize(&all["on_expiry"]).ok(),
        }
    }

    /// The links with which every record's `obo` starts.
    pub fn head(&self) -> &'static [&'static str] {
        if self.user.is_some() { &["user", "agent"] } else { &["agent"] }
    }

    /// Each link of that head whose proof expires, and when, the sooner first.
    pub fn expiries(&self) -> Vec<(&'static str, u64)> {
        let user = self.user.as_ref().map(|user| ("user", user.expires));
        let mut all = Vec::from_iter(user.into_iter().chain(self.agent.expires.map(|time| ("agent", time))));
        all.sort_by_key(|&(_, time)| time);
        all
    }

    /// The user and the agent in a few words, safe to print. `None` if neither was verified.
    pub fn describe(&self) -> Option<String> {
        let user = self.user.iter().map(|user| format!("for {} of {}", user.subject, user.issuer));
        let actors = self.actors.iter().rev().map(|actor| format!("through {}", actor.subject));
        let agent = self.agent.spiffe_id.iter().map(|id| format!("as {id}"));
        let words = Vec::from_iter(user.chain(actors).chain(agent));
        (!words.is_empty()).then(|| display_safe(words.join(", ")))
    }
}
