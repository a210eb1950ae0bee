//! Signals do not break calls, and a call that blocks holds up no other.

use std::net::{SocketAddr, TcpListener, TcpStream};

use varek_tests::{count, in_vm, on_each_backend};

#[test]
fn a_storm_of_sigchld_never_gives_a_wrong_answer() {
    let rounds = count(if in_vm() { 40 } else { 1000 }, 20_000);
    let script = format!(
        "i=0 wrong=0
         while [ $i -lt {rounds} ]; do
             true & [ -e file ] || wrong=$((wrong + 1))
             true & [ -r file ] || wrong=$((wrong + 1))
             true & if [ -e closed ]; then wrong=$((wrong + 1)); fi
             i=$((i + 1))
             # dash searches every job that it has not waited for.
             [ $((i % 100)) != 0 ] || wait
         done
         echo $wrong of $i"
    );
    on_each_backend(|site| {
        site.make("file=x closed=x");
        for setting in ["", "lookups strict"] {
            let run = site.run(&format!("{setting}\ndeny path exact $WORK/closed"));
            let run = run.output(&["/usr/bin/dash", "-c", &script]).exited(0);
            assert_eq!((run.stdout, run.stderr), (format!("0 of {rounds}\n"), String::new()), "{setting}");
        }
    });
}

#[test]
fn blocked_calls_hold_up_nothing_and_can_be_interrupted() {
    // A listener whose queue is full lets a connect hang.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let slow: SocketAddr = listener.local_addr().unwrap();
    rustix::net::listen(&listener, 0).unwrap();
    let _queued = TcpStream::connect(slow).unwrap();
    on_each_backend(|site| {
        site.make("file=text");
        let mut agent = site.agent(&format!("allow host {slow}"));
        agent.expect(&format!("mkfifo fifo\nmkfifo silent\nbegin connect {slow}"));
        agent.expect(&"begin read silent\n".repeat(20));
        agent.expect(
            "begin read fifo
             run /usr/bin/timeout 0.5 /usr/bin/cat silent   -> ok 124
             read file                                      -> ok text
             append fifo through
             join                                           -> ok ok through

             # A traced process wakes for a signal that it ignores; it must not see that.
             wait-beside /usr/bin/sleep 0.3",
        );
        agent.finish();
    });
}
