//! The user on whose behalf a run acts.

use varek_policy::{Trust, TrustedIssuer};

use crate::token::Unverified;
use crate::{Actor, CEILING, Error, Flaw, Get, KeySet, layers, shown, token_sha256, without_mark};

/// The seconds that a token must still have when a run starts.
pub(crate) const LEAST_LIFE: u64 = 60;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub issuer: String,
    /// The one of the token's audiences that the policy names, or else the ceiling.
    pub audience: String,
    /// Those that ceilings name, if they differ.
    pub ceiling_audiences: Vec<String>,
    pub key_thumbprint: String,
    pub subject: String,
    /// Unix time in seconds.
    pub expires: u64,
    pub token_sha256: String,
    pub actors: Vec<Actor>,
    /// The length and digest of the signature, the one part of a token that is secret.
    signature: (usize, String),
}

impl User {
    /// The token in a file's or a Secret's bytes, without the white space round it.
    pub fn token_in(text: &[u8]) -> Result<&str, Flaw> {
        str::from_utf8(without_mark(text).trim_ascii()).map_err(|_| Flaw::Malformed)
    }

    /// Whether the token is in this text, whatever touches it.
    pub fn has_token_in(&self, text: &[u8]) -> bool {
        let (length, digest) = &self.signature;
        // A signature follows a dot, which no encoding of URLs or JSON needs to escape.
        let mut candidates = text.split(|&byte| byte == b'.').filter_map(|after| after.get(..*length));
        candidates.any(|part| str::from_utf8(part).is_ok_and(|part| token_sha256(part) == *digest))
    }

    /// Every layer that trusts any issuer must accept the token, with the keys that its own line leads to. A ceiling's
    /// are fetched with `ceilings_get`, which the run's own options must not be able to mislead.
    pub fn verify(
        token: &str,
        trust: &[Trust],
        get: Get,
        ceilings_get: Get,
        now: u64,
    ) -> Result<Self, Error> {
        let claimed = Unverified::read(token)?;
        let mut lines = Vec::new();
        for (layer, all) in layers(trust, |layer| &layer.issuers) {
            lines.push((line_for(&claimed, layer, all)?, if layer == CEILING { ceilings_get } else { get }));
        }
        let mut audiences = Vec::from_iter(lines.iter().map(|(line, _)| line.audience.clone()));
        let audience = audiences.pop().ok_or(Flaw::NoTrust)?;
        audiences.retain(|other| *other != audience);
        // This keeps the first, and ceilings come first.
        lines.dedup_by_key(|(line, _)| &line.jwks);
        let mut verified = None;
        for (line, get) in lines {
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
            ceiling_audiences: audiences,
            key_thumbprint: claims.key_thumbprint,
            subject: claims.subject.ok_or(Flaw::Missing("sub"))?,
            expires: claims.expires,
            token_sha256: token_sha256(token),
            actors: claims.actors,
            signature: token
                .rsplit('.')
                .next()
                .map(|text| (text.len(), token_sha256(text)))
                .unwrap_or_default(),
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
