//! Whom a bearer token is for. Its signature is for the server to check.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::Deserialize;

#[derive(Deserialize)]
struct Claims {
    exp: f64,
    aud: Audience,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Audience {
    One(String),
    Several(Vec<String>),
}

/// Every JSON Web Token starts with the encoding of `{`, and has a dot.
pub fn looks_like_jwt(token: &str) -> bool {
    let header = token.split_once('.').and_then(|(header, _)| URL_SAFE_NO_PAD.decode(header).ok());
    header.is_some_and(|header| header.trim_ascii_start().starts_with(b"{"))
}

/// Accepts an unexpired JSON Web Token with an audience that `is_server` accepts.
pub fn check(token: &str, is_server: impl Fn(&str) -> bool) -> Result<(), &'static str> {
    const MALFORMED: &str = "is not a JWT with `exp` and `aud`";
    let [_, claims, _] = token.split('.').collect::<Vec<_>>()[..] else { return Err(MALFORMED) };
    let claims = URL_SAFE_NO_PAD.decode(claims).map_err(|_| MALFORMED)?;
    let claims: Claims = serde_json::from_slice(&claims).map_err(|_| MALFORMED)?;
    if !SystemTime::now().duration_since(UNIX_EPOCH).is_ok_and(|now| now.as_secs_f64() < claims.exp) {
        return Err("has expired");
    }
    let bound = match &claims.aud {
        Audience::One(audience) => is_server(audience),
        Audience::Several(audiences) => audiences.iter().any(|audience| is_server(audience)),
    };
    if bound { Ok(()) } else { Err("is for another audience") }
}
