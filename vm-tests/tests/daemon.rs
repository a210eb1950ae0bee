//! Runs' cgroups, and what becomes of a run when its warden or the daemon dies.

use std::fs::{self, File};

use nix::sys::signal::Signal;
use varek_tests::{Backend, Daemon, Site, on_each_backend, wait_until};
use varek_vm_tests::{cgroup_of, entries, needs_vm, pins_of, stop_daemon};

const RULES: &str = "deny path $WORK/closed/";
const TWINS: &str = "write open x\nwrite closed/leak x -> EACCES";
const LOOP: &str = "repeat 1 1000000000 write looping x ; write closed/leak x";

#[test]
fn the_machine_preempts_the_kernel_and_has_bpf_as_an_lsm() {
    needs_vm!();
    // An image keeps its own kernel arguments, and with them the scheduling that its users get.
    if std::env::var("VAREK_TEST_VM").unwrap().starts_with("6.") {
        assert!(fs::read_to_string("/proc/cmdline").unwrap().contains("preempt=full"));
        // The emulator gets this instruction wrong, and now and then the kernel would die of it.
        assert!(!fs::read_to_string("/proc/cpuinfo").unwrap().contains(" cx16"));
    }
    assert!(
        fs::read_to_string("/sys/kernel/security/lsm").unwrap().split(',').any(|name| name.trim() == "bpf")
    );
}

#[test]
fn a_sub_cgroup_is_still_the_run_and_a_cgroup_with_no_table_gets_nothing() {
    needs_vm!();
    let site = Site::new(Backend::Bpf);
    site.make("closed/ file=text");
    let mut agent = site.agent(RULES);
    let run = cgroup_of(&agent);
    let deeper = run.join("one/two");
    fs::create_dir_all(&deeper).unwrap();
    for pid in fs::read_to_string(run.join("cgroup.procs")).unwrap().lines() {
        fs::write(deeper.join("cgroup.procs"), pid).unwrap();
    }
    agent.expect(TWINS);

    let mut stray = site.unconfined();
    stray.expect("read file -> ok text");
    let empty = run.with_file_name("no-table");
    fs::create_dir(&empty).unwrap();
    fs::write(empty.join("cgroup.procs"), stray.pid().to_string()).unwrap();
    stray.expect(
        "read file           -> EACCES
         write new x         -> EACCES
         stat file           -> EACCES
         serve 127.0.0.1:0 x -> EACCES",
    );
    stray.finish();
    fs::remove_dir(empty).unwrap();

    agent.finish();
    wait_until("the run's cgroup has gone", || !run.exists());
}

#[test]
fn cgroups_and_pins_are_out_of_reach_whatever_the_policy() {
    needs_vm!();
    on_each_backend(|site| {
        let bystander = Site::new(Backend::Bpf);
        let bystander = bystander.agent("");
        let (cgroup, link) =
            (cgroup_of(&bystander), entries(pins_of(&bystander).join("links"), "file_open").remove(0));
        site.agent("allow path /").expect(&format!(
            "write ../outside/control x
             open /sys/fs/cgroup/cgroup.procs WRONLY  -> failure
             open {0}/cgroup.kill WRONLY              -> failure
             mkdir {0}/made                           -> failure
             rename {1} {1}-moved                     -> failure",
            cgroup.display(),
            link.display()
        ));
        assert!(link.exists());
    });
}

#[test]
fn killing_the_warden_or_the_daemon_never_frees_an_agent() {
    needs_vm!();
    let site = Site::with_own_state(Backend::Bpf);
    site.make("closed/");
    let start_loop = || {
        let mut agent = site.agent(RULES);
        let _ = fs::remove_file(site.path("looping"));
        agent.tell(LOOP);
        wait_until("the loop runs", || site.has("looping"));
        agent
    };

    let mut orphan = start_loop();
    let cgroup = cgroup_of(&orphan);
    orphan.signal(Signal::SIGKILL);
    assert_eq!(orphan.next_answer(), None);
    drop(orphan);
    wait_until("the daemon has cleared the run away", || !cgroup.exists());

    let (mut survivor, mut looper) = (site.agent(RULES), start_loop());
    let (pins, cgroup) = (pins_of(&looper), cgroup_of(&looper));
    let links = entries(pins.join("links"), "");
    stop_daemon(&site, Signal::SIGKILL);
    assert_eq!(entries(pins.join("links"), ""), links);
    survivor.expect(TWINS);
    looper.signal(Signal::SIGKILL);
    assert_eq!(looper.next_answer(), None);
    drop(looper);

    // The next run starts a new daemon, which takes over the live run and clears away the dead one.
    site.agent(RULES).expect(TWINS);
    wait_until("the new daemon has cleared the dead run away", || !cgroup.exists());
    survivor.expect(TWINS);

    // One that is started on purpose takes the place of one that a run started.
    let service = Daemon::start(&site);
    assert_eq!(site.read("$STATE/run/daemon.pid").trim(), service.pid().to_string());
    survivor.expect(TWINS);

    // Asked to stop, a daemon leaves the hooks for as long as a run needs them.
    drop(service);
    survivor.expect(TWINS);
    survivor.finish();
    assert!(!site.has("closed/leak"));
    fs::remove_dir_all(pins).unwrap();
}

#[test]
fn a_debug_build_of_the_programs_logs_through_the_daemon() {
    needs_vm!();
    let object = std::env::var("VAREK_DEBUG_OBJECT").expect("VAREK_DEBUG_OBJECT names a debug build");
    let site = Site::with_own_state(Backend::Bpf);
    let mut daemon = site.command(&["$VAREK", "daemon", "--no-metrics", "--object", &object]);
    let mut daemon = daemon.stderr(File::create(site.path("../daemon.err")).unwrap()).spawn().unwrap();
    let said = |text| site.read("../daemon.err").contains(text);
    wait_until("the daemon is ready", || said("ready") || daemon.try_wait().unwrap().is_some());
    assert!(said("ready") && !said("first launch"), "{}", site.read("../daemon.err"));

    site.agent("").finish();
    wait_until("a hook has logged", || said("hook: first launch"));
    stop_daemon(&site, Signal::SIGTERM);
    assert!(daemon.wait().unwrap().success());
}
