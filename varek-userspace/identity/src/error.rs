//! Why a token or an SVID is refused. No message holds a token or a key.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the user's token {0}")]
    Token(#[from] Flaw),
    #[error("the agent's SVID {0}")]
    Svid(#[from] SvidFlaw),
    #[error("cannot get the keys of {issuer}: {why}")]
    Keys { issuer: String, why: String },
    #[error("cannot use the trust bundle {path}: {why}")]
    Bundle { path: String, why: String },
}

/// Each continues a sentence that starts with the token.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("is over {} KiB", crate::MAX_TOKEN_BYTES >> 10)]
    TooLong,
    #[error("is not one signed JWT: three parts in base64url, joined by dots, and nothing else")]
    Malformed,
    #[error("has a claim that is repeated or of the wrong type")]
    BadClaim,
    #[error("names the algorithm `{0}`; only RS256, PS256, ES256 and EdDSA are accepted")]
    Algorithm(String),
    #[error("has a critical header, which this version cannot honour")]
    Critical,
    #[error("cannot be verified: add `trust issuer URL audience AUD` to the policy")]
    NoTrust,
    #[error(
        "is from `{issuer}`, which the {layer} does not trust; `trust issuer` must spell its `iss` exactly"
    )]
    Untrusted { issuer: String, layer: &'static str },
    #[error("is from another issuer")]
    Issuer,
    #[error("is for another audience")]
    Audience,
    #[error("names no key of its issuer that suits its algorithm")]
    UnknownKey,
    #[error("has a signature that its issuer's keys do not verify")]
    Signature,
    #[error("has no `{0}`")]
    Missing(&'static str),
    #[error("has expired; get a new one")]
    Expired,
    #[error("expires within {} seconds; get a new one", crate::user::LEAST_LIFE)]
    ExpiresSoon,
    #[error("is not valid yet (`nbf`); check this host's clock")]
    Early,
    #[error("was issued in the future (`iat`); check this host's clock")]
    IssuedLater,
    #[error("has an `act` chain more than {} deep", crate::token::MAX_ACTORS)]
    TooManyActors,
}

/// Each continues a sentence that starts with the SVID.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SvidFlaw {
    #[error("is not X.509 certificates in PEM form, the leaf first")]
    Malformed,
    #[error(
        "comes with no private key in PEM form, unencrypted; add it to the file, or pass --agent-svid-key"
    )]
    NoKey,
    #[error("comes with a key that is not its certificate's")]
    WrongKey,
    #[error("has {0} URI names; it must have one, its SPIFFE ID")]
    Names(usize),
    #[error("names `{0}`, which is not the SPIFFE ID of a workload")]
    Id(String),
    #[error("is an authority's certificate; pass a leaf")]
    Authority,
    #[error("is not for signing: its key usage lacks digitalSignature")]
    KeyUsage,
    #[error("cannot be verified: add `trust spiffe DOMAIN bundle PATH` to the policy")]
    NoTrust,
    #[error("is of the trust domain `{domain}`, which the {layer} does not trust")]
    Untrusted { domain: String, layer: &'static str },
    #[error("has expired, or its authority's certificate has; get a new one")]
    Expired,
    #[error("is not valid yet; check this host's clock")]
    Early,
    #[error("was not issued by an authority in the bundle {bundle} ({why})")]
    Chain { bundle: String, why: String },
}
