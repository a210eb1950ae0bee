//! A stand-in SPIFFE authority.

use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SanType,
};
use varek_tests::Site;

pub const ID: &str = "spiffe://example.org/agents/coder";
pub const SVID: &str = "$SITE/outside/svid";
pub const BUNDLE: &str = "$SITE/outside/bundle";
pub const TRUST: &str = "trust spiffe example.org bundle $SITE/outside/bundle\n";

pub type Change<'a> = &'a dyn Fn(&mut CertificateParams);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub pem: String,
}

pub fn uri(text: &str) -> SanType {
    SanType::URI(text.try_into().unwrap())
}

/// In seconds from now.
pub fn valid(params: &mut CertificateParams, from: i64, until: i64) {
    let at =
        |seconds| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs((super::now() + seconds) as u64);
    (params.not_before, params.not_after) = (at(from), at(until));
}

fn parameters(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    valid(&mut params, -3600, 3600);
    params
}

impl Authority {
    /// A root that [`TRUST`] names.
    pub fn trusted(site: &Site) -> Self {
        let root = Self::new(None, &|_| ());
        site.write(BUNDLE, &root.pem);
        root
    }

    pub fn new(parent: Option<&Self>, change: Change) -> Self {
        let (mut params, key) =
            (parameters(parent.map_or("root", |_| "intermediate")), KeyPair::generate().unwrap());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        params.subject_alt_names = vec![uri("spiffe://example.org")];
        change(&mut params);
        let signed = parent.map_or_else(|| params.self_signed(&key), |it| params.signed_by(&key, &it.issuer));
        Self { pem: signed.unwrap().pem(), issuer: Issuer::new(params, key) }
    }

    /// The certificate and the key of a good SVID, but for `change`.
    pub fn issue(&self, change: Change) -> [String; 2] {
        let (mut params, key) = (parameters("agent"), KeyPair::generate().unwrap());
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.subject_alt_names = vec![uri(ID)];
        change(&mut params);
        [params.signed_by(&key, &self.issuer).unwrap().pem(), key.serialize_pem()]
    }
}
