//! Connections, decided by name.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd};

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use varek_egress::{Caller, Event, Outcome};

use crate::harness::*;

#[test]
fn the_server_name_is_decided_and_the_bytes_are_left_alone() {
    let server = Server::https();
    let run = Setup::new().start(&policy("on", &[&server], "deny host evil.test"));
    assert!(run.end_to_end("evil.test", &server).get("/").is_err());
    assert_eq!(run.refused("policy_match").outcome, Outcome::Unsatisfied);
    assert!(run.end_to_end("other.test", &server).get("/").is_err());
    assert_eq!(run.refused("default_deny_unknown").resolved, format!("other.test:{}", server.port));
    assert_eq!((server.connections(), run.setup.dns.lookups("other.test")), (0, 0));

    let body: Vec<u8> = (0..8u32 << 20).map(|n| (n % 251) as u8).collect();
    assert!(run.end_to_end("api.test", &server).request("POST /", "", &body).body == body);
    let decision = run.allowed("proxy_dialed");
    assert_eq!((decision.caller, decision.dialed), (AGENT, Some(([127, 0, 0, 1], server.port).into())));
    assert!(decision.certificate.is_some());
    run.take(
        |event| matches!(event, Event::ProxyClose { proxy_conn, .. } if *proxy_conn == decision.proxy_conn),
    );
}

#[test]
fn the_end_of_a_long_burst_arrives_and_short_messages_follow_it() {
    let server = Server::https();
    let run = Setup::new().start(&policy("on", &[&server], ""));
    let mut client = run.end_to_end("api.test", &server);
    let body = Vec::from_iter(0..=250).repeat(160_001);
    assert!(client.request("POST /long", "", &body).body == body);
    assert_eq!(client.get("/short").unwrap().text(), "ok");
}

#[test]
fn every_plain_request_must_name_the_host_that_was_decided() {
    let server = Server::http();
    let run = Setup::new().start(&policy("on", &[&server], r#"deny host evil.test because "it is evil""#));
    let port = server.port;
    let ask = |host: &str| run.plain(&server).raw(&format!("GET /no HTTP/1.1\r\n{host}\r\n")).unwrap();
    let reply = ask(&format!("Host: evil.test:{port}\r\n"));
    assert_eq!(reply.status(), 403);
    assert!(
        reply.text().contains("it is evil") && reply.text().contains("policy:4: deny host evil.test"),
        "{}",
        reply.text()
    );
    run.refused("policy_match");
    for (host, reason) in [
        ("Host: api.test\r\n".into(), "host_mismatch"),
        ("Host: api.test:1\r\n".into(), "host_mismatch"),
        (String::new(), "malformed_request"),
        (format!("Host: 127.0.0.1:{port}\r\n"), "malformed_request"),
        (format!("Host: api.test.:{port}\r\n"), "malformed_request"),
        (format!("Host: x@api.test:{port}\r\n"), "malformed_request"),
        ("Host: HOST\r\nHost: HOST\r\n".into(), "malformed_request"),
        (format!("Host: HOST\r\nX: {}\r\n", "x".repeat(8192)), "malformed_request"),
    ] {
        assert_eq!(ask(&host).status(), 403, "{host}");
        run.refused(reason);
    }
    assert_eq!(server.connections(), 0);

    let mut client = run.plain(&server);
    assert_eq!(client.request("GET /a;b", &format!("X: {}\r\n", "x".repeat(8000)), b"").status(), 200);
    client.host = format!("evil.test:{port}");
    assert_eq!(client.get("/no").unwrap().status(), 403);
    run.refused("host_mismatch");
    server.received_only(&["/a;b"]);
}

/// A ClientHello with these extensions, in records of `piece` bytes.
fn hello(extensions: &[(u16, Vec<u8>)], piece: usize) -> Vec<u8> {
    let listed: Vec<u8> =
        extensions.iter().flat_map(|(kind, data)| [&kind.to_be_bytes(), &*sized(data)].concat()).collect();
    let body = [&[3, 3][..], &[7; 32], &[0, 0, 2, 0x13, 1, 1, 0], &sized(&listed)].concat();
    [&[1, 0][..], &sized(&body)]
        .concat()
        .chunks(piece)
        .flat_map(|part| [&[22, 3, 1], &*sized(part)].concat())
        .collect()
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

fn names(names: &[&str]) -> (u16, Vec<u8>) {
    (0, sized(&names.iter().flat_map(|name| [&[0], &*sized(name.as_bytes())].concat()).collect::<Vec<_>>()))
}

#[test]
fn a_hello_needs_one_plain_name() {
    let server = Server::http();
    let run = Setup::new().start(&policy("on", &[&server], ""));
    let api = || names(&["api.test"]);
    for extensions in [
        vec![],
        vec![api(), api()],
        vec![names(&["api.test", "evil.test"])],
        vec![names(&["127.0.0.1"])],
        vec![names(&["api.test."])],
        vec![names(&["api.test\0.evil.test"])],
        vec![api(), (0xfe0d, vec![0; 40])],
        vec![api(), (21, vec![0; 17_000])],
    ] {
        let (mut stream, mut alert) = (run.connect_as(AGENT, server.port), Vec::new());
        stream.write_all(&hello(&extensions, 4000)).unwrap();
        stream.read_to_end(&mut alert).unwrap();
        assert_eq!(alert, [21, 3, 3, 0, 2, 2, 49]);
        run.refused("malformed_request");
    }
    assert_eq!(server.connections(), 0);

    let mut stream = run.connect_as(AGENT, server.port);
    let in_pieces = hello(&[(21, vec![0; 60]), names(&["API.test"])], 9);
    in_pieces.iter().for_each(|byte| stream.write_all(&[*byte]).unwrap());
    assert_eq!(run.allowed("proxy_dialed").resolved, format!("api.test:{}", server.port));
    eventually("the hello", || (server.received() == String::from_utf8_lossy(&in_pieces)).then_some(()));
}

#[test]
fn no_damaged_opening_reaches_another_host_or_stops_the_proxy() {
    let server = Server::http();
    let run = Setup::new().start(&policy("on", &[&server], ""));
    let request =
        format!("POST /a HTTP/1.1\r\nHost: evil.test:{}\r\nContent-Length: 1\r\n\r\nx", server.port);
    let openings = prop::sample::select(vec![hello(&[names(&["evil.test"])], 30), request.into_bytes()]);
    let cases = if std::env::var_os("VAREK_TEST_FULL").is_some() { 10_000 } else { 300 };
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..Default::default()
    };
    let damage = prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..3);
    let send = |(mut bytes, damage): (Vec<u8>, Vec<(prop::sample::Index, u8)>)| {
        damage.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
        let mut stream = run.connect_as(AGENT, server.port);
        stream.write_all(&bytes)?;
        stream.shutdown(std::net::Shutdown::Write)?;
        stream.read_to_end(&mut Vec::new())?;
        Ok(())
    };
    TestRunner::new(config).run(&(openings, damage), send).unwrap();
    assert_eq!(server.connections(), 0);
    assert_eq!(run.plain(&server).get("/").unwrap().status(), 200);
}

#[test]
fn a_tunnel_is_held_to_the_name_that_opened_it() {
    let server = Server::https();
    let run = Setup::new().start(&policy("on", &[&server], "allow host other.test"));
    let tunnel = |name: &str| {
        let stream = run.connect_as(AGENT, server.port);
        let request = "CONNECT HOST HTTP/1.1\r\nHost: HOST\r\n\r\n";
        (Client::new(stream.try_clone().unwrap(), name, server.port).raw(request).unwrap().status(), stream)
    };
    let through = |stream, name| Client::secure(stream, name, server.port, AUTHORITY.der().to_vec());
    assert_eq!(tunnel("evil.test").0, 403);
    run.refused("default_deny_unknown");
    assert!(through(tunnel("api.test").1, "other.test").get("/no").is_err());
    run.refused("host_mismatch");
    assert_eq!(through(tunnel("api.test").1, "api.test").get("/yes").unwrap().status(), 200);
    server.received_only(&["/yes"]);
}

#[test]
fn a_name_does_not_reach_a_special_or_denied_address() {
    let server = Server::http();
    let forbidden = listen(&format!("127.0.0.2:{}", server.port));
    forbidden.set_nonblocking(true).unwrap();
    let setup = Setup::new();
    setup.dns.set("a.wild.test", &["127.0.0.2", "::ffff:127.0.0.2"]);
    setup.dns.set("b.wild.test", &["127.0.0.3"]);
    setup.dns.set("c.wild.test", &["127.0.0.2", "127.0.0.1"]);
    let more = "deny host 127.0.0.3\nallow host *.wild.test:PORT acknowledge=dns-channel";
    let run = setup.start(&policy("on", &[&server], more));
    let get = |name| Client::new(run.connect_as(AGENT, server.port), name, server.port).get("/").unwrap();
    assert!(get("a.wild.test").text().contains("only a numeric rule"));
    run.refused("dns_refused");
    assert!(get("b.wild.test").text().contains("deny host 127.0.0.3"));
    run.refused("policy_match");
    assert_eq!(get("c.wild.test").status(), 200);
    assert!(forbidden.accept().is_err());
}

#[test]
fn an_upstream_proxy_hears_only_of_allowed_names() {
    let upstream = Server::start(None, |request, wire| match request.word(1) {
        "other.test:80" => respond(wire, 407, ""),
        target if target.starts_with('/') => echo(request, wire),
        _ => say(wire, "HTTP/1.1 200 OK\r\n\r\n"),
    });
    let rules = "allow host far.test:80\nallow host other.test:80";
    let run =
        Setup::new().start(&format!("proxy on\nproxy upstream http://api.test:{}\n{rules}", upstream.port));
    let get = |name| Client::new(run.connect_as(AGENT, 80), name, 80).get("/page").unwrap();
    assert_eq!(get("evil.test").status(), 403);
    assert_eq!(get("far.test").text(), "ok");
    assert!(get("other.test").text().contains("407"));
    upstream.received_only(&["far.test:80", "/page", "other.test:80"]);
}

#[test]
fn an_announcement_serves_one_caller_under_its_own_rules() {
    let server = Server::http();
    let more = "allow exec /usr/bin/true subagent=tool confined\nallow host other.test for=tool\n\
                allow host 127.0.0.1:PORT for=tool";
    let run = Setup::new().start(&policy("on", &[&server], more));
    let mut stranger = Client::new(TcpStream::connect(run.proxy).unwrap(), "api.test", server.port);
    let status = |subject, name| {
        let stream = run.connect_as(Caller { subject, ..AGENT }, server.port);
        Client::new(stream, name, server.port).get(&format!("/{subject}/{name}")).unwrap().status()
    };
    assert_eq!([status(0, "api.test"), status(0, "other.test")], [200, 403]);
    assert_eq!([status(1, "api.test"), status(1, "other.test"), status(2, "api.test")], [403, 200, 403]);
    assert!(stranger.get("/stranger").is_err());
    server.received_only(&["/0/api.test", "/1/other.test"]);
}

#[test]
fn a_reload_closes_what_it_no_longer_allows() {
    let server = Server::https();
    let run = Setup::new().start(&policy("on", &[&server], "allow host other.test"));
    let (mut kept, mut lost) = (run.end_to_end("api.test", &server), run.end_to_end("other.test", &server));
    assert!(kept.get("/1").is_ok() && lost.get("/2").is_ok());
    run.egress.reload(run.setup.subjects(&policy("on", &[&server], "allow host evil.test"))).unwrap();
    run.take(|event| matches!(event, Event::ProxyClose { why, .. } if why == "reloaded"));
    assert!(lost.is_closed() && kept.get("/3").is_ok());
    assert!(run.end_to_end("other.test", &server).get("/no").is_err());
    assert!(run.end_to_end("evil.test", &server).get("/4").is_ok());
    server.received_only(&["/1", "/2", "/3", "/4"]);
}

#[test]
fn a_dry_run_lets_through_all_but_what_the_ceiling_refuses() {
    let server = Server::https();
    let ceiling = "deny host evil.test\nuse everything".to_owned();
    let setup = Setup { dry_run: true, ceiling: Some(ceiling), ..Setup::new() };
    let run = setup.start(&policy("inspect", &[&server], "allow request GET https://api.test:PORT/yes"));
    assert_eq!(run.inspected("api.test", &server).get("/unknown").unwrap().status(), 200);
    let decision = run.allowed("default_deny_unknown");
    assert_eq!((decision.outcome, decision.certificate), (Outcome::Unknown, None));
    assert_eq!(run.inspected("evil.test", &server).get("/no").unwrap().status(), 403);
    run.refused("policy_match");
    server.received_only(&["/unknown"]);
}

#[test]
fn a_connection_cannot_take_the_announcement_of_its_ports_earlier_or_later_user() {
    use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};
    let server = Server::http();
    let run = Setup::new().start(&policy("on", &[&server], ""));
    let connect = |from: SocketAddr, target: &str| {
        let fd = socket::socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).unwrap();
        socket::setsockopt(&fd, sockopt::Linger, &nix::libc::linger { l_onoff: 1, l_linger: 0 }).unwrap();
        socket::bind(fd.as_raw_fd(), &SockaddrStorage::from(from)).unwrap();
        let mut stream = TcpStream::from(fd);
        if !target.is_empty() {
            socket::connect(stream.as_raw_fd(), &SockaddrStorage::from(run.proxy)).unwrap();
            write!(stream, "GET {target} HTTP/1.1\r\nHost: api.test:{}\r\n\r\n", server.port).unwrap();
        }
        stream
    };
    let announce = |stream: &TcpStream| {
        run.egress.register(stream.as_fd(), ([198, 18, 0, 1], server.port).into(), AGENT).unwrap()
    };
    // As when the backlog is full: the agent's connect is announced, and given up before it arrives.
    let given_up = connect(([127, 0, 0, 77], 0).into(), "");
    let source = given_up.local_addr().unwrap();
    announce(&given_up);
    drop(given_up);
    assert!(Client::new(connect(source, "/later"), "api.test", server.port).is_closed());

    drop(connect(source, "/earlier"));
    let own = connect(source, "/yes");
    announce(&own);
    assert_eq!(Client::new(own, "api.test", server.port).reply().unwrap().status(), 200);
    server.received_only(&["/yes"]);
}
