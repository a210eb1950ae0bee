//! The writer's files, limits and failures.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use proptest::collection::vec;
use proptest::prelude::*;
use varek_common::Action;
use varek_evidence::*;

use crate::fixture::*;

/// Set in a copy of this test program that plays a warden; holds its log folder.
const CHILD: &str = "VAREK_TEST_LOG_FOLDER";

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

fn first_error(run: &mut Run) -> Error {
    let mut calls =
        (0..100_000).map(|index| run.decide(call(Action::Open, format!("/work/{index}").as_bytes(), 0)));
    calls.find_map(Result::err).expect("the stream should fail")
}

#[test]
fn repeats_are_folded_in_first_seen_order_and_refusals_are_not() {
    let mut host = Host::new();
    host.options.checkpoint_every = 100;
    let mut run = host.run();
    assert!(!run.stream.repeat(&call(Action::Open, b"/work/a", 0)));
    for path in ["/work/a", "/work/b", "/etc/x", "/work/a", "/etc/x", "/work/a"] {
        run.read(path);
    }
    run.decide(Decision { pid: 8, ..call(Action::Open, b"/work/a", 0) }).unwrap();
    assert!(run.stream.repeat(&call(Action::Open, b"/work/b", 0)));
    let summary = run.stream.finish(0).unwrap();
    let expected = [("/work/a", 3), ("/work/b", 2), ("/etc/x", 1), ("/etc/x", 1), ("/work/a", 1)];
    assert_eq!(decisions(&summary.path), expected.map(|(path, count)| (path.into(), count)));
    assert_eq!(summary.counts, Counts { allowed: 6, refused: 2, not_enforced: 0 });
    assert_eq!(host.passes(&summary.path).tally.calls, summary.counts);
}

#[test]
fn a_burst_from_several_threads_loses_no_call() {
    let mut host = Host::new();
    (host.options.checkpoint_every, host.options.segment_bytes) = (1024, 1 << 20);
    let (run, each) = (std::sync::Mutex::new(host.run()), cases(2_000, 250_000));
    std::thread::scope(|threads| {
        for _ in 0..4 {
            threads.spawn(|| {
                (0..each).for_each(|at| run.lock().unwrap().read(format!("/work/{}", at % 100_000)))
            });
        }
    });
    assert_eq!(host.passes(&run.into_inner().unwrap().finish()).tally.calls.allowed, 4 * u64::from(each));
}

#[test]
fn the_summary_and_the_stream_group_refusals_alike() {
    let host = Host::new();
    let mut run = host.run();
    ["/etc/x", "/work/.env", "/work/ok", "/work/.env"].into_iter().for_each(|path| run.read(path));
    let summary = run.stream.finish(0).unwrap();
    let (mut reader, mut read_back) = (Reader::open(&summary.path).unwrap(), Refusals::new(10));
    while let Some(entry) = reader.read().unwrap() {
        if let Record::Decision(record) = &entry.record {
            read_back.add_record(record, entry.policy);
        }
    }
    assert_eq!(read_back.groups(), summary.refusals.groups());
    let top = read_back.most_frequent_first()[0];
    assert_eq!((top.count, top.access(), top.rule.as_ref().unwrap().1.line), (2, "read", 1));
    assert_eq!(reader.policy().layers, policy(POLICY).layers);
}

#[test]
fn every_kind_of_rule_is_carried_exactly() {
    let text = "allow path glob /a/[!x-z]?/*/**/b** write\ndeny path suffix .pem lookup\nallow host 10.0.0.0/9:80-90\n";
    let (host, policy) = (Host::new(), policy(text));
    let mut reader = Reader::open(&host.run_under(policy.clone()).finish()).unwrap();
    assert_eq!(reader.read().unwrap().unwrap().policy.layers, policy.layers);
}

#[test]
fn racing_first_runs_share_one_private_key() {
    let host = Host::new();
    let streams = std::thread::scope(|threads| {
        [(); 8].map(|()| threads.spawn(|| host.run().finish())).map(|thread| thread.join().unwrap())
    });
    streams.iter().for_each(|stream| drop(host.passes(stream)));
    assert_eq!(PublicKey::load(&host.path("keys/log.key.pub")).unwrap(), host.key().public());
    assert_eq!(fs::read_dir(host.path("keys")).unwrap().count(), 2);
    assert_eq!(
        [&streams[0], &host.path("keys/log.key"), &host.path("log")].map(|path| mode(path)),
        [0o600, 0o600, 0o700]
    );

    fs::set_permissions(host.path("keys/log.key"), fs::Permissions::from_mode(0o644)).unwrap();
    assert_has(Stream::create(host.options.clone(), RunStart::default()).err().unwrap(), "chmod 600");
}

#[test]
fn a_named_log_replaces_only_an_ended_stream() {
    let mut host = Host::new();
    let (log, victim) = (host.path("run.log"), host.path("victim"));
    (host.options.file, host.options.segment_bytes) = (Some(log.clone()), 4000);
    let refusal = |host: &Host| Stream::create(host.options.clone(), RunStart::default()).err().unwrap();
    fs::write(&victim, "precious").unwrap();
    symlink(&victim, &log).unwrap();
    assert_has(refusal(&host), "symbolic link");
    fs::remove_file(&log).unwrap();
    fs::hard_link(&victim, &log).unwrap();
    assert_has(refusal(&host), "not a stream");
    fs::remove_file(&log).unwrap();

    let mut first = host.run();
    assert_has(refusal(&host), "live run");
    symlink(&victim, host.path("run.log.next")).unwrap();
    (0..40).for_each(|index| first.read(format!("/work/{index}")));
    assert_eq!(host.passes(&first.finish()).tally.records, 40);
    assert_eq!(fs::read_to_string(&victim).unwrap(), "precious");

    assert_eq!(host.passes(&host.run().finish()).tally.records, 0);
    assert_eq!(list_runs(&host.options.folder, 10).unwrap().len(), 1);
    assert_eq!(host.passes(&find_stream(&host.options.folder, None).unwrap()).tally.records, 0);
}

#[test]
fn runs_shows_live_runs_with_their_counts() {
    let host = Host::new();
    let mut live = host.run();
    let (id, _) = (live.stream.run_id().to_owned(), host.varied_run());
    drop(host.run());
    live.read("/work/a");
    live.read("/etc/x");
    std::thread::sleep(Duration::from_millis(1050));
    live.stream.tick().unwrap();
    let states =
        |recent| Vec::from_iter(list_runs(&host.options.folder, recent).unwrap().iter().map(|run| run.state));
    assert_eq!(states(9), [RunState::Incomplete, RunState::Ended, RunState::Live]);
    assert_eq!(states(0), [RunState::Live]);
    let found = RunInfo::read(&find_stream(&host.options.folder, Some(&id[..8])).unwrap()).unwrap();
    assert_eq!((found.run, found.calls), (id, Some(Counts { allowed: 1, refused: 1, not_enforced: 0 })));
}

#[test]
fn retention_removes_the_oldest_ended_runs_only() {
    let mut host = Host::new();
    host.options.segment_bytes = 4000;
    let mut live = host.run();
    (0..20).for_each(|index| live.read(format!("/work/{index}")));
    let ended = [(); 3].map(|()| host.varied_run());
    fs::write(host.path("log/notes.txt"), "").unwrap();
    let age = |path: &Path, days: u64| {
        let name = path.file_name().unwrap().to_str().unwrap();
        let parts = fs::read_dir(host.path("log")).unwrap().flatten();
        for part in parts.filter(|part| part.file_name().to_str().unwrap().starts_with(name)) {
            let time = SystemTime::now() - Duration::from_secs(days * 86_400);
            let _ = File::open(part.path()).and_then(|file| file.set_modified(time));
        }
    };
    for (path, days) in [
        (live.stream.path(), 99),
        (&host.path("log/notes.txt"), 99),
        (&ended[0], 31),
        (&ended[1], 2),
        (&ended[2], 1),
    ] {
        age(path, days);
    }
    let kept = || ended.each_ref().map(|stream| stream.exists());
    host.run().finish();
    assert_eq!(kept(), [true; 3], "a sweep was made within the last minute");
    age(&host.path("log/.swept"), 1);
    host.run().finish();
    assert_eq!(kept(), [false, true, true]);
    assert!(!Path::new(&format!("{}.1.gz", ended[0].display())).exists());
    Retention { runs: 4, ..Retention::default() }.sweep(&host.options.folder).unwrap();
    assert_eq!(kept(), [false, false, true]);
    Retention { bytes: 0, ..Retention::default() }.sweep(&host.options.folder).unwrap();
    assert_eq!(kept(), [false; 3]);
    assert!(host.path("log/notes.txt").exists());
    assert_eq!(host.passes(&live.finish()).tally.records, 20);
}

#[test]
fn the_quota_stops_the_run_for_good() {
    let mut host = Host::new();
    host.options.quota_bytes = 20_000;
    let mut run = host.run();
    assert!(matches!(first_error(&mut run), Error::Quota(20_000)));
    assert!(matches!(run.stream.tick(), Err(Error::Quota(_))) && run.stream.finish(0).is_err());
    let report = audit(run.stream.path(), &AuditOptions { allow_incomplete: true, ..host.pinned() }).unwrap();
    assert_eq!((report.failure, report.unsigned_records), (None, 0));
    assert_has(&report.notes[0], "limit_hit");
}

#[test]
fn a_full_disk_stops_the_run_and_leaves_a_stream_that_verifies() {
    let mut host = Host::new();
    if let Some(folder) = std::env::var_os(CHILD) {
        host.options.folder = folder.into();
        let mut run = host.run();
        assert_has(first_error(&mut run), "is full");
        assert!(matches!(run.decide(call(Action::Open, b"/work/0", 0)), Err(Error::DiskFull(_))));
        let report =
            audit(run.stream.path(), &AuditOptions { allow_incomplete: true, ..host.pinned() }).unwrap();
        return assert!(report.passed() && !report.complete && report.tally.records > 50, "{report:?}");
    }
    let on_small_disk = |program: &Path| {
        let mut command = Command::new("unshare");
        command.args(["-Urm", "sh", "-c", "mount -t tmpfs -o size=64k none \"$0\" && exec \"$@\""]);
        command.args([host.folder.path(), program]).env(CHILD, host.path("log"));
        command.arg("a_full_disk_stops_the_run").output()
    };
    if !on_small_disk(Path::new("true")).is_ok_and(|output| output.status.success()) {
        return skip("cannot mount a small tmpfs in a user namespace");
    }
    assert_has(
        String::from_utf8_lossy(&on_small_disk(&std::env::current_exe().unwrap()).unwrap().stdout),
        "ok. 1 passed",
    );
}

#[test]
fn a_killed_writer_leaves_a_stream_that_verifies() {
    let mut host = Host::new();
    if let Some(folder) = std::env::var_os(CHILD) {
        host.options =
            Options { checkpoint_every: 7, ..Options::new(&folder, Path::new(&folder).join("log.key")) };
        let mut run = host.run();
        host.folder.close().unwrap();
        return (0..1_000_000).for_each(|index| {
            run.read(format!("/work/{index}"));
            if index == 100 {
                eprintln!("writing");
            }
        });
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["a_killed_writer", "--nocapture"]).env(CHILD, host.path("keys"));
    let mut child = child.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stderr.take().unwrap()).read_line(&mut String::new()).unwrap();
    child.kill().and_then(|()| child.wait()).unwrap();
    let stream = find_stream(&host.path("keys"), None).unwrap();
    assert_has(host.failure(&stream), "incomplete");
    let report = audit(&stream, &AuditOptions { allow_incomplete: true, ..host.pinned() }).unwrap();
    assert!(
        report.passed() && report.tally.records >= 98 && report.tally.records.is_multiple_of(7),
        "{report:?}"
    );
}

#[test]
fn a_fifo_anchor_needs_a_reader() {
    let mut host = Host::new();
    let fifo = host.path("fifo");
    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    host.options.anchor = Some(fifo.clone());
    assert_has(Stream::create(host.options.clone(), RunStart::default()).err().unwrap(), "nobody reads");
    let receiver = File::options().read(true).write(true).open(&fifo).unwrap();
    let stream = host.varied_run();
    write_lines(
        &host.path("copy"),
        &Vec::from_iter(BufReader::new(receiver).lines().take(5).map(Result::unwrap)),
    );
    let report = audit(&stream, &AuditOptions { anchor: Some(host.path("copy")), ..host.pinned() }).unwrap();
    assert_eq!((report.failure, report.integrity), (None, Integrity::Anchored));
}

#[test]
fn an_event_cannot_pose_as_the_streams_own() {
    let host = Host::new();
    let mut run = host.run();
    assert!(run.stream.event("run_end", serde_json::json!({})).is_err());
    assert!(run.stream.event("note", serde_json::json!({ "chain": "x" })).is_err());
    run.stream.event("ring_full", serde_json::json!({ "refused": 3 })).unwrap();
    assert_has(&host.passes(&run.finish()).notes[0], "3 more calls were refused");
}

fn awkward_name() -> impl Strategy<Value = Vec<u8>> {
    let pieces = [
        "\n",
        "\"",
        "\\",
        "\x1b]0;x\x07",
        "\u{9b}31m",
        "\u{202e}",
        "\x7f",
        "é",
        "\",\"chain\":\"",
        "\u{fffd}",
        "\r",
    ];
    let piece = prop_oneof![prop::sample::select(pieces.map(Vec::from).to_vec()), vec(1..=255u8, 1..3)];
    vec(piece, 1..8).prop_map(|pieces| [b"/work/".to_vec(), pieces.concat()].concat())
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn any_name_gives_valid_json_audits_and_prints_harmlessly(names in vec(awkward_name(), 1..6)) {
        let host = Host::new();
        let mut run = host.run();
        for (pid, name) in (1..).zip(&names) {
            run.decide(Decision { pid, ..call(Action::Open, name, 0) }).unwrap();
        }
        run.decide(Decision { argv: &names, ..call(Action::Exec, b"/usr/bin/cat", 0) }).unwrap();
        let stream = run.finish();
        let harmless = |text: &str| !text.chars().any(|letter| letter.is_control() || letter == '\u{202e}');
        for line in lines(&stream) {
            prop_assert!(serde_json::from_str::<serde_json::Value>(&line).is_ok() && harmless(&line), "{line}");
        }
        prop_assert!(names.iter().all(|name| harmless(&display_safe(name))));
        prop_assert_eq!(host.passes(&stream).tally.decided_again, names.len() as u64 + 1);
        let mut reader = Reader::open(&stream).unwrap();
        while let Some(entry) = reader.read().unwrap() {
            match entry.record {
                Record::Decision(launch) if launch.action == "process.exec" => prop_assert_eq!(&launch.argv, &names),
                Record::Decision(open) => prop_assert_eq!(&*open.resolved, &names[open.seq as usize]),
                _ => {}
            }
        }
    }
}
