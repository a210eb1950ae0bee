//! The breaker's counts and its state file.

use std::fs;

use varek_plan::{Breaker, Budgets, Disposition, Outcome};
use varek_policy::Verdict::{self, Satisfied, Unknown, Unsatisfied};

fn budgets() -> Budgets {
    let on_exhaustion = Disposition::Terminal("abort".into());
    Budgets { graph: 2, session: 5, on_exhaustion, on_unknown: Disposition::Deny }
}

#[test]
fn graphs_latch_and_clear_while_their_session_only_counts_up() {
    let folder = tempfile::tempdir().unwrap();
    let (abort, deny) = (Outcome::Ended(budgets().on_exhaustion), Outcome::Ended(Disposition::Deny));
    let story: [(&str, &str, Verdict, &Outcome, [u32; 2]); 11] = [
        ("one", "a", Unsatisfied, &Outcome::Retryable, [1, 1]),
        ("one", "a", Unsatisfied, &abort, [2, 2]),
        ("one", "a", Unsatisfied, &abort, [2, 2]),
        ("two", "a", Unsatisfied, &Outcome::Retryable, [1, 1]),
        ("one", "a", Satisfied, &Outcome::Pass, [0, 2]),
        ("one", "a", Unsatisfied, &Outcome::Retryable, [1, 3]),
        ("one", "b", Unknown, &deny, [1, 4]),
        ("one", "b", Unsatisfied, &deny, [1, 4]),
        ("one", "c", Unsatisfied, &abort, [1, 5]),
        ("one", "d", Unsatisfied, &abort, [1, 6]),
        ("one", "d", Satisfied, &Outcome::Pass, [0, 6]),
    ];
    for (at, (session, graph, verdict, outcome, counts)) in story.into_iter().enumerate() {
        let breaker = Breaker::new(folder.path().join("state"));
        let standing = breaker.submit(session, graph, verdict, &budgets()).unwrap();
        assert_eq!(
            (&standing.outcome, [standing.refusals, standing.session_refusals]),
            (outcome, counts),
            "{at}"
        );
    }
}

#[test]
fn every_cut_and_every_changed_byte_is_an_error_that_leaves_the_file_alone() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("state");
    let submit = |verdict| Breaker::new(file.clone()).submit("s", "graph", verdict, &budgets());
    submit(Unsatisfied).unwrap();
    let whole = fs::read(&file).unwrap();
    for at in 0..whole.len() {
        let mut changed = whole.clone();
        changed[at] ^= 1;
        for damaged in [&whole[..at], &changed] {
            fs::write(&file, damaged).unwrap();
            for verdict in [Satisfied, Unsatisfied] {
                assert!(submit(verdict).unwrap_err().to_string().contains("damaged"), "{at}");
            }
            assert_eq!(fs::read(&file).unwrap(), damaged);
        }
    }
    fs::write(&file, whole).unwrap();
    assert_eq!(submit(Unsatisfied).unwrap().refusals, 2);
}
