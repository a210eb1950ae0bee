//! A stand-in identity provider: HTTPS on the loopback, with a key of each kind. OpenSSL makes the RSA signatures.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, Ed25519KeyPair, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use serde_json::{Value, json};
use varek_tests::{Launch, Site, must_succeed};

use super::now;

pub const DISCOVERY: &str = "/.well-known/openid-configuration";
pub const TOKEN: &str = "$SITE/outside/token";

#[derive(Default)]
struct Shelf {
    documents: HashMap<String, String>,
    asked: Vec<String>,
}

pub struct Provider<'a> {
    site: &'a Site,
    pub url: String,
    /// Holds its certificate, the settings that name it, and its RSA keys.
    folder: String,
    shelf: Arc<Mutex<Shelf>>,
    curve: EcdsaKeyPair,
    edwards: Ed25519KeyPair,
}

pub fn encode(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

/// `base` with the members of `changes`. A null removes one.
pub fn changed(mut base: Value, changes: Value) -> Value {
    let members = base.as_object_mut().unwrap();
    members.extend(changes.as_object().unwrap().clone());
    members.retain(|_, value| !value.is_null());
    base
}

impl<'a> Provider<'a> {
    pub fn start(site: &'a Site) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, random) = (listener.local_addr().unwrap(), SystemRandom::new());
        let identity = rcgen::generate_simple_self_signed([address.ip().to_string()]).unwrap();
        let curve = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &random).unwrap();
        let provider = Self {
            site,
            url: format!("https://{address}"),
            folder: site.expand(&format!("$SITE/outside/{}", address.port())),
            shelf: Arc::default(),
            curve: EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, curve.as_ref(), &random)
                .unwrap(),
            edwards: Ed25519KeyPair::from_pkcs8(Ed25519KeyPair::generate_pkcs8(&random).unwrap().as_ref())
                .unwrap(),
        };
        site.write(&provider.file("ca.crt"), identity.cert.pem());
        site.write(&provider.file("secrets.conf"), "oidc_ca = ca.crt\n");
        provider.serve(
            DISCOVERY,
            json!({ "issuer": provider.url, "jwks_uri": format!("{}/keys", provider.url) }),
        );
        provider.publish(provider.keys());

        #[expect(deprecated, reason = "ring is the library that VAREK uses")]
        let ciphers = rustls::crypto::ring::default_provider();
        let config = rustls::ServerConfig::builder_with_provider(ciphers.into());
        let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = Arc::new(config.with_single_cert(vec![identity.cert.der().clone()], key).unwrap());
        let shelf = provider.shelf.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let session = rustls::ServerConnection::new(config.clone()).unwrap();
                let _ = answer(&mut rustls::StreamOwned::new(session, socket), &shelf);
            }
        });
        provider
    }

    pub fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }

    pub fn serve(&self, path: &str, document: Value) {
        self.shelf.lock().unwrap().documents.insert(path.into(), document.to_string());
    }

    pub fn withdraw(&self, path: &str) {
        self.shelf.lock().unwrap().documents.remove(path);
    }

    pub fn publish(&self, keys: impl IntoIterator<Item = Value>) {
        self.serve("/keys", json!({ "keys": Vec::from_iter(keys) }));
    }

    /// The paths asked for since the last call.
    pub fn asked(&self) -> Vec<String> {
        std::mem::take(&mut self.shelf.lock().unwrap().asked)
    }

    pub fn keys(&self) -> [Value; 2] {
        let (x, y) = self.curve.public_key().as_ref()[1..].split_at(32);
        [
            json!({ "kid": "curve", "kty": "EC", "crv": "P-256", "x": encode(x), "y": encode(y) }),
            json!({ "kid": "edwards", "kty": "OKP", "crv": "Ed25519", "x": encode(self.edwards.public_key()) }),
        ]
    }

    /// Makes a key whose `kid` is `rsaBITS`.
    pub fn rsa_key(&self, bits: u32) -> Value {
        let (name, length) = (format!("rsa{bits}"), format!("rsa_keygen_bits:{bits}"));
        self.openssl(&["genpkey", "-algorithm", "RSA", "-pkeyopt", &length, "-out", &name]);
        let modulus = self.openssl(&["rsa", "-in", &name, "-noout", "-modulus"]);
        let modulus = hex::decode(modulus.trim().trim_start_matches("Modulus=")).unwrap();
        json!({ "kid": name, "kty": "RSA", "n": encode(modulus), "e": "AQAB" })
    }

    pub fn openssl(&self, arguments: &[&str]) -> String {
        must_succeed(Command::new("openssl").args(arguments).current_dir(&self.folder))
    }

    /// Those of a good token, but for `changes`.
    pub fn claims(&self, changes: Value) -> Value {
        let good =
            json!({ "iss": self.url, "aud": "varek", "sub": "user-7", "iat": now(), "exp": now() + 3600 });
        changed(good, changes)
    }

    pub fn token(&self, changes: Value) -> String {
        self.sign("ES256", json!({ "alg": "ES256", "kid": "curve" }), self.claims(changes))
    }

    /// Signs by `method`, whatever the header says.
    pub fn sign(&self, method: &str, header: Value, claims: impl ToString) -> String {
        let text = format!("{}.{}", encode(header.to_string()), encode(claims.to_string()));
        let signature = match method {
            "ES256" => self.curve.sign(&SystemRandom::new(), text.as_bytes()).unwrap().as_ref().to_vec(),
            "EdDSA" => self.edwards.sign(text.as_bytes()).as_ref().to_vec(),
            _ => {
                self.site.write(&self.file("text"), &text);
                let sign = ["dgst", "-sha256", "-out", "signature", "-sign", header["kid"].as_str().unwrap()];
                let pss = ["-sigopt", "rsa_padding_mode:pss", "-sigopt", "rsa_pss_saltlen:digest"];
                self.openssl(&[&sign[..], if method == "PS256" { &pss } else { &[] }, &["text"]].concat());
                std::fs::read(self.file("signature")).unwrap()
            }
        };
        format!("{text}.{}", encode(signature))
    }

    pub fn line(&self) -> String {
        format!("trust issuer {} audience varek\n", self.url)
    }

    /// A run that trusts this provider, with this token.
    pub fn run(&self, token: &str) -> Launch<'a> {
        self.run_under(&self.line(), token)
    }

    pub fn run_under(&self, rules: &str, token: &str) -> Launch<'a> {
        self.site.write(TOKEN, token);
        self.run_from(rules, TOKEN)
    }

    pub fn run_from(&self, rules: &str, file: &str) -> Launch<'a> {
        self.site.run(rules).options(&["--on-behalf-of", file, "--secrets-conf", &self.file("secrets.conf")])
    }
}

fn answer(stream: &mut (impl std::io::Read + Write), shelf: &Mutex<Shelf>) -> std::io::Result<()> {
    let head = BufReader::new(&mut *stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let head = Vec::from_iter(head);
    let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { return Ok(()) };
    let mut shelf = shelf.lock().unwrap();
    shelf.asked.push(path.into());
    let (status, body) = shelf.documents.get(path).map_or(("404 Not Found", ""), |body| ("200 OK", body));
    write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}", body.len())?;
    stream.flush()
}
