//! The audit of approved calls, against a warden that lies.

use serde_json::json;
use varek_common::{Action, flags};
use varek_evidence::approval::*;
use varek_evidence::*;
use varek_policy::Question;

use crate::fixture::*;

const ASKING: &str = "deny path /work/out/never\nask path /work/out/ write\nallow path /work/\n";
const NOW: u64 = 2_000_000_000;

/// The audit's failure for a run that gives this answer, and then records a write of each path with its approval.
fn failure(host: &Host, answer: Option<&Answer>, writes: &[(&str, Option<Approval>)]) -> Option<String> {
    let mut run = host.run_under(policy(ASKING));
    answer.inspect(|answer| run.stream.event(ANSWERED_EVENT, json!(answer)).unwrap());
    for (path, approval) in writes {
        let question = Question::Open { path: path.as_bytes(), flags: flags::WRONLY };
        let certificate = run.solver.approved().unwrap().decide(&question).certificate;
        let write = call(Action::Open, path.as_bytes(), flags::WRONLY);
        run.stream
            .decision(&Decision { certificate: Some(&certificate), approval: approval.as_ref(), ..write })
            .unwrap();
    }
    audit(&run.finish(), &host.pinned()).unwrap().failure
}

#[test]
fn an_operators_approval_must_have_been_given_for_that_call_and_use() {
    let host = Host::new();
    let (object, rules) = ("/work/out/a".into(), vec![(1, 1)]);
    let shown =
        Shown { action: "file.open".into(), effect: Effect::Write, object, flags: flags::WRONLY, rules };
    let (subagents, calls) = (Vec::new(), vec![shown]);
    let yes = Answer {
        ask: 1,
        approves: true,
        by_uid: 0,
        count: 2,
        until_ns: NOW,
        whole_rule: false,
        subagents,
        calls,
    };
    let turn = |turn| Some(Approval { by: By::Operator { answer: 1 }, turn, at_ns: NOW });
    let (first, wide) = ([("/work/out/a", turn(1))], Answer { whole_rule: true, ..yes.clone() });
    assert_eq!(failure(&host, Some(&yes), &[("/work/out/a", turn(1)), ("/work/out/a", turn(2))]), None);
    assert_eq!(failure(&host, Some(&wide), &[("/work/out/b", turn(1))]), None);
    for (answer, writes, why) in [
        (Some(&yes), &[("/work/out/a", None)][..], "does not allow"),
        (None, &first, "nobody had approved"),
        (Some(&Answer { approves: false, ..yes.clone() }), &first, "nobody had approved"),
        (Some(&Answer { until_ns: NOW - 1, ..yes.clone() }), &first, "run out"),
        (Some(&Answer { subagents: vec!["subagent:a#1".into()], ..yes.clone() }), &first, "another call"),
        (Some(&yes), &[("/work/out/b", turn(1))], "another call"),
        (Some(&yes), &[("/work/out/a", turn(3))], "run out"),
        (Some(&yes), &[("/work/out/a", turn(1)), ("/work/out/a", turn(1))], "spent already"),
        (Some(&wide), &[("/work/out/a", turn(1)), ("/work/out/b", turn(1))], "spent already"),
        (Some(&wide), &[("/work/out/never", turn(1))], "no `ask` rule"),
    ] {
        assert_has(failure(&host, answer, writes).unwrap_or_default(), why);
    }
}

#[test]
fn the_audit_repeats_each_check_of_a_grant() {
    let (host, other, rules) = (Host::new(), Host::new(), policy(ASKING));
    let terms = Terms {
        varek_grant: GRANT_FORMAT,
        id: "1".into(),
        principal: format!("uid:{}", Operator::default().uid),
        subagent: None,
        effect: Effect::Write,
        resource: "/work/out/a".into(),
        arguments: None,
        workspace: None,
        version: Some(ABSENT.into()),
        policy: policy_digest(&rules.sha256, &rules.layers),
        not_before: 2,
        expires: 3,
        epoch: 0,
        uses: 1,
        issued_by_uid: 0,
    };
    let spend = |grant: Grant, checks: &[Check], turn| {
        let by =
            By::Grant { grant: grant.into(), checks: checks.into(), epoch: 0, version: Some(ABSENT.into()) };
        failure(&host, None, &[("/work/out/a", Some(Approval { by, turn, at_ns: NOW }))]).unwrap_or_default()
    };
    let good = terms.clone().sign(&host.key());
    assert_eq!(spend(good.clone(), &Check::ALL, 1), "");
    assert_has(spend(good.clone(), &Check::ALL, 2), "\"uses\"");
    assert_has(spend(good, &Check::ALL[..9], 1), "\"revocation\"");
    assert_has(spend(terms.clone().sign(&other.key()), &Check::ALL, 1), "\"signature\"");
    type Change = fn(&mut Terms);
    let changes: [(&str, Change); 9] = [
        ("principal", |terms| terms.principal = "uid:4242".into()),
        ("principal", |terms| terms.subagent = Some("helper".into())),
        ("effect", |terms| terms.effect = Effect::Read),
        ("resource", |terms| terms.resource = "/work/out/a/".into()),
        ("version", |terms| terms.version = Some("0".repeat(64))),
        ("policy", |terms| terms.policy = "0".repeat(64)),
        ("not_before", |terms| terms.not_before = 3),
        ("expiry", |terms| terms.expires = 2),
        ("epoch", |terms| terms.epoch = 1),
    ];
    for (check, change) in changes {
        let mut terms = terms.clone();
        change(&mut terms);
        assert_has(spend(terms.sign(&host.key()), &Check::ALL, 1), &format!("fails the check \"{check}\""));
    }
}
