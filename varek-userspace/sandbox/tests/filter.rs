//! The compiler and the checker, against each other and against a plain evaluator.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use varek_checker::filter::{Instruction, check};
use varek_common::flags;
use varek_policy::{FlagMatch, Placement};
use varek_sandbox::filter::{MAX_OPEN_CLASSES, calls, checked, compile, description};

const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
const NOTIFY: u32 = libc::SECCOMP_RET_USER_NOTIF;

fn placement(opens: Vec<FlagMatch>, classes: [bool; 8]) -> Placement {
    let [changes, lookups, probes, launches, mappings, connects, binds, sends] = classes;
    Placement {
        opens,
        changes,
        lookups,
        probes,
        launches,
        mappings,
        connects,
        binds,
        sends,
        signals: launches && sends,
        renames: false,
    }
}

/// The answer, the number of instructions run, and whether an argument was read.
fn evaluate(program: &[Instruction], number: i64, arguments: [u64; 6]) -> (u32, usize, bool) {
    let mut words = vec![number as u32, description().architecture, 0, 0];
    words.extend(arguments.iter().flat_map(|&argument| [argument as u32, (argument >> 32) as u32]));
    let (mut at, mut held, mut steps, mut read_argument) = (0, 0, 0, false);
    loop {
        let Instruction { code, if_true, if_false, operand } = program[at];
        (at, steps) = (at + 1, steps + 1);
        let skip = |taken| usize::from(if taken { if_true } else { if_false });
        match code {
            0x06 => return (operand, steps, read_argument),
            0x20 => (held, read_argument) = (words[operand as usize / 4], read_argument || operand > 4),
            0x54 => held &= operand,
            0x05 => at += operand as usize,
            0x15 => at += skip(held == operand),
            0x35 => at += skip(held >= operand),
            0x45 => at += skip(held & operand != 0),
            _ => panic!("unknown instruction {code:#x}"),
        }
    }
}

proptest! {
    #![proptest_config(Config {
        cases: if std::env::var_os("VAREK_TEST_FULL").is_some() { 2000 } else { 64 },
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn opens_are_routed_as_the_placement_says(
        opens in prop::collection::vec(any::<[u32; 3]>(), 0..6),
        classes: [bool; 8],
        words: [(u32, bool); 32],
    ) {
        let opens = opens.into_iter().map(|[one, other, value]| (one & other & 0xe43, value));
        let placement = placement(opens.map(|(mask, value)| FlagMatch { mask, value: value & mask }).collect(), classes);
        let program = checked(&placement).unwrap();
        for (word, known) in words {
            let word = if known { word & flags::KNOWN } else { word };
            let placed = placement.opens.iter().any(|class| word & class.mask == class.value);
            let routed = word & flags::PATH == 0 && (placed || !flags::decidable(word));
            let native = (description().native_open_flags)(word).into();
            let (answer, ..) = evaluate(program.instructions(), libc::SYS_openat, [0, 0, native, 0, 0, 0]);
            prop_assert_eq!(answer, if routed { NOTIFY } else { ALLOW });
        }
    }
}

#[test]
fn each_class_routes_its_own_calls_only() {
    use libc::*;
    let samples = [
        SYS_fchmodat2,
        SYS_statx,
        SYS_faccessat2,
        SYS_execveat,
        SYS_mprotect,
        SYS_connect,
        SYS_listen,
        SYS_sendto,
    ];
    for routed in 0..samples.len() {
        let program = checked(&placement(Vec::new(), std::array::from_fn(|class| class == routed))).unwrap();
        let answer =
            |number| evaluate(program.instructions(), number, [0, 0, PROT_EXEC as u64, 0, 1 << 32, 0]).0;
        assert_eq!(
            samples.map(answer),
            std::array::from_fn(|class| if class == routed { NOTIFY } else { ALLOW })
        );
        assert_eq!([SYS_chdir, SYS_ptrace].map(answer), [ALLOW, NOTIFY]);
    }
}

#[test]
fn plain_calls_can_be_cached_and_opens_are_shortest() {
    let program = checked(&Placement::default()).unwrap();
    let run = |number| evaluate(program.instructions(), number, [0; 6]);
    for call in calls().iter().filter(|call| call.cases.is_empty() && !call.name.starts_with("open")) {
        assert!(!run(call.number.into()).2, "{} reads an argument", call.name);
    }
    assert_eq!(run(libc::SYS_openat), (ALLOW, 10, true));
}

#[test]
fn the_largest_placement_fits_and_a_larger_is_refused() {
    let with = |count| {
        placement((0..count).map(|n| FlagMatch { mask: 0xf_ffc0, value: n << 6 }).collect(), [true; 8])
    };
    assert!(checked(&with(MAX_OPEN_CLASSES as u32)).unwrap().instructions().len() <= 4096);
    assert!(checked(&with(MAX_OPEN_CLASSES as u32 + 1)).is_err());
}

#[test]
fn a_program_for_another_placement_is_rejected() {
    let program = compile(&description(), &Placement::default());
    assert!(check(program.clone(), &description(), &Placement::default()).is_ok());
    assert!(check(program, &description(), &Placement { lookups: true, ..Placement::default() }).is_err());
}

#[test]
fn every_corrupted_branch_and_answer_is_rejected() {
    let placement = placement(vec![FlagMatch { mask: flags::CREAT, value: flags::CREAT }], [true; 8]);
    let program = compile(&description(), &placement);
    for (at, &good) in program.iter().enumerate() {
        let corruptions = match good.code {
            0x15 | 0x35 | 0x45 => vec![
                Instruction { if_true: good.if_false, ..good },
                Instruction { if_false: good.if_true, ..good },
                Instruction { operand: good.operand ^ 1, ..good },
            ],
            0x05 => vec![Instruction { operand: u32::MAX, ..good }],
            _ => vec![Instruction { operand: good.operand ^ 4, ..good }],
        };
        for bad in corruptions {
            let mut corrupted = program.clone();
            corrupted[at] = bad;
            if check(corrupted.clone(), &description(), &placement).is_ok() {
                // Some changes alter nothing, such as to a load that every jump skips.
                for (number, argument) in
                    (0..512).flat_map(|number| [0, 1, 2, 4, !0].map(|argument| (number, argument)))
                {
                    let answer = |program| evaluate(program, number, [argument; 6]).0;
                    assert_eq!(answer(&corrupted), answer(&program), "instruction {at}: {bad:?}");
                }
                assert!(good.code == 0x20 || bad.operand != good.operand, "a redirected jump passed at {at}");
            }
        }
    }
}
