//! Runs beside each other: users without root, the host's ceiling, greedy neighbours, and sudden deaths.

use std::fs;
use std::os::unix::fs::chown;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use varek_tests::{Backend, Daemon, Finished, Site, count, on_each_backend, wait_until};
use varek_vm_tests::{cgroup_of, entries, needs_vm, pins_of, stop_daemon};

const RULES: &str = "deny path $WORK/closed/";
const TWINS: &str = "write open x\nwrite closed/leak x -> EACCES";

fn limit_hit(run: &Finished) -> String {
    run.stream().event("limit_hit").text("limit").into()
}

/// A site of another user's, whose state folder shares only the daemon's with `home`.
fn site_of(uid: u32, home: &Site) -> (Site, [String; 4]) {
    let site = Site::with_own_state(Backend::Bpf);
    site.make("closed/ $STATE/");
    std::os::unix::fs::symlink(home.path("$STATE/run"), site.path("$STATE/run")).unwrap();
    for folder in ["", "closed", "../logs", "../home", "$STATE"] {
        chown(site.path(folder), Some(uid), Some(uid)).unwrap();
    }
    (site, ["setpriv".into(), format!("--reuid={uid}"), format!("--regid={uid}"), "--clear-groups".into()])
}

#[test]
fn users_without_root_get_the_hooks_and_cannot_touch_each_others_runs() {
    needs_vm!();
    let home = Site::with_own_state(Backend::Bpf);
    let daemon = Daemon::start(&home);
    let ((one, as_one), (other, as_other)) = (site_of(2001, &home), site_of(2002, &home));
    let (as_one, as_other) = (as_one.each_ref().map(String::as_str), as_other.each_ref().map(String::as_str));
    let run = one.run(&format!("{RULES}\nlimit pids 30\ndeny exec /usr/bin/true argv no")).under(&as_one);
    let mut agent = run.agent();
    agent.expect(&format!("{TWINS}\nrun /usr/bin/true yes\nrun /usr/bin/true no -> EACCES"));
    assert_eq!(fs::read_to_string(cgroup_of(&agent).join("pids.max")).unwrap(), "30\n");

    // The same policy file and stream give the same table, which the kernel holds once.
    let tables = daemon.samples()["varek_tables_loaded"];
    let mut twin = one.run("").under(&as_one);
    (twin.policy, twin.log) = (run.policy.clone(), run.log.clone());
    let aside = run.log.with_extension("aside");
    fs::rename(&run.log, &aside).unwrap();
    let mut second = twin.agent();
    second.expect(TWINS);
    second.finish();
    fs::rename(aside, &run.log).unwrap();
    assert_eq!(daemon.samples()["varek_tables_loaded"], tables);

    let id = fs::read_dir(one.path("$STATE/live"))
        .unwrap()
        .map(|it| it.unwrap().file_name().into_string().unwrap());
    for id in id.collect::<Vec<_>>() {
        let attempt = other.command(&[&as_other[..], &["$VAREK", "revoke", &id, "--kill"]].concat());
        Finished::of(&other, attempt, None).exited(2).said("no live run");
    }
    agent.expect(TWINS);
    home.varek(&["revoke", "--all"]).exited(0);
    agent.expect("write open x -> EACCES");
    assert_eq!(agent.finish().stream().find("file.open", "/open").text("via"), "kernel");
}

#[test]
fn the_hosts_ceiling_binds_every_run_and_a_broken_one_refuses_them() {
    needs_vm!();
    on_each_backend(|site| {
        site.make("capped=secret free=text");
        let run = || site.run("allow path /").under(&varek_vm_tests::WITH_OWN_ETC);
        site.write(
            "$SITE/etc/varek/ceiling.policy",
            site.expand("deny path exact $WORK/capped\nuse everything\n"),
        );
        run().agent().expect("read free -> ok text\nread capped -> EACCES");
        run().options(&["--dry-run"]).agent().expect("read free -> ok text\nread capped -> EACCES");

        site.write("$SITE/etc/varek/ceiling.policy", "use everything\ndeny paht /srv/\n");
        run().shell("touch ran").exited(125).said("ceiling.policy:2");
        assert!(!site.has("ran"));
    });
}

#[test]
fn stated_limits_hold_and_are_explained() {
    needs_vm!();
    on_each_backend(|site| {
        let eat = |size| format!("exec dd if=/dev/zero of=/dev/null bs={size} count=1");
        let run = || site.run("limit memory 24M\nlimit pids 4\nallow path exact /dev/zero");
        run().shell(&eat("4M")).exited(0);
        assert_eq!(limit_hit(&run().shell(&eat("64M")).exited(137).said("`limit memory`")), "memory");
        run().shell("sleep 1 & sleep 1 & wait").exited(0);
        let crowded = run().shell("for n in 1 2 3 4 5; do sleep 60 & done").exited(2).said("`limit pids`");
        assert_eq!(limit_hit(&crowded), "pids");
        let slowed = site.run("limit cpu 0.1").shell("timeout 1 sh -c 'while :; do :; done'").exited(124);
        assert_eq!(limit_hit(&slowed.said("`limit cpu`")), "cpu");
    });
}

#[test]
fn a_run_gets_no_more_than_the_cgroup_that_it_was_started_from() {
    needs_vm!();
    let (site, service) = (Site::new(Backend::Bpf), std::path::Path::new("/sys/fs/cgroup/service"));
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+pids").unwrap();
    fs::create_dir_all(service).and_then(|()| fs::write(service.join("pids.max"), "300")).unwrap();
    let join = "echo 0 >/sys/fs/cgroup/service/cgroup.procs && exec \"$0\" \"$@\"";
    // With the daemon already up, it does not start in that cgroup too.
    let first = site.agent("");
    for (stated, in_force) in [(5000, "300\n"), (40, "40\n")] {
        let agent = site.run(&format!("limit pids {stated}")).under(&["sh", "-c", join]).agent();
        assert_eq!(fs::read_to_string(cgroup_of(&agent).join("pids.max")).unwrap(), in_force);
    }
    first.finish();
}

#[test]
fn a_greedy_run_leaves_a_quiet_neighbour_right_and_whole() {
    needs_vm!();
    let (greedy, quiet) = (Site::new(Backend::Bpf), Site::new(Backend::Bpf));
    greedy.make("0=x");
    quiet.make("closed/ file=text");
    let (mut neighbour, mut rounds) = (quiet.agent(RULES), 0);
    let mut check = || {
        neighbour.expect(&format!("{TWINS}\nread file -> ok text"));
        rounds += 1;
    };
    let flood = format!("$PROBE burst 4 {} 1", count(5_000, 200_000));
    // Filling three quarters of the machine's memory, or its process table, is slow under emulation.
    let excesses = ["f() { f | f & }; f; sleep 600", "exec tail /dev/zero"];
    for (number, script) in [&*flood].into_iter().chain(excesses).take(count(1, 3)).enumerate() {
        let run = greedy.run("allow path exact /dev/zero");
        let mut command = run.command(&["/bin/sh", "-c", script]);
        let mut warden =
            command.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null()).spawn().unwrap();
        let met_a_limit = || fs::read_to_string(&run.log).is_ok_and(|log| log.contains("limit_hit"));
        wait_until("the greedy run has ended, or met a limit", || {
            check();
            warden.try_wait().unwrap().is_some() || (number > 0 && met_a_limit())
        });
        assert_eq!(met_a_limit(), number > 0, "{script}");
        check();
        let _ = warden.kill().and_then(|()| warden.wait());
    }
    let ended = neighbour.finish();
    let stream = ended.stream();
    assert_eq!(
        (stream.calls("file.open", "/file"), stream.calls("file.mknod", "closed/leak")),
        (rounds, rounds)
    );
    quiet.varek(&["audit", ended.log()]).exited(0);
}

#[test]
fn sudden_deaths_let_nothing_through_and_leak_nothing() {
    needs_vm!();
    let site = Site::with_own_state(Backend::Bpf);
    site.make("closed/");
    let mut daemon = Daemon::start(&site);
    let first = site.agent(RULES);
    let (cgroups, pins) = (cgroup_of(&first).parent().unwrap().to_owned(), pins_of(&first));
    first.finish();
    let filled = |name: &str| {
        let note = aya::maps::MapData::from_pin(pins.join(format!("maps/{name}_FILLED"))).unwrap();
        let note = aya::maps::Array::<_, u8>::try_from(aya::maps::Map::Array(note)).unwrap();
        note.iter().filter(|filled| *filled.as_ref().unwrap() == 1).count()
    };
    let mounts = || fs::read_to_string("/proc/self/mountinfo").unwrap().contains(site.root.to_str().unwrap());

    let mut random = fastrand::Rng::with_seed(6);
    let mut processes = Vec::new();
    for _ in 0..count(6, 200) {
        let mut agent = site.agent(RULES);
        let inside = fs::read_to_string(cgroup_of(&agent).join("cgroup.procs")).unwrap();
        let inside = Pid::from_raw(inside.trim().parse().unwrap());
        processes.extend([inside, agent.pid()]);
        agent.tell("repeat 1 1000000000 write looping x ; write closed/leak x");
        std::thread::sleep(std::time::Duration::from_millis(random.u64(..100)));
        let kills_daemon = random.u8(..3) == 0;
        if kills_daemon {
            kill(daemon.pid(), Signal::SIGKILL).unwrap();
        }
        kill(if random.bool() { inside } else { agent.pid() }, Signal::SIGKILL).unwrap();
        assert_eq!(agent.next_answer(), None);
        drop(agent);
        if kills_daemon {
            // The next run starts a daemon if a warden that outlived the last one has not. Ours serves metrics.
            site.agent(RULES).finish();
            stop_daemon(&site, Signal::SIGKILL);
            daemon = Daemon::start(&site);
        }
    }
    assert!(!site.has("closed/leak") && site.has("looping"));
    wait_until("every run is cleared away", || {
        let idle_tables = daemon.samples()["varek_tables_loaded"] as usize;
        // Four rings are kept ready for the next runs.
        entries(&cgroups, "run-").is_empty()
            && (filled("RINGS"), filled("ESTATES"), filled("TABLES")) == (4, 4, idle_tables)
    });
    let is_alive =
        |pid: &&Pid| fs::read_link(format!("/proc/{pid}/cwd")).is_ok_and(|cwd| cwd.starts_with(&site.root));
    assert_eq!(processes.iter().find(is_alive), None);
    assert!(!mounts());
    drop(daemon);
    assert!(!pins.exists() && !cgroups.exists());
}
