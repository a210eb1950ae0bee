//! The stub resolver, and the warden's view. The addresses in 192.0.2.0/24 are answers only; nothing dials them.

use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::time::Duration;

use hickory_proto::op::Message;
use hickory_proto::rr::RecordType::{A, AAAA, TXT};
use varek_egress::{Caller, DnsQuestion, Event};

use crate::harness::*;

const NONE: &str = "NXDomain";

fn holders(run: &Run, address: &str) -> Vec<String> {
    run.egress.resolutions().names(address.parse().unwrap())
}

fn refusal(run: &Run, asked: &str) -> String {
    match run.take(
        |event| matches!(event, Event::DnsQuestion(it) if it.name == asked && it.reason == "dns_refused"),
    ) {
        Event::DnsQuestion(DnsQuestion { why: Some(why), upstream: false, .. }) => why,
        other => panic!("{other:?}"),
    }
}

#[test]
fn exact_names_are_resolved_ahead_and_only_allowed_ones_are_answered() {
    let setup = Setup::new();
    setup.dns.set("db.test", &["alias.test"]);
    setup.dns.set("alias.test", &["192.0.2.1", "2001:db8::1", "127.0.0.1", "198.18.0.9", "fe80::1"]);
    setup.dns.set("evil.test", &["192.0.2.1", "192.0.2.2"]);
    let run = setup
        .start("deny host evil.test\nallow host db.test:5432\nallow host api.test\nallow host gone.test");
    assert!(run.egress.resolutions().wait_until_settled(PATIENCE));
    assert_eq!(holders(&run, "::ffff:192.0.2.1"), ["db.test", "evil.test"]);
    assert!(
        ["127.0.0.1", "198.18.0.9", "192.0.2.99"].iter().all(|address| holders(&run, address).is_empty())
    );

    assert_eq!([A, AAAA, TXT].map(|kind| run.ask("DB.test", kind)), ["192.0.2.1", "2001:db8::1", ""]);
    assert_eq!(
        ["evil.test", "other.test", "api.test", "gone.test", "x.db.test"].map(|name| run.ask(name, A)),
        [NONE; 5]
    );
    assert_eq!(["db.test", "other.test", "x.db.test"].map(|name| run.setup.dns.lookups(name)), [1, 0, 0]);
    assert!(refusal(&run, "api.test").contains("special"));
}

#[test]
fn a_wildcard_is_held_to_its_budgets() {
    let setup = Setup::new();
    for (name, number) in
        ["a.few.test", "b.c.few.test", "d.few.test", "a.slow.test", "b.slow.test"].iter().zip(1..)
    {
        setup.dns.set(name, &[&format!("192.0.2.{number}")]);
    }
    let rules = "allow host *.few.test acknowledge=dns-channel names=2\nallow host *.slow.test acknowledge=dns-channel rate=1";
    let run = setup.start(rules);
    let long = format!("{}.x.few.test", "x".repeat(62));
    assert_eq!([run.ask(&long, A), run.ask("few.test", A)], [NONE; 2]);
    assert!(refusal(&run, &long).contains("63 bytes"));
    for (name, address) in
        [("a.few.test", "192.0.2.1"), ("b.c.few.test", "192.0.2.2"), ("a.slow.test", "192.0.2.4")]
    {
        assert_eq!(run.ask(name, A), address);
        assert_eq!(holders(&run, address), [name]);
    }
    for (name, why) in [("d.few.test", "2 names"), ("b.slow.test", "1 lookups")] {
        assert_eq!(run.ask(name, A), NONE);
        assert!(refusal(&run, name).contains(why));
    }
    assert_eq!(
        [&*long, "few.test", "d.few.test", "b.slow.test"].map(|name| run.setup.dns.lookups(name)),
        [0; 4]
    );

    run.egress.reload(run.setup.subjects(&format!("allow host api.test\n{rules}"))).unwrap();
    run.take(|event| *event == Event::Reloaded);
    assert_eq!([run.ask("d.few.test", A), run.ask("a.slow.test", A)], [NONE, "192.0.2.4"]);
}

#[test]
fn proxied_names_get_stable_made_up_addresses_and_spend_the_same_budget() {
    let server = Server::http();
    let setup = Setup::new();
    setup.dns.set("both.test", &["192.0.2.1"]);
    ["a.wild.test", "b.wild.test"].iter().for_each(|name| setup.dns.set(name, &["127.0.0.1"]));
    let rules = "allow host *.wild.test:PORT acknowledge=dns-channel names=1\nallow host both.test:PORT\nallow host both.test:22";
    let run = setup.start(&policy("on", &[&server], rules));
    assert_eq!(
        ["api.test", "a.wild.test", "api.test"].map(|name| run.ask(name, A)),
        ["198.18.0.1", "198.18.0.2", "198.18.0.1"]
    );
    assert_eq!(holders(&run, "198.18.0.2"), ["a.wild.test"]);
    assert_eq!([run.ask("api.test", AAAA), run.ask("both.test", A)], ["", "192.0.2.1"]);

    let status =
        |name| Client::new(run.connect_as(AGENT, server.port), name, server.port).get("/").unwrap().status();
    assert_eq!(run.setup.dns.lookups("a.wild.test"), 0);
    assert_eq!(["a.wild.test", "b.wild.test"].map(status), [200, 403]);
    run.refused("dns_refused");
    assert_eq!((run.setup.dns.lookups("b.wild.test"), server.connections()), (0, 1));
}

#[test]
fn a_confined_subject_cannot_use_the_agents_wildcard() {
    let setup = Setup::new();
    setup.dns.set("a.wild.test", &["192.0.2.1"]);
    let run = setup.start(
        "allow host *.wild.test acknowledge=dns-channel\nallow exec /usr/bin/true subagent=tool confined",
    );
    let [agent, tool] = [0, 1].map(|subject| {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        run.egress.register_asker(socket.as_fd(), Caller { subject, ..AGENT }).unwrap();
        socket
    });
    assert_eq!([run.ask_from(&tool, "a.wild.test", A), run.ask("a.wild.test", A)], [NONE; 2]);
    assert_eq!(run.setup.dns.lookups("a.wild.test"), 0);
    assert_eq!(run.ask_from(&agent, "a.wild.test", A), "192.0.2.1");
}

#[test]
fn the_largest_answer_fits_a_plain_datagram() {
    let (setup, name) = (Setup::new(), format!("{0}.{0}.{0}.{1}.test", "a".repeat(63), "b".repeat(56)));
    let addresses: Vec<_> = (1..30).map(|number| format!("2001:db8::{number}")).collect();
    setup.dns.set(&name, &addresses.iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!(setup.start(&format!("allow host {name}")).ask(&name, AAAA).split(' ').count(), 8);
}

#[test]
fn a_silent_name_server_delays_only_its_names() {
    let (silent, mut setup) = (UdpSocket::bind("127.0.0.1:0").unwrap(), Setup::new());
    setup.dns.address = silent.local_addr().unwrap();
    let run = setup.start("proxy on\nallow host api.test:443\nallow host db.test:5432");
    assert_eq!(run.ask("api.test", A), "198.18.0.1");
    assert!(!run.egress.resolutions().wait_until_settled(Duration::ZERO));
    assert_eq!(run.ask("db.test", A), "ServFail");
    assert!(run.egress.resolutions().wait_until_settled(PATIENCE));
}

#[test]
fn a_denied_name_is_looked_up_ahead_of_many_allowed_ones() {
    let (silent, mut setup) = (UdpSocket::bind("127.0.0.1:0").unwrap(), Setup::new());
    setup.dns.address = silent.local_addr().unwrap();
    let allows = String::from_iter((0..300).map(|number| format!("allow host a{number}.test\n")));
    let _run = setup.start(&format!("{allows}deny host z.test:22\nallow host z.test:443"));
    let mut buffer = [0; 512];
    silent.set_read_timeout(Some(PATIENCE)).unwrap();
    let length = silent.recv(&mut buffer).unwrap();
    assert_eq!(Message::from_vec(&buffer[..length]).unwrap().queries()[0].name().to_ascii(), "z.test.");
}

/// It waits out the shortest time for which an answer is kept.
#[test]
fn a_name_that_rebinds_is_followed_but_not_to_a_forbidden_address() {
    let (server, setup) = (Server::http(), Setup::new());
    let forbidden = listen(&format!("127.0.0.2:{}", server.port));
    forbidden.set_nonblocking(true).unwrap();
    setup.dns.set("db.test", &["192.0.2.1"]);
    let run = setup.start(&policy("on", &[&server], "allow host db.test:5432"));
    assert_eq!((run.plain(&server).get("/").unwrap().status(), &*run.ask("db.test", A)), (200, "192.0.2.1"));
    run.setup.dns.set("api.test", &["127.0.0.2"]);
    run.setup.dns.set("db.test", &["192.0.2.2", "127.0.0.2"]);

    std::thread::sleep(Duration::from_secs(30));
    eventually("the refresh", || (!holders(&run, "192.0.2.2").is_empty()).then_some(()));
    assert_eq!((holders(&run, "192.0.2.1").len(), holders(&run, "127.0.0.2").len()), (1, 0));
    assert_eq!((run.plain(&server).get("/").unwrap().status(), &*run.ask("db.test", A)), (403, "192.0.2.2"));
    assert!(forbidden.accept().is_err());
}

#[test]
fn a_lookup_is_recorded_though_the_run_ends_before_its_answer() {
    let (silent, mut setup) = (UdpSocket::bind("127.0.0.1:0").unwrap(), Setup::new());
    setup.dns.address = silent.local_addr().unwrap();
    let run = setup.start("allow host *.wild.test acknowledge=dns-channel");
    let question = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x06secret\x04wild\x04test\0\0\x01\0\x01";
    UdpSocket::bind("127.0.0.1:0").unwrap().send_to(question, run.stub).unwrap();
    silent.set_read_timeout(Some(PATIENCE)).unwrap();
    silent.recv(&mut [0; 512]).unwrap();
    run.egress.shut_down();
    run.take(|event| matches!(event, Event::DnsQuestion(it) if it.name == "secret.wild.test" && it.upstream));
}

#[test]
fn an_asker_is_known_by_its_mark_and_neither_by_its_port_nor_by_an_altered_mark() {
    use nix::libc::{IP_OPTIONS, IPPROTO_IP};
    use varek_sys::mediate::sockets::{option, set_option};
    let setup = Setup::new();
    setup.dns.set("a.wild.test", &["192.0.2.1"]);
    let run = setup.start(
        "allow host *.wild.test acknowledge=dns-channel\nallow exec /usr/bin/true subagent=tool confined",
    );
    let agent = UdpSocket::bind("127.0.0.78:0").unwrap();
    run.egress.register_asker(agent.as_fd(), AGENT).unwrap();
    assert_eq!(run.ask_from(&agent, "a.wild.test", A), "192.0.2.1");
    run.take(|event| matches!(event, Event::DnsQuestion(it) if it.caller == Some(AGENT)));

    let source = agent.local_addr().unwrap();
    drop(agent);
    let tool = UdpSocket::bind(source).unwrap();
    assert_eq!(run.ask_from(&tool, "a.wild.test", A), NONE);
    run.egress.register_asker(tool.as_fd(), Caller { subject: 1, ..AGENT }).unwrap();
    let mut mark = [0; 40];
    option(tool.as_fd(), IPPROTO_IP, IP_OPTIONS, &mut mark).unwrap();
    assert_eq!(std::mem::take(&mut mark[8]), 1, "the subject lies elsewhere");
    set_option(tool.as_fd(), IPPROTO_IP, IP_OPTIONS, &mark).unwrap();
    assert_eq!(run.ask_from(&tool, "a.wild.test", A), NONE);
}
