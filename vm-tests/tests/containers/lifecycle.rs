//! What becomes of a container without the daemon, without its warden, and under `varek revoke`.

use std::fs;

use nix::sys::signal::{Signal, kill};
use varek_tests::{Agent, Daemon, wait_until};
use varek_vm_tests::{entries, stop_daemon};

use super::node::{Node, RUNTIMES, needs, site};
use super::rules::{RULES, SERVERS, TWINS};

const MARK: [&str; 3] = ["/bin/sh", "-c", "echo > started"];

#[test]
fn with_the_daemon_down_an_annotated_container_does_not_start() {
    needs!("6.12": "runc", "crun");
    let site = site();
    let mut node = Node::start(&site);
    node.pack("app", "");
    let mut config = node.config("app", &MARK);
    for runtime in RUNTIMES {
        let bundle = node.bundle(runtime, &config);
        site.varek(&["container", "prepare", "--policy", "$STATE/packs/app.policy", &bundle]).exited(0);
    }
    node.daemon = None;
    for runtime in RUNTIMES {
        node.run(runtime, "app", &config).exited(2).said("daemon is not running");
        let prepared_earlier =
            node.plain(runtime, &["run", "-b", &format!("$SITE/bundles/{runtime}"), "app"]);
        assert!(!node.finish(prepared_earlier).status.success());
    }
    assert!(!site.has("started"));

    config["annotations"] = serde_json::json!({});
    node.run("crun", "app", &config).exited(0);
    assert!(site.has("started") && node.streams().is_empty());
}

#[test]
fn a_container_outlives_the_daemon_confined_and_never_outlives_its_warden() {
    needs!("6.1": "runc", "crun");
    let site = site();
    let mut node = Node::start(&site);
    let mut agent = node.agent("crun", "app", RULES);
    agent.expect(SERVERS);
    let exec = |node: &Node| node.exec("crun", &[&["app"], &MARK[..]].concat());

    node.daemon = None;
    agent.expect(TWINS);
    assert!(!node.finish(exec(&node)).status.success() && !site.has("started"));
    node.daemon = Some(Daemon::start(&site));
    let mut added = Agent::start(&site, node.exec("crun", &["app", "/probe"]), None);
    added.expect(TWINS);

    site.varek(&["revoke", "--all"]).exited(0);
    added.expect("read file -> EACCES");
    agent.expect("read file -> EACCES");
    agent.finish();
    node.audited("app").event("revoked");

    for has_daemon in [true, false] {
        let mut agent = node.agent("runc", &format!("orphan-{has_daemon}"), RULES);
        if !has_daemon {
            stop_daemon(&site, Signal::SIGKILL);
        }
        kill(node.warden(), Signal::SIGKILL).unwrap();
        assert_eq!(agent.next_answer(), None);
        agent.close().exited(137);
        fs::remove_dir_all(site.path("$STATE/run/containers")).unwrap();
    }
    // A new daemon clears the dead container away, and can then leave the node.
    node.daemon = None;
    let pins = || entries("/sys/fs/bpf", &format!("varek-{}", home_digest(&site))).len();
    assert_eq!(pins(), 1);
    drop(Daemon::start(&site));
    assert_eq!(pins(), 0);
}

fn home_digest(site: &varek_tests::Site) -> String {
    varek_policy::sha256_hex(site.expand("$STATE/run").as_bytes())[..12].into()
}

#[test]
fn a_process_that_is_added_early_waits_for_the_first() {
    needs!("6.12": "runc", "crun");
    let site = site();
    let node = Node::start(&site);
    for runtime in RUNTIMES {
        node.pack(runtime, "");
        let config = node.config(runtime, &["/bin/sh", "-c", "until [ -e started ]; do :; done"]);
        let (bundle, root) = (node.bundle(runtime, &config), format!("$SITE/{runtime}"));
        site.varek(&["container", "wrap", runtime, "--root", &root, "create", "-b", &bundle, runtime])
            .exited(0);
        let mut early = node.exec(runtime, &[&[runtime], &MARK[..]].concat()).spawn().unwrap();
        let members =
            format!("/sys/fs/cgroup{}/cgroup.procs", config["linux"]["cgroupsPath"].as_str().unwrap());
        let is_stopped =
            |pid: &str| fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|it| it.contains(") T "));
        wait_until("it is held", || fs::read_to_string(&members).unwrap().lines().any(is_stopped));
        assert!(!site.has("started"));

        node.finish(node.plain(runtime, &["start", runtime])).exited(0);
        wait_until("the container has ended", || {
            site.read("$STATE/containers.log").contains(&format!("{runtime}: ended"))
        });
        early.wait().unwrap();
        fs::remove_file(site.path("started")).unwrap();
        assert_eq!(node.audited(runtime).event("run_end").0["exit_status"], 0);
    }
    wait_until("nothing is left", || entries(site.path("$STATE/run/containers"), "").is_empty());
}
