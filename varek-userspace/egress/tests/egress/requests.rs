//! Requests under `proxy inspect`.

use std::io::{Read, Write};
use std::sync::Mutex;
use std::sync::mpsc::channel;

use rcgen::{CertificateParams, date_time_ymd};
use varek_egress::Event;

use crate::harness::*;

const EVERYTHING: &str =
    "allow request * https://api.test:PORT/**\nallow request * https://api.test:PORT/**?**";
const CHUNKED: &str = "POST /up HTTP/1.1\r\nHost: HOST\r\nTransfer-Encoding: chunked\r\n\r\n";
const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\n";

fn inspecting(server: &Server, rules: &str) -> Run {
    Setup::new().start(&policy("inspect", &[server], rules))
}

#[test]
fn each_request_of_a_connection_is_decided() {
    let server = Server::https();
    let run = inspecting(
        &server,
        "deny request * https://api.test:PORT/v1/admin\nallow request GET https://api.test:PORT/v1/*",
    );
    let mut client = run.inspected("api.test", &server);
    for (number, target) in ["/v1/a", "/v1/b"].into_iter().enumerate() {
        assert_eq!(client.get(target).unwrap().text(), "ok");
        let decision = run.allowed("request_allowed");
        assert_eq!(decision.resolved, format!("GET https://api.test:{}{target}", server.port));
        assert_eq!((decision.request_seq, decision.certificate.is_some()), (Some(number as u64), true));
    }
    assert_eq!(server.connections(), 1);
    let reply = client.get("/v1/admin?x").unwrap();
    assert!(
        reply.status() == 403 && reply.text().contains("policy:4: deny request * https://api.test"),
        "{reply:?}"
    );
    assert!(client.is_closed());
    run.refused("policy_match");
    for start in ["POST /v1/a", "GET /v1/a?x=1", "GET /v1/a/b"] {
        assert!(run.inspected("api.test", &server).request(start, "", b"").text().contains("no rule allows"));
        run.refused("default_deny_unknown");
    }

    let mut client = run.inspected("api.test", &server);
    let three = ["/v1/c", "/no", "/v1/d"].map(|path| format!("GET {path} HTTP/1.1\r\nHost: HOST\r\n\r\n"));
    assert_eq!(
        [client.raw(&three.concat()), client.reply()].map(|reply| reply.unwrap().status()),
        [200, 403]
    );
    assert!(client.is_closed());
    server.received_only(&["/v1/a", "/v1/b", "/v1/c"]);
}

#[test]
fn plain_requests_are_decided_too_and_passed_through_hosts_are_not() {
    let (plain, secure) = (Server::http(), Server::https());
    let rules = "proxy passthrough host other.test\nallow host other.test\nallow request GET http://api.test:PORT/yes";
    let run = Setup::new().start(&policy("inspect", &[&plain, &secure], rules));
    assert_eq!(["/yes", "/no"].map(|path| run.plain(&plain).get(path).unwrap().status()), [200, 403]);
    assert_eq!(run.end_to_end("other.test", &secure).get("/any").unwrap().status(), 200);
    assert!(run.end_to_end("api.test", &secure).get("/no").is_err());
    plain.received_only(&["/yes"]);
    secure.received_only(&["/any"]);
}

#[test]
fn a_target_that_servers_read_differently_is_refused() {
    let server = Server::https();
    let run = inspecting(&server, EVERYTHING);
    let malformed = r"/a/./b /a/../b /a/.. /. /a//b //a /a\b /a;b /a#b /a?b#c /a?b?c /é /a?é /a%zz /a%4 /a% /a%2Fb /a%2fb /a%5Cb
        /%2e%2e/b /%41 /%7e /a<b";
    for target in malformed.split_whitespace().chain(["/a b", "/a\x7f", "/a\tb", "/a\0"]) {
        let mut client = run.inspected("api.test", &server);
        assert_eq!(client.get(target).unwrap().status(), 403, "{target}");
        assert!(client.is_closed());
        run.refused("malformed_request");
    }
    for target in ["*", "https://evil.test/", "http://HOST/", "https://HOST@evil.test/", "https://api.test/"]
    {
        assert_eq!(run.inspected("api.test", &server).get(target).unwrap().status(), 403, "{target}");
        run.refused("host_mismatch");
    }
    let (mut client, good) =
        (run.inspected("api.test", &server), ["/", "/a/b/", "/a..b/.c", "/a%20%C3%A9?b=/c"]);
    for target in good.into_iter().chain(["https://HOST/absolute"]) {
        assert_eq!(client.get(target).unwrap().status(), 200, "{target}");
    }
    server.received_only(&[&good[..], &["/absolute"]].concat());
}

#[test]
fn the_host_must_be_the_server_name() {
    let server = Server::https();
    let run = inspecting(
        &server,
        &format!("allow host other.test\nallow request * https://other.test:PORT/**\n{EVERYTHING}"),
    );
    for host in [format!("other.test:{}", server.port), "api.test".into()] {
        assert_eq!(Client { host, ..run.inspected("api.test", &server) }.get("/no").unwrap().status(), 403);
        run.refused("host_mismatch");
    }
    assert_eq!(run.inspected("other.test", &server).get("/yes").unwrap().status(), 200);
    server.received_only(&["/yes"]);
}

#[test]
fn ambiguous_framing_is_refused() {
    let server = Server::https();
    let run = inspecting(&server, EVERYTHING);
    let mut heads = [
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\r\nContent-Length: 5",
        "Content-Length: 5\r\nContent-Length: 5",
        "Content-Length: 5\r\nContent-Length: 0",
        "Content-Length: 5, 5",
        "Content-Length: +5",
        "Content-Length: -1",
        "Content-Length: 0x5",
        "Content-Length:",
        "Content-Length: 99999999999999999999",
        "Content-Length : 5",
        "Transfer-Encoding: gzip, chunked",
        "Transfer-Encoding: identity",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding:\r\n chunked",
        "X: y\nContent-Length: 5",
        "X: y\rContent-Length: 5",
        "Host: HOST",
    ]
    .map(|headers| format!("POST /no HTTP/1.1\r\nHost: HOST\r\n{headers}"))
    .to_vec();
    heads.push("POST /no HTTP/1.0\r\nHost: HOST\r\nTransfer-Encoding: chunked".into());
    heads.extend(["get /no HTTP/1.1\r\nHost: HOST".into(), "PRI * HTTP/2.0".into()]);
    heads.push(format!("GET /no HTTP/1.1\r\nHost: HOST\r\nX: {}", "x".repeat(8192)));
    for head in &heads {
        let mut client = run.inspected("api.test", &server);
        assert_eq!(client.get("/yes").unwrap().status(), 200);
        assert_eq!(client.raw(&format!("{head}\r\n\r\n0\r\n\r\n")).unwrap().status(), 403, "{head}");
        assert!(client.is_closed());
        run.refused("malformed_request");
    }
    server.received_only(&vec!["/yes"; heads.len()]);

    for body in ["zz\r\nBAD\r\n", "1\r\nxBAD\r\n", "3\nBAD\n", "ffffffffffffffffff\r\nBAD", "0\r\nBAD\r\n"] {
        let reply = run.inspected("api.test", &server).raw(&format!("{CHUNKED}{body}0\r\n\r\n")).unwrap();
        assert_eq!(reply.status(), 403, "{body}");
        run.refused("malformed_request");
    }
    let mut client = run.inspected("api.test", &server);
    assert_eq!(
        client.raw(&format!("{CHUNKED}2;a=b\r\nab\r\n1\r\nc\r\n0\r\nBAD: 1\r\n\r\n")).unwrap().text(),
        "abc"
    );
    assert_eq!(client.get("/yes").unwrap().status(), 200);
    assert!(!server.received().contains("BAD") && server.requests().len() == heads.len() + 2);
}

#[test]
fn a_server_with_a_bad_certificate_gets_nothing() {
    let mut expired = every_name();
    expired.not_after = date_time_ymd(2001, 1, 1);
    let misnamed = CertificateParams::new(["evil.test".into()]).unwrap();
    let bad = [
        identity(every_name(), &new_authority()),
        identity(expired, &AUTHORITY),
        identity(misnamed, &AUTHORITY),
    ];
    let (good, bad) = (Server::https(), bad.map(|tls| Server::start(tls, echo)));
    let rules: String =
        bad.iter().map(|bad| format!("allow request * https://api.test:{}/\n", bad.port)).collect();
    let run =
        Setup::new().start(&policy("inspect", &[&good, &bad[0], &bad[1], &bad[2]], &(rules + EVERYTHING)));
    for server in &bad {
        let reply = run.inspected("api.test", server).get("/").unwrap();
        assert!(reply.status() == 502 && reply.text().contains("certificate"), "{reply:?}");
        run.refused("server_unverified");
        server.received_only(&[]);
    }
    assert_eq!(run.inspected("api.test", &good).get("/").unwrap().status(), 200);
}

#[test]
fn a_body_is_held_to_its_limit_with_its_framing() {
    let server = Server::https();
    let rules = "allow request POST https://api.test:PORT/low max_body=9\nallow request POST https://api.test:PORT/* max_body=1k";
    let run = inspecting(&server, rules);
    let client = || run.inspected("api.test", &server);
    for (start, length) in [("POST /up", 1025), ("POST /up", 4 << 20), ("POST /low", 10)] {
        let reply = client().request(start, "", &vec![b'Z'; length]);
        assert!(reply.status() == 403 && reply.text().contains("max_body="), "{reply:?}");
        run.refused("max_body");
    }
    server.received_only(&[]);
    assert_eq!(client().request("POST /up", "", &[b'y'; 1024]).status(), 200);

    // 1,012 bytes, their size, two line ends and the last chunk make 1,024.
    let chunk = |byte: &str, length| format!("{length:x}\r\n{}\r\n", byte.repeat(length));
    assert_eq!(client().raw(&format!("{CHUNKED}{}0\r\n\r\n", chunk("y", 1012))).unwrap().status(), 200);
    for body in [chunk("y", 1013), chunk("y", 1).repeat(200), chunk("y", 1000) + &chunk("Z", 100)] {
        assert_eq!(client().raw(&format!("{CHUNKED}{body}0\r\n\r\n")).unwrap().status(), 403);
        run.refused("max_body");
        run.take(|event| matches!(event, Event::RequestBody { complete: false, .. }));
    }
    assert!(server.requests().len() == 2 && !server.received().contains('Z'));
}

#[test]
fn a_large_upload_arrives_whole_and_is_hashed() {
    let server = Server::https();
    let run = inspecting(&server, EVERYTHING);
    let (mut client, body) = (run.inspected("api.test", &server), (0..16u32 << 20).map(|n| (n % 251) as u8));
    let body: Vec<u8> = body.collect();
    let head = format!(
        "PUT /big HTTP/1.1\r\nHost: HOST\r\nExpect: 100-continue\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    assert_eq!(client.raw(&head).unwrap().status(), 100);
    client.write(&body).unwrap();
    assert!(client.reply().unwrap().body == body);
    let Event::RequestBody { body_len, body_sha256, complete, .. } =
        run.take(|it| matches!(it, Event::RequestBody { .. }))
    else {
        unreachable!()
    };
    let digest = hex::encode(ring::digest::digest(&ring::digest::SHA256, &body));
    assert_eq!((body_len, body_sha256, complete), (16 << 20, digest, true));
}

#[test]
fn a_reply_is_streamed_as_it_comes() {
    let (go, gate) = channel();
    let gate = Mutex::new(gate);
    let server = Server::start(trusted(), move |_, wire| {
        say(wire, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nX-Mixed-Case: 1\r\n\r\n5\r\nfirst\r\n")?;
        gate.lock().unwrap().recv().unwrap();
        say(wire, "4\r\nlast\r\n0\r\n\r\n")
    });
    let run = inspecting(&server, EVERYTHING);
    let mut client = run.inspected("api.test", &server);
    client.write(format!("GET / HTTP/1.1\r\nHost: {}\r\n\r\n", client.host)).unwrap();
    let reply = Message::read_head(&mut client.wire).unwrap();
    assert!(reply.head.contains("X-Mixed-Case"));
    assert_eq!(read_chunk(&mut client.wire).unwrap(), b"first");
    go.send(()).unwrap();
    assert_eq!(reply.read_body(&mut client.wire).unwrap().text(), "last");
}

#[test]
fn a_server_that_closes_between_requests_is_dialed_again() {
    let server = Server::start(trusted(), |request, wire| {
        echo(request, wire).and(Err(std::io::ErrorKind::Other.into()))
    });
    let run = inspecting(&server, EVERYTHING);
    let mut client = run.inspected("api.test", &server);
    for _ in 0..3 {
        assert_eq!(client.get("/").unwrap().status(), 200);
        run.allowed("proxy_dialed");
        std::thread::sleep(std::time::Duration::from_millis(500));
    }
}

#[test]
fn only_a_websocket_that_the_server_accepts_becomes_a_tunnel() {
    let server = Server::start(trusted(), |request, wire| {
        if request.word(1) == "/plain" {
            return echo(request, wire);
        }
        say(wire, format!("HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}\r\n"))?;
        let mut byte = [0];
        loop {
            wire.read_exact(&mut byte)?;
            wire.get_mut().write_all(&byte)?;
        }
    });
    let rules =
        "allow request GET https://api.test:PORT/small max_body=4\nallow request GET https://api.test:PORT/*";
    let run = inspecting(&server, rules);
    let mut clients = ["GET /socket", "GET /small"].map(|start| {
        let (mut client, mut echoed) = (run.inspected("api.test", &server), [0; 4]);
        assert_eq!(client.request(start, UPGRADE, b"").status(), 101);
        client.write(b"\x81\x02hi").unwrap();
        client.wire.read_exact(&mut echoed).unwrap();
        assert_eq!(&echoed, b"\x81\x02hi");
        client
    });
    clients[0].write("y").unwrap();
    clients[1].write("Z").unwrap();
    assert_eq!(clients.each_mut().map(Client::is_closed), [false, true]);
    run.refused("max_body");

    let mut client = run.inspected("api.test", &server);
    assert_eq!(client.request("GET /plain", UPGRADE, b"").status(), 200);
    assert_eq!(client.get("/no/Z").unwrap().status(), 403);
    let other = "Connection: Upgrade, Host\r\nUpgrade: h2c\r\n";
    assert_eq!(run.inspected("api.test", &server).request("GET /socket", other, b"").status(), 502);
    assert!(!server.received().contains('Z') && !server.received().contains("h2c"));
    assert_eq!(server.requests().last().unwrap().header("connection"), None);
}

#[test]
fn the_authority_vouches_only_for_the_names_that_it_inspects() {
    let server = Server::https();
    let rules = "allow host *.wild.test acknowledge=dns-channel\nallow host other.test\nproxy passthrough host other.test\n\
                 deny host evil.test";
    let run = inspecting(&server, rules);
    let authority = run.ready.authority.as_ref().unwrap();
    let lists =
        |name: &str| authority.certificate_der.windows(name.len()).any(|part| part == name.as_bytes());
    assert_eq!(["api.test", "wild.test", "other.test", "evil.test"].map(lists), [true, true, false, false]);
    let p256 = [6, 8, 0x2a, 0x86, 0x48, 0xce, 0x3d, 3, 1, 7];
    assert!(authority.certificate_der.windows(p256.len()).any(|part| part == p256));
    assert_eq!(authority.bundle_pem, format!("{}{}", authority.certificate_pem, AUTHORITY.pem()));

    run.egress.reload(run.setup.subjects(&policy("inspect", &[&server], "allow host evil.test"))).unwrap();
    assert!(run.inspected("evil.test", &server).get("/").is_err());
    assert!(run.refused("unsupported_call").detail.unwrap().contains("start a new run"));
}

#[test]
fn nothing_is_forwarded_once_it_cannot_be_recorded() {
    let server = Server::https();
    let run = inspecting(&server, EVERYTHING);
    let mut client = run.inspected("api.test", &server);
    assert_eq!(client.get("/yes").unwrap().status(), 200);
    run.allowed("request_allowed");
    *run.disk_full.lock().unwrap() = true;
    run.ask("evil.test", hickory_proto::rr::RecordType::A);
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert!(!client.get("/no").is_ok_and(|reply| reply.status() == 200));
    server.received_only(&["/yes"]);
}

#[test]
fn a_header_cannot_replace_the_method_or_the_target() {
    let server = Server::https();
    let run = inspecting(&server, "allow request POST https://api.test:PORT/*");
    let post = |path: &str, header: &str| {
        run.inspected("api.test", &server).request(&format!("POST {path}"), &format!("{header}\r\n"), b"")
    };
    for header in [
        "X-HTTP-Method-Override: DELETE",
        "x_http_method_override: DELETE",
        "X-HTTP-Method: DELETE",
        "X-Method-Override: DELETE",
        "X-Original-URL: /admin/users",
        "X-Rewrite-URL: /admin/users",
    ] {
        assert_eq!(post("/no", header).status(), 403, "{header}");
        run.refused("malformed_request");
    }
    assert_eq!(post("/yes", "X-Method: DELETE").status(), 200);
    server.received_only(&["/yes"]);
}

#[test]
fn a_body_that_a_server_may_not_read_ends_the_servers_connection() {
    let server = Server::https();
    let run = inspecting(&server, EVERYTHING);
    let mut client = run.inspected("api.test", &server);
    for (start, connections, asked) in [("POST /", 1, None), ("GET /", 1, Some("close")), ("POST /", 2, None)]
    {
        assert_eq!(client.request(start, "", b"body").text(), "body");
        let request = server.requests().pop().unwrap();
        assert_eq!((server.connections(), request.header("connection")), (connections, asked));
    }
}

#[test]
fn a_reload_ends_the_requests_that_it_no_longer_allows() {
    let server = Server::start(trusted(), |request, wire| match request.word(1) {
        "/old/stream" => say(wire, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"),
        _ if request.header("upgrade").is_none() => echo(request, wire),
        _ => say(wire, format!("HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}\r\n")),
    });
    let run = inspecting(&server, EVERYTHING);
    let [mut kept, mut socket, mut idle, mut stream, mut upload] =
        [(); 5].map(|()| run.inspected("api.test", &server));
    assert_eq!(kept.request("GET /socket", UPGRADE, b"").status(), 101);
    assert_eq!(socket.request("GET /old/socket", UPGRADE, b"").status(), 101);
    assert_eq!(idle.get("/old/page").unwrap().status(), 200);
    stream.write(format!("GET /old/stream HTTP/1.1\r\nHost: {}\r\n\r\n", stream.host)).unwrap();
    assert_eq!(Message::read_head(&mut stream.wire).unwrap().status(), 200);
    upload
        .write(format!("PUT /old/file HTTP/1.1\r\nHost: {}\r\nContent-Length: 2\r\n\r\na", upload.host))
        .unwrap();
    eventually("the upload", || server.received().contains("/old/file").then_some(()));

    let rules = format!("deny request * https://api.test:PORT/old/*\n{EVERYTHING}");
    run.egress.reload(run.setup.subjects(&policy("inspect", &[&server], &rules))).unwrap();
    assert_eq!([&mut socket, &mut stream, &mut upload].map(Client::is_closed), [true; 3]);
    assert_eq!([kept.get("/a"), idle.get("/b")].map(|reply| reply.unwrap().status()), [200; 2]);
}

#[test]
fn a_reply_that_clients_forgive_passes_and_a_broken_one_is_explained() {
    let server = Server::start(trusted(), |request, wire| {
        let headers = match request.word(1) {
            "/many" => "A: b\r\n".repeat(200),
            "/folded" => "A: b\r\n c\r\n".into(),
            "/spaced" => "A : b\r\n".into(),
            _ => "no colon\r\n".into(),
        };
        say(wire, format!("HTTP/1.1 200 OK\r\n{headers}Content-Length: 0\r\n\r\n"))
    });
    let run = inspecting(&server, EVERYTHING);
    let get = |target| run.inspected("api.test", &server).get(target).unwrap().status();
    assert_eq!(["/many", "/folded", "/spaced", "/broken"].map(get), [502, 200, 200, 502]);
    assert!(run.refused("unsupported_call").detail.unwrap().contains("cannot be read"));
}
