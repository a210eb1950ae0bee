//! Streams that say for whom they acted, and false ones signed with the right key.

use std::path::{Path, PathBuf};

use serde_json::json;
use varek_common::Action;
use varek_evidence::*;
use varek_policy::{Trust, TrustedDomain, TrustedIssuer, Verdict};
use varek_solver::Solver;

use crate::fixture::*;

const SECOND: u64 = 1_000_000_000;

fn run_for_user(host: &Host, expires: u64, on_expiry: OnExpiry) -> Run {
    let mut policy = policy(POLICY);
    policy.settings.require_user = true;
    policy.settings.trust.push(Trust {
        issuers: vec![TrustedIssuer { url: "https://id.example".into(), audience: "app".into(), jwks: None }],
        domains: vec![TrustedDomain { name: "example.org".into(), bundle: "/etc/bundle".into() }],
        is_ceiling: false,
    });
    let user = VerifiedUser {
        issuer: "https://id.example".into(),
        audience: "app".into(),
        subject: "user-7".into(),
        expires,
        token_sha256: sha256_hex(b"token"),
        ..VerifiedUser::default()
    };
    let agent = Agent {
        spiffe_id: Some("spiffe://example.org/a".into()),
        expires: Some(1 << 33),
        run: String::new(),
    };
    let on_behalf_of = OnBehalfOf { user: Some(user), actors: Vec::new(), agent, on_expiry: Some(on_expiry) };
    let solver = Solver::new(policy.layers.clone());
    Run {
        stream: Stream::create(host.options.clone(), RunStart { on_behalf_of, ..start(policy) }).unwrap(),
        solver,
    }
}

/// One with a user, an SVID, a refused signal and an expiry.
pub fn named_run(host: &Host) -> PathBuf {
    let expires = now_ns() / SECOND + 3600;
    let mut run = run_for_user(host, expires, OnExpiry::Record);
    run.read("/usr/lib/libc.so.6");
    run.stream.decision(&Decision::new(Action::Signal, b"process:4", 0, Verdict::Unsatisfied)).unwrap();
    run.stream.event(EXPIRED, json!({ "who": "user", "expires": expires })).unwrap();
    run.finish()
}

fn failure_if(host: &Host, stream: &Path, change: impl Fn(&str) -> String) -> String {
    let original = lines(stream);
    write_lines(stream, &reseal(&Vec::from_iter(original.iter().map(|line| change(line))), &host.key()));
    let failure = host.failure(stream);
    write_lines(stream, &original);
    failure
}

#[test]
fn a_stream_keeps_to_the_user_and_agent_of_its_start() {
    let (host, expires) = (Host::new(), now_ns() / SECOND + 3600);
    let mut run = run_for_user(&host, expires, OnExpiry::Revoke);
    run.read("/etc/shadow");
    run.read("/usr/lib/libc.so.6");
    let stream = run.finish();
    assert_eq!(host.passes(&stream).on_behalf_of.user.unwrap().subject, "user-7");
    let (obo, expiry) = (r#""obo":["user","agent"]"#, format!(r#""expires":{expires}"#));
    for (honest, forged, line, why) in [
        (obo, r#""obo":["agent"]"#, 2, "`obo` should be user, agent"),
        (obo, r#""obo":["user","agent","user"]"#, 2, "`obo` should be"),
        (obo, r#""obo":["user","agent","subagent:a#1"]"#, 2, "no launch started"),
        (r#""issuer":"https://id."#, r#""issuer":"https://other."#, 1, "do not trust the issuer"),
        (r#""user":{"audience":"app""#, r#""user":{"audience":"other""#, 1, "do not trust the issuer"),
        (
            r#""trust":["#,
            r#""trust":[{"issuers":[{"url":"b","audience":"app"}]},"#,
            1,
            "do not trust the issuer",
        ),
        (
            r#""trust":["#,
            r#""trust":[{"issuers":[{"url":"https://id.example","audience":"b"}]},"#,
            1,
            "do not trust",
        ),
        ("spiffe://example.org/", "spiffe://example.org.other/", 1, "do not trust the domain"),
        (r#""user":{"#, r#""other":{"#, 1, "require a verified user"),
        (r#""subject":"user-7""#, r#""subject":"""#, 1, "incomplete"),
        (r#""on_expiry":"revoke","#, "", 1, "incomplete"),
        (&expiry, r#""expires":1000"#, 1, "expired before the run began"),
    ] {
        let failure = failure_if(&host, &stream, |line| line.replace(honest, forged));
        assert_has(&failure, &format!(".log:{line}: "));
        assert_has(&failure, why);
    }
    let failure = failure_if(&host, &host.varied_run(), |line| line.replace(r#""obo":["agent"]"#, obo));
    assert_has(failure, "`obo` should be agent");
}

#[test]
fn an_expiry_is_recorded_and_nothing_is_allowed_long_after_it() {
    let (host, expires) = (Host::new(), now_ns() / SECOND + 3600);
    let late = (expires + 60) * SECOND;
    let reading = |path: &str, on_expiry| {
        let mut run = run_for_user(&host, expires, on_expiry);
        run.decide(Decision { time_ns: late, ..call(Action::Open, path.as_bytes(), 0) }).unwrap();
        run.finish()
    };
    host.passes(&reading("/usr/lib/a", OnExpiry::Record));
    let bound = |line: &str| line.replace(r#""require_user":"#, r#""revoke_at_expiry":true,"require_user":"#);
    assert_has(failure_if(&host, &reading("/usr/lib/a", OnExpiry::Record), bound), "could outlive");
    host.passes(&reading("/etc/shadow", OnExpiry::Revoke));
    assert_has(host.failure(&reading("/usr/lib/a", OnExpiry::Revoke)), "allowed after");

    let failure_when_late = |events: &[u64]| {
        let mut run = run_for_user(&host, expires, OnExpiry::Record);
        events
            .iter()
            .for_each(|time| run.stream.event(EXPIRED, json!({ "who": "user", "expires": time })).unwrap());
        let stream = run.finish();
        let mut lines = lines(&stream);
        let end = lines.last_mut().unwrap();
        let time = serde_json::from_str::<serde_json::Value>(end).unwrap()["timestamp_ns"].to_string();
        *end = end.replace(&time, &late.to_string());
        write_lines(&stream, &reseal(&lines, &host.key()));
        audit(&stream, &host.pinned()).unwrap().failure
    };
    assert_eq!(failure_when_late(&[expires]), None);
    assert_has(failure_when_late(&[]).unwrap(), "no event says so");
    assert_has(failure_when_late(&[expires + 1]).unwrap(), "no such proof");
}
