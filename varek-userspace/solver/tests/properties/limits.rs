//! Input at and past the limits.

use std::sync::Arc;

use varek_checker::Checker;
use varek_common::MAX_PATH;
use varek_policy::{Layers, Question, Verdict};
use varek_solver::{Limit, Solver, compile};

use crate::agreement::Engines;
use crate::policy;

fn read(path: &[u8]) -> Question<'_> {
    Question::Open { path, flags: 0 }
}

fn exploding(globs: usize) -> String {
    let globs: String = (0..globs).map(|n| format!("deny path glob /w/**/a{n}*/**/b{n}*\n")).collect();
    format!("deny path glob /**/.env\n{globs}allow path /w/\nallow path /x/\nallow exec prefix /w/c/")
}

#[test]
fn exploding_globs_are_blamed_and_still_decided() {
    assert!(compile(&policy(&exploding(4))).is_ok());
    let layers = policy(&exploding(24));
    let too_big = compile(&layers).unwrap_err();
    assert!((1..=24).contains(&too_big.rule.unwrap().index), "{too_big}");
    assert!(too_big.to_string().contains("`deny path glob /w/**/a"), "{too_big}");

    let (solver, checker) = (Solver::new(layers.clone()), Checker::new(layers));
    let cases = [
        (read(b"/w/a7/c/b8"), Verdict::Satisfied),
        (read(b"/w/a7/c/b7"), Verdict::Unsatisfied),
        (Question::GainsNothing { from: b"/w/c", to: b"/x/c" }, Verdict::Satisfied),
        (Question::SameBeneath { one: b"/w/d", other: b"/w/d/e" }, Verdict::Satisfied),
        (Question::SameBeneath { one: b"/w/c", other: b"/w/a1" }, Verdict::Unknown),
    ];
    for (question, verdict) in cases {
        let ruling = solver.decide(&question);
        assert_eq!(ruling.verdict, verdict, "{question:?}");
        assert_eq!(checker.certify(question, &[ruling.certificate]).is_ok(), verdict == Verdict::Satisfied);
    }
}

#[test]
fn too_many_flags_name_the_rule_that_was_one_too_many() {
    let names =
        "EXCL NOCTTY APPEND NONBLOCK DSYNC ASYNC DIRECT LARGEFILE DIRECTORY NOFOLLOW NOATIME CLOEXEC SYNC";
    let rules = |count| {
        names.split(' ').take(count).map(|name| format!("allow path /{name} +O_{name}\n")).collect::<String>()
    };
    let limit =
        |count| compile(&policy(&rules(count))).map(drop).map_err(|big| (big.limit, big.rule.unwrap().index));
    assert_eq!(limit(4), Ok(()));
    assert_eq!(limit(5), Err((Limit::FlagClasses, 4)));
    assert_eq!(limit(13), Err((Limit::FlagBits, 12)));
}

/// Plain backtracking would not finish.
#[test]
fn many_wildcards_on_the_longest_path() {
    let layers = policy(&format!(
        "deny path glob /{}b*\ndeny path glob /{}b**\nallow path /",
        "*a".repeat(30),
        "**a".repeat(30)
    ));
    let (solver, checker) = (Solver::new(layers.clone()), Checker::new(layers));
    let mut path = [b"/ab".as_slice(), &[b'a'; MAX_PATH - 3]].concat();
    for verdict in [Verdict::Satisfied, Verdict::Unknown] {
        assert_eq!((solver.decide(&read(&path)).verdict, checker.verdict(&read(&path))), (verdict, verdict));
        path.push(b'a');
    }
}

#[test]
fn no_layers_allow_nothing() {
    let engines = Engines::new(Arc::new(Layers::default()));
    for question in [read(b"/a"), Question::Lookup { path: b"/a" }, Question::Map { path: b"/a" }] {
        assert_eq!(engines.agreed(question), Verdict::Unknown);
    }
}

#[test]
fn like_rules_share_states() {
    let rules: String = (0..1000).map(|n| format!("allow path /data/{n:03}/\n")).collect();
    let engines = Engines::new(policy(&format!("deny path glob /**/.env\n{rules}")));
    assert_eq!(engines.state(b"/data/123/"), engines.state(b"/data/987/x/"));
    assert_ne!(engines.state(b"/data/123/"), engines.state(b"/data/1234/"));
    assert!(engines.compiled.cells.len() < 2000, "{}", engines.compiled.cells.len());
}
