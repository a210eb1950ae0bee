//! What becomes of a container without the daemon, without its warden, and under `varek revoke`.

use nix::sys::signal::{Signal, kill};
use varek_tests::{Agent, Daemon, wait_until};
use varek_vm_tests::{entries, stop_daemon};

use super::node::{Node, RUNTIMES, needs, site};
use super::rules::{RULES, SERVERS, TWINS};

const MARK: [&str; 3] = ["/bin/sh", "-c", "echo > started"];

#[test]
fn with_the_daemon_down_an_annotated_container_does_not_start() {
    needs!("runc", "crun");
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
    needs!("runc", "crun");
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
        std::fs::remove_dir_all(site.path("$STATE/run/containers")).unwrap();
    }
    // A new daemon clears the dead container away, and can then leave the node.
    node.daemon = None;
    let pins = || entries("/sys/fs/bpf", &format!("varek-{}", home_digest(&site))).len();
    assert_eq!(pins(), 1);
    drop(Daemon::start(&site));
    assert_eq!(pins(), 0);
}

fn home_digest(site: &varek_tests::Site) -> String {
    varek_daemon::digest(site.expand("$STATE/run").as_bytes())[..12].into()
}

#[test]
fn nothing_runs_in_a_created_container_before_its_first_process_does() {
    needs!("runc");
    let site = site();
    let node = Node::start(&site);
    node.pack("app", "");
    let bundle = node.bundle("app", &node.config("app", &MARK));
    site.varek(&["container", "wrap", "runc", "--root", "$SITE/runc", "create", "-b", &bundle, "app"])
        .exited(0);
    let early = node.finish(node.exec("runc", &[&["app"], &MARK[..]].concat()));
    assert!(!early.said("permission denied").status.success() && !site.has("started"));
    node.finish(node.plain("runc", &["start", "app"])).exited(0);
    wait_until("the warden has ended", || site.read("$STATE/containers.log").contains("ended"));
    assert!(site.has("started") && entries(site.path("$STATE/run/containers"), "").is_empty());
    node.audited("app");
}
