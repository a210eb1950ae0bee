//! What keeps a confined sub-agent and its agent apart.

use varek_tests::{Agent, on_each_backend, wait_until};

use super::{SERVER, audited, talk_through, with_server};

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
        let mut server = talk_through(site, &with_server(site, ""), &script);
        let agent = server.value("status PPid");
        expect_hidden(&mut server, &agent);
        // The mediator does not see this open, so on `notify` it is the reopening that fails.
        if server.ask(&format!("hold pipe /proc/{agent}/fd/4 PATH")).starts_with("ok") {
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
        audited(site, server.finish().said("signals refused"));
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
        // Only on `notify` does this open succeed.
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
