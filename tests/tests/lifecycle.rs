//! What a run is made of, and how it ends.

use nix::sys::signal::Signal;
use varek_tests::{Agent, Tally, count, in_vm, on_each_backend, wait_until};

#[test]
fn the_agent_has_no_privilege_and_no_way_out_of_the_filter() {
    on_each_backend(|site| {
        site.make("closed=secret");
        let mut agent = site.agent("deny path exact $WORK/closed");
        let own = agent.value("readlink /proc/self");
        agent.expect(&format!(
            "status CapEff          -> ok 0000000000000000
             status CapPrm          -> ok 0000000000000000
             status CapBnd          -> ok 0000000000000000
             status NoNewPrivs      -> ok 1
             status Seccomp         -> ok 2
             signal {own}
             signal {}              -> ESRCH
             clone
             clone3                 -> ENOSYS
             clone-untraced         -> failure
             clone-user             -> failure
             unshare-user           -> failure
             chroot .               -> failure
             io-uring               -> failure
             trace-me               -> failure
             filter-with-listener   -> failure
             filter
             read closed            -> EACCES",
            agent.pid()
        ));
    });
}

#[test]
fn the_environment_is_scrubbed_but_for_what_is_asked() {
    on_each_backend(|site| {
        let run = site.run("").under(&["env", "SOME_TOKEN=dummy", "WANTED=kept"]);
        run.options(&["--env", "WANTED", "--env", "GIVEN=a=b"]).agent().expect(
            "env SOME_TOKEN  -> ok unset
             env WANTED      -> ok kept
             env GIVEN       -> ok a=b
             env TERM        -> ok xterm
             env HOME        -> ok $SITE/home",
        );
    });
}

/// Every process of the run holds the pipe that answers come through, so its end shows that all are gone.
#[test]
fn no_process_outlives_its_warden_or_the_first_command() {
    on_each_backend(|site| {
        site.make("closed/");
        let start = || {
            let run = site.run("deny path $WORK/closed/");
            Agent::start(site, run.command(&["/bin/sh", "-c", "setsid sleep 1000 & exec $PROBE"]), None)
        };

        let mut agent = start();
        agent.tell("repeat 2 1000000000 write looping x ; write closed/leak x");
        wait_until("the loop runs", || site.has("looping"));
        agent.signal(Signal::SIGKILL);
        assert_eq!(agent.next_answer(), None);
        assert!(!site.has("closed/leak"));

        let mut agent = start();
        agent.tell("exit 7");
        assert_eq!(agent.next_answer(), None);
        agent.close().exited(7);
    });
}

#[test]
fn a_flooding_run_costs_a_quiet_one_no_call_and_no_record() {
    on_each_backend(|site| {
        site.make("flood=x quiet=x");
        let (mut flood, mut quiet) = (site.agent(""), site.agent(""));
        let (threads, times, calls) = (4, count(if in_vm() { 500 } else { 5000 }, 100_000), 50);
        flood.tell(&format!("repeat {threads} {times} open flood RDONLY"));
        (0..calls).for_each(|_| quiet.expect("read quiet -> ok x"));

        let tally: Tally =
            serde_json::from_str(flood.next_answer().unwrap().trim_start_matches("ok")).unwrap();
        assert_eq!(tally, Tally::from([("open flood RDONLY -> ok".to_owned(), threads * times)]));
        assert_eq!(quiet.finish().stream().calls("file.open", "/work/quiet"), calls);
        assert_eq!(flood.finish().stream().calls("file.open", "/work/flood"), threads * times);
    });
}
