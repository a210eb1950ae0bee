//! Files, launches and addresses, for a container's first process and for those that `exec` adds.

use varek_tests::{Agent, Stream};

use super::node::{Node, RUNTIMES, needs, site};

pub const RULES: &str = "
deny path /work/closed/
deny path /vault/
deny path ~/key
allow path /home/ readonly
allow exec /opt/allowed
allow exec /bin/grep
allow path exact /proc readonly
allow listen 127.0.0.1:7001-7002
allow host 127.0.0.1:7001
";

pub const TWINS: &str = "
read file               -> ok text
read closed/secret      -> EACCES
write closed/new x      -> EACCES
read /etc/motd          -> ok welcome
read /srv/unlisted      -> EACCES
run /opt/allowed        -> ok 0
run /opt/refused        -> EACCES
connect 127.0.0.1:7001  -> ok one
connect 127.0.0.1:7002  -> EACCES
";

pub const SERVERS: &str =
    "serve 127.0.0.1:7001 one\nserve 127.0.0.1:7002 two\nserve 127.0.0.1:7003 x -> EACCES";

/// Each of [`TWINS`] must be there this often, decided in the kernel.
#[track_caller]
pub fn holds_twins(stream: &Stream, times: usize) {
    let twins = [
        ("file.open", "/work/file", "/work/closed/secret"),
        ("process.exec", "/opt/allowed", "/opt/refused"),
        ("net.connect", "127.0.0.1:7001", "127.0.0.1:7002"),
    ];
    for (action, allowed, refused) in twins {
        for (object, is_allowed) in [(allowed, true), (refused, false)] {
            let record = stream.find(action, object);
            assert_eq!((record.allowed(), record.text("via")), (is_allowed, "kernel"), "{object}");
            assert_eq!(stream.calls(action, object), times, "{object}");
        }
    }
}

#[test]
fn a_container_and_what_exec_adds_to_it_are_confined_in_one_audited_stream() {
    needs!("runc", "crun");
    let site = site();
    let node = Node::start(&site);
    for runtime in RUNTIMES {
        let mut agent = node.agent(runtime, runtime, RULES);
        agent.expect(SERVERS);
        agent.expect(TWINS);
        agent.expect(
            "# Rules follow the container's own links, and its own idea of the home.
             read /etc/vault/key      -> EACCES
             read /home/agent/key     -> EACCES
             stat /home/agent
             sh exit 7                -> ok 7
             # It is process 1, whose entries a sandbox's keystone shuts.
             status Pid               -> ok 1
             status CapPrm            -> ok 0000000000000000
             read /proc/self/mem      -> EACCES
             read /.varek/packs       -> EACCES
             # The warden's idle process shows nothing of the node.
             sh grep -q /proc /proc/1/mountinfo && ! grep -q /sys/fs/bpf /proc/[0-9]*/mountinfo -> ok 0
             # The runtime's filter.
             clone
             clone3                   -> ENOSYS
             clone-user               -> EPERM
             io-uring                 -> ENOSYS
             trace-me                 -> EPERM
             filter
             filter-with-listener     -> EPERM
             fast-open 127.0.0.1:7002 -> EPERM
             source-route             -> EPERM",
        );

        let mut added = Agent::start(&site, node.exec(runtime, &[runtime, "/probe"]), None);
        added.expect(TWINS);
        added.finish();
        let exec = |words: &[&str]| node.finish(node.exec(runtime, words));
        let script = [runtime, "/bin/sh", "-c", "echo > /work/entered"];
        for more in [["--user", "0"], ["--cap", "CAP_DAC_OVERRIDE"]] {
            assert!(!exec(&[&more[..], &script].concat()).status.success(), "{more:?}");
        }
        assert!(!exec(&[runtime, "/usr/bin/touch", "/work/entered"]).status.success());
        assert!(!site.has("entered") && !site.has("closed/new"));
        exec(&script).exited(0);
        std::fs::remove_file(site.path("entered")).unwrap();

        agent.tell("exit 42");
        agent.close().exited(42);
        let stream = node.audited(runtime);
        holds_twins(&stream, 2);
        assert_eq!(stream.event("run_end").0["exit_status"], 42);
        assert_eq!(stream.decisions().next().unwrap().object(), "/probe", "nothing comes before its launch");
    }
}

#[test]
fn a_prepared_bundle_needs_no_wrapper_and_can_be_a_dry_run_or_held_to_a_plan() {
    needs!("6.1": "runc", "crun");
    let site = site();
    let node = Node::start(&site);
    node.pack("rules", RULES);
    site.make("other=text");
    let prepared = |name: &str, options: &[&str]| {
        let bundle = node.bundle(name, &node.config(name, &["/probe"]));
        let prepare = ["container", "prepare", "--policy", "$STATE/packs/rules.policy", &bundle];
        site.varek(&[&prepare, options].concat()).exited(0);
        node.plain("crun", &["run", "--bundle", &bundle, name])
    };

    let mut agent = Agent::start(&site, prepared("dry", &["--dry-run"]), None);
    agent.expect("read closed/secret -> ok secret\nread /proc/self/mem -> EACCES");
    agent.finish();
    assert!(!node.audited("dry").find("file.open", "/closed/secret").allowed());
    let again = node.finish(node.plain("crun", &["run", "--bundle", "$SITE/bundles/dry", "dry"]));
    assert!(!again.status.success(), "a preparation serves one container");

    let steps = ["/work/file", "/usr/", "/etc/ld.so.cache", "/proc/self/"].iter().zip(0..);
    let steps = steps.map(|(path, number)| format!("action step{number} file_open {path} open=read\n"));
    site.write("$SITE/good.plan", String::from_iter(steps));
    let mut agent = Agent::start(&site, prepared("held", &["--plan", "$SITE/good.plan"]), None);
    agent.expect("read file -> ok text\nread other -> EACCES");
    agent.finish();
    assert_eq!(node.audited("held").event("plan_gate").0["hold"], true);

    site.write("$SITE/bad.plan", "action input file_open /work/closed/secret open=read\n");
    node.finish(prepared("refused", &["--plan", "$SITE/bad.plan"])).said("the plan is refused").exited(137);
}
