//! ring, behind the interface through which jsonwebtoken checks a signature.

use std::sync::Once;

use jsonwebtoken::crypto::{CryptoProvider, JwtVerifier, KeyUtils};
use jsonwebtoken::errors::{ErrorKind, Result};
use jsonwebtoken::signature::{self, Verifier};
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind};
use ring::digest::{SHA256, digest};
use ring::signature::{
    ECDSA_P256_SHA256_FIXED, ED25519, RSA_PKCS1_2048_8192_SHA256, RSA_PSS_2048_8192_SHA256,
    RsaPublicKeyComponents, UnparsedPublicKey,
};

static RING: CryptoProvider = CryptoProvider {
    signer_factory: |_, _| Err(ErrorKind::InvalidAlgorithm.into()),
    verifier_factory: verifier,
    // The digest is asked for only for a key's thumbprint, and only as SHA-256.
    key_utils: KeyUtils {
        compute_digest: |text, _| Ok(digest(&SHA256, text).as_ref().into()),
        ..KeyUtils::new_unimplemented()
    },
};

pub fn install() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| _ = RING.install_default());
}

struct Check(Algorithm, DecodingKey);

fn verifier(algorithm: &Algorithm, key: &DecodingKey) -> Result<Box<dyn JwtVerifier>> {
    match key.family().algorithms().contains(algorithm) {
        true => Ok(Box::new(Check(*algorithm, key.clone()))),
        false => Err(ErrorKind::InvalidAlgorithm.into()),
    }
}

impl JwtVerifier for Check {
    fn algorithm(&self) -> Algorithm {
        self.0
    }
}

impl Verifier<Vec<u8>> for Check {
    fn verify(&self, message: &[u8], signature: &Vec<u8>) -> std::result::Result<(), signature::Error> {
        use DecodingKeyKind::{RsaModulusExponent, SecretOrDer};
        let rsa = |n: &[u8], e, padding| {
            // Some issuers publish the modulus with a sign byte.
            RsaPublicKeyComponents { n: n.strip_prefix(&[0]).unwrap_or(n), e }
                .verify(padding, message, signature)
        };
        match (self.0, self.1.kind()) {
            (Algorithm::RS256, RsaModulusExponent { n, e }) => rsa(n, &e[..], &RSA_PKCS1_2048_8192_SHA256),
            (Algorithm::PS256, RsaModulusExponent { n, e }) => rsa(n, &e[..], &RSA_PSS_2048_8192_SHA256),
            (Algorithm::ES256, SecretOrDer(point)) => {
                UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, point).verify(message, signature)
            }
            (Algorithm::EdDSA, SecretOrDer(point)) => {
                UnparsedPublicKey::new(&ED25519, point).verify(message, signature)
            }
            _ => Err(ring::error::Unspecified),
        }
        .map_err(|_| signature::Error::new())
    }
}
