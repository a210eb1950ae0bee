//! `trust mcp-resource`, against a stand-in that serves the documents of RFC 9728 and RFC 8414.

use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::{Value, json};

use crate::credentials::bearer;
use crate::harness::*;
use crate::mcp::{FAR_FUTURE, JSON, READ, post};

const METADATA: &str = "/.well-known/oauth-protected-resource";

/// An MCP server at `api.test` and its issuer at `other.test`, on one port.
struct World {
    server: Server,
    /// By target.
    documents: Arc<Mutex<Value>>,
    url: String,
    issuer: String,
}

fn key(number: u8) -> Ed25519KeyPair {
    Ed25519KeyPair::from_seed_unchecked(&[number; 32]).unwrap()
}

impl World {
    fn new() -> Self {
        let documents = Arc::new(Mutex::new(json!({})));
        let served = documents.clone();
        let server = Server::start(trusted(), move |request, wire| {
            match served.lock().unwrap().get(request.word(1)) {
                _ if request.word(1) == "/mcp" => echo(request, wire),
                Some(document) if !document.is_null() => respond(wire, 200, document.to_string()),
                _ => respond(wire, 404, ""),
            }
        });
        let [url, issuer] = [("api", "mcp"), ("other", "tenant")]
            .map(|(host, path)| format!("https://{host}.test:{}/{path}", server.port));
        let world = Self { server, documents, url, issuer };
        let Self { url, issuer, .. } = &world;
        world
            .serve(&format!("{METADATA}/mcp"), json!({ "resource": url, "authorization_servers": [issuer] }));
        world.serve(
            "/.well-known/oauth-authorization-server/tenant",
            json!({ "issuer": issuer, "jwks_uri": format!("{issuer}/keys?v=1") }),
        );
        world.publish(1);
        world
    }

    fn serve(&self, target: &str, document: Value) {
        self.documents.lock().unwrap()[target] = document;
    }

    fn publish(&self, number: u8) {
        let x = URL_SAFE_NO_PAD.encode(key(number).public_key());
        self.serve(
            "/tenant/keys?v=1",
            json!({ "keys": [{ "kty": "OKP", "crv": "Ed25519", "kid": number.to_string(), "x": x }] }),
        );
    }

    /// Under key `named`, signed by key `signer`, with `changed` over a good token's claims.
    fn token(&self, [named, signer]: [u8; 2], changed: Value) -> String {
        let mut claims = json!({ "iss": self.issuer, "aud": self.url, "exp": FAR_FUTURE });
        claims.as_object_mut().unwrap().extend(changed.as_object().cloned().unwrap_or_default());
        let header = json!({ "alg": "EdDSA", "kid": named.to_string() });
        let signed = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(key(signer).sign(signed.as_bytes())))
    }

    fn start(&self, setup: Setup, more: &str) -> Result<Run, String> {
        let rules = format!("trust mcp-resource {} {more}\nallow mcp {} *", self.url, self.url);
        setup.try_start(&policy("inspect", &[&self.server], &rules))
    }

    fn status(&self, run: &Run, token: &str) -> u16 {
        post(run, &self.server, &format!("{JSON}Authorization: Bearer {token}\r\n"), READ).status()
    }

    fn asked(&self, start: &str) -> usize {
        self.server.requests().iter().filter(|request| request.word(1).starts_with(start)).count()
    }
}

#[test]
fn only_a_token_that_the_servers_issuer_signed_for_it_goes_to_it() {
    let world = World::new();
    let (good, users) = (world.token([1, 1], Value::Null), world.token([1, 1], json!({ "sub": "user" })));
    let run = world.start(Setup { user_token: Some(users.clone()), ..Setup::new() }, "").unwrap();
    for (token, why) in [
        (world.token([1, 2], Value::Null), "signature"),
        (world.token([1, 1], json!({ "exp": 1 })), "expired"),
        (world.token([1, 1], json!({ "aud": "https://evil.test/mcp" })), "another audience"),
        (world.token([1, 1], json!({ "iss": "https://evil.test" })), "another issuer"),
        (users, "the user's"),
        ("an-opaque-key".into(), "JWT"),
    ] {
        assert_eq!(world.status(&run, &token), 403, "{why}");
        let said = run.refused("credential_refused").detail.unwrap();
        assert!(said.contains(why) && !said.contains(&token), "{said}");
    }
    assert_eq!(world.asked("/mcp"), 0);
    // A client's first call has no token, and learns from the reply where to get one.
    assert_eq!([world.status(&run, &good), post(&run, &world.server, JSON, READ).status()], [200; 2]);
}

#[test]
fn a_stated_audience_takes_the_place_of_the_url_for_credentials_too() {
    let world = World::new();
    let (stated, usual) =
        (world.token([1, 1], json!({ "aud": "api://tools" })), world.token([1, 1], Value::Null));
    let run = world.start(Setup::new(), "audience api://tools").unwrap();
    assert_eq!([&usual, &stated].map(|token| world.status(&run, token)), [403, 200]);

    let url = &world.url;
    let more = format!(
        "audience api://tools\ncredential key from env:KEY audience={url}\nallow mcp {url} * credential=key"
    );
    let start = |token| world.start(Setup { variables: vec![("KEY", token)], ..Setup::new() }, &more);
    assert!(start(world.token([1, 2], json!({ "aud": "api://tools" }))).err().unwrap().contains("signature"));
    let run = start(stated.clone()).unwrap();
    assert_eq!(post(&run, &world.server, &(bearer(&run) + JSON), READ).status(), 200);
    assert!(world.server.requests().pop().unwrap().head.contains(&stated));
}

#[test]
fn a_new_key_is_fetched_but_unknown_ones_cannot_flood_the_issuer() {
    let world = World::new();
    let run = world.start(Setup::new(), "").unwrap();
    world.publish(2);
    let statuses = [2, 1, 3, 4, 2].map(|number| world.status(&run, &world.token([number; 2], Value::Null)));
    assert_eq!((statuses, world.asked("/tenant/keys")), ([200, 403, 403, 403, 200], 2));
}

#[test]
fn a_client_that_leaves_does_not_cancel_the_fetch_of_a_new_key() {
    let world = World::new();
    let run = world.start(Setup::new(), "").unwrap();
    world.publish(2);
    let (token, before) = (world.token([2, 2], Value::Null), world.server.requests().len());
    let stalled = world.documents.lock().unwrap();
    let mut client = run.inspected("api.test", &world.server);
    let head = format!("POST /mcp HTTP/1.1\r\nHost: {}\r\n{JSON}Authorization: Bearer {token}", client.host);
    client.write(format!("{head}\r\nContent-Length: {}\r\n\r\n{READ}", READ.len())).unwrap();
    eventually("the issuer is asked", || (world.server.requests().len() > before).then_some(()));
    drop(client);
    run.take(|event| matches!(event, varek_egress::Event::ProxyClose { .. }));
    drop(stalled);
    assert_eq!(world.status(&run, &token), 200);
}

#[test]
fn metadata_that_does_not_fit_refuses_the_start_and_may_lie_at_the_root() {
    let world = World::new();
    let World { url, issuer, .. } = &world;
    for (document, why) in [
        (json!({ "resource": "https://evil.test/mcp", "authorization_servers": [issuer] }), "is that of"),
        (json!({ "resource": url }), "authorization_servers"),
        (
            json!({ "resource": url, "authorization_servers": [issuer.replace("https", "http")] }),
            "not an https URL",
        ),
        (json!("text"), "not JSON"),
        (Value::Null, "404"),
    ] {
        world.serve(&format!("{METADATA}/mcp"), document);
        let error = world.start(Setup::new(), "").err().unwrap();
        assert!(error.contains(why) && error.contains("trust mcp-resource"), "{error}");
    }
    world.serve(METADATA, json!({ "resource": url.strip_suffix("/mcp"), "authorization_servers": [issuer] }));
    let run = world.start(Setup::new(), "").unwrap();
    assert_eq!(world.status(&run, &world.token([1, 1], Value::Null)), 200);
}

#[test]
fn each_fetch_is_recorded_and_none_goes_past_a_ceiling() {
    let world = World::new();
    let under = |ceiling: &str| {
        let ceiling = Some(format!("{ceiling}\nallow host 127.0.0.1\nallow host api.test"));
        world.start(Setup { ceiling, ..Setup::new() }, "")
    };
    let error = under("deny host other.test").err().unwrap();
    assert!(error.contains("other.test") && error.contains("a ceiling"), "{error}");
    assert_eq!(world.asked("/tenant") + world.asked("/.well-known/oauth-authorization-server"), 0);

    let run = under("deny host evil.test").unwrap();
    let keys = varek_egress::Event::Fetch { url: format!("{}/keys", world.issuer) };
    run.take(|event| *event == keys);
    world.publish(2);
    assert_eq!(world.status(&run, &world.token([2, 2], Value::Null)), 200);
    run.take(|event| *event == keys);
}
