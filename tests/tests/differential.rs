//! Seeded random file calls under random policies. `VAREK_TEST_SEED` repeats one seed.
//!
//! Every backend must give the same answers and leave the same tree. And the calls that a run let through, replayed
//! with no sandbox, must do so too: under a policy that allows all, that is every call.

use fastrand::Rng;
use varek_tests::{Agent, Backend, Site, Tree, count, in_vm};

const NAMES: [&str; 4] = ["a", "b", "c", ".k"];
const FIRST_TREE: &str = "t/a/a/a=1 t/a/b=2 t/a/.k=3 t/a/c->../b t/b/a=4 t/b/b/ t/b/.k/a=5 t/c=6";

struct Outcome {
    answers: Vec<String>,
    tree: Tree,
    /// Whether the policy, and not just a file's mode, refused a call.
    refused: bool,
}

#[test]
fn under_a_policy_that_allows_all_a_run_is_as_if_unconfined() {
    let mut faults = Vec::new();
    for seed in seeds(if in_vm() { 2 } else { 8 }) {
        let calls = random_calls(&mut Rng::with_seed(seed));
        let unconfined = play(Backend::Notify, &calls, Site::unconfined);
        let successes = unconfined.answers.iter().filter(|answer| answer.starts_with("ok"));
        assert!(successes.count() > calls.len() / 10);
        for backend in Backend::under_test() {
            let confined = play(backend, &calls, |site| site.agent("allow path /"));
            let fault = difference(&calls, &confined, &unconfined);
            faults.extend(fault.map(|fault| format!("seed {seed}, {backend} then unconfined: {fault}")));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
}

#[test]
fn under_random_policies_backends_agree_and_refused_calls_change_nothing() {
    let (backends, mut faults, mut any_refused) = (Backend::under_test(), Vec::new(), false);
    for seed in seeds(if in_vm() { 6 } else { 16 }) {
        let mut random = Rng::with_seed(seed);
        let (rules, calls) = (random_rules(&mut random), random_calls(&mut random));
        let mut note = |sides: String, fault: Option<String>| {
            faults.extend(fault.map(|fault| format!("seed {seed}, {sides}: {fault}\n{rules}")));
        };
        let mut outcomes = backends.iter().map(|&backend| play(backend, &calls, |site| site.agent(&rules)));
        let first = outcomes.next().unwrap();
        outcomes.for_each(|other| note(format!("{backends:?}"), difference(&calls, &first, &other)));

        any_refused |= first.refused;
        let let_through = |(_, answer): &(String, String)| answer != "EACCES" && answer != "EXDEV";
        let (kept, answers): (Vec<_>, Vec<_>) =
            calls.into_iter().zip(first.answers).filter(let_through).unzip();
        let replayed = play(Backend::Notify, &kept, Site::unconfined);
        let fault = difference(&kept, &Outcome { answers, ..first }, &replayed);
        note(format!("{} then unconfined", backends[0]), fault);
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(any_refused, "no policy refused anything");
}

fn seeds(usual: usize) -> Vec<u64> {
    match std::env::var("VAREK_TEST_SEED") {
        Ok(seed) => vec![seed.parse().expect("VAREK_TEST_SEED is a number")],
        Err(_) => (0..count(usual, 60) as u64).collect(),
    }
}

fn play(backend: Backend, calls: &[String], start: impl Fn(&Site) -> Agent) -> Outcome {
    let site = Site::new(backend);
    site.make(FIRST_TREE);
    let mut agent = start(&site);
    agent.expect("cd t\numask 022");
    let answers = agent.ask_all(calls.iter().map(String::as_str));
    let run = agent.finish();
    let refused =
        run.log.is_some() && run.stream().refusals().iter().any(|it| it.object().contains("/work/t/"));
    Outcome { answers, tree: site.tree("", false), refused }
}

/// The first few calls with different answers, each with its number; or else the names whose entries differ.
fn difference(calls: &[String], one: &Outcome, other: &Outcome) -> Option<String> {
    let pairs = calls.iter().zip(one.answers.iter().zip(&other.answers)).enumerate();
    let answers: Vec<_> = pairs.filter(|(_, (_, (one, other)))| one != other).take(4).collect();
    if !answers.is_empty() {
        return Some(format!("answers differ: {answers:?}"));
    }
    let names = one.tree.keys().chain(other.tree.keys());
    let entries = names.map(|name| (name, one.tree.get(name), other.tree.get(name)));
    let entries: Vec<_> = entries.filter(|(_, one, other)| one != other).collect();
    (!entries.is_empty()).then(|| format!("trees differ: {entries:?}"))
}

fn random_rules(random: &mut Rng) -> String {
    let mut rules = pick(random, &["", "", "lookups strict\n", "lookups pass\n"]).to_owned();
    for _ in 0..random.usize(2..6) {
        let (one, two) = (pick(random, &NAMES), pick(random, &NAMES));
        let object = match random.u8(..6) {
            0 => format!("$WORK/t/{one}/"),
            1 => format!("$WORK/t/{one}/{two}"),
            2 => format!("exact $WORK/t/{one}"),
            3 => format!("glob $WORK/t/**/{one}"),
            4 => format!("glob $WORK/t/*/{one}/**"),
            _ => format!("glob $WORK/t/**/{one}/?"),
        };
        let clause =
            pick(random, &["", "", "", "write", "write", "readonly", "lookup", "access=rw", "+O_TRUNC"]);
        rules += &format!("{} path {object} {clause}\n", pick(random, &["deny", "deny", "deny", "allow"]));
    }
    rules
}

fn random_calls(random: &mut Rng) -> Vec<String> {
    (0..400).map(|turn| random_call(random, turn)).collect()
}

fn random_call(random: &mut Rng, turn: usize) -> String {
    const FLAGS: [&str; 8] = ["CREAT", "EXCL", "TRUNC", "APPEND", "NOFOLLOW", "DIRECTORY", "CLOEXEC", "PATH"];
    let (one, other) = (random_path(random), random_path(random));
    match random.u8(..20) {
        0..3 => format!("mkdir {one}"),
        3..5 => format!("write {one} {turn}"),
        5..8 => format!("{} {one} {other}", pick(random, &["rename", "rename", "rename-new", "exchange"])),
        8 => format!("{} {one} {other}", pick(random, &["link", "link-target"])),
        // A target always ends in a name, so no chain of links can climb out of the workspace.
        9 => format!(
            "symlink {}{} {one}",
            pick(random, &["", "", "../", "a/", "$WORK/t/"]),
            pick(random, &NAMES)
        ),
        10..12 => format!("{} {one}", pick(random, &["unlink", "rmdir"])),
        12..14 => {
            let mut flags = vec![pick(random, &["RDONLY", "WRONLY", "RDWR"])];
            flags.extend(FLAGS.iter().filter(|_| random.u8(..5) == 0));
            // Kernels before 6.4 create the file and then fail this pair.
            flags.retain(|&flag| flag != "DIRECTORY" || turn.is_multiple_of(2));
            flags.retain(|&flag| flag != "CREAT" || !turn.is_multiple_of(2));
            format!("open {one} {}", flags.join(","))
        }
        14 => format!("chmod {one} {}", pick(random, &["755", "755", "700", "555", "644"])),
        15 => match pick(random, &["truncate", "append", "setxattr"]) {
            "truncate" => format!("truncate {one} 1"),
            change => format!("{change} {one} {turn}"),
        },
        16 => format!("{} {one}", pick(random, &["utime", "chown", "removexattr", "getxattr", "listxattr"])),
        17 => format!("access {one} {}", pick(random, &["f", "r", "w", "x"])),
        _ => format!(
            "{} {one}",
            pick(random, &["read", "list", "stat", "lstat", "readlink", "statfs", "watch"])
        ),
    }
}

fn random_path(random: &mut Rng) -> String {
    let depth = pick(random, &[1, 1, 2, 2, 2, 3]);
    let path = (0..depth).map(|_| pick(random, &NAMES)).collect::<Vec<_>>().join("/");
    match random.u8(..20) {
        0 => path + "/",
        1 => path + "/.",
        2 => format!("{}/../{path}", pick(random, &NAMES)),
        3 => format!("$WORK/t//{path}"),
        _ => path,
    }
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}
