//! On whose behalf a run acts: the user's token and the agent's SVID, verified against a policy's `trust` lines.
//!
//! Nothing here opens a connection. Callers pass in the function that fetches an issuer's documents.

mod error;
mod keys;
mod signatures;
mod svid;
mod token;
mod user;

use std::path::PathBuf;

pub use error::{Error, Flaw, SvidFlaw};
pub use keys::{Get, KeySet};
pub use svid::Svid;
pub use token::{Actor, Claims, MAX_TOKEN_BYTES, check_unsigned, claimed_issuer, token_sha256};
pub use user::User;
use varek_policy::{Trust, printable_path as shown_path, without_mark};
pub use zeroize::Zeroizing;

const CEILING: &str = "ceiling";

/// Who was verified for a run. The default is nobody.
#[derive(Clone, Debug, Default)]
pub struct Principal {
    pub user: Option<User>,
    pub svid: Option<Svid>,
    /// Whether the run goes on, and is not revoked, when either expires.
    pub outlives_expiry: bool,
    /// The files that verification rested on, which no agent may change.
    pub trusted_files: Vec<PathBuf>,
}

impl Principal {
    /// The issuer and the subject. Only the pair names a person.
    pub fn user(&self) -> Option<(&str, &str)> {
        self.user.as_ref().map(|user| (&*user.issuer, &*user.subject))
    }

    pub fn spiffe_id(&self) -> Option<&str> {
        self.svid.as_ref().map(|svid| &*svid.spiffe_id)
    }
}

/// The layers that have lines of one kind, ceilings first: nothing is fetched from an issuer that one of them refuses.
fn layers<T>(trust: &[Trust], lines: fn(&Trust) -> &[T]) -> Vec<(&'static str, &[T])> {
    let (ceilings, own): (Vec<_>, Vec<_>) = trust.iter().partition(|layer| layer.is_ceiling);
    let name = |layer: &Trust| if layer.is_ceiling { CEILING } else { "policy" };
    let all = ceilings.into_iter().chain(own).map(|layer| (name(layer), lines(layer)));
    all.filter(|(_, lines)| !lines.is_empty()).collect()
}

/// Text from a token, a certificate or a server, fit for a message.
fn shown(text: &str) -> String {
    varek_policy::printable(&text.as_bytes()[..text.floor_char_boundary(200)])
}
