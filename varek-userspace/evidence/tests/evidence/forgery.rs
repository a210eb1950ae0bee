//! False records signed with the right key.

use std::fs;

use serde_json::Value;
use varek_common::{Action, flags};
use varek_evidence::*;
use varek_policy::Verdict;

use crate::fixture::*;

/// The audit's failure for a run that launches, reads a file, and then records `last` as it is.
fn failure_after(last: Decision) -> Option<String> {
    let host = Host::new();
    let mut run = host.run();
    run.decide(Decision { first: true, ..call(Action::Exec, b"/opt/agent", 0) }).unwrap();
    run.read("/usr/lib/libc.so.6");
    run.stream.decision(&last).unwrap();
    audit(&run.finish(), &host.pinned()).unwrap().failure
}

#[test]
fn a_forged_allow_fails_at_its_line() {
    let host = Host::new();
    let stream = host.varied_run();
    let original = lines(&stream);
    for (honest, forged, line, why) in [
        ("/work/done", "/etc/passwd", 10, "layer 1 does not allow"),
        ("/work/done", "/work/x/.env", 10, "layer 1 does not allow"),
        ("/work/done", "/work/keys/k", 10, "layer 0 does not allow"),
        ("\"0x80000\"", "\"0x80001\"", 3, "does not allow"),
        ("10.1.2.3:443", "10.1.2.3:22", 13, "does not allow"),
        ("c:4", "c:3", 7, "witness"),
        ("\"cert_rule\":2,", "\"cert_rule\":1,", 3, "not those of `cert`"),
        (
            "\"resolved\":\"/work/done\"",
            "\"resolved\":\"/etc/x\",\"redacted\":true",
            10,
            "nothing was removed",
        ),
        (
            "\"resolved\":\"/work/done\"",
            "\"resolved\":\"/etc/x\",\"resolved_hex\":\"2f776f726b2f78\"",
            10,
            "_hex",
        ),
        ("\"resolved\":\"/work/done\"", "\"resolved\":\"/etc/x\",\"resolved\":\"/work/x\"", 10, "duplicate"),
        ("\"kernel_verdict\":\"EACCES\"", "\"kernel_verdict\":\"ALLOW\"", 5, "went through"),
        ("\"decision_final\":\"DENY\"", "\"decision_final\":\"ALLOW\"", 5, "its verdict is UNSATISFIED"),
        ("\"decision_final\":\"DENY\"", "\"decision_final\":\"DENY\",\"enforced\":false", 5, "no dry run"),
        ("\"seq\":3,", "\"seq\":4,", 5, "record 3 is due"),
        ("\"checkpoint_every\":4", "\"checkpoint_every\":3", 5, "overdue"),
        ("\"varek_format\":1", "\"varek_format\":2", 1, "newer VAREK"),
    ] {
        let changed = Vec::from_iter(original.iter().map(|line| line.replace(honest, forged)));
        write_lines(&stream, &reseal(&changed, &host.key()));
        let failure = host.failure(&stream);
        assert_has(&failure, &format!(".log:{line}: "));
        assert_has(&failure, why);
    }
    write_lines(&stream, &reseal(&original, &host.key()));
    host.passes(&stream);
}

#[test]
fn an_allow_cannot_hide_behind_an_exemption() {
    use Reason::*;
    for (reason, action, object, word, passes) in [
        (InheritedDescriptor, Action::Open, "/var/out.txt", flags::RENAME_TO, true),
        (InheritedDescriptor, Action::Stat, "/var/out.txt", 0, true),
        (InheritedDescriptor, Action::Open, "/var/out.txt", flags::RDWR, false),
        (InheritedDescriptor, Action::Unlink, "/var/out.txt", flags::REMOVE, false),
        (InheritedDescriptor, Action::Stat, "/etc/shadow", 0, false),
        (NamelessObject, Action::Open, "pipe:[41]", flags::WRONLY, true),
        (NamelessObject, Action::Open, "/etc/shadow", 0, false),
        (NamelessObject, Action::Exec, "memfd:x", 0, false),
        (NamelessObject, Action::Map, "memfd:x", 0, false),
        (NamelessObject, Action::Connect, "10.9.9.9:22", 0, false),
        (OwnSocket, Action::Connect, "127.0.0.1:8080", 0, true),
        (OwnSocket, Action::Connect, "10.9.9.9:22", 0, false),
        (OwnSocket, Action::Open, "/etc/shadow", 0, false),
        (BootstrapExecAllow, Action::Exec, "/opt/second", 0, false),
        (BootstrapExecAllow, Action::Open, "/etc/shadow", 0, false),
        (KernelTableAllow, Action::Open, "/work/uncertified", 0, false),
        (PolicyMatch, Action::Open, "/etc/shadow", 0, false),
    ] {
        let failure = failure_after(Decision { reason, ..call(action, object.as_bytes(), word) });
        assert_eq!(failure.is_none(), passes, "{reason:?} {action:?} {object}: {failure:?}");
    }
}

#[test]
fn an_allow_cannot_hide_behind_redaction_or_a_second_first_launch() {
    let solver = varek_solver::Solver::new(policy(POLICY).layers);
    let launch = Decision { first: true, ..call(Action::Exec, b"/opt/second", 0) };
    let proof = solver.decide(&launch.question().unwrap()).certificate;
    for via in [Via::Mediator, Via::Kernel] {
        let failure = failure_after(Decision { certificate: Some(&proof), via, ..launch });
        assert_has(failure.unwrap(), "not the run's first launch");
    }
    let hiding = |path| {
        failure_after(Decision { certificate: Some(&proof), ..call(Action::Unlink, path, flags::REMOVE) })
    };
    assert_eq!(hiding(b"/work/token=abc"), None);
    let host = Host::new();
    let mut run = host.run_under(policy("allow path /work/\n"));
    run.stream
        .decision(&Decision { certificate: Some(&proof), ..call(Action::Open, b"/etc/token=abc", 0) })
        .unwrap();
    assert_has(host.failure(&run.finish()), "no rule allows anything that starts with /etc/token=");
}

#[test]
fn the_first_launch_may_be_retried_and_may_be_a_script() {
    let host = Host::new();
    let mut run = host.run();
    let launch = |path| Decision { first: true, ..call(Action::Exec, path, 0) };
    let proof = run.solver.decide(&launch(b"/opt/a/tool").question().unwrap()).certificate;
    run.stream.decision(&Decision { certificate: Some(&proof), errno: 2, ..launch(b"/opt/a/tool") }).unwrap();
    for call in [call(Action::Map, b"/usr/lib/ld.so", 0), launch(b"/opt/b/tool"), launch(b"/opt/python")] {
        run.decide(call).unwrap();
    }
    assert_eq!(host.passes(&run.finish()).tally.decided_again, 4);
}

#[test]
fn rules_widened_in_the_stream_do_not_match_the_policy_file() {
    let host = Host::new();
    fs::write(host.path("policy"), POLICY).unwrap();
    let options = AuditOptions { policy: Some(host.path("policy")), ..host.pinned() };
    let failure = |policy| audit(&host.run_under(policy).finish(), &options).unwrap().failure;
    assert_eq!(failure(policy(POLICY)), None);
    let wider = policy(&POLICY.replace("/usr/ readonly", "/"));
    assert_has(failure(wider.clone()).unwrap(), "SHA-256 differs");
    assert_has(failure(Policy { layers: wider.layers, ..policy(POLICY) }).unwrap(), "lack line 3");
}

#[test]
fn only_refusals_follow_a_revocation() {
    for (verdict, passes) in [(Verdict::Unsatisfied, true), (Verdict::Satisfied, false)] {
        let host = Host::new();
        let mut run = host.run();
        run.read("/work/a");
        run.stream.event("revoked", Value::Null).unwrap();
        match verdict {
            Verdict::Satisfied => run.read("/work/a"),
            _ => run.stream.decision(&Decision::new(Action::Open, b"/work/a", 0, verdict)).unwrap(),
        }
        assert_eq!(audit(&run.finish(), &host.pinned()).unwrap().passed(), passes);
    }
}

#[test]
fn a_reload_switches_the_rules() {
    for switches in [true, false] {
        let (host, new) = (Host::new(), policy("allow path /srv/\n"));
        let mut run = host.run();
        run.read("/work/a");
        run.stream.policy_reloaded(new.clone()).unwrap();
        if switches {
            run.solver = varek_solver::Solver::new(new.layers);
        }
        run.read("/srv/a");
        run.read("/work/a");
        assert_eq!(audit(&run.finish(), &host.pinned()).unwrap().passed(), switches);
    }
}

#[test]
fn a_dry_run_lets_through_only_what_the_enforced_layers_allow() {
    let (host, shadow) = (Host::new(), policy(POLICY).layers);
    let open = policy("allow path /\n");
    let proof = varek_solver::Solver::new(open.layers.clone())
        .decide(&call(Action::Open, b"/work/.env", 0).question().unwrap())
        .certificate;
    for (path, enforced, passes) in
        [("/work/.env", false, true), ("/work/keys/k", false, false), ("/work/.env", true, false)]
    {
        let mut run = host.run_under(Policy { shadow: Some(shadow.clone()), ..open.clone() });
        let mut decision =
            Decision { certificate: Some(&proof), enforced, ..call(Action::Open, path.as_bytes(), 0) };
        if !enforced {
            let ruling = varek_solver::Solver::new(shadow.clone()).decide(&decision.question().unwrap());
            decision = Decision {
                verdict: ruling.verdict,
                rule: ruling.rule,
                reason: Reason::PolicyMatch,
                ..decision
            };
        }
        run.stream.decision(&decision).unwrap();
        let summary = run.stream.finish(0).unwrap();
        let report = audit(&summary.path, &host.pinned()).unwrap();
        assert_eq!((report.passed(), report.dry_run), (passes, true), "{path}: {:?}", report.failure);
        if passes {
            assert_eq!(report.tally.calls.not_enforced, 1);
            assert_eq!(
                summary.refusals.groups()[0].rule.as_ref().unwrap().1.because.as_deref(),
                Some("holds secrets")
            );
        }
    }
}
