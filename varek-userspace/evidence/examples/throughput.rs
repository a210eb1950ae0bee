//! Measures the stream: `cargo run --release -p varek-evidence --example throughput [RECORDS]`.
//!
//! Times are CPU time where they say so, so that a busy host gives usable figures. Each is the best of three.

use std::error::Error;
use std::fs;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use varek_common::Action;
use varek_evidence::*;
use varek_policy::{Layers, Role, Verdict, parse_layer};
use varek_solver::Solver;

const OLD_STREAMS: usize = 10_000;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    if let [mode, stream] = &arguments[..]
        && mode == "audit"
    {
        return audit_and_print_peak(stream.as_ref());
    }
    let records: usize = arguments.first().map_or(Ok(200_000), |count| count.parse())?;
    let folder = tempfile::tempdir()?;
    let options = Options::new(folder.path().join("log"), folder.path().join("log.key"));
    let one_file =
        Options { file: Some(folder.path().join("one.log")), segment_bytes: u64::MAX, ..options.clone() };
    let paths = Vec::from_iter(
        (0..records).map(|at| format!("/home/dev/project/target/debug/build/unit-{at:08}/out.rs")),
    );

    let calling = cpu(UsageWho::RUSAGE_THREAD, || write(&options, &paths, records));
    let all = cpu(UsageWho::RUSAGE_SELF, || write(&options, &paths, records));
    let bytes = fs::read(write(&one_file, &paths, records))?;
    let hashing = cpu(UsageWho::RUSAGE_THREAD, || sha256_hex(&bytes));
    println!(
        "write, distinct paths: {:.0} ns of CPU a record ({:.0} with compression), {} bytes each, {:.2}x SHA-256",
        calling * 1e9 / records as f64,
        all * 1e9 / records as f64,
        bytes.len() / records,
        calling / hashing,
    );
    let folding = cpu(UsageWho::RUSAGE_THREAD, || write(&options, &paths[..records.min(200)], 10 * records));
    println!("write, 200 paths repeated: {:.0} ns of CPU a call", folding * 1e8 / records as f64);

    for count in [records, 10 * records] {
        let stream = write(&one_file, &paths, count);
        let run = |command: &mut Command| {
            let mut output = None;
            let seconds = cpu(UsageWho::RUSAGE_CHILDREN, || output = command.output().ok());
            let output =
                output.filter(|output| output.status.success()).ok_or("a measured command failed")?;
            Ok::<_, &str>((seconds, String::from_utf8_lossy(&output.stdout).trim().to_owned()))
        };
        let (auditing, peak) = run(Command::new(std::env::current_exe()?).arg("audit").arg(&stream))?;
        let (summing, _) = run(Command::new("sha256sum").arg(&stream))?;
        println!("audit of {count}: {auditing:.2} s of CPU, {:.2}x sha256sum, {peak}", auditing / summing);
    }

    for index in 0..OLD_STREAMS {
        fs::write(options.folder.join(format!("verdicts-old-{index}.log")), "")?;
    }
    for rules in [20, 200, 10_000] {
        let start = RunStart { policy: policy(rules), ..RunStart::default() };
        let mut times = Vec::from_iter((0..101).map(|_| {
            let began = Instant::now();
            let path = Stream::create(options.clone(), start.clone()).unwrap().finish(0).unwrap().path;
            (began.elapsed(), fs::metadata(path).unwrap().len())
        }));
        times.sort();
        let (median, bytes) = times[times.len() / 2];
        println!(
            "create and finish, {rules} rules, {OLD_STREAMS} old streams: median {median:.2?}, {bytes} bytes"
        );
    }
    Ok(())
}

/// A keystone, and a policy of denies on names before the allow that decides.
fn policy(rules: usize) -> Policy {
    let denies = (1..rules).map(|index| match index % 4 {
        0 => format!("deny path glob /**/.secret{index}/**\n"),
        _ => format!("deny path /home/dev/.config/tool{index}/\n"),
    });
    let own = String::from_iter(denies) + "allow path /home/dev/project/\n";
    let layers = [(Role::Keystone, "deny path /var/log/varek/\nallow path /\n"), (Role::Policy, &own)]
        .map(|(role, text)| parse_layer(role, "bench", text.as_bytes()).unwrap());
    Policy { layers: Arc::new(Layers(layers.into())), ..Policy::default() }
}

/// One certificate serves for all the paths, so the solver's time is not counted.
fn write(options: &Options, paths: &[String], calls: usize) -> PathBuf {
    let policy = policy(200);
    let first = Decision::new(Action::Open, paths[0].as_bytes(), 0x80000, Verdict::Satisfied);
    let ruling = Solver::new(policy.layers.clone()).decide(&first.question().unwrap());
    let first = Decision { pid: 43210, rule: ruling.rule, certificate: Some(&ruling.certificate), ..first };
    let mut stream = Stream::create(options.clone(), RunStart { policy, ..RunStart::default() }).unwrap();
    for path in paths.iter().cycle().take(calls).map(String::as_bytes) {
        stream.decision(&Decision { target: path, resolved: path, ..first }).unwrap();
    }
    stream.finish(0).unwrap().path
}

fn audit_and_print_peak(stream: &Path) -> Result<(), Box<dyn Error>> {
    let report = audit(stream, &AuditOptions::default())?;
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no peak memory")?;
    println!("peak {}, {} decided again", peak.trim(), report.tally.decided_again);
    report.failure.map_or(Ok(()), |failure| Err(failure.into()))
}

/// Seconds of user and system time.
fn cpu<T>(who: UsageWho, mut work: impl FnMut() -> T) -> f64 {
    let used =
        || getrusage(who).map(|usage| (usage.user_time() + usage.system_time()).num_microseconds()).unwrap();
    let once = |_| {
        let before = used();
        black_box(work());
        (used() - before) as f64 / 1e6
    };
    (0..3).map(once).fold(f64::MAX, f64::min)
}
