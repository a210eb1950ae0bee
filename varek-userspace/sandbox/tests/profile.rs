//! The containers' profile and the checker of foreign programs, against each other and against the table.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use varek_sandbox::filter::{Class, Profile, Syscalls, Treatment, calls, check_compiled, description};

const ALLOW: &str = "SCMP_ACT_ALLOW";

fn rules() -> Vec<Syscalls> {
    Profile::new("/listener".into()).syscalls
}

/// Tests each rule in turn, as plainly as a runtime could.
fn compile(rules: &[Syscalls]) -> Vec<u64> {
    let word =
        |code: u64, if_false: usize, operand: u32| code | (if_false as u64) << 24 | u64::from(operand) << 32;
    let mut program = Vec::new();
    for (rule, name) in rules.iter().flat_map(|rule| rule.names.iter().map(move |name| (rule, name))) {
        let number = calls().iter().find(|call| call.name == *name).unwrap().number;
        let mut tests = vec![(4, u32::MAX, description().architecture), (0, u32::MAX, number)];
        for (argument, half) in rule.args.iter().flat_map(|argument| [(argument, 0), (argument, 1)]) {
            let [mask, value] = [argument.value, argument.value_two].map(|wide| (wide >> (32 * half)) as u32);
            tests.push((16 + 8 * argument.index + 4 * half, mask, value));
        }
        for (left, &(offset, mask, value)) in (0..tests.len()).rev().zip(&tests) {
            program.extend([word(0x20, 0, offset), word(0x54, 0, mask), word(0x15, 3 * left + 1, value)]);
        }
        let answer = match rule.action {
            ALLOW => libc::SECCOMP_RET_ALLOW,
            "SCMP_ACT_NOTIFY" => libc::SECCOMP_RET_USER_NOTIF,
            _ => libc::SECCOMP_RET_ERRNO | 1,
        };
        program.push(word(0x06, 0, answer));
    }
    program.push(word(0x06, 0, libc::SECCOMP_RET_TRACE));
    program
}

fn is_accepted(rules: &[Syscalls]) -> bool {
    check_compiled(&compile(rules), 1, 1).is_ok()
}

#[test]
fn each_rule_of_the_profile_is_accepted_and_no_more_lenient_one() {
    let rules = rules();
    for rule in &rules {
        assert!(is_accepted(std::slice::from_ref(rule)), "{rule:?}");
        assert_eq!(
            is_accepted(&[Syscalls { action: ALLOW, ..rule.clone() }]),
            rule.action == ALLOW,
            "{rule:?}"
        );
    }
    for name in ["ioctl", "socket", "setsockopt", "clone", "openat", "sendto", "clone3", "connect"] {
        assert!(!is_accepted(&[Syscalls { names: vec![name], action: ALLOW, args: Vec::new() }]), "{name}");
    }
    // One request among four thousand million.
    let mut typing =
        rules.iter().find(|rule| rule.names == ["ioctl"] && rule.action == ALLOW).unwrap().clone();
    (typing.args[0].value, typing.args[0].value_two) = (u32::MAX.into(), 0x5412);
    assert!(!is_accepted(&[typing]));
    assert!(check_compiled(&[], 1, 1).is_err(), "no filter at all");
}

#[test]
fn the_fingerprint_tells_users_groups_and_programs_apart() {
    let [one, other] = [1, 2].map(|count| compile(&rules()[..count]));
    let all = [(&one, 1, 1), (&one, 2, 1), (&one, 1, 2), (&other, 1, 1)];
    let sums = all.map(|(program, uid, gid)| check_compiled(program, uid, gid).unwrap().0);
    assert_eq!(std::collections::HashSet::from(sums).len(), all.len());
}

proptest! {
    #![proptest_config(Config { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// The checker lets a program refuse too much, so only this shows that the profile does not.
    #[test]
    fn exactly_one_rule_takes_each_call_that_the_table_lets_on(
        samples in prop::collection::vec(prop::array::uniform6(prop_oneof![0..18u64, 0x5400..0x5430u64, any::<u64>()]), 40),
    ) {
        let rules = rules();
        for (call, arguments) in calls().iter().flat_map(|call| samples.iter().map(move |sample| (call, sample))) {
            let is_open = matches!(call.class(), Some(Class::Open(_)));
            if (call.cases.is_empty() && !is_open && *arguments != samples[0]) || matches!(call.treatment(*arguments), Treatment::Refuse(_)) {
                continue;
            }
            let holds = |rule: &&Syscalls| {
                rule.names.contains(&call.name)
                    && rule.args.iter().all(|it| arguments[it.index as usize] & it.value == it.value_two)
            };
            let actions: Vec<_> = rules.iter().filter(holds).map(|rule| rule.action).collect();
            prop_assert!(matches!(actions[..], [ALLOW | "SCMP_ACT_NOTIFY"]), "{} {arguments:?}: {actions:?}", call.name);
        }
    }
}
