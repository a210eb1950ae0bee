//! A credential's value goes into one header of one server's requests, and nowhere else.

use varek_egress::Event;

use crate::harness::*;

pub const VALUE: &str = "sk-the-real-value";

/// The credential `key`, from `store`, goes to `/v1/` on the first server.
pub fn carrying(store: &str, servers: &[&Server], more: &str) -> String {
    let rule = "allow request * https://api.test:PORT/v1/** credential=key header=Authorization:Bearer";
    policy("inspect", servers, &format!("credential key from {store}\n{rule}\n{more}"))
}

pub fn bearer(run: &Run) -> String {
    format!("Authorization: Bearer {}\r\n", run.placeholder())
}

fn from_file(server: &Server, more: &str) -> Run {
    let setup = Setup::new();
    let file = setup.write("key", &format!("\u{feff}{VALUE}\r\n"));
    setup.start(&carrying(&format!("file:{}", file.display()), &[server], more))
}

#[test]
fn the_value_replaces_the_placeholder_only_under_its_rule() {
    let server = Server::start(trusted(), |_, wire| {
        say(wire, "HTTP/1.1 307 Elsewhere\r\nLocation: https://other.test/v1/a\r\nContent-Length: 0\r\n\r\n")
    });
    let more = "allow host other.test\nallow request * https://other.test:PORT/**\nallow request * https://api.test:PORT/open";
    let run = from_file(&server, more);
    let (placeholder, header) = (run.placeholder(), bearer(&run));
    assert!(placeholder.starts_with("varek_ph_key_") && placeholder.len() == 13 + 43);
    assert_eq!(run.ready.placeholders[0].variable, "VAREK_CRED_KEY");
    assert_eq!(run.ready.secret_files, [run.setup.folder.path().join("key")]);

    let (mut client, both) =
        (run.inspected("api.test", &server), format!("{header}X-Copy: {placeholder}\r\n"));
    let redirect = client.request(&format!("POST /v1/{placeholder}"), &both, placeholder.as_bytes());
    assert_eq!(redirect.status(), 307);
    run.inspected("other.test", &server).request("GET /v1/a", &header, b"");
    client.request("GET /open", &header, b"");

    let sent: Vec<_> =
        server.requests().iter().map(|it| it.header("authorization").unwrap().to_owned()).collect();
    assert_eq!(sent, [VALUE, placeholder, placeholder].map(|token| format!("Bearer {token}")));
    assert_eq!(server.received().matches(VALUE).count(), 1);
    assert_eq!(run.allowed("request_allowed").credential, Some(("key".into(), "Authorization".into())));
    assert!(!format!("{:?}{:?}{redirect:?}", run.events(), run.ready).contains(VALUE));
}

#[test]
fn the_header_must_hold_just_the_placeholder() {
    let server = Server::https();
    let run = from_file(&server, "");
    let (placeholder, good) = (run.placeholder(), bearer(&run));
    for (start, headers) in [
        ("GET /v1/no", String::new()),
        ("GET /v1/no", good.repeat(2)),
        ("GET /v1/no", format!("Authorization: {placeholder}\r\n")),
        ("GET /v1/no", format!("Authorization: Basic {placeholder}\r\n")),
        ("GET /v1/no", format!("Authorization: Bearer {placeholder}x\r\n")),
        ("GET /v1/no", format!("Authorization: Bearer x{placeholder}\r\n")),
        ("GET /v1/no", "Authorization: Bearer the-agents-own\r\n".into()),
        ("TRACE /v1/no", good.clone()),
    ] {
        assert_eq!(
            run.inspected("api.test", &server).request(start, &headers, b"").status(),
            403,
            "{headers}"
        );
        run.refused("credential_refused");
    }
    assert_eq!(run.inspected("api.test", &server).request("GET /v1/yes", &good, b"").status(), 200);
    server.received_only(&["/v1/yes"]);
}

#[test]
fn an_optional_credential_from_the_environment_leaves_other_keys_alone() {
    let server = Server::https();
    let rules = "credential key from env:API_KEY\nallow request * https://api.test:PORT/ credential=key header=x-api-key optional";
    let setup = Setup { variables: vec![("API_KEY", VALUE.into())], ..Setup::new() };
    let run = setup.start(&policy("inspect", &[&server], rules));
    assert_eq!(run.ready.placeholders[0].replaces.as_deref(), Some("API_KEY"));
    for (sent, arrives) in [(run.placeholder(), VALUE), ("own", "own")] {
        run.inspected("api.test", &server).request("GET /", &format!("X-Api-Key: {sent}\r\n"), b"");
        assert_eq!(server.requests().pop().unwrap().header("x-api-key"), Some(arrives));
        assert_eq!(run.allowed("request_allowed").credential.is_some(), arrives == VALUE);
    }
}

#[test]
fn a_value_that_cannot_be_used_refuses_the_start() {
    let server = Server::https();
    let start = |text: Option<&str>| {
        let setup = Setup::new();
        let file = text.map_or(setup.folder.path().join("absent"), |text| setup.write("key", text));
        setup.try_start(&carrying(&format!("file:{}", file.display()), &[&server], "")).err()
    };
    assert_eq!(start(Some(&"x".repeat(8192))), None);
    let long = "x".repeat(8193);
    for (text, why) in
        [(None, "absent"), (Some("\n"), "has 0"), (Some(&*long), "8193"), (Some("sk-a\nb"), "line break")]
    {
        let error = start(text).unwrap();
        assert!(error.contains("`key`") && error.contains(why) && !error.contains("sk-a"), "{error}");
    }
}

#[test]
fn revoking_closes_connections_and_refuses_everything() {
    let server = Server::https();
    let run = from_file(&server, "");
    let mut open = run.inspected("api.test", &server);
    assert_eq!(open.request("GET /v1/yes", &bearer(&run), b"").status(), 200);
    run.egress.revoke().unwrap();
    run.take(|event| *event == Event::RevocationProxy { connections: 1 });
    assert!(open.is_closed());
    assert_eq!(run.inspected("api.test", &server).request("GET /v1/no", &bearer(&run), b"").status(), 403);
    run.refused("revoked");
    assert_eq!(run.ask("api.test", hickory_proto::rr::RecordType::A), "NXDomain");
    server.received_only(&["/v1/yes"]);
    assert_eq!(server.connections(), 1);
}
