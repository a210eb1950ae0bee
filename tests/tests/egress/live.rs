//! A run with egress, as it is revoked, reloaded or loses a process.

use std::fs;
use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use varek_tests::{Finished, Launch, SYSTEM_RULES, Stream, WORKSPACE_RULES, on_each_backend, wait_until};

use super::credentials::{SECRET, rules};
use super::world::World;
use super::{CURL, INSPECT, NAMES, on_the_host};

const ERRORS: &str = "$SITE/errors";

/// A run whose script can stop at `pause` until the test lets it go on.
pub struct Live<'a> {
    world: &'a World<'a>,
    pub launch: Launch<'a>,
    warden: Child,
}

impl<'a> Live<'a> {
    pub fn start(world: &'a World<'a>, rules: &str, script: &str) -> Self {
        Self::launch(world, world.run(rules), script)
    }

    pub fn launch(world: &'a World<'a>, launch: Launch<'a>, script: &str) -> Self {
        let script = format!("{CURL}pause() {{ : >paused; read -r _ || true; }}\n{script}");
        let _ = fs::remove_file(world.site.path("paused"));
        let mut command = launch.command(&["sh", "-ec", &script]);
        let errors = fs::File::create(world.site.path(ERRORS)).unwrap();
        let warden = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(errors).spawn().unwrap();
        let mut live = Self { world, launch, warden };
        wait_until("the run pauses", || {
            world.site.has("paused") || live.warden.try_wait().unwrap().is_some()
        });
        assert!(world.site.has("paused"), "{}", world.site.read(ERRORS));
        live
    }

    pub fn egress(&self) -> Option<Pid> {
        let warden = self.warden.id();
        let children = fs::read_to_string(format!("/proc/{warden}/task/{warden}/children")).unwrap();
        let is_egress =
            |pid: &&str| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it == b"varek\0egress\0");
        children.split_whitespace().find(is_egress).map(|pid| Pid::from_raw(pid.parse().unwrap()))
    }

    pub fn reload(&self, rules: &str) -> Finished {
        let site = self.world.site;
        let text = format!("{}\n{WORKSPACE_RULES}{SYSTEM_RULES}", World::policy(rules));
        site.write("$SITE/policies/next", site.expand(&text));
        site.varek(&["policy", "reload", &self.launch.id(), "$SITE/policies/next"])
    }

    pub fn await_record(&self, text: &str) {
        wait_until(text, || fs::read_to_string(&self.launch.log).unwrap().contains(text));
    }

    pub fn finish(mut self) -> Stream {
        assert!(self.warden.wait().unwrap().success(), "{}", self.world.site.read(ERRORS));
        self.world.site.varek(&["audit", self.launch.log.to_str().unwrap()]).exited(0);
        Stream::read(&self.launch.log)
    }
}

#[test]
fn revoking_closes_proxied_connections() {
    on_each_backend(|site| {
        let world = World::new(site);
        // The server never answers, and curl would wait for longer than the test does.
        let script = r#"curl -s -H "Authorization: Bearer ${VAREK_CRED_API}" https://allowed.example.com/wait &
                        pause; ! wait $!"#;
        let live = Live::start(&world, &rules(site, "file:$SITE/outside/token"), script);
        wait_until("the request has arrived", || world.log("web.log").contains(SECRET));
        site.varek(&["revoke", &live.launch.id()]).exited(0);
        site.varek(&["revoke", &live.launch.id()]).exited(0);
        assert_eq!(live.finish().event("revocation_proxy").0["connections"], 1);
    });
}

#[test]
fn a_reload_changes_names_and_requests_or_says_why_it_cannot() {
    on_each_backend(|site| {
        let world = World::new(site);
        let script = "get -k https://allowed.example.com/hello; pause
                      refused -k https://allowed.example.com/hello; get -k https://refused.example.com/hello";
        let live = Live::start(&world, NAMES, script);
        live.reload(INSPECT).exited(1).said("`proxy` lines cannot change");
        live.reload("allow host refused.example.com:443").exited(0);
        live.finish();

        let script =
            "get https://allowed.example.com/hello; pause; refused https://allowed.example.com/hello";
        let live = Live::start(&world, INSPECT, script);
        live.reload(&format!("{INSPECT}allow host other.example.com"))
            .exited(1)
            .said("cannot vouch for other.");
        live.reload(&INSPECT.replace("/private", "/hello")).exited(0);
        live.finish();
        assert_eq!(world.log("web.log").matches("GET allowed.").count(), 2);

        let live = Live::start(&world, "", "pause");
        assert_eq!(live.egress(), None);
        live.reload(NAMES).exited(1).said("without a resolver");
        live.finish();
    });
}

#[test]
fn without_the_egress_process_only_numeric_rules_reach_out() {
    on_the_host(|site| {
        let world = World::new(site);
        let rules = "proxy on\nproxy ports 443\nallow host allowed.example.com\nallow host 192.0.2.11:80";
        let script = "get -k https://allowed.example.com/hello http://192.0.2.10/hello; pause
                      refused -k --resolve allowed.example.com:443:192.0.2.10 https://allowed.example.com/hello
                      refused http://192.0.2.10/hello; get http://192.0.2.11/hello";
        let live = Live::start(&world, rules, script);
        kill(live.egress().unwrap(), Signal::SIGKILL).unwrap();
        live.await_record("egress_lost");
        live.reload(&format!("deny host refused.example.com\n{rules}")).exited(1).said("lost its resolver");
        live.finish();
        assert_eq!(world.log("web.log").matches("GET").count(), 3);
    });
}

#[test]
fn the_egress_process_has_no_privileges_and_dies_with_its_warden() {
    on_the_host(|site| {
        let world = World::new(site);
        let mut live = Live::start(&world, INSPECT, "pause");
        let file = format!("/proc/{}/status", live.egress().unwrap());
        let status = fs::read_to_string(&file).unwrap();
        assert!(!status.contains("Uid:\t0\t") && status.contains("CapEff:\t0000000000000000"), "{status}");
        live.warden.kill().unwrap();
        live.warden.wait().unwrap();
        wait_until("it has ended", || {
            fs::read_to_string(&file).map_or(true, |status| status.contains("zombie"))
        });
    });
}
