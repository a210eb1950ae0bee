//! Whom the proxy trusts, and the authority that the run trusts.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DistinguishedName, DnType, ExtendedKeyUsagePurpose,
    GeneralSubtree, IsCa, Issuer, KeyPair, KeyUsagePurpose, NameConstraints, SerialNumber,
};
use rustls::crypto::ring::kx_group::{SECP256R1, SECP384R1, X25519};
use rustls::crypto::{CryptoProvider, SupportedKxGroup};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use time::{Duration, OffsetDateTime};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{Failure, lock};

const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const HTTP_1_1: &[u8] = b"http/1.1";
const MAX_LEAVES: usize = 1024;

#[expect(deprecated, reason = "it lacks post-quantum key exchange, but needs no C library beyond ring")]
fn provider(kx_groups: Vec<&'static dyn SupportedKxGroup>) -> Arc<CryptoProvider> {
    CryptoProvider { kx_groups, ..rustls::crypto::ring::default_provider() }.into()
}

/// A bundle of authorities.
pub struct Trust {
    pub path: PathBuf,
    pub pem: String,
    pub connector: TlsConnector,
}

impl Trust {
    /// The given bundle, or else the host's.
    pub fn load(path: Option<&Path>) -> Result<Self, Failure> {
        let path = path.or_else(|| SYSTEM_BUNDLES.iter().map(Path::new).find(|path| path.exists())).ok_or(
            "this host has no bundle of authorities; install ca-certificates, or pass --trust-bundle",
        )?;
        let pem = crate::read_text(path)?.to_string();
        let certificates = CertificateDer::pem_slice_iter(pem.as_bytes())
            .collect::<Result<Vec<_>, _>>()
            .map_err(|error| format!("{} is not a bundle of PEM certificates: {error}", path.display()))?;
        let mut roots = RootCertStore::empty();
        if roots.add_parsable_certificates(certificates).0 == 0 {
            return Err(format!("{} holds no certificate in PEM form", path.display()).into());
        }
        let mut config = ClientConfig::builder_with_provider(provider(vec![X25519, SECP256R1, SECP384R1]))
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![HTTP_1_1.into()];
        Ok(Self { path: path.into(), pem: certificates_only(&pem), connector: Arc::new(config).into() })
    }
}

/// The agent reads a copy of the bundle, and a server's PEM file often holds its key too.
fn certificates_only(pem: &str) -> String {
    const END: &str = "-----END CERTIFICATE-----";
    let blocks = pem.match_indices("-----BEGIN CERTIFICATE-----").map(|(start, _)| &pem[start..]);
    blocks.filter_map(|rest| rest.split_once(END)).flat_map(|(block, _)| [block, END, "\n"]).collect()
}

/// The run's authority. Its key never leaves this process.
pub struct Signer {
    pub certificate: rcgen::Certificate,
    issuer: Issuer<'static, KeyPair>,
    names: Option<BTreeSet<String>>,
    leaf_key: KeyPair,
    leaves: Mutex<HashMap<String, TlsAcceptor>>,
}

impl Signer {
    /// An authority for these names and those beneath them, or with `None` for any name, and never for an address.
    pub fn new(names: Option<BTreeSet<String>>) -> Result<Self, Failure> {
        // An empty list permits every name.
        let listed = names.iter().flat_map(|names| names.iter().cloned().chain(["varek.invalid".to_owned()]));
        let every_address = [CidrSubnet::V4([0; 4], [0; 4]), CidrSubnet::V6([0; 16], [0; 16])];
        let mut params =
            parameters(&format!("VAREK run {}", hex::encode(crate::random::<8>()?)), Vec::new())?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        params.name_constraints = Some(NameConstraints {
            permitted_subtrees: listed.map(GeneralSubtree::DnsName).collect(),
            excluded_subtrees: every_address.map(GeneralSubtree::IpAddress).into(),
        });
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let certificate = params.self_signed(&key)?;
        let (issuer, leaf_key) =
            (Issuer::new(params, key), KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?);
        Ok(Self { certificate, issuer, names, leaf_key, leaves: Mutex::default() })
    }

    pub fn acceptor(&self, name: &str) -> Result<TlsAcceptor, Failure> {
        let mut leaves = lock(&self.leaves);
        if let Some(acceptor) = leaves.get(name) {
            return Ok(acceptor.clone());
        }
        let mut suffixes = std::iter::successors(Some(name), |name| Some(name.split_once('.')?.1));
        if self.names.as_ref().is_some_and(|names| !suffixes.any(|suffix| names.contains(suffix))) {
            return Err(
                format!("the run's authority was made without {name}; start a new run to reach it").into()
            );
        }
        let mut params = parameters("VAREK proxy", vec![name.into()])?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let chain = vec![params.signed_by(&self.leaf_key, &self.issuer)?.der().clone()];
        let key = PrivateKeyDer::Pkcs8(self.leaf_key.serialize_der().into());
        // Given P-384, a rustls server insists on it: a round trip more, and several times the work.
        let mut config = ServerConfig::builder_with_provider(provider(vec![X25519, SECP256R1]))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![HTTP_1_1.into(), b"http/1.0".into()];
        if leaves.len() == MAX_LEAVES {
            leaves.clear();
        }
        Ok(leaves.entry(name.into()).or_insert(Arc::new(config).into()).clone())
    }
}

fn parameters(common_name: &str, names: Vec<String>) -> Result<CertificateParams, Failure> {
    let (mut params, now) = (CertificateParams::new(names)?, OffsetDateTime::now_utc());
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    (params.not_before, params.not_after) = (now - Duration::days(1), now + Duration::days(365));
    // The default follows from the key, which every leaf shares.
    params.serial_number = Some(SerialNumber::from_slice(&crate::random::<16>()?));
    Ok(params)
}
