//! The user on whose behalf a run acts.

use varek_policy::{Trust, TrustedIssuer};

use crate::token::Unverified;
use crate::{Actor, Error, Flaw, Get, KeySet, layers, shown, token_sha256, without_mark};

/// The seconds that a token must still have when a run starts.
pub(crate) const LEAST_LIFE: u64 = 60;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub issuer: String,
    /// The one of the token's audiences that the policy names, or else the ceiling.
    pub audience: String,
    pub subject: String,
    /// Unix time in seconds.
    pub expires: u64,
    pub token_sha256: String,
    pub actors: Vec<Actor>,
}

impl User {
    /// The token in a file's or a Secret's bytes, without the white space round it.
    pub fn token_in(text: &[u8]) -> Result<&str, Flaw> {
        str::from_utf8(without_mark(text).trim_ascii()).map_err(|_| Flaw::Malformed)
    }

    /// Whether the token is a word of this text.
    pub fn has_token_in(&self, text: &[u8]) -> bool {
        let words = text.split(|byte| !byte.is_ascii_alphanumeric() && !b"-_.".contains(byte));
        words.filter_map(|word| str::from_utf8(word).ok()).any(|word| token_sha256(word) == self.token_sha256)
    }

    /// Every layer that trusts any issuer must accept the token, with the keys that its own line leads to.
    pub fn verify(token: &str, trust: &[Trust], get: Get, now: u64) -> Result<Self, Error> {
        let claimed = Unverified::read(token)?;
        let layers = layers(trust, |layer| &layer.issuers).into_iter();
        let mut lines =
            layers.map(|(layer, lines)| line_for(&claimed, layer, lines)).collect::<Result<Vec<_>, _>>()?;
        let audience = lines.last().ok_or(Flaw::NoTrust)?.audience.clone();
        lines.dedup_by_key(|line| &line.jwks);
        let mut verified = None;
        for line in lines {
            let keys = KeySet::fetch(&line.url, line.jwks.as_deref(), get)?;
            verified = Some(keys.verify(token, &line.url, |claimed| claimed == line.audience, now)?);
        }
        let claims = verified.ok_or(Flaw::NoTrust)?;
        if claims.expires < now + LEAST_LIFE {
            return Err(Flaw::ExpiresSoon.into());
        }
        Ok(Self {
            issuer: claimed.issuer()?.into(),
            audience,
            subject: claims.subject.ok_or(Flaw::Missing("sub"))?,
            expires: claims.expires,
            token_sha256: token_sha256(token),
            actors: claims.actors,
        })
    }
}

/// The first that has the token's issuer and one of its audiences.
fn line_for<'a>(
    claimed: &Unverified,
    layer: &'static str,
    lines: &'a [TrustedIssuer],
) -> Result<&'a TrustedIssuer, Flaw> {
    let issuer = claimed.issuer()?;
    let mut flaw = Flaw::Untrusted { issuer: shown(issuer), layer };
    for line in lines.iter().filter(|line| line.url == issuer) {
        if claimed.is_for(|audience| audience == line.audience)? {
            return Ok(line);
        }
        flaw = Flaw::Audience;
    }
    Err(flaw)
}
