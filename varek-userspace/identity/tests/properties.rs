//! No damaged token, key set or SVID verifies, or makes its reader panic.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, SanType};
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::json;
use varek_identity::{Flaw, KeySet, Svid, check_unsigned};
use varek_policy::{Trust, TrustedDomain};

const ISSUER: &str = "https://id.example";
const NOW: u64 = 1_800_000_000;

fn key() -> Ed25519KeyPair {
    Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap()
}

fn published() -> Vec<u8> {
    let key = json!({ "kty": "OKP", "crv": "Ed25519", "x": URL_SAFE_NO_PAD.encode(key().public_key()) });
    json!({ "keys": [key] }).to_string().into()
}

fn token(payload: &[u8]) -> String {
    let text = [br#"{"alg":"EdDSA"}"#, payload].map(|part| URL_SAFE_NO_PAD.encode(part)).join(".");
    format!("{text}.{}", URL_SAFE_NO_PAD.encode(key().sign(text.as_bytes())))
}

fn claims(expires: u64) -> Vec<u8> {
    json!({ "iss": ISSUER, "aud": "app", "exp": expires, "act": { "sub": "a" } }).to_string().into()
}

fn verify(keys: &[u8], token: &str) -> Result<u64, String> {
    let keys =
        KeySet::fetch(ISSUER, Some(ISSUER), &|_| Ok(keys.into())).map_err(|error| error.to_string())?;
    keys.verify(token, ISSUER, |it| it == "app", NOW).map(|it| it.expires).map_err(|flaw| flaw.to_string())
}

fn damaged(bytes: &[u8], at: Index, bits: u8) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    *at.get_mut(&mut bytes) ^= bits;
    bytes
}

#[test]
fn a_token_lasts_until_its_last_second() {
    assert_eq!(verify(&published(), &token(&claims(NOW + 1))), Ok(NOW + 1));
    assert_eq!(verify(&published(), &token(&claims(NOW))), Err(Flaw::Expired.to_string()));
    assert_eq!(check_unsigned(&token(&claims(NOW + 1)), |it| it == "app", NOW), Ok(()));
    assert_eq!(check_unsigned(&token(&claims(NOW)), |it| it == "app", NOW), Err(Flaw::Expired));
}

#[test]
fn deep_nesting_is_refused() {
    let nested = r#"{"act":"#.repeat(5000) + "{}" + &"}".repeat(5000);
    assert_eq!(verify(&published(), &token(nested.as_bytes())), Err(Flaw::Malformed.to_string()));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(10), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_changed_token_never_verifies(at: Index, bits in 1u8..128) {
        let changed = String::from_utf8(damaged(token(&claims(NOW + 1)).as_bytes(), at, bits)).unwrap();
        prop_assert!(verify(&published(), &changed).is_err());
    }

    #[test]
    fn damaged_claims_and_keys_give_a_printable_reason(at: Index, bits in 1u8..) {
        let good = claims(NOW + 1);
        let outcomes = [
            verify(&published(), &token(&damaged(&good, at, bits))),
            verify(&damaged(&published(), at, bits), &token(&good)),
        ];
        prop_assert!(outcomes[1].is_err());
        prop_assert!(outcomes.iter().flat_map(|it| it.as_ref().err()).all(|why| !why.contains(char::is_control)));
    }

    #[test]
    fn a_changed_svid_never_verifies(at: Index, bits in 1u8..) {
        let keys = [(); 2].map(|()| rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap());
        let (mut root, mut leaf) = (CertificateParams::default(), CertificateParams::default());
        root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        leaf.subject_alt_names = vec![SanType::URI("spiffe://a.org/b".try_into().unwrap())];
        let bundle = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&bundle, root.self_signed(&keys[0]).unwrap().pem()).unwrap();
        let leaf = leaf.signed_by(&keys[1], &Issuer::new(root, &keys[0])).unwrap();
        let domains = vec![TrustedDomain { name: "a.org".into(), bundle: bundle.path().into() }];
        let (trust, key) = ([Trust { domains, ..Trust::default() }], keys[1].serialize_pem());
        let verifies = |der: &[u8]| {
            let pem = format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", STANDARD.encode(der));
            Svid::verify(pem.as_bytes(), key.as_bytes(), &trust, NOW).is_ok()
        };
        prop_assert!(verifies(leaf.der()) && !verifies(&damaged(leaf.der(), at, bits)));
    }
}
