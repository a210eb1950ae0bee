//! The evidence commands' output and exit statuses, on streams written through the library.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use serde_json::Value;
use tempfile::TempDir;
use varek_common::Action;
use varek_evidence::{Decision, Options, Policy, RunStart, Stream};
use varek_policy::{Layers, Places, Role, parse_layer};
use varek_solver::Solver;

const POLICY: &[u8] = b"deny path suffix /.env because \"holds secrets\"\nallow path /work/\n";

struct Host(TempDir);

impl Host {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.0.path().display())
    }

    fn start(&self, dry_run: bool) -> Stream {
        let places = Places::beneath(self.0.path(), self.0.path());
        let layers = Arc::new(Layers(vec![parse_layer(Role::Policy, "own.policy", POLICY).unwrap()]));
        let policy =
            Policy { layers: layers.clone(), shadow: dry_run.then(|| layers.clone()), ..Policy::default() };
        let start = RunStart { command: vec![b"agent\x1b[2J".into()], policy, ..RunStart::default() };
        let options =
            Options { anchor: Some(self.path("anchor").into()), ..Options::new(places.log_dir, places.key) };
        let (mut stream, solver) = (Stream::create(options, start).unwrap(), Solver::new(layers));
        for path in [b"/work/a".as_slice(), b"/work/.env", b"/etc/\x1b]0;x\x07\n\xff", b"/work/.env"] {
            let ruling = solver.decide(&varek_policy::Question::Open { path, flags: 0 });
            let usual = Decision::new(Action::Open, path, 0, ruling.verdict);
            stream
                .decision(&Decision { rule: ruling.rule, certificate: Some(&ruling.certificate), ..usual })
                .unwrap();
        }
        stream
    }

    fn ended_run(&self) -> PathBuf {
        self.start(false).finish(0).unwrap().path
    }

    /// Checks the status, and that the output has each of `wanted` and nothing that drives a terminal.
    #[track_caller]
    fn varek(&self, arguments: &[&str], status: i32, wanted: &[&str]) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_varek"));
        let output = command.args(arguments).env("VAREK_STATE_DIR", self.0.path()).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.code(), Some(status), "{text}");
        assert!(wanted.iter().all(|wanted| text.contains(wanted)), "{wanted:?} in {text}");
        assert!(!text.chars().any(|letter| letter.is_control() && letter != '\n'), "{text:?}");
        text
    }

    #[track_caller]
    fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.varek(&[arguments, &["--json"]].concat(), 0, &[])).unwrap()
    }
}

#[test]
fn audit_tells_a_pass_a_failure_a_dry_run_and_bad_input_apart() {
    let host = Host::new();
    host.varek(&["audit"], 2, &["no stream yet"]);
    let stream = host.ended_run();
    host.varek(&["audit"], 0, &["integrity: signed\n", "this host's own key", "PASS"]);
    fs::write(host.path("varek.conf"), format!("[varek]\nanchor = {}\n", host.path("anchor"))).unwrap();
    assert_eq!(host.json(&["audit"])["integrity"], "signed, anchored");
    host.varek(&["audit", "--run", "0123456789", stream.to_str().unwrap()], 1, &["another run"]);
    host.varek(&["audit", "no-such.log"], 2, &["no-such.log"]);

    fs::write(&stream, fs::read_to_string(&stream).unwrap().replace("/work/a", "/work/b")).unwrap();
    host.varek(&["audit"], 1, &["FAIL", ".log:2: "]);
    host.start(true).finish(0).unwrap();
    host.varek(&["audit"], 3, &["dry run"]);
    let _live = host.start(false);
    host.varek(&["audit"], 1, &["still going"]);
    host.varek(&["audit", "--allow-incomplete"], 0, &["incomplete"]);
    assert_eq!(
        host.json(&["audit", "--list-runs", "--anchor", &host.path("anchor")]).as_array().unwrap().len(),
        3
    );
}

#[test]
fn a_foreign_key_is_pinned_only_when_given() {
    let (host, other) = (Host::new(), Host::new());
    let (own, foreign) = (host.ended_run(), other.ended_run());
    host.varek(&["audit", foreign.to_str().unwrap()], 0, &["integrity: signed, key not pinned"]);
    other.varek(&["export", "--format", "bundle", "-o", &host.path("bundle")], 0, &[]);
    host.varek(
        &["audit", &host.path("bundle"), "--pubkey", &other.path("log.key.pub")],
        0,
        &["integrity: signed\n"],
    );
    fs::copy(foreign, own).unwrap();
    host.varek(&["audit"], 1, &["not this host's key"]);
}

#[test]
fn runs_and_refusals_report_counts_and_rules() {
    let host = Host::new();
    let ended = host.start(false).finish(7).unwrap();
    let refusals =
        ["2  read /work/.env", "own.policy:1: deny path suffix", "holds secrets", "no rule allows it"];
    host.varek(&["refusals"], 0, &refusals);
    host.varek(&["refusals", "--not-enforced"], 0, &["no refusals"]);
    let _live = host.start(false);
    let top = host.json(&["refusals", &ended.run[..8], "-n", "1"]);
    assert_eq!([&top["total"], &top["not_shown"], &top["refusals"][0]["rule"]["line"]], [3, 1, 1]);
    host.varek(&["runs"], 0, &["live", "exit 7", &ended.run]);
    assert_eq!(host.json(&["runs"])[1]["calls"]["refused"], 3);
}

#[test]
fn exports_are_signed_and_never_overwrite_their_stream() {
    let host = Host::new();
    let (stream, bom) = (host.ended_run(), host.path("bom.json"));
    host.varek(&["export", "--format", "cyclonedx", "-o", &bom], 0, &[]);
    host.varek(&["export", "--verify", &bom], 0, &["PASS"]);
    host.varek(&["export", "--no-sign", "-o", &bom], 0, &[]);
    host.varek(&["export", "--verify", &bom], 1, &["not signed"]);
    host.varek(&["export", "--format", "ocsf", "-o", stream.to_str().unwrap()], 2, &["the stream itself"]);
    host.varek(&["export", "--format", "ocsf", "--follow"], 0, &["the audit passed"]);
}

#[test]
fn the_c_implementations_files_verify() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/compat/stream");
    if !folder.exists() {
        return varek_tests::skip("../shared/compat is absent");
    }
    let [log, key, policy, anchor, bom] =
        ["verdicts.log", "log.key.pub", "policy.txt", "anchor", "bom.cdx.json"]
            .map(|name| folder.join(name).display().to_string());
    let host = Host::new();
    host.varek(
        &["audit", &log, "--pubkey", &key, "--policy", &policy, "--anchor", &anchor],
        0,
        &["signed, anchored"],
    );
    host.varek(&["export", "--verify", &bom, "--pubkey", &key], 0, &["PASS"]);
    host.varek(&["refusals", &log], 0, &["data/secret", "line 10"]);
}
