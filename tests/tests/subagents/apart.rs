//! What keeps a confined sub-agent and its agent apart.

use varek_tests::{Agent, Backend, Site, on_each_backend, wait_until};

use super::{SERVER, audited, for_whom, talk_through, with_server};

/// Whether the kernel itself hides the other parties from a confined sub-agent.
fn has_fence(site: &Site) -> bool {
    site.backend == Backend::Bpf
        || cfg!(target_arch = "x86_64") && varek_sys::process::landlock_abi().is_some()
}

/// Each of these works on the caller's own process, and on no other party's.
#[track_caller]
fn expect_hidden(prober: &mut Agent, other: &str) {
    let own = prober.value("status Pid");
    for operation in [
        "read PID/environ",
        "read PID/cmdline",
        "list PID/fd",
        "readlink PID/cwd",
        "read PID/task/NUMBER/stat",
    ] {
        let on = |pid: &str| operation.replace("PID", "/proc/NUMBER").replace("NUMBER", pid);
        prober.expect(&format!("{}\n{} -> ENOENT or EPERM", on(&own), on(other)));
    }
    prober.expect(&format!(
        "open /proc/{own}/fd/0 RDONLY
         open /proc/{other}/fd/0 RDONLY  -> ENOENT or EPERM
         open /proc/{other}/mem RDONLY   -> failure"
    ));
}

#[test]
fn a_server_reaches_nothing_of_its_agent_through_proc() {
    on_each_backend(|site| {
        let script = format!("exec 3<&0; echo private | {{ exec 4<&0; sh -c '{SERVER} <&3 4<&-; true'; }}");
        let mut server = talk_through(site, &with_server(site, "allow path exact /proc for=tool"), &script);
        let agent = server.value("status PPid");
        expect_hidden(&mut server, &agent);
        if has_fence(site) {
            // The mediator sees none of these calls.
            let own = server.value("status Pid");
            for operation in [
                "open /proc/PID/status PATH",
                "open /proc/PID/exe PATH",
                "open /proc/PID/fd/0 PATH",
                "access /proc/PID r",
                "cd /proc/PID/cwd",
            ] {
                let on = |pid| operation.replace("PID", pid);
                server.expect(&format!("{}\n{} -> failure", on(&own), on(&agent)));
            }
            let listed = server.value("list /proc");
            let is_listed = |pid| listed.split([' ', ',']).any(|name| name == pid);
            assert!(is_listed(&own) && !is_listed(&agent), "{listed}");
        } else if server.ask(&format!("hold pipe /proc/{agent}/fd/4 PATH")).starts_with("ok") {
            server.expect("read /proc/self/fd/{pipe} -> EACCES");
        }
        server.expect(
            "pipe reader writer
             fwrite writer own
             read /proc/self/fd/{reader}         -> ok own
             sh cat /proc/$PPID/comm             -> ok 0 server",
        );
        audited(site, server.finish());
    });
}

#[test]
fn an_agent_cannot_look_into_its_server_but_can_end_it() {
    on_each_backend(|site| {
        let script = format!(
            "sleep 1000 | {SERVER} sh 'echo $PPID >../outside/own/pid; exec sleep 1000' >/dev/null & exec $PROBE"
        );
        let mut agent = talk_through(site, &with_server(site, ""), &script);
        wait_until("the server runs", || {
            site.has("../outside/own/pid") && site.read("../outside/own/pid").ends_with('\n')
        });
        let server = site.read("../outside/own/pid").trim().to_owned();
        expect_hidden(&mut agent, &server);
        agent.expect(&format!("sh kill {server} -> ok 0"));
        audited(site, agent.finish());
    });
}

#[test]
fn an_agent_neither_reopens_its_servers_deleted_file_nor_learns_its_private_names() {
    on_each_backend(|site| {
        site.make("shared/gone=private shared/own=mine");
        let server =
            "exec 5<shared/gone 6<../outside/own/data; rm shared/gone; echo $$ >shared/pid; exec sleep 1000";
        site.write("shared/server", server);
        let script = format!("sleep 1000 | {SERVER} sh 'exec sh shared/server' >/dev/null & exec $PROBE");
        let mut agent = talk_through(site, &with_server(site, "allow path $WORK/shared/ for=tool"), &script);
        wait_until("the server runs", || site.has("shared/pid") && site.read("shared/pid").ends_with('\n'));
        let server = site.read("shared/pid").trim().to_owned();
        let held = agent.ask(&format!("hold gone /proc/{server}/fd/5 PATH"));
        assert_eq!(held.starts_with("ok"), site.backend == Backend::Notify, "{held}");
        if held.starts_with("ok") {
            agent.expect(&format!(
                "read /proc/self/fd/{{gone}}           -> ENOENT
                 open /dev/fd/{{gone}} WRONLY          -> ENOENT
                 truncate /proc/self/fd/{{gone}} 0     -> ENOENT
                 hold data /proc/{server}/fd/6 PATH
                 readlink /proc/self/fd/{{data}}       -> EACCES
                 fstat data                            -> EACCES"
            ));
        }
        agent.expect(
            "hold place shared/own PATH
             readlink /proc/self/fd/{place}   -> ok $WORK/shared/own
             hold own shared/own RDONLY
             unlink shared/own
             read /proc/self/fd/{own}         -> ok mine",
        );
        audited(site, agent.finish());
    });
}

#[test]
fn a_server_that_cannot_be_fenced_is_killed() {
    on_each_backend(|site| {
        if site.backend == Backend::Bpf || !has_fence(site) {
            return varek_tests::skip("no Landlock domain parts sub-agents here");
        }
        // A process can be in 16 nested domains, and the run itself is in one.
        let code = format!(
            "import ctypes, subprocess
call, rights = ctypes.CDLL(None).syscall, ctypes.c_uint64(1 << 11)
def launch(): print(subprocess.run(['{SERVER}', 'write', '../outside/own/made', 'x'], capture_output=True).returncode)
launch()
while call(446, call(444, ctypes.byref(rights), 8, 0), 0) == 0: pass
launch()"
        );
        let run = with_server(site, "").output(&["/usr/bin/python3", "-Ic", &code]).exited(0);
        assert_eq!(run.stdout, "0\n-9\n");
        let stream = audited(site, run.said("a Landlock domain of its own"));
        assert_eq!(stream.calls("file.open", "/own/made"), 1);
        assert!(stream.refusals().iter().any(|record| record.text("rule") == "subagent_refused"));
    });
}

#[test]
fn a_server_signals_only_its_own_processes() {
    on_each_backend(|site| {
        let script = format!("trap 'echo >signalled' WINCH; {SERVER}; true");
        let mut server = talk_through(site, &with_server(site, ""), &script);
        let (own, agent) = (server.value("status Pid"), server.value("status PPid"));
        server.expect(&format!(
            "signal {own}
             signal {agent}                                        -> EPERM
             sh sleep 1000 & kill $!; wait $!                      -> ok 143
             sh trap 'echo mine' WINCH; kill -WINCH 0              -> ok 0 mine
             sh kill -WINCH -1                                     -> ok 0
             sh prlimit --pid {own} --core=0                       -> ok 0
             sh prlimit --pid {agent} --core=0                     -> ok 1"
        ));
        let run = server.finish().said("signals refused");
        site.varek(&["refusals", run.log()]).said(&format!("2  signal process:{agent}, by tool"));
        let stream = audited(site, run);
        let signals =
            Vec::from_iter(stream.decisions().filter(|record| record.text("action") == "process.signal"));
        assert!(
            signals
                .iter()
                .all(|it| for_whom(it) == "agent subagent:tool#1" && it.text("kernel_verdict") == "EPERM")
        );
        let aims = Vec::from_iter(signals.iter().map(|record| record.object().split(':').next().unwrap()));
        assert_eq!(aims, ["process", "group", "all", "process"]);
        assert!(!site.has("signalled"));
    });
}

#[test]
fn unix_sockets_between_subjects_need_rules() {
    on_each_backend(|site| {
        let mut agent = with_server(site, "allow host unix:$WORK/open.sock for=tool").agent();
        agent.expect(&format!(
            "unix-serve open.sock open
             unix-serve shut.sock shut
             unix-serve @abstract hidden
             unix-connect shut.sock                   -> ok shut
             unix-connect @abstract                   -> ok hidden
             run {SERVER} unix-connect open.sock      -> ok 0 ok open
             run {SERVER} unix-connect shut.sock      -> ok 0 EACCES
             run {SERVER} unix-connect @abstract      -> ok 0 EACCES"
        ));
        audited(site, agent.finish());

        talk_through(site, &with_server(site, ""), SERVER).expect(
            "unix-serve ../outside/own/own.sock own
             unix-serve @own own
             run $PROBE unix-connect ../outside/own/own.sock -> ok 0 ok own
             run $PROBE unix-connect @own                    -> ok 0 ok own",
        );
    });
}

#[test]
fn a_server_can_name_its_own_unnamed_file_but_not_its_agents() {
    on_each_backend(|site| {
        let code = format!(
            "import os, subprocess
os.dup2(os.open('.', os.O_RDWR | os.O_TMPFILE), 9)
os.write(9, b'private')
subprocess.run('{SERVER}')"
        );
        let launch = with_server(site, "");
        let command = launch.command(&["/usr/bin/python3", "-Ic", &code]);
        let mut server = Agent::start(site, command, Some(launch.log.clone()));
        let agent = server.value("status PPid");
        // It succeeds only without a fence.
        if server.ask(&format!("hold theirs /proc/{agent}/fd/9 PATH")).starts_with("ok") {
            server.expect("link-target /proc/self/fd/{theirs} ../outside/own/taken -> ENOENT");
        }
        server.expect(
            "hold own ../outside/own RDWR,TMPFILE
             fwrite own mine
             link-target /proc/self/fd/{own} ../outside/own/kept
             read ../outside/own/kept -> ok mine",
        );
        audited(site, server.finish());
    });
}
