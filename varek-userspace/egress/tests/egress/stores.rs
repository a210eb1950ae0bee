//! Stand-ins for Vault, Secrets Manager and the instance metadata service, after their API documents.

use ring::{digest, hmac};
use serde_json::{Value, json};
use varek_egress::Event;

use crate::credentials::{VALUE, bearer, carrying};
use crate::harness::*;

const TOKEN: &str = "hvs.test-token";
const LEASE: &str = "database/creds/app/abc";
const ARN: &str = "arn:aws:secretsmanager:eu-west-1:123456789012:secret:key-AbCdEf";
const SECRET_KEY: &str = "test/secret+key";

/// What the server gets for the placeholder, or why the run did not start.
fn fetched(setup: Setup, store: &str) -> Result<String, String> {
    let server = Server::https();
    let run = setup.try_start(&carrying(store, &[&server], ""))?;
    run.inspected("api.test", &server).request("GET /v1/a", &bearer(&run), b"");
    Ok(server.requests()[0].header("authorization").unwrap().replace("Bearer ", ""))
}

fn vault(renews: bool) -> Server {
    Server::start(trusted(), move |request, wire| {
        let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let lease = |data| json!({ "lease_id": LEASE, "lease_duration": 3, "renewable": true, "data": data });
        let (status, reply) = match (request.word(0), request.word(1)) {
            _ if request.header("x-vault-token") != Some(TOKEN) => {
                (403, json!({ "errors": ["permission denied"] }))
            }
            ("GET", "/v1/kv/app") => (
                200,
                json!({ "lease_id": "", "lease_duration": 2764800, "renewable": false, "data": { "key": VALUE } }),
            ),
            ("GET", "/v1/secret/data/app") => {
                (200, json!({ "data": { "data": { "key": VALUE }, "metadata": { "version": 2 } } }))
            }
            ("GET", "/v1/database/creds/app") => {
                (200, lease(json!({ "username": "v-app", "password": VALUE })))
            }
            ("PUT", "/v1/sys/leases/renew") if body["lease_id"] == LEASE && renews => {
                (200, lease(Value::Null))
            }
            ("PUT", "/v1/sys/leases/revoke") if body["lease_id"] == LEASE => return respond(wire, 204, ""),
            _ => (404, json!({ "errors": [] })),
        };
        respond(wire, status, reply.to_string())
    })
}

fn with_vault(vault: &Server, token: &str) -> Setup {
    let setup = Setup::new();
    setup.write("token", &format!("{token}\n"));
    let conf = format!(
        "vault_addr = https://other.test:{}\nvault_token_file = token\nvault_ca = bundle.pem",
        vault.port
    );
    setup.write("secrets.conf", &conf);
    setup
}

fn revocations(vault: &Server) -> usize {
    vault.requests().iter().filter(|request| request.word(1) == "/v1/sys/leases/revoke").count()
}

#[test]
fn vault_gives_both_kinds_of_kv_secret_to_the_right_token() {
    let vault = vault(true);
    for store in ["vault:kv/app#key", "vault:secret/data/app#key"] {
        assert_eq!(fetched(with_vault(&vault, TOKEN), store).unwrap(), VALUE);
    }
    for (token, store, why) in [
        ("hvs.wrong", "vault:kv/app#key", "403"),
        (TOKEN, "vault:secret/app#key", "`data/`"),
        (TOKEN, "vault:kv/app#other", "no text field `other`"),
    ] {
        let error = fetched(with_vault(&vault, token), store).unwrap_err();
        assert!(error.contains(why) && !error.contains("hvs."), "{error}");
    }
    assert_eq!(revocations(&vault), 0);
    assert!(fetched(with_vault(&vault, TOKEN), "vault:database/creds/app#other").is_err());
    assert_eq!(revocations(&vault), 1);
}

#[test]
fn a_token_goes_only_to_a_verified_vault() {
    let impostor = Server::start(identity(every_name(), &new_authority()), echo);
    assert!(fetched(with_vault(&impostor, TOKEN), "vault:kv/app#key").unwrap_err().contains("certificate"));
    let (plain, setup) = (Server::http(), with_vault(&impostor, TOKEN));
    setup.write(
        "secrets.conf",
        &format!("vault_addr http://other.test:{}\nvault_token_file token", plain.port),
    );
    assert!(fetched(setup, "vault:kv/app#key").unwrap_err().contains("must use https"));
    assert!(fetched(Setup::new(), "vault:kv/app#key").unwrap_err().contains("set `vault_addr`"));
    assert_eq!(impostor.received() + &plain.received(), "");
}

#[test]
fn a_lease_is_renewed_and_is_revoked_with_the_run_or_at_its_end() {
    let (vault, server) = (vault(true), Server::https());
    let start =
        || with_vault(&vault, TOKEN).start(&carrying("vault:database/creds/app#password", &[&server], ""));
    let run = start();
    for _ in 0..2 {
        run.take(|event| matches!(event, Event::LeaseRenewed { seconds: 3, .. }));
    }
    assert_eq!(run.inspected("api.test", &server).request("GET /v1/a", &bearer(&run), b"").status(), 200);
    run.egress.revoke().unwrap();
    run.take(|event| *event == Event::RevocationLeases { revoked: 1, failed: 0 });
    drop(run);
    assert_eq!(revocations(&vault), 1);
    drop(start());
    assert_eq!(revocations(&vault), 2);
}

#[test]
fn fields_of_one_path_come_from_one_read_under_one_lease() {
    let (vault, server) = (vault(true), Server::https());
    let second = "credential user from vault:database/creds/app#username";
    let run =
        with_vault(&vault, TOKEN).start(&carrying("vault:database/creds/app#password", &[&server], second));
    assert_eq!(run.ready.placeholders.len(), 2);
    drop(run);
    let reads = vault.requests().iter().filter(|request| request.word(0) == "GET").count();
    assert_eq!((reads, revocations(&vault)), (1, 1));
}

#[test]
fn a_stores_address_with_a_password_or_a_bad_port_is_refused_and_not_repeated() {
    let vault = vault(true);
    for address in [
        format!("me:hunter2@other.test:{}", vault.port),
        "other.test:99999".into(),
        "other.test/?hunter2".into(),
    ] {
        let setup = with_vault(&vault, TOKEN);
        setup.write(
            "secrets.conf",
            &format!("vault_addr https://{address}\nvault_token_file token\nvault_ca bundle.pem"),
        );
        let error = fetched(setup, "vault:kv/app#key").unwrap_err();
        assert!(error.contains("no user") && !error.contains("hunter2"), "{error}");
    }
    assert_eq!(vault.connections(), 0);
}

#[test]
fn a_value_is_wiped_when_its_lease_runs_out() {
    let (vault, server) = (vault(false), Server::https());
    let run = with_vault(&vault, TOKEN).start(&carrying("vault:database/creds/app#password", &[&server], ""));
    let status = || run.inspected("api.test", &server).request("GET /v1/a", &bearer(&run), b"").status();
    assert_eq!(status(), 200);
    run.take(|event| matches!(event, Event::LeaseRenewalFailed { why, .. } if why.contains("wiped")));
    assert_eq!((status(), server.requests().len()), (403, 1));
}

/// Signs the request again from what arrived, as the service does.
fn is_signed(request: &Message) -> Option<bool> {
    let said = request.header("authorization")?.strip_prefix("AWS4-HMAC-SHA256 Credential=")?;
    let (credential, rest) = said.split_once(", SignedHeaders=")?;
    let ((id, scope), (names, signature)) = (credential.split_once('/')?, rest.split_once(", Signature=")?);
    let (date, hash) =
        (request.header("x-amz-date")?, |bytes: &[u8]| hex::encode(digest::digest(&digest::SHA256, bytes)));
    let mut canonical = format!("{}\n{}\n\n", request.word(0), request.word(1));
    for name in names.split(';') {
        canonical += &format!("{name}:{}\n", request.header(name)?);
    }
    canonical += &format!("\n{names}\n{}", hash(&request.body));
    let mac = |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text.as_bytes());
    let key = mac(format!("AWS4{SECRET_KEY}").as_bytes(), &date[..8]);
    let key = mac(mac(mac(key.as_ref(), "eu-west-1").as_ref(), "secretsmanager").as_ref(), "aws4_request");
    let expected =
        mac(key.as_ref(), &format!("AWS4-HMAC-SHA256\n{date}\n{scope}\n{}", hash(canonical.as_bytes())));
    let temporary =
        request.header("x-amz-security-token") == Some("session") && names.contains("x-amz-security-token");
    let covers = names.split(';').is_sorted()
        && ["host", "x-amz-date", "x-amz-target"].iter().all(|it| names.contains(it));
    Some(
        hex::encode(expected) == signature && covers && (id == "AKIATEST" || (id == "ASIATEST" && temporary)),
    )
}

#[test]
fn secrets_manager_answers_a_request_signed_with_keys_from_any_source() {
    let aws = Server::start(trusted(), |request, wire| {
        let is_call = request.header("x-amz-target") == Some("secretsmanager.GetSecretValue")
            && request.header("content-type") == Some("application/x-amz-json-1.1");
        let (status, reply) = match serde_json::from_slice::<Value>(&request.body)? {
            _ if is_signed(request) != Some(true) => (400, json!({ "__type": "InvalidSignatureException" })),
            body if is_call && body["SecretId"] == ARN => (200, json!({ "ARN": ARN, "SecretString": VALUE })),
            _ => (400, json!({ "__type": "ResourceNotFoundException" })),
        };
        respond(wire, status, reply.to_string())
    });
    let metadata = Server::start(None, |request, wire| match (request.word(0), request.word(1)) {
        ("PUT", "/latest/api/token") if request.header("x-aws-ec2-metadata-token-ttl-seconds").is_some() => {
            respond(wire, 200, "ticket")
        }
        _ if request.header("x-aws-ec2-metadata-token") != Some("ticket") => respond(wire, 401, ""),
        ("GET", "/latest/meta-data/iam/security-credentials/") => respond(wire, 200, "agents"),
        ("GET", "/latest/meta-data/iam/security-credentials/agents") => {
            let keys = json!({ "Code": "Success", "AccessKeyId": "ASIATEST", "SecretAccessKey": SECRET_KEY, "Token": "session" });
            respond(wire, 200, keys.to_string())
        }
        _ => respond(wire, 404, ""),
    });
    let fetch = |conf: &str, secret_key: Option<&str>, arn: &str| {
        let mut setup = Setup::new();
        setup.write(
            "secrets.conf",
            &format!("aws_endpoint https://other.test:{}\naws_ca bundle.pem\n{conf}", aws.port),
        );
        let other = "[other]\naws_access_key_id = AKIAOTHER\n";
        setup.write(
            "keys",
            &format!(
                "{other}[default]\r\naws_access_key_id = AKIATEST\r\naws_secret_access_key={SECRET_KEY}\r\n"
            ),
        );
        if let Some(key) = secret_key {
            setup.variables =
                vec![("AWS_ACCESS_KEY_ID", "AKIATEST".into()), ("AWS_SECRET_ACCESS_KEY", key.into())];
        }
        fetched(setup, &format!("aws-sm:{arn}"))
    };
    assert_eq!(fetch("aws_credentials_file keys", None, ARN).unwrap(), VALUE);
    assert_eq!(fetch(&format!("aws_imds http://127.0.0.1:{}", metadata.port), None, ARN).unwrap(), VALUE);
    assert_eq!(fetch("", Some(SECRET_KEY), ARN).unwrap(), VALUE);
    assert!(fetch("", Some("wrong"), ARN).unwrap_err().contains("InvalidSignatureException"));
    assert!(
        fetch("", Some(SECRET_KEY), &format!("{ARN}x")).unwrap_err().contains("ResourceNotFoundException")
    );
    assert!(fetch("aws_imds off", None, ARN).unwrap_err().contains("no AWS keys"));
}
