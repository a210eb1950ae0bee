//! An issuer's public keys. They come from the policy's `jwks` or from the issuer, never from a token.

use jsonwebtoken::jwk::{AlgorithmParameters, EllipticCurve, Jwk, KeyAlgorithm, KeyOperations, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey};
use serde::Deserialize;

use crate::{Error, shown};

/// A token without a `kid` is tried against each.
const MAX_KEYS: usize = 256;

/// Fetches an `https://` URL, or says why it cannot.
pub type Get<'a> = &'a dyn Fn(&str) -> Result<Vec<u8>, String>;

#[derive(Clone, Debug)]
pub struct KeySet(Vec<Jwk>);

impl KeySet {
    /// From `jwks`, or else from where the issuer's discovery document says.
    pub fn fetch(issuer: &str, jwks: Option<&str>, get: Get) -> Result<Self, Error> {
        let url = jwks.map_or_else(|| discover(issuer, get), |url| Ok(url.into()));
        let keys =
            url.and_then(|url| Self::parse(&get(&url)?).map_err(|why| format!("{} {why}", shown(&url))));
        keys.map_err(|why| Error::Keys { issuer: shown(issuer), why })
    }

    /// Keys of kinds that this version does not know are passed over, as RFC 7517 asks.
    fn parse(text: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Set {
            keys: Vec<serde_json::Value>,
        }
        let Set { keys } = serde_json::from_slice(text).map_err(|_| "is not a JSON Web Key Set")?;
        if keys.len() > MAX_KEYS {
            return Err(format!("holds more than {MAX_KEYS} keys"));
        }
        Ok(Self(keys.into_iter().filter_map(|key| serde_json::from_value(key).ok()).collect()))
    }

    pub(crate) fn suiting(&self, algorithm: Algorithm, id: Option<&str>) -> Vec<(&Jwk, DecodingKey)> {
        let is_named = |key: &&Jwk| id.is_none() || key.common.key_id.as_deref() == id;
        let keys = self.0.iter().filter(is_named).filter(|key| suits(key, algorithm));
        keys.filter_map(|key| Some((key, DecodingKey::from_jwk(key).ok()?))).collect()
    }
}

/// The key's own type and declared use settle what it verifies, whatever a token's header says.
fn suits(Jwk { common, algorithm: parameters }: &Jwk, algorithm: Algorithm) -> bool {
    let is_of_type = match parameters {
        AlgorithmParameters::RSA(_) => matches!(algorithm, Algorithm::RS256 | Algorithm::PS256),
        AlgorithmParameters::EllipticCurve(key) => {
            (&key.curve, algorithm) == (&EllipticCurve::P256, Algorithm::ES256)
        }
        AlgorithmParameters::OctetKeyPair(key) => {
            (&key.curve, algorithm) == (&EllipticCurve::Ed25519, Algorithm::EdDSA)
        }
        _ => false,
    };
    is_of_type
        && common.key_algorithm.is_none_or(|declared| declared == KeyAlgorithm::from(algorithm))
        && common.public_key_use.as_ref().is_none_or(|usage| *usage == PublicKeyUse::Signature)
        && common.key_operations.as_ref().is_none_or(|allowed| allowed.contains(&KeyOperations::Verify))
}

/// OpenID Connect appends its suffix to the issuer's path; RFC 8414 puts its own before the path.
fn discover(issuer: &str, get: Get) -> Result<String, String> {
    #[derive(Deserialize)]
    struct Metadata {
        issuer: String,
        jwks_uri: String,
    }
    let base = issuer.trim_end_matches('/');
    let (origin, path) = base.split_at(base.match_indices('/').nth(2).map_or(base.len(), |(at, _)| at));
    let text = get(&format!("{base}/.well-known/openid-configuration")).or_else(|why| {
        get(&format!("{origin}/.well-known/oauth-authorization-server{path}")).map_err(|_| why)
    })?;
    let found: Metadata = serde_json::from_slice(&text)
        .map_err(|_| "its discovery document is not JSON with an `issuer` and a `jwks_uri`")?;
    if found.issuer != issuer {
        Err(format!("its discovery document is that of `{}`", shown(&found.issuer)))
    } else if !found.jwks_uri.starts_with("https://")
        || !found.jwks_uri.bytes().all(|byte| byte.is_ascii_graphic())
    {
        Err(format!("its `jwks_uri`, `{}`, is not an https URL", shown(&found.jwks_uri)))
    } else {
        Ok(found.jwks_uri)
    }
}
