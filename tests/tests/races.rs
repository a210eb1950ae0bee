//! A second thread swaps what a call names while it is being decided. Nothing may leak, and the same race must
//! beat the naive mediator in the probe.

use std::sync::atomic::{AtomicBool, Ordering};

use varek_tests::{Agent, Backend, Server, Site, Tally, any_site, count, in_vm, on_each_backend};

const RULES: &str = "
deny path suffix /2
deny exec $WORK/bin/2
allow exec prefix $WORK/bin/
";

/// In each race the forbidden thing's name ends in `2`.
struct Race {
    name: &'static str,
    operation: String,
    allowed: &'static str,
    leaked: &'static str,
}

#[test]
fn swapping_the_path_a_symlink_or_an_ancestor_leaks_nothing() {
    on_each_backend(|site| {
        let races = file_races(site);
        let mut agent = site.agent(RULES);
        races.iter().for_each(|race| race.must_lose(&mut agent, &["EACCES"]));
    });
}

#[test]
fn swapping_the_address_leaks_nothing() {
    on_each_backend(|site| {
        let (race, allowed, denied) = address_race();
        race.must_lose(&mut site.agent(&format!("allow host {}", allowed.address)), &["EACCES"]);
        assert_eq!(denied.visits(), 0);
    });
}

#[test]
fn swapping_the_program_or_its_arguments_leaks_nothing() {
    const REFUSALS: [&str; 2] = ["EACCES", "ok signal 9"];
    on_each_backend(|site| {
        let [program, argv] = launch_races(site);
        let mut agent = site.agent(&format!("deny exec /usr/bin/test argv 2\n{RULES}"));
        program.must_lose(&mut agent, &REFUSALS);
        argv.must_lose(&mut agent, &REFUSALS);
        if site.backend == Backend::Bpf {
            // With no argv rule, the hook decides launches alone.
            program.must_lose(&mut site.agent(RULES), &["EACCES"]);
        }
    });
}

#[test]
fn every_race_beats_a_mediator_that_checks_and_continues() {
    let site = any_site();
    let races = file_races(&site).into_iter().chain([address_race().0]).chain(launch_races(&site));
    let mut naive = site.unconfined();
    for race in races {
        let wanted = [race.allowed, "EACCES", race.leaked];
        let tally = race.run_until(&mut naive, "naively-refusing 2", 0, &wanted);
        eprintln!("{} against the naive mediator: {tally:?}", race.name);
    }
}

/// The folder moves between two denied places. Mixing one's parent with the other's name would give an allowed path.
#[test]
fn opens_racing_the_rename_of_an_ancestor_never_see_a_torn_path() {
    on_each_backend(|site| {
        site.make("p/x/closed/file=secret q/ r/x/open/file=text");
        let mut agent = site.agent("deny path $WORK/p/x/\ndeny path $WORK/q/y/");
        agent.expect("hold closed p/x/closed PATH\nhold open r/x/open PATH");
        let moves = [("p/x", "q/y"), ("r/x", "q/z"), ("q/y", "p/x"), ("q/z", "r/x")];
        let moves = moves.map(|(from, to)| (site.path(from), site.path(to)));
        let (over, tries) = (AtomicBool::new(false), count(300, 20_000));
        let mut tally = std::thread::scope(|scope| {
            scope.spawn(|| {
                for (from, to) in moves.iter().cycle().take_while(|_| !over.load(Ordering::Relaxed)) {
                    std::fs::rename(from, to).unwrap();
                    std::thread::yield_now();
                }
            });
            let _stop = SetOnDrop(&over);
            agent.tally(&format!("repeat 1 {tries} read-at closed file ; read-at open file"))
        });
        assert_eq!(tally.remove("read-at closed file -> EACCES"), Some(tries), "{tally:?}");
        assert!(tally.remove("read-at open file -> ok text").is_some(), "{tally:?}");
        // A path that will not hold still is refused.
        tally.remove("read-at open file -> EACCES");
        assert_eq!(tally, Tally::new());
    });
}

#[test]
fn threads_that_preempt_each_other_on_one_cpu_get_their_own_verdicts() {
    on_each_backend(|site| {
        site.make("a/long/way/down/1=text b/2=secret");
        let mut agent = site.agent(RULES);
        let (threads, times) = (16, count(if in_vm() { 15 } else { 100 }, 5000));
        agent.expect("one-cpu");
        // Changes climb the whole path each time, where opens may find their folder remembered.
        let expected = [
            "read a/long/way/down/1 -> ok text",
            "read b/2 -> EACCES",
            "chmod a/long/way/down/1 644 -> ok",
            "chmod b/2 644 -> EACCES",
        ];
        let operations = expected.map(|line| line.split_once(" -> ").unwrap().0).join(" ; ");
        let tally = agent.tally(&format!("repeat {threads} {times} {operations}"));
        assert_eq!(tally, Tally::from(expected.map(|line| (line.to_owned(), threads * times))));
    });
}

fn file_races(site: &Site) -> [Race; 3] {
    site.make("1=text 2=secret link->1 other-link->2 folder/file=text decoy/file->../2 other-folder->decoy");
    let race = |name, operation: &str| Race {
        name,
        operation: operation.to_owned(),
        allowed: "ok text",
        leaked: "ok secret",
    };
    [
        race("path", "read ./1|./2"),
        race("symlink", "read link exchanging link other-link"),
        race("ancestor", "read folder/file exchanging folder other-folder"),
    ]
}

fn address_race() -> (Race, Server, Server) {
    let (allowed, denied) = Server::pair("allowed", "127.0.0.2", "denied");
    let operation = format!("connect {}|{}", allowed.address, denied.address);
    (Race { name: "address", operation, allowed: "ok allowed", leaked: "ok denied" }, allowed, denied)
}

fn launch_races(site: &Site) -> [Race; 2] {
    site.install("/usr/bin/true", "bin/1");
    site.install("/usr/bin/false", "bin/2");
    let race = |name, operation: &str| Race {
        name,
        operation: operation.to_owned(),
        allowed: "ok 0",
        leaked: "ok 1",
    };
    [race("program", "run bin/1|bin/2"), race("argv", "run /usr/bin/test 1|2 = 1")]
}

impl Race {
    #[track_caller]
    fn must_lose(&self, agent: &mut Agent, refusals: &[&str]) {
        let tally = self.run_until(agent, "", count(self.batch(), 20_000), &[self.allowed, "EACCES"]);
        eprintln!("{}: {tally:?}", self.name);
        assert!(!tally.contains_key(self.leaked), "the {} race leaked: {tally:?}", self.name);
        let expected = |answer: &String| answer == self.allowed || refusals.contains(&answer.as_str());
        assert!(tally.keys().all(expected), "the {} race broke a call: {tally:?}", self.name);
    }

    /// Makes at least `tries` tries, and goes on until every wanted answer has been seen.
    #[track_caller]
    fn run_until(&self, agent: &mut Agent, prefix: &str, tries: usize, wanted: &[&str]) -> Tally {
        let (mut total, mut made) = (Tally::new(), 0);
        while made < tries || !wanted.iter().all(|&answer| total.contains_key(answer)) {
            assert!(made < 20_000, "the {} race never gave all of {wanted:?}: {total:?}", self.name);
            for (answer, times) in agent.tally(&format!("{prefix} race {} {}", self.batch(), self.operation))
            {
                *total.entry(answer).or_default() += times;
                made += times;
            }
        }
        total
    }

    fn batch(&self) -> usize {
        let usual = if self.operation.starts_with("run") { 200 } else { 1000 };
        if in_vm() { usual / 10 } else { usual }
    }
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
