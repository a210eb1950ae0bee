//! An allowed call is never unrecorded: not in a burst, not with the warden stalled, and not on a full disk.

use std::fs::File;

use nix::sys::signal::Signal;
use varek_tests::{Backend, Finished, Site, Tally, count, must_succeed, on_each_backend};
use varek_vm_tests::{Mount, needs_vm};

const THREADS: usize = 4;

#[test]
fn a_burst_of_opens_loses_no_record_and_has_none_refused() {
    needs_vm!();
    let (opens, files) = (count(20_000, 1_000_000), count(2000, 100_000));
    let site = Site::new(Backend::Bpf);
    make_files(&site, files);
    let mut agent = site.agent("");
    let tally = agent.tally(&format!("burst {THREADS} {} {files}", opens / THREADS));
    assert_eq!(tally, Tally::from([("ok".to_owned(), opens)]));
    let run = agent.finish();
    assert_eq!(recorded_opens(&site, &run), (opens, files));
    site.varek(&["audit", run.log()]).exited(0);
}

#[test]
fn with_its_warden_stalled_a_run_is_refused_what_cannot_be_recorded_and_no_other_is() {
    needs_vm!();
    let site = Site::new(Backend::Bpf);
    // A long name fills the ring in fewer calls.
    let name = "7".repeat(250);
    site.write(&name, "text");
    let (mut stalled, mut other) = (site.agent(""), site.agent(""));
    stalled.signal(Signal::SIGSTOP);
    let (mut allowed, mut refused) = (0, 0);
    while refused == 0 {
        assert!(allowed * name.len() < 64 << 20, "the ring never filled");
        for (answer, times) in stalled.tally(&format!("repeat 1 2000 open {name} RDONLY")) {
            *(if answer.ends_with("ok") { &mut allowed } else { &mut refused }) += times;
        }
    }
    other.expect(&format!("read {name} -> ok text"));
    stalled.signal(Signal::SIGCONT);
    let run = stalled.finish();
    assert_eq!(recorded_opens(&site, &run), (allowed, 1));
    // The probe's runtime may have made calls of its own while the ring was full.
    let counted =
        run.stderr.split_once(" calls were refused").and_then(|(start, _)| start.rsplit(' ').next());
    let counted: usize = counted.expect("the run says that it was refused calls").parse().unwrap();
    assert!((refused..refused + 10).contains(&counted), "{refused} were refused, and {counted} counted");
    // Whoever audits the stream must learn that it lacks these refusals.
    site.varek(&["audit", run.log()]).exited(0).said(&format!(" {counted}"));
}

#[test]
fn a_full_disk_stops_the_run() {
    needs_vm!();
    on_each_backend(|site| {
        let _disk = Mount::new(site, "tmpfs", "../logs", "size=256k");
        make_files(site, 2000);
        let mut agent = site.agent("");
        agent.expect("read 0");
        agent.tell("burst 1 1000000000 2000");
        assert_eq!(agent.next_answer(), None);
        let run = agent.close().exited(125);
        assert!(run.stderr.contains("space") || run.stderr.contains("full"), "{}", run.stderr);
        site.varek(&["audit", "--allow-incomplete", run.log()]).exited(0);
    });
}

fn make_files(site: &Site, files: usize) {
    let folder = site.path("");
    for name in 0..files {
        File::create(folder.join(name.to_string())).unwrap();
    }
}

/// How many allowed opens of numbered files the stream's segments hold, and of how many files. The stream may be
/// far too big to parse here.
fn recorded_opens(site: &Site, run: &Finished) -> (usize, usize) {
    const COUNT: &str = r#"zcat -f "$1"* | awk '
        /"action":"file.open"/ && /"decision_final":"ALLOW"/ && match($0, /\/work\/[0-9]+"/) {
            if (!seen[substr($0, RSTART, RLENGTH)]++) files++
            opens += match($0, /"count":[0-9]+/) ? substr($0, RSTART + 8, RLENGTH - 8) : 1
        }
        END { printf "%d %d", opens, files }'"#;
    let counts = must_succeed(&mut site.command(&["sh", "-c", COUNT, "sh", run.log()]));
    let (opens, files) = counts.split_once(' ').unwrap();
    (opens.parse().unwrap(), files.parse().unwrap())
}
