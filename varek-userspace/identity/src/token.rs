//! Verifying one JSON Web Token against its issuer's keys.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::ThumbprintHash;
use jsonwebtoken::{Algorithm, Validation, decode};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::{Flaw, KeySet, shown, signatures};

pub const MAX_TOKEN_BYTES: usize = 64 << 10;
pub(crate) const MAX_ACTORS: usize = 8;
/// How many seconds an issuer's clock may be ahead of ours.
const SKEW: u64 = 60;
/// Of the year 9999. A later `exp` counts as this, which every reader of JSON and of dates can hold.
const LAST_SECOND: u64 = 253_402_300_799;

const ALGORITHMS: [(&str, Algorithm); 4] = [
    ("RS256", Algorithm::RS256),
    ("PS256", Algorithm::PS256),
    ("ES256", Algorithm::ES256),
    ("EdDSA", Algorithm::EdDSA),
];

/// What a verified token says.
#[derive(Debug)]
pub struct Claims {
    pub subject: Option<String>,
    /// Unix time in seconds.
    pub expires: u64,
    /// Those who act for the subject, the current one first (RFC 8693).
    pub actors: Vec<Actor>,
    /// Of the key that verified it (RFC 7638).
    pub key_thumbprint: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Actor {
    pub subject: String,
    pub issuer: Option<String>,
}

/// Read by us as well, since jsonwebtoken's own error does not tell `alg: none` from a broken header.
#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
    crit: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Payload {
    iss: Option<String>,
    aud: Option<Audience>,
    sub: Option<String>,
    exp: Option<f64>,
    nbf: Option<f64>,
    iat: Option<f64>,
    act: Option<Box<Act>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Audience {
    One(String),
    Several(Vec<String>),
}

#[derive(Deserialize)]
struct Act {
    sub: Option<String>,
    iss: Option<String>,
    act: Option<Box<Act>>,
}

/// What a token says of itself. It serves only to pick the keys that must then verify it.
pub(crate) struct Unverified {
    algorithm: Algorithm,
    key_id: Option<String>,
    payload: Payload,
}

impl Unverified {
    pub fn read(token: &str) -> Result<Self, Flaw> {
        if token.len() > MAX_TOKEN_BYTES {
            return Err(Flaw::TooLong);
        }
        let parts = token.split('.').map(|part| URL_SAFE_NO_PAD.decode(part).map(crate::Zeroizing::new));
        let parts = parts.collect::<Result<Vec<_>, _>>().map_err(|_| Flaw::Malformed)?;
        let [header, payload, _] = &parts[..] else { return Err(Flaw::Malformed) };
        let header: Header = object(header).map_err(|_| Flaw::Malformed)?;
        let known = ALGORITHMS.iter().find(|(name, _)| *name == header.alg);
        let &(_, algorithm) = known.ok_or_else(|| Flaw::Algorithm(shown(&header.alg)))?;
        if header.crit.is_some() {
            return Err(Flaw::Critical);
        }
        Ok(Self { algorithm, key_id: header.kid, payload: object(payload)? })
    }

    pub fn issuer(&self) -> Result<&str, Flaw> {
        self.payload.iss.as_deref().ok_or(Flaw::Missing("iss"))
    }

    pub fn is_for(&self, is_audience: impl Fn(&str) -> bool) -> Result<bool, Flaw> {
        Ok(self.payload.aud.as_ref().ok_or(Flaw::Missing("aud"))?.has(is_audience))
    }
}

impl Audience {
    fn has(&self, is_audience: impl Fn(&str) -> bool) -> bool {
        match self {
            Self::One(audience) => is_audience(audience),
            Self::Several(audiences) => audiences.iter().any(|audience| is_audience(audience)),
        }
    }
}

/// Accepts an unexpired token with an audience of ours, whoever made it: its signature is left to its server.
pub fn check_unsigned(token: &str, is_audience: impl Fn(&str) -> bool, now: u64) -> Result<(), Flaw> {
    #[derive(Deserialize)]
    struct Bounds {
        exp: Option<f64>,
        aud: Option<Audience>,
    }
    let [_, payload, _] = token.split('.').collect::<Vec<_>>()[..] else { return Err(Flaw::Malformed) };
    let Bounds { exp, aud } = object(&URL_SAFE_NO_PAD.decode(payload).map_err(|_| Flaw::Malformed)?)?;
    if exp.ok_or(Flaw::Missing("exp"))? <= now as f64 {
        return Err(Flaw::Expired);
    }
    if aud.ok_or(Flaw::Missing("aud"))?.has(is_audience) { Ok(()) } else { Err(Flaw::Audience) }
}

fn object<T: DeserializeOwned>(text: &[u8]) -> Result<T, Flaw> {
    // serde would fill a struct from an array as readily.
    if !text.trim_ascii_start().starts_with(b"{") {
        return Err(Flaw::Malformed);
    }
    serde_json::from_slice(text)
        .map_err(|error| if error.is_data() { Flaw::BadClaim } else { Flaw::Malformed })
}

/// The `iss` of a token that has not been verified.
pub fn claimed_issuer(token: &str) -> Result<String, Flaw> {
    Unverified::read(token)?.issuer().map(Into::into)
}

/// In hex. It is all that is ever recorded of a token.
pub fn token_sha256(token: &str) -> String {
    varek_policy::sha256_hex(token.as_bytes())
}

impl KeySet {
    /// Accepts a token that these keys signed, from `issuer`, for an audience of ours, and valid at `now`.
    pub fn verify(
        &self,
        token: &str,
        issuer: &str,
        is_audience: impl Fn(&str) -> bool,
        now: u64,
    ) -> Result<Claims, Flaw> {
        let claimed = Unverified::read(token)?;
        let key_thumbprint = self.check_signature(token, &claimed)?;
        if claimed.issuer()? != issuer {
            return Err(Flaw::Issuer);
        } else if !claimed.is_for(is_audience)? {
            return Err(Flaw::Audience);
        }
        let Payload { sub, exp, nbf, iat, act, .. } = claimed.payload;
        let expires = (exp.ok_or(Flaw::Missing("exp"))? as u64).min(LAST_SECOND);
        let is_ahead = |time: Option<f64>| time.is_some_and(|time| time > (now + SKEW) as f64);
        if expires <= now {
            Err(Flaw::Expired)
        } else if is_ahead(nbf) {
            Err(Flaw::Early)
        } else if is_ahead(iat) {
            Err(Flaw::IssuedLater)
        } else {
            Ok(Claims {
                subject: sub.filter(|subject| !subject.is_empty()),
                expires,
                actors: actors(act)?,
                key_thumbprint,
            })
        }
    }

    /// Returns the key's thumbprint.
    fn check_signature(&self, token: &str, claimed: &Unverified) -> Result<String, Flaw> {
        signatures::install();
        // The claims are checked by the caller, against its own clock and with a reason for each.
        let mut validation = Validation::new(claimed.algorithm);
        (validation.validate_exp, validation.validate_aud) = (false, false);
        validation.required_spec_claims.clear();
        let mut flaw = Flaw::UnknownKey;
        for (published, key) in self.suiting(claimed.algorithm, claimed.key_id.as_deref()) {
            flaw = match decode::<IgnoredAny>(token, &key, &validation).map_err(|it| it.into_kind()) {
                Ok(_) => return published.thumbprint(ThumbprintHash::SHA256).map_err(|_| Flaw::UnknownKey),
                Err(ErrorKind::InvalidSignature) => Flaw::Signature,
                Err(_) => Flaw::Malformed,
            };
        }
        Err(flaw)
    }
}

fn actors(mut next: Option<Box<Act>>) -> Result<Vec<Actor>, Flaw> {
    let mut actors = Vec::new();
    while let Some(act) = next {
        if actors.len() == MAX_ACTORS {
            return Err(Flaw::TooManyActors);
        }
        let subject = act.sub.filter(|subject| !subject.is_empty()).ok_or(Flaw::Missing("act.sub"))?;
        actors.push(Actor { subject, issuer: act.iss });
        next = act.act;
    }
    Ok(actors)
}
