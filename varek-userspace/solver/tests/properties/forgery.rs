//! Nothing wrong gets past the checker.

use std::sync::Arc;

use varek_checker::{Certificate, Checker, Rejected, Step, TableCertificate, Witness, check_table};
use varek_common::table::{CHUNK_CELLS, HEADER_CELLS, Header, Rights, Table};
use varek_policy::{Layers, Question, Role, Verdict, parse_layer};
use varek_solver::{Compiled, Solver, compile};

use crate::agreement::{Engines, questions};
use crate::{for_seeds, naive, policy, random};

fn check(layers: &Layers, compiled: &Compiled) -> Result<(), Rejected> {
    check_table(layers, compiled.bytes(), &compiled.certificate).map(drop)
}

fn header(cells: &mut [u32]) -> &mut Header {
    bytemuck::from_bytes_mut(bytemuck::cast_slice_mut(&mut cells[..HEADER_CELLS as usize]))
}

/// The table is minimal and its rights are exact, so no change to a row is harmless.
#[test]
fn any_change_to_a_row_is_rejected() {
    for_seeds(100, |rng| {
        let Engines { layers, compiled, .. } = Engines::new(random::layers(rng));
        let Header { states, row_cells, .. } = *compiled.table().unwrap().header();
        for _ in 0..20 {
            let mut forged = compiled.clone();
            let state = |rng: &mut fastrand::Rng| HEADER_CELLS + rng.u32(..states) * row_cells;
            match (state(rng), rng.u8(..3)) {
                (row, 0) => forged.cells[row as usize] ^= 1 << rng.u8(..32),
                (row, 1) => forged.cells[(row + rng.u32(1..row_cells)) as usize] = state(rng),
                (row, _) => forged.cells[(row + rng.u32(1..row_cells)) as usize] ^= 1 << rng.u8(..32),
            }
            assert_eq!(check(&layers, &forged).is_ok(), forged == compiled, "{layers:?}");
        }
    });
}

#[test]
fn a_changed_header_is_rejected_or_changes_no_answer() {
    let mut rejected = 0;
    for_seeds(60, |rng| {
        let mut engines = Engines::new(random::layers(rng));
        let sound = engines.compiled.clone();
        for _ in 0..20 {
            engines.compiled = sound.clone();
            let header = header(&mut engines.compiled.cells);
            match rng.u8(..4) {
                0 => bytemuck::bytes_of_mut(header)[rng.usize(..24)] ^= 1 << rng.u8(..8),
                1 => header.byte_class[usize::from(b"/abA.\xff"[rng.usize(..6)])] = rng.u8(..8),
                2 => header.flag_index[rng.usize(..3)][rng.usize(..9)] ^= 1 << rng.u8(..16),
                _ => header.flag_class[rng.usize(..16)] = rng.u8(..40),
            }
            if check(&engines.layers, &engines.compiled).is_err() {
                rejected += 1;
                continue;
            }
            for _ in 0..10 {
                let path = random::path(rng, &engines.layers);
                for flags in naive::words() {
                    engines.agreed(Question::Open { path: &path, flags });
                }
            }
        }
    });
    assert!(rejected > 600, "{rejected}");
}

#[test]
fn the_table_of_slightly_other_rules_is_rejected_if_it_allows_more() {
    let mut wider = 0;
    for_seeds(300, |rng| {
        let layers = random::layers(rng);
        let other = random::edited(rng, &layers);
        if varek_solver::diff(&layers, &other).unwrap().is_some() {
            wider += 1;
            let forged = compile(&other).unwrap();
            assert!(check(&layers, &forged).is_err(), "{layers:?} {other:?}");
            let certificate = compile(&layers).unwrap().certificate;
            assert!(check(&layers, &Compiled { certificate, ..forged }).is_err(), "{layers:?} {other:?}");
        }
    });
    assert!(wider > 30, "{wider}");
}

/// The ceiling refuses all writes, so the two folders have equal rights; the policy still tells them apart.
#[test]
fn a_table_that_joins_folders_which_one_layer_tells_apart_is_rejected() {
    let under_ceiling = |text: &str| {
        let layers = [(Role::Ceiling, "allow path /w/ readonly"), (Role::Policy, text)];
        Layers(layers.map(|(role, text)| parse_layer(role, "test.policy", text.as_bytes()).unwrap()).into())
    };
    let apart = under_ceiling("allow path /w/a/\nallow path /w/ readonly");
    let (honest, joined) =
        (compile(&apart).unwrap(), compile(&under_ceiling("allow path /w/ readonly")).unwrap());
    assert_eq!(check(&apart, &honest), Ok(()));

    let engines = Engines::new(apart.clone());
    assert_eq!(engines.rights(b"/w/a/x"), engines.rights(b"/w/b/x"));
    assert_eq!(engines.agreed(Question::SameBeneath { one: b"/w/a", other: b"/w/b" }), Verdict::Unsatisfied);
    let forged = Compiled { certificate: honest.certificate, ..joined };
    assert!(
        matches!(check(&apart, &forged), Err(Rejected::RenameClass { .. })),
        "{:?}",
        check(&apart, &forged)
    );
}

#[test]
fn a_table_proves_folders_alike_only_for_its_own_layers() {
    let question = Question::SameBeneath { one: b"/a", other: b"/b" };
    let alike = policy("allow path glob /a/**/x\nallow path glob /b/x\nallow path glob /b/**/x");
    let certificate = Solver::new(alike.clone()).decide(&question).certificate;
    assert!(certificate.table.is_some());
    assert_eq!(Checker::new(alike.clone()).check(&question, &certificate), Ok(()));
    assert_eq!(Checker::new(alike).check(&question, &Certificate::default()), Err(Rejected::Unlike));
    assert_eq!(Checker::new(policy("allow path /a/")).check(&question, &certificate), Err(Rejected::Unlike));
}

#[test]
fn padding_must_be_zero_and_rows_whole() {
    let layers = policy("allow path /a/ readonly");
    let mut compiled = compile(&layers).unwrap();
    let length = compiled.cells.len();
    compiled.cells.resize(CHUNK_CELLS, 0);
    let certified = check_table(&layers, compiled.bytes(), &compiled.certificate).unwrap();
    assert_eq!(certified.bytes(), &compiled.bytes()[..length * 4]);
    compiled.cells[CHUNK_CELLS - 1] = Rights::LAUNCH.0;
    assert!(check(&layers, &compiled).is_err());
    for cut in [0, 3, HEADER_CELLS as usize * 4, length * 4 - 1] {
        assert!(check_table(&layers, &compiled.bytes()[..cut], &compiled.certificate).is_err());
    }
}

#[test]
fn a_certificate_survives_its_bytes_and_damage_never_panics() {
    for_seeds(100, |rng| {
        let Engines { layers, mut compiled, .. } = Engines::new(random::layers(rng));
        let mut bytes = compiled.certificate.to_bytes();
        assert_eq!(TableCertificate::from_bytes(&bytes).as_ref(), Ok(&compiled.certificate));
        assert!(TableCertificate::from_bytes(&bytes[..bytes.len() - 1]).is_err());
        if compiled.certificate.texts.pop().is_some() {
            assert!(check(&layers, &compiled).is_err());
        }
        let at = rng.usize(..bytes.len());
        bytes[at] ^= rng.u8(1..);
        match TableCertificate::from_bytes(&bytes) {
            // Another byte may name the same state, so either answer is sound.
            Ok(certificate) => drop(check(&layers, &Compiled { certificate, ..compiled })),
            Err(_) => assert!(at < 8),
        }
    });
}

/// One wrong solver reads slightly other rules; another cites any rule with any witness.
#[test]
fn a_wrong_solver_gets_nothing_past_the_checker() {
    let mut lies = 0;
    for_seeds(400, |rng| {
        let layers = Arc::new(random::layers(rng));
        let (checker, wrong) =
            (Checker::new(layers.clone()), Solver::new(Arc::new(random::edited(rng, &layers))));
        for _ in 0..20 {
            let (path, argv) = (random::path(rng, wrong.layers()), random::argv(rng));
            for question in
                questions(rng, &path, &argv).into_iter().filter(|&asked| !naive::allows(&layers, asked))
            {
                let ruling = wrong.decide(&question);
                lies += usize::from(ruling.verdict == Verdict::Satisfied);
                let mut step = |rules: usize| {
                    let witness =
                        [Witness::Plain, Witness::Contains(1), Witness::Glob(vec![(1, path.len() as u32)])];
                    Some(Step { rule: rng.u32(..=rules as u32), witness: witness[rng.usize(..3)].clone() })
                };
                let steps = layers.0.iter().map(|layer| step(layer.rules.len())).collect();
                let invented =
                    Certificate { steps, word: rng.bool().then(|| random::word(rng)), table: None };
                for certificate in [ruling.certificate, invented] {
                    assert!(checker.certify(question, &[certificate]).is_err(), "{question:?} {layers:?}");
                }
            }
        }
    });
    assert!(lies > 200, "{lies}");
}

#[test]
fn witnesses_are_upstreams_and_must_be_exact() {
    let layers =
        policy("deny path /a/x/no.c\nallow path glob /a/**/*.c\nallow path contains /log/\nallow path /a/");
    let (solver, checker) = (Solver::new(layers.clone()), Checker::new(layers));
    let read = |path: &'static str| Question::Open { path: path.as_bytes(), flags: 0 };
    let cases = [
        (
            "/a/x/y.c",
            "1/g:3-5,5-6",
            &["1/g:3-4,4-6", "1/g:3-3,3-6", "1/g:3-5", "1/g:3-5,5-6,8-8", "1/-", "3/-"][..],
        ),
        ("/v/log/x", "2/c:2", &["2/c:3", "2/c:4294967295", "2/g:9-2,7-8", "_", ""]),
        ("/a/b", "3/-", &["3/c:0", "4/-", "3/-;3/-", "3/-@0x3"]),
    ];
    for (path, good, bad) in cases {
        assert_eq!(solver.decide(&read(path)).certificate.to_string(), good);
        assert_eq!(checker.check(&read(path), &good.parse().unwrap()), Ok(()));
        for text in bad {
            assert!(checker.check(&read(path), &text.parse().unwrap()).is_err(), "{text}");
        }
    }
    // Upstream spells out the spans of a glob that is a prefix in all but name.
    let step = |rule, witness: &str| Step { rule, witness: witness.parse().unwrap() };
    assert_eq!(checker.check_policy_step(&read("/a/b"), &step(3, "g:3-4")), Ok(()));
    assert!(checker.check_policy_step(&read("/a/x/no.c"), &step(1, "g:3-5,5-7")).is_err());
    assert!(checker.certify(read("/a/b"), &[]).is_err());
}
