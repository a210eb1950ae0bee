//! `diff`, `shadowed` and expectations.

use varek_policy::{Access, Expectation, Kind, Layers, Origin, Probe, Question, Verb};
use varek_solver::{Shadowed, Solver, Widening, check_expectations, diff, shadowed};

use crate::agreement::questions;
use crate::{for_seeds, naive, policy, random};

#[test]
fn every_example_is_a_real_widening_and_no_sampled_one_is_missed() {
    let (mut wider, mut not_wider) = (0, 0);
    for_seeds(500, |rng| {
        let old = random::layers(rng);
        let new = random::edited(rng, &old);
        let widens = |question| naive::allows(&new, question) && !naive::allows(&old, question);
        if let Some(widening) = diff(&old, &new).unwrap() {
            wider += 1;
            let question = widening.question();
            assert!(naive::allows(&new, question) && !naive::allows(&old, question), "{widening:?}");
            if let Question::Open { path, .. } | Question::Lookup { path } | Question::Exec { path, .. } =
                question
            {
                assert!(naive::is_resolved(path), "{widening:?}");
            }
            return;
        }
        not_wider += 1;
        let samples: Vec<_> = (0..30).map(|_| (random::path(rng, &new), random::argv(rng))).collect();
        for (path, argv) in samples.iter().filter(|(path, _)| naive::is_resolved(path)) {
            for question in questions(rng, path, argv) {
                assert!(
                    matches!(question, Question::Map { .. }) || !widens(question),
                    "{question:?} {old:?} {new:?}"
                );
            }
        }
    });
    assert!(wider > 50 && not_wider > 50, "{wider} {not_wider}");
}

#[test]
fn diff_prints_the_plainest_example() {
    let call = |access, target: &str, arguments: &[&str]| {
        let arguments: Vec<_> = arguments.iter().map(|argument| argument.as_bytes().to_vec()).collect();
        Some(Widening::Call(Probe::new(access, target.as_bytes(), &arguments).unwrap()))
    };
    let git = "allow exec /git";
    let cases = [
        ("allow path /data/", "allow path /data", call(Access::Read, "/data", &[])),
        ("allow path /d/ readonly", "allow path /d/", call(Access::Write, "/d/a", &[])),
        ("allow path /d/", "allow path /d/ readonly", None),
        ("", "allow path /a//b\nallow path /a/../b\nallow path exact /a/\nallow path b", None),
        (
            "allow host 10.0.0.0/9",
            "allow host 10.0.0.0/8:443",
            call(Access::Connect, "10.170.170.170:443", &[]),
        ),
        ("allow host 127.0.0.1:80", "allow host 0.0.0.0:80", None),
        ("", "allow listen 0.0.0.0:80", call(Access::Listen, "0.0.0.0:80", &[])),
        (
            "allow host a.example:443",
            "allow host a.example",
            Some(Widening::Call(Probe::Host { name: "a.example".into(), port: 1 })),
        ),
        ("allow host a.example", "allow host a.example:443", None),
        (&format!("deny exec /git argv push\n{git}"), git, call(Access::Exec, "/git", &["push"])),
        (&format!("deny exec /git argv push\n{git}"), &format!("deny exec /git argv pu*\n{git}"), None),
        (
            &format!("deny exec /git argv push -f*\n{git}"),
            &format!("deny exec /git argv push -f\n{git}"),
            call(Access::Exec, "/git", &["push", "-fa"]),
        ),
        (
            "deny exec /git",
            "",
            Some(Widening::FirstLaunch { path: b"/git".into(), argv: vec![b"/git".into()] }),
        ),
    ];
    for (old, new, expected) in cases {
        assert_eq!(diff(&policy(old), &policy(new)).unwrap(), expected, "{old} -> {new}");
    }
}

#[test]
fn many_argv_rules_on_one_program_compare_quickly() {
    let denies: String = (0..40).map(|n| format!("deny exec /git argv verb{n} --flag{n}\n")).collect();
    let layers = policy(&format!("{denies}allow exec /git"));
    assert_eq!(diff(&layers, &layers), Ok(None));
}

#[test]
fn shadowed_rules_are_named_with_a_rule_that_takes_their_calls() {
    let text = "allow path /a/ readonly\n\
                deny path /a/b/ write\n\
                allow path /a/b/c\n\
                allow path /a/d\n\
                allow path exact /e/\n\
                deny exec /git argv push\n\
                allow exec /git argv push origin\n\
                allow exec /git argv pull\n\
                allow host 10.0.0.0/9\n\
                allow host 10.128.0.0/9\n\
                deny host 10.0.0.0/8";
    let expected = [(2, Some(0)), (4, None), (6, Some(5)), (10, Some(8))];
    assert_eq!(shadowed(&policy(text).0[0]), expected.map(|(rule, by)| Shadowed { rule, by }));
}

#[test]
fn a_shadowed_rule_decides_no_sampled_call() {
    let mut found = 0;
    for_seeds(300, |rng| {
        let layers = Layers(Vec::from_iter(random::layers(rng).0.pop()));
        let layer = &layers.0[0];
        for Shadowed { rule, .. } in shadowed(layer) {
            found += 1;
            let rule = &layer.rules[rule as usize];
            let paths = (0..20).map(|_| random::path(rng, &layers)).filter(|path| naive::is_resolved(path));
            for path in paths.filter(|_| rule.kind == Kind::Path) {
                let mut deciding: Vec<_> = naive::words()
                    .map(|word| {
                        naive::first(layer, Kind::Path, &path, |rule| rule.flags.holds_for_open(word))
                    })
                    .collect();
                deciding.push(naive::first(layer, Kind::Path, &path, |rule| rule.flags.holds_for_lookup()));
                assert!(
                    !deciding.into_iter().flatten().any(|first| std::ptr::eq(first, rule)),
                    "{path:?} {layer:?}"
                );
            }
        }
    });
    assert!(found > 100, "{found}");
}

#[test]
fn only_unmet_expectations_are_returned() {
    let solver = Solver::new(policy("deny path /a/secret\nallow path /a/"));
    let expect = |(verb, path): (Verb, &str)| Expectation {
        verb,
        probe: Probe::new(Access::Read, path.as_bytes(), &[]).unwrap(),
        origin: Origin::default(),
    };
    let expectations = [
        (Verb::Allow, "/a/b"),
        (Verb::Deny, "/a/secret"),
        (Verb::Deny, "/b"),
        (Verb::Deny, "/a/b"),
        (Verb::Allow, "/b"),
    ]
    .map(expect);
    let unmet: Vec<_> = check_expectations(&solver, &expectations)
        .into_iter()
        .map(|unmet| unmet.expectation.clone())
        .collect();
    assert_eq!(unmet, expectations[3..]);
}
