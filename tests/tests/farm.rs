//! Many runs on one host.

use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use varek_tests::{Backend, Daemon, Site, count, in_vm, proc_field, skip};

const RULES: &str = "deny path $WORK/closed/";

#[test]
fn many_runs_at_once_keep_to_their_own_workspaces_and_all_audit() {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    let backend = Backend::under_test()[0];
    let size = if in_vm() { count(8, 200) } else { count(40, 1000) };
    let sites: Vec<_> = (0..size).map(|_| Site::new(backend)).collect();
    sites.iter().for_each(|site| site.make("closed/"));

    let began = Instant::now();
    let mut agents: Vec<_> = sites.iter().map(|site| site.agent(RULES)).collect();
    let starts_a_second = size as f64 / began.elapsed().as_secs_f64();
    for (number, agent) in agents.iter_mut().enumerate() {
        agent.expect(&format!("write mine {number}\nwrite closed/leak x -> EACCES"));
    }
    for (number, agent) in agents.iter_mut().enumerate() {
        let other = sites[(number + 1) % size].path("mine");
        agent.expect(&format!("read mine -> ok {number}\nread {} -> EACCES", other.display()));
    }
    let own_kib: u64 = agents.iter().map(|agent| own_memory_kib(agent.pid())).sum();
    println!(
        "{size} runs on {backend}: {} KiB each, {starts_a_second:.0} starts a second",
        own_kib / size as u64
    );

    for (site, agent) in sites.iter().zip(agents) {
        let ended = agent.finish();
        assert_eq!(ended.stream().refusals().len(), 2);
        site.varek(&["audit", ended.log()]).exited(0);
    }
}

/// The proportional set size of a warden and its init.
fn own_memory_kib(warden: nix::unistd::Pid) -> u64 {
    let children = std::fs::read_to_string(format!("/proc/{warden}/task/{warden}/children")).unwrap();
    let init = children.split_whitespace().map(|pid| nix::unistd::Pid::from_raw(pid.parse().unwrap()));
    // Init is not dumpable, so only root can measure it.
    init.filter(|_| varek_tests::is_root())
        .chain([warden])
        .map(|pid| proc_field(pid, "smaps_rollup", "Pss"))
        .sum()
}

/// One long run that never rests, while short ones come and go. `cargo xtask soak` sets the time.
#[test]
fn soak() {
    let Some(seconds) = std::env::var("VAREK_TEST_SOAK").ok().map(|seconds| seconds.parse().unwrap()) else {
        return skip("run `cargo xtask soak`");
    };
    let site = Site::with_own_state(Backend::under_test()[0]);
    let daemon = Daemon::start(&site);
    site.make("closed/ file=text");
    let mut agent = site.agent(RULES);
    let (began, mut samples) = (Instant::now(), Vec::new());
    for round in 0.. {
        if began.elapsed() > Duration::from_secs(seconds) {
            break;
        }
        let folder = format!("d{round}");
        agent.expect(&format!(
            "mkdir {folder}\nwrite {folder}/a x\nrename {folder} gone\nunlink gone/a\nrmdir gone"
        ));
        agent.tally("repeat 2 100 read file ; write closed/leak x ; stat file");
        agent.expect("run /usr/bin/true");
        let short = site
            .run(&format!("deny path $WORK/{}", round % 20))
            .output(&["$PROBE", "read", "file"])
            .exited(0);
        std::fs::remove_file(short.log()).unwrap();
        let descriptors = |pid| std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as u64;
        let held = |pid| [proc_field(pid, "status", "RssAnon"), descriptors(pid)];
        samples.push([held(daemon.pid()), held(agent.pid())].concat());
    }
    let names = ["daemon's KiB", "daemon's descriptors", "warden's KiB", "warden's descriptors"];
    let quarters: Vec<_> = samples.chunks(samples.len().div_ceil(4)).collect();
    for (index, name) in names.into_iter().enumerate() {
        let median = |quarter: &&[Vec<u64>]| {
            let mut values: Vec<u64> = quarter.iter().map(|sample| sample[index]).collect();
            values.sort_unstable();
            values[values.len() / 2]
        };
        let medians: Vec<_> = quarters.iter().map(median).collect();
        println!("{name}, in each quarter of {} rounds on {}: {medians:?}", samples.len(), site.backend);
        // The first quarter fills the caches.
        assert!(medians[3] <= medians[1] + medians[1] / 10 + 2, "{name} grows");
    }
    site.varek(&["audit", agent.finish().log()]).exited(0);
}
