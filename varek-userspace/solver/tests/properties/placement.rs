//! What goes to the mediator.

use varek_common::flags::*;
use varek_policy::{FlagMatch, Lookups, Network, Placement, Question, Settings};
use varek_solver::{Placed, compile, place};

use crate::{for_seeds, naive, policy, random};

fn shared() -> Settings {
    Settings { network: Network::Shared, ..Settings::default() }
}

fn placed(text: &str, settings: &Settings) -> Placed {
    let layers = policy(text);
    place(&layers, settings, Some(&compile(&layers).unwrap()))
}

fn routes(placement: &Placement, word: u32) -> bool {
    placement.opens.iter().any(|routed| word & routed.mask == routed.value)
}

#[test]
fn ordinary_rules_stay_in_the_kernel() {
    let text = "deny path /w/.git/ write\nallow path /w/\nallow path /usr/ readonly\nallow exec /git\nallow host 10.0.0.1";
    assert_eq!(placed(text, &shared()), Placed::default());
    let private = placed(text, &Settings::default()).placement;
    assert_eq!(private, Placement { connects: true, ..Placement::default() });
    assert!(placed("allow listen 127.0.0.1:80", &Settings::default()).placement.binds);
    assert!(placed(text, &Settings { lookups: Lookups::Strict, ..shared() }).placement.probes);
}

#[test]
fn only_the_undecidable_is_routed_and_its_rule_is_named() {
    let hidden = placed("allow path /b/\nallow path /a/ readonly +O_CLOEXEC", &shared());
    assert_eq!(hidden.placement.opens, [FlagMatch { mask: WRITING | CLOEXEC, value: CLOEXEC }]);
    assert_eq!(hidden.causes.iter().map(|cause| cause.2.unwrap().index).collect::<Vec<_>>(), [1]);
    assert_eq!(placed("allow path /a/\nallow path /a/ +O_CLOEXEC", &shared()), Placed::default());

    let synchronous = placed("allow path /a/ readonly +O_DSYNC", &shared()).placement;
    assert!(routes(&synchronous, SYNC) && !routes(&synchronous, SYNC | DSYNC) && !routes(&synchronous, 0));

    let appending = placed("allow path /log +O_APPEND", &shared()).placement;
    assert_eq!(appending.opens, [FlagMatch { mask: CREAT | APPEND, value: CREAT | APPEND }]);

    let arguments = placed("allow path /w/\ndeny exec /git argv push\nallow exec /git", &shared());
    assert_eq!(arguments.placement, Placement { launches: true, ..Placement::default() });
    assert_eq!(arguments.causes[0].2.unwrap().index, 1);
    assert_eq!(placed("allow exec /git\ndeny exec /git argv push", &shared()), Placed::default());
}

#[test]
fn without_a_table_everything_decided_is_routed() {
    let layers = policy("allow path /w/");
    let Placement { opens, changes, lookups, probes, launches, mappings, connects, binds, sends, .. } =
        place(&layers, &Settings::default(), None).placement;
    assert_eq!(opens, [FlagMatch { mask: 0, value: 0 }]);
    assert!(changes && lookups && !probes && launches && mappings && connects && binds && sends);
    assert!(!place(&layers, &Settings { lookups: Lookups::Pass, ..shared() }, None).placement.lookups);
}

#[test]
fn an_open_left_to_the_hooks_gets_the_verdict_of_its_real_flags() {
    for_seeds(200, |rng| {
        let layers = random::layers(rng);
        let placement = place(&layers, &shared(), Some(&compile(&layers).unwrap())).placement;
        for _ in 0..10 {
            let path = random::path(rng, &layers);
            let allows = |flags| naive::allows(&layers, Question::Open { path: &path, flags });
            for word in naive::words().filter(|&word| !routes(&placement, word)) {
                assert_eq!(allows(word), allows(word & !HIDDEN_FROM_HOOK), "{word:#x} {layers:?}");
                assert!(word & CREAT == 0 || allows(word) == allows(MAKE), "{word:#x} {layers:?}");
            }
        }
    });
}

#[test]
fn an_ask_on_writes_leaves_every_read_in_the_kernel() {
    let asked = placed("ask path /w/out/ write\nallow path /w/", &shared()).placement;
    assert!(asked.changes && !asked.lookups && !asked.launches && !asked.connects);
    assert!(naive::words().all(|word| routes(&asked, word) == (word & WRITING != 0)));
    let launches = placed("ask exec /git argv push\nallow exec /git", &shared()).placement;
    assert_eq!(launches, Placement { launches: true, ..Placement::default() });
}

#[test]
fn a_call_asks_just_when_an_approval_would_allow_it_and_is_then_routed() {
    let mut asked = 0;
    for_seeds(300, |rng| {
        let layers = random::layers(rng);
        let placement = place(&layers, &shared(), Some(&compile(&layers).unwrap())).placement;
        let (approved, solver) = (layers.approved(), varek_solver::Solver::new(layers.clone().into()));
        for _ in 0..10 {
            let path = random::path(rng, &layers);
            for flags in naive::words() {
                let question = Question::Open { path: &path, flags };
                let asks = solver.decide(&question).asks();
                assert_eq!(asks, naive::allows(&approved, question) && !naive::allows(&layers, question));
                assert!(!asks || routes(&placement, flags), "{flags:#x} {layers:?}");
                asked += usize::from(asks);
            }
        }
    });
    assert!(asked > 100, "only {asked} calls asked");
}
