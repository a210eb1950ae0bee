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
    for seed in seeds(if in_vm() { 1 } else { 8 }) {
        let calls = random_calls(&mut Rng::with_seed(seed));
        let unconfined = play(Backend::Notify, &calls, Site::unconfined);
        assert!(
            unconfined.answers.iter().filter(|answer| answer.starts_with("ok")).count() > calls.len() / 10
        );
        for backend in Backend::under_test() {
            let confined = play(backend, &calls, |site| site.agent("allow path /"));
            compare(&calls, &confined, &unconfined, &format!("seed {seed}: {backend}, then unconfined"));
        }
    }
}

#[test]
fn under_random_policies_backends_agree_and_refused_calls_change_nothing() {
    let mut any_refused = false;
    for seed in seeds(if in_vm() { 3 } else { 16 }) {
        let mut random = Rng::with_seed(seed);
        let (rules, calls) = (random_rules(&mut random), random_calls(&mut random));
        let backends = Backend::under_test();
        let outcomes: Vec<_> =
            backends.iter().map(|&backend| play(backend, &calls, |site| site.agent(&rules))).collect();
        for other in &outcomes[1..] {
            compare(&calls, &outcomes[0], other, &format!("seed {seed}: {backends:?} under\n{rules}"));
        }

        let Outcome { answers, tree, refused } = outcomes.into_iter().next().unwrap();
        let let_through = |(_, answer): &(String, String)| answer != "EACCES" && answer != "EXDEV";
        let (kept, answers): (Vec<_>, Vec<_>) =
            calls.iter().cloned().zip(answers).filter(let_through).unzip();
        any_refused |= refused;
        let replayed = play(Backend::Notify, &kept, Site::unconfined);
        let what = format!("seed {seed}: {}, then unconfined, under\n{rules}", backends[0]);
        compare(&kept, &Outcome { answers, tree, refused }, &replayed, &what);
    }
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

#[track_caller]
fn compare(calls: &[String], one: &Outcome, other: &Outcome, what: &str) {
    let pairs = calls.iter().zip(one.answers.iter().zip(&other.answers)).enumerate();
    let differences: Vec<_> = pairs.filter(|(_, (_, (one, other)))| one != other).take(8).collect();
    if let Some(&(first, _)) = differences.first() {
        let earlier = calls.iter().zip(&one.answers).take(first).filter(|(_, answer)| *answer == "ok");
        let earlier: Vec<_> = earlier.map(|(call, _)| call.as_str()).collect();
        panic!("{what}\nanswers differ: {differences:?}\nafter: {}", earlier.join("; "));
    }
    assert_eq!(one.tree, other.tree, "{what}");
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
