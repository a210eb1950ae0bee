//! Sub-agents' cgroups: that they exist, outlive a daemon, and go with their run.

use std::fs;

use nix::sys::signal::Signal;
use varek_tests::{Agent, Backend, SYSTEM_RULES, Site, on_each_backend, wait_until};
use varek_vm_tests::{cgroup_of, entries, needs_vm, pins_of, stop_daemon};

const TWINS: &str = "read ../outside/data -> ok servers\nread notes -> EACCES";

/// A conversation with a confined server, and after its `exit` with its agent.
fn server(site: &Site) -> Agent<'_> {
    site.install("$PROBE", "bin/server");
    site.make("notes=agents ../outside/data=servers");
    let own = SYSTEM_RULES.trim().lines().chain(["allow path $SITE/outside/data"]);
    let own: String = own.map(|line| format!("{line} for=tool\n")).collect();
    let launch = site.run(&format!("mcp server tool exec $WORK/bin/server\n{own}"));
    Agent::start(site, launch.command(&["/bin/sh", "-c", "bin/server; exec $PROBE"]), Some(launch.log))
}

/// The probe reads ahead, so nothing more is sent until the agent has taken over.
fn end_server(run: &mut Agent) {
    let cgroup = cgroup_of(run).join("subagent-1/cgroup.procs");
    run.tell("exit 0");
    wait_until("the server has ended", || fs::read_to_string(&cgroup).unwrap().is_empty());
}

#[test]
fn a_sub_agent_has_a_cgroup_that_goes_once_it_is_empty() {
    needs_vm!();
    on_each_backend(|site| {
        let mut run = server(site);
        let cgroup = cgroup_of(&run);
        assert_eq!(fs::read_to_string(cgroup.join("subagent-1/cgroup.procs")).unwrap().lines().count(), 1);
        end_server(&mut run);
        run.expect("run bin/server read notes -> ok 0 EACCES");
        assert_eq!(entries(&cgroup, "subagent-"), [cgroup.join("subagent-2")]);
        run.finish();
        wait_until("the run's cgroup has gone", || !cgroup.exists());
    });
}

#[test]
fn a_confined_server_keeps_its_table_across_a_restart_of_the_daemon() {
    needs_vm!();
    let site = Site::with_own_state(Backend::Bpf);
    let mut run = server(&site);
    let (cgroup, pins) = (cgroup_of(&run), pins_of(&run));
    stop_daemon(&site, Signal::SIGKILL);
    run.expect(TWINS);

    // This starts a new daemon, and loads a table that would take the server's slot if that seemed free.
    site.agent("allow path $SITE/").expect("read notes -> ok agents");
    run.expect(TWINS);
    end_server(&mut run);
    run.expect("read notes -> ok agents\nrun bin/server read notes -> ok 0 EACCES");
    site.varek(&["audit", run.finish().log()]).exited(0);

    wait_until("the run's cgroup has gone", || !cgroup.exists());
    let subjects = libbpf_rs::MapHandle::from_pinned_path(pins.join("maps/SUBJECTS")).unwrap();
    wait_until("the hooks know no sub-agent", || libbpf_rs::MapCore::keys(&subjects).next().is_none());
}
