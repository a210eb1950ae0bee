//! A token or an SVID that expires during the run.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::json;
use varek_tests::{Agent, Backend, Launch, Site, count, is_brief, on_each_backend, skip, wait_until};

use super::authority::{Authority, TRUST, valid};
use super::provider::Provider;
use super::{now, svids};

/// Ample seconds for a run to start on this host, once its daemon is up.
fn time_to_start(site: &Site) -> i64 {
    site.run(TRUST).output(&["/bin/true"]).exited(0);
    let began = Instant::now();
    site.run(TRUST).agent().finish();
    5 + (began.elapsed() * 5).as_secs() as i64
}

/// Runs the same agent twice side by side: revoked at the expiry, as by default, and with that only recorded.
fn outlive<'a>(site: &'a Site, who: &str, launch: impl Fn() -> (Launch<'a>, i64)) {
    site.make("notes=text");
    let start = |options: &[&str]| -> (Agent, _, _) {
        let (launch, expires) = launch();
        let launch = launch.options(options);
        let mut agent = launch.agent();
        agent.expect("read notes -> ok text");
        (agent, launch.log, expires)
    };
    let runs = [(start(&[]), true), (start(&["--on-behalf-of-expiry", "record"]), false)];
    // An agent on a terminal can do this to its warden.
    runs[0].0.0.signal(Signal::SIGSTOP);
    for ((mut agent, log, expires), revokes) in runs {
        std::thread::sleep(Duration::from_secs((expires - now()).max(0) as u64));
        let last = if revokes { r#""event":"revoked""# } else { r#""event":"on_behalf_of_expired""# };
        wait_until("the expiry is recorded", || std::fs::read_to_string(&log).unwrap().contains(last));
        agent.expect(if revokes { "read notes -> EACCES" } else { "read notes -> ok text" });
        let run = agent.finish().said(if revokes { "so the run was revoked" } else { "and the run went on" });
        site.varek(&["audit", run.log()]).exited(0).said(&format!("the {who}'s proof expired"));
        let stream = run.stream();
        let event = &stream.event("on_behalf_of_expired").0;
        assert!(event["who"] == who && event["timestamp_ns"].as_i64().unwrap() / 1_000_000_000 >= expires);
        assert_eq!(stream.refusals().iter().any(|record| record.text("rule") == "revoked"), revokes);
    }
}

#[test]
fn an_expired_svid_revokes_the_run_or_is_only_recorded() {
    on_each_backend(|site| {
        if is_brief() && site.backend == Backend::Notify {
            return skip("the host's run of this test covers `notify`");
        }
        let (root, life) = (Authority::trusted(site), time_to_start(site));
        outlive(site, "agent", || {
            let expires = now() + life;
            // The leaf outlasts its authority, which must count.
            let middle = Authority::new(Some(&root), &|it| valid(it, -60, life));
            (svids::run(site, TRUST, &[middle.issue(&|_| ()).concat(), middle.pem]), expires)
        });
    });
}

#[test]
fn an_expired_token_revokes_the_run_or_is_only_recorded() {
    if count(0, 1) == 0 {
        return skip("a token lasts over a minute; set VAREK_TEST_FULL=1");
    }
    on_each_backend(|site| {
        let (provider, spare) = (Provider::start(site), time_to_start(site));
        outlive(site, "user", || {
            let expires = now() + 60 + spare;
            (provider.run(&provider.token(json!({ "exp": expires }))), expires)
        });
    });
}
