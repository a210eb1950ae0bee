//! What a confined launch must satisfy.

use nix::libc::{SYS_getpriority, SYS_landlock_restrict_self};
use varek_tests::{Backend, any_site, must_succeed, on_each_backend, skip};

use super::{SERVER, audited, for_whom, rules_for, with_server};

#[test]
fn a_confined_launch_is_refused_if_its_environment_names_code() {
    on_each_backend(|site| {
        let mut agent = with_server(site, "").agent();
        agent.expect(&format!(
            "run /usr/bin/env PYTHONPATH=. {SERVER} ping    -> ok 126
             run /usr/bin/env LD_LIBRARY_PATH=. {SERVER} ping -> ok 126
             run /usr/bin/env HOME=$WORK {SERVER} ping      -> ok 126
             run /usr/bin/env COLOUR=blue {SERVER} env COLOUR -> ok 0 ok blue
             run /usr/bin/env PYTHONPATH=. $PROBE ping      -> ok 0 ok"
        ));
        let stream = audited(site, agent.finish().said("PYTHONPATH in its environment names code"));
        assert_eq!(stream.find("process.exec", "/bin/server").text("rule"), "subagent_refused");
    });
}

#[test]
fn a_pinned_server_starts_only_while_it_has_its_digest_and_the_agent_cannot_change_it() {
    on_each_backend(|site| {
        site.install("/usr/bin/true", "servers/tool");
        let digest = must_succeed(&mut site.command(&["sha256sum", "servers/tool"]));
        let rules = format!("mcp server tool exec $WORK/servers/tool sha256={}\n", &digest[..64]);
        let rules = rules + &rules_for("tool");
        let mut agent = site.agent(&rules);
        agent.expect(
            "run servers/tool            -> ok 0
             append servers/tool x       -> EACCES
             write servers/beside x      -> EACCES
             rename servers moved        -> failure
             write elsewhere x",
        );
        site.install("/usr/bin/false", "servers/tool");
        agent.expect("run servers/tool -> EACCES");
        audited(site, agent.finish().said("sha256="));
    });
}

#[test]
fn a_confined_script_is_launched_by_a_name_that_cannot_change() {
    on_each_backend(|site| {
        site.install_script("../outside/own/script", "#!/bin/sh\n$PROBE read notes");
        site.make("notes=text link->$SITE/outside/own/script");
        let mut agent =
            site.agent(&format!("mcp server tool exec $SITE/outside/own/script\n{}", rules_for("tool")));
        agent.expect(
            "run $SITE/outside/own/script -> ok 0 EACCES
             run $WORK/link               -> EACCES",
        );
        let stream = audited(site, agent.finish().said("a confined script must be launched as"));
        assert_eq!(for_whom(stream.find("file.open", "/notes")), "agent subagent:tool#1");
    });
}

#[test]
fn the_first_command_can_be_a_confined_server() {
    on_each_backend(|site| {
        let run = with_server(site, "").output(&[SERVER, "read", "notes"]).exited(0).said("EACCES");
        assert_eq!(for_whom(audited(site, run).find("file.open", "/notes")), "agent subagent:tool#1");
    });
}

#[test]
fn a_run_with_sub_agents_is_not_reloaded_and_a_revocation_covers_them() {
    on_each_backend(|site| {
        let launch = with_server(site, "");
        let mut server = super::talk_through(site, &launch, SERVER);
        let first = std::fs::read_to_string(&launch.log).unwrap();
        let start: serde_json::Value = serde_json::from_str(first.lines().next().unwrap()).unwrap();
        let (run, policy) = (start["run"].as_str().unwrap(), launch.policy.as_ref().unwrap());
        let reload = site.varek(&["policy", "reload", run, policy.to_str().unwrap()]).said("sub-agent");
        assert!(!reload.status.success());
        server.expect("read ../outside/own/data -> ok servers");
        site.varek(&["revoke", run]).exited(0);
        server.expect("read ../outside/own/data -> EACCES");
        audited(site, server.finish());
    });
}

#[test]
fn a_dry_run_and_an_interpreter_as_a_server_are_refused_at_the_start() {
    let site = any_site();
    with_server(&site, "").options(&["--dry-run"]).output(&["/usr/bin/true"]).exited(125).said("dry run");
    site.run("mcp server tool exec /bin/sh").output(&["/usr/bin/true"]).exited(125).said("interpreter");
}

#[test]
fn the_mcp_option_confines_a_server_under_the_baseline() {
    on_each_backend(|site| {
        site.install("$PROBE", "my servers/tool");
        site.make("notes=agents ../outside/data=servers");
        let options =
            ["--mcp", "tool=my servers/tool", "--rule", "allow path $SITE/outside/ readonly for=tool"];
        let script = "for file in notes ../outside/data; do 'my servers/tool' read $file; done; cat notes";
        let run = site.run_baseline().options(&options).shell(script).exited(0);
        assert_eq!(run.stdout, "EACCES\nok servers\nagents");
        audited(site, run);
    });
}

#[test]
fn a_launcher_cannot_fake_a_confined_servers_landlock_domain() {
    on_each_backend(|site| {
        if site.backend == Backend::Bpf || !cfg!(target_arch = "x86_64") {
            return skip("the server gets no domain here");
        }
        let mut agent = with_server(site, "").agent();
        agent.expect(&format!("fake-success {SYS_getpriority}\nrun {SERVER} ping -> ok 0 ok"));
        agent.expect(&format!("fake-success {SYS_landlock_restrict_self}\nrun {SERVER} ping -> ok signal 9"));
        audited(site, agent.finish().said("could not be given a Landlock domain"));
    });
}

#[test]
fn the_mcp_option_starts_a_node_script() {
    if varek_tests::is_brief() || !std::path::Path::new("/usr/bin/node").exists() {
        return skip("needs Node, and in a virtual machine VAREK_TEST_FULL=1");
    }
    on_each_backend(|site| {
        site.install_script("../outside/server", "#!/usr/bin/node\nconsole.log('started')");
        let options = ["--mcp", "tool=$SITE/outside/server"];
        site.run_baseline().options(&options).output(&["$SITE/outside/server"]).exited(0).said("started");
    });
}
