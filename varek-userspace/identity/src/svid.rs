//! The agent's X.509 SVID, checked as the SPIFFE standard asks.

use std::path::Path;
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::sign::CertifiedKey;
use varek_policy::{Trust, is_trust_domain, read_text};
use webpki::{ALL_VERIFICATION_ALGS, EndEntityCert, KeyUsage, anchor_from_trusted_cert};
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use crate::{Error, SvidFlaw, layers, shown, shown_path, without_mark};

const MAX_ID_BYTES: usize = 2048;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Svid {
    pub spiffe_id: String,
    /// When the first certificate of its chain does, in seconds of Unix time.
    pub expires: u64,
}

impl Svid {
    /// `chain` and `key` are PEM, and may be the same text. Every layer that trusts any domain must accept it.
    pub fn verify(chain: &[u8], key: &[u8], trust: &[Trust], now: u64) -> Result<Self, Error> {
        let chain = certificates(chain).ok_or(SvidFlaw::Malformed)?;
        let spiffe_id = leaf_id(&parse(&chain[0])?)?;
        let domain = domain_of(&spiffe_id).ok_or_else(|| SvidFlaw::Id(shown(&spiffe_id)))?.to_owned();
        check_key(&chain[0], key)?;
        let mut limits = Vec::new();
        for (layer, lines) in layers(trust, |layer| &layer.domains) {
            // A domain has two lines while its authority is being replaced.
            let mut outcome = Err(SvidFlaw::Untrusted { domain: domain.clone(), layer }.into());
            for line in lines.iter().filter(|line| line.name == domain) {
                outcome = outcome.or_else(|_| vouch(&line.bundle, &chain, now));
            }
            limits.push(outcome?);
        }
        Ok(Self { spiffe_id, expires: limits.into_iter().min().ok_or(SvidFlaw::NoTrust)? })
    }
}

/// At least one.
fn certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(without_mark(pem)).collect::<Result<Vec<_>, _>>();
    all.ok().filter(|all| !all.is_empty())
}

fn parse(der: &[u8]) -> Result<X509Certificate<'_>, SvidFlaw> {
    X509Certificate::from_der(der).map(|(_, certificate)| certificate).map_err(|_| SvidFlaw::Malformed)
}

fn leaf_id(leaf: &X509Certificate) -> Result<String, SvidFlaw> {
    let usage = leaf.key_usage().map_err(|_| SvidFlaw::Malformed)?.map(|usage| usage.value);
    if leaf.is_ca() || usage.is_some_and(|usage| usage.key_cert_sign() || usage.crl_sign()) {
        return Err(SvidFlaw::Authority);
    } else if usage.is_some_and(|usage| !usage.digital_signature()) {
        return Err(SvidFlaw::KeyUsage);
    }
    let names = leaf.subject_alternative_name().map_err(|_| SvidFlaw::Malformed)?;
    let mut uris = Vec::new();
    for name in names.iter().flat_map(|names| &names.value.general_names) {
        match name {
            GeneralName::URI(uri) => uris.push(*uri),
            GeneralName::Invalid(..) => return Err(SvidFlaw::Malformed),
            _ => {}
        }
    }
    if let [id] = uris[..] { Ok(id.into()) } else { Err(SvidFlaw::Names(uris.len())) }
}

/// `None` unless it is a workload's ID, which has a path.
fn domain_of(id: &str) -> Option<&str> {
    let (domain, path) = id.strip_prefix("spiffe://")?.split_once('/')?;
    let is_segment = |segment: &str| {
        !matches!(segment, "" | "." | "..")
            && segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
    };
    (id.len() <= MAX_ID_BYTES && is_trust_domain(domain) && path.split('/').all(is_segment)).then_some(domain)
}

/// A certificate is public, so only its key shows that it is the caller's.
fn check_key(leaf: &CertificateDer<'static>, pem: &[u8]) -> Result<(), SvidFlaw> {
    let key = PrivateKeyDer::from_pem_slice(without_mark(pem)).map_err(|_| SvidFlaw::NoKey)?;
    let key = crate::Zeroizing::new(key);
    let key = rustls::crypto::ring::sign::any_supported_type(&key).map_err(|_| SvidFlaw::NoKey)?;
    CertifiedKey::new(vec![leaf.clone()], key).keys_match().map_err(|_| SvidFlaw::WrongKey)
}

/// Until when the bundle vouches for the chain.
fn vouch(bundle: &Path, chain: &[CertificateDer], now: u64) -> Result<u64, Error> {
    let unusable = |why: String| Error::Bundle { path: shown_path(bundle), why };
    let text = read_text(bundle).map_err(|error| unusable(error.to_string()))?;
    let roots = certificates(&text).ok_or_else(|| unusable("it is not certificates in PEM form".into()))?;
    let leaf = EndEntityCert::try_from(&chain[0]).map_err(|_| SvidFlaw::Malformed)?;
    let time = UnixTime::since_unix_epoch(Duration::from_secs(now));
    let refused = |why: String| SvidFlaw::Chain { bundle: shown_path(bundle), why };
    let (mut flaw, mut longest) = (None, None);
    // One at a time, since webpki looks at no root's dates.
    for root in &roots {
        let anchors = [anchor_from_trusted_cert(root).map_err(|error| unusable(error.to_string()))?];
        let usage = KeyUsage::client_auth();
        let found = match leaf.verify_for_usage(
            ALL_VERIFICATION_ALGS,
            &anchors,
            &chain[1..],
            time,
            usage,
            None,
            None,
        ) {
            Ok(path) => {
                let between = path.intermediate_certificates().map(|certificate| certificate.der());
                lifetime(&chain[0], between.chain([root.clone()]), now, refused)
            }
            Err(webpki::Error::UnknownIssuer) => continue,
            Err(webpki::Error::CertExpired { .. }) => Err(SvidFlaw::Expired),
            Err(webpki::Error::CertNotValidYet { .. }) => Err(SvidFlaw::Early),
            Err(error) => Err(refused(error.to_string())),
        };
        match found {
            Ok(until) => longest = longest.max(Some(until)),
            // Roots may share a name, and then all but one fail on the signature.
            Err(found @ SvidFlaw::Chain { .. }) => _ = flaw.get_or_insert(found),
            Err(found) => flaw = Some(found),
        }
    }
    longest.ok_or_else(|| flaw.unwrap_or_else(|| refused("no issuer matches".into())).into())
}

/// When the first of them expires. Each authority must be one that may sign certificates.
fn lifetime<'a>(
    leaf: &[u8],
    authorities: impl Iterator<Item = CertificateDer<'a>>,
    now: u64,
    refused: impl Fn(String) -> SvidFlaw,
) -> Result<u64, SvidFlaw> {
    let now = now.cast_signed();
    let mut until = parse(leaf)?.validity().not_after.timestamp();
    for der in authorities {
        let authority = parse(&der)?;
        let may_sign =
            authority.key_usage().is_ok_and(|usage| usage.is_none_or(|it| it.value.key_cert_sign()));
        if !authority.is_ca() || !may_sign {
            return Err(refused("its signer may not sign certificates".into()));
        } else if authority.validity().not_before.timestamp() > now {
            return Err(SvidFlaw::Early);
        }
        until = until.min(authority.validity().not_after.timestamp());
    }
    if until > now { Ok(until.cast_unsigned()) } else { Err(SvidFlaw::Expired) }
}
