//! Debian's containerd, which has no NRI, with the wrapper as its runtime.

use std::process::{Child, Command, Stdio};

use serde_json::json;
use varek_tests::{Agent, Site, wait_until};

use super::names::{NAMES, PROXY, visits};
use super::node::{Node, needs, site};
use super::rules::{RULES, SERVERS, TWINS, holds_twins};
use super::world::World;

const SETTINGS: &str = r#"
version = 2
root = "$SITE/containerd/root"
state = "$SITE/containerd/state"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
grpc.address = "$SITE/containerd.sock"
"#;
const WRAPPER: &str = "#!/bin/sh\nexec $VAREK container wrap runc \"$@\"\n";

struct Containerd<'a>(&'a Site, Child);

impl<'a> Containerd<'a> {
    fn start(site: &'a Site) -> Self {
        site.write("$SITE/containerd.toml", site.expand(SETTINGS));
        site.install_script("$SITE/varek-runc", WRAPPER);
        let mut command = site.command(&["containerd", "--config", "$SITE/containerd.toml"]);
        let started = Self(site, command.stderr(Stdio::null()).spawn().unwrap());
        wait_until("containerd listens", || site.has("$SITE/containerd.sock"));
        started
    }

    fn ctr(&self, arguments: &[&str]) -> Command {
        self.0.command(
            &[&["ctr", "--address", "$SITE/containerd.sock", "--connect-timeout", "2m"], arguments].concat(),
        )
    }

    fn run(&self, bundle: &str, name: &str) -> Command {
        let config = format!("{bundle}/config.json");
        self.ctr(&["run", "--rm", "--runc-binary", "$SITE/varek-runc", "--config", &config, name])
    }
}

impl Drop for Containerd<'_> {
    fn drop(&mut self) {
        let _ = self.1.kill();
        let _ = self.1.wait();
    }
}

#[test]
fn containerd_starts_an_annotated_container_confined_or_not_at_all() {
    needs!("6.12": "runc", "containerd");
    let site = site();
    let (mut node, world, containerd) = (Node::start(&site), World::new(&site), Containerd::start(&site));
    let launch = |node: &Node, name: &str, rules: &str, argv: &[&str]| {
        node.pack(name, rules);
        let mut config = node.config(name, argv);
        config["linux"]["namespaces"][4]["path"] = json!(world.network());
        containerd.run(&node.bundle(name, &config), name)
    };

    site.install("$SITE/world/ca.crt", "ca.crt");
    let mut agent =
        Agent::start(&site, launch(&node, "app", &format!("{RULES}\n{NAMES}\n{PROXY}"), &["/probe"]), None);
    agent.expect(SERVERS);
    agent.expect(TWINS);
    let by_name = visits("http://allowed.example.com/hello", "http://refused.example.com/hello");
    let by_proxy = visits("https://allowed.example.com/hello", "https://other.example.com/hello");
    let script = format!("export CURL_CA_BUNDLE=ca.crt; {by_name} && {by_proxy}");
    let exec = containerd.ctr(&["task", "exec", "--exec-id", "added", "app", "/bin/sh", "-c", &script]);
    node.finish(exec).exited(0).said("greetingsgreetings");
    agent.tell("exit 0");
    agent.close().exited(0);
    let stream = node.audited("app");
    holds_twins(&stream, 1);
    assert!(stream.find("net.proxy", "allowed.example.com:443").allowed());

    node.daemon = None;
    let run = node.finish(launch(&node, "late", "", &["/bin/sh", "-c", "echo > started"]));
    run.exited(1).said("daemon is not running");
    assert!(!site.has("started"));
}
