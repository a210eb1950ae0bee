//! Slow, endless and many clients.

use std::time::Duration;

use varek_egress::{Event, Limits};

use crate::harness::*;

const RULE: &str = "allow request * https://api.test:PORT/**";

#[test]
fn slow_clients_run_out_of_time_and_delay_nobody() {
    let (server, second) = (Server::https(), Duration::from_secs(1));
    let limits = Limits { head: 2 * second, stall: 2 * second, idle: 4 * second, ..Limits::default() };
    let run = Setup { limits, ..Setup::new() }.start(&policy("inspect", &[&server], RULE));
    let mut silent = run.plain(&server);
    let [mut idle, mut dripping, mut stalled] = [(); 3].map(|()| run.inspected("api.test", &server));
    assert_eq!(idle.get("/yes").unwrap().status(), 200);
    dripping.write("GET /no HTTP/1.1\r\nX: ").unwrap();
    stalled
        .write(format!("PUT /cut HTTP/1.1\r\nHost: {}\r\nContent-Length: 2\r\n\r\n1", stalled.host))
        .unwrap();

    let is_late = |event: &Event| matches!(event, Event::Decision(decision) if !decision.allowed);
    assert_eq!(run.inspected("api.test", &server).get("/yes").unwrap().status(), 200);
    assert!(!run.events().iter().any(is_late));
    // Each byte is in good time, but the head as a whole is not.
    eventually("three refusals", || {
        let _ = dripping.write("x");
        (run.events().into_iter().filter(is_late).count() == 3).then_some(())
    });
    for client in [&mut silent, &mut dripping, &mut stalled] {
        assert_eq!(client.reply().unwrap().status(), 408);
        run.refused("proxy_limit");
    }
    assert!(idle.is_closed());
    run.take(|event| matches!(event, Event::ProxyClose { why, .. } if why == "timeout"));
    assert_eq!(server.requests().len(), 2);
}

#[test]
fn a_slow_reply_is_not_an_idle_connection() {
    let server = Server::start(trusted(), |_, wire| {
        for part in ["HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\no", "k"] {
            std::thread::sleep(Duration::from_millis(1500));
            say(wire, part)?;
        }
        Ok(())
    });
    let second = Duration::from_secs(1);
    let limits = Limits { stall: second, idle: second, ..Limits::default() };
    let run = Setup { limits, ..Setup::new() }.start(&policy("inspect", &[&server], RULE));
    assert_eq!(run.inspected("api.test", &server).request("POST /", "", b"x").text(), "ok");
}

#[test]
fn connections_past_the_limit_are_refused_until_one_ends() {
    let (server, connections) = (Server::https(), 200);
    let limits = Limits { connections, ..Limits::default() };
    let run = Setup { limits, ..Setup::new() }.start(&policy("inspect", &[&server], RULE));
    let mut clients: Vec<_> = (0..connections).map(|_| run.inspected("api.test", &server)).collect();
    assert!(clients.iter_mut().all(|client| client.get("/").unwrap().status() == 200));
    assert!(run.inspected("api.test", &server).get("/").is_err());
    run.refused("proxy_limit");
    assert_eq!(server.connections(), connections);
    clients.pop();
    run.take(|event| matches!(event, Event::ProxyClose { .. }));
    assert_eq!(run.inspected("api.test", &server).get("/").unwrap().status(), 200);
}
