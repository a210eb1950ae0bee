//! A host with a log folder and a key, on which tests play the warden.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ring::digest::{SHA256, digest};
use tempfile::TempDir;
use varek_common::{Action, flags};
use varek_evidence::*;
use varek_policy::{Layers, Role, Verdict, parse_layer};
use varek_solver::Solver;
pub use varek_tests::skip;

pub const POLICY: &str = "deny path glob /work/**/.env because \"holds secrets\"
allow path /work/
allow path /usr/ readonly
allow path contains /cache/ readonly
deny exec /usr/bin/git argv push --force
allow exec prefix /usr/bin/
allow host 10.1.2.3:443
allow host unix:/run/db.sock
";
const KEYSTONE: &str = "deny path /work/keys/\nallow path /\nallow exec prefix /\nallow host 0.0.0.0/0
allow host unix:/run/db.sock\n";

pub struct Host {
    pub folder: TempDir,
    pub options: Options,
}

pub struct Run {
    pub stream: Stream,
    pub solver: Solver,
}

pub fn policy(text: &str) -> Policy {
    let layers = [(Role::Keystone, "keystone", KEYSTONE), (Role::Policy, "test.policy", text)]
        .map(|(role, name, text)| parse_layer(role, name, text.as_bytes()).unwrap());
    let layers = Arc::new(Layers(layers.into()));
    Policy { path: "test.policy".into(), sha256: sha256_hex(text.as_bytes()), layers, ..Policy::default() }
}

pub fn start(policy: Policy) -> RunStart {
    RunStart {
        command: vec![b"/usr/bin/agent".into()],
        backend: "notify".into(),
        inherited: vec![Inherited::new(b"/var/out.txt", flags::WRONLY)],
        policy,
        ..RunStart::default()
    }
}

impl Host {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let options = Options::new(folder.path().join("log"), folder.path().join("keys/log.key"));
        Self { folder, options: Options { checkpoint_every: 4, ..options } }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn key(&self) -> SigningKey {
        SigningKey::load_or_create(self.options.key.as_ref().unwrap()).unwrap()
    }

    pub fn pinned(&self) -> AuditOptions {
        AuditOptions { pubkey: Some(self.key().public()), ..AuditOptions::default() }
    }

    pub fn run(&self) -> Run {
        self.run_under(policy(POLICY))
    }

    pub fn run_under(&self, policy: Policy) -> Run {
        let solver = Solver::new(policy.layers.clone());
        Run { stream: Stream::create(self.options.clone(), start(policy)).unwrap(), solver }
    }

    /// A finished run with most kinds of record.
    pub fn varied_run(&self) -> PathBuf {
        let mut run = self.run();
        let argv = [b"agent".to_vec(), b"--go".to_vec()];
        run.decide(Decision { argv: &argv, first: true, ..call(Action::Exec, b"/opt/agent", 0) }).unwrap();
        for (action, object, word) in [
            (Action::Open, "/usr/lib/libc.so.6", flags::CLOEXEC),
            (Action::Map, "/usr/lib/libc.so.6", 0),
            (Action::Open, "/work/a/.env", 0),
            (Action::Stat, "/var/cache/x", 0),
            (Action::Open, "/work/out", flags::RENAME_TO),
            (Action::RenameFrom, "/work/out", flags::RENAME_FROM),
            (Action::RenameTo, "/work/done", flags::RENAME_TO),
            (Action::Watch, "/work/done", 0),
            (Action::Connect, "10.1.2.3:443", 0),
            (Action::Connect, "[2001:db8::1]:443", 0),
            (Action::Connect, "unix:/run/db.sock", 0),
            (Action::Bind, "0.0.0.0:80", 0),
            (Action::Open, "/etc/shadow", 0),
        ] {
            run.decide(call(action, object.as_bytes(), word)).unwrap();
        }
        run.finish()
    }

    #[track_caller]
    pub fn passes(&self, stream: &Path) -> Report {
        let report = audit(stream, &self.pinned()).unwrap();
        assert_eq!(report.failure, None);
        report
    }

    #[track_caller]
    pub fn failure(&self, stream: &Path) -> String {
        audit(stream, &self.pinned()).unwrap().failure.expect("the audit should fail")
    }
}

pub fn call(action: Action, object: &[u8], word: u32) -> Decision<'_> {
    Decision { pid: 7, ..Decision::new(action, object, word, Verdict::Satisfied) }
}

impl Run {
    /// Records the call with the solver's verdict.
    pub fn decide(&mut self, call: Decision) -> Result<(), Error> {
        let ruling = self.solver.decide(&call.question().unwrap());
        let Decision { verdict, allowed, reason, errno, .. } =
            Decision::new(call.action, call.resolved, call.flags, ruling.verdict);
        let (rule, certificate) = (ruling.rule, Some(&ruling.certificate));
        self.stream.decision(&Decision { verdict, allowed, reason, errno, rule, certificate, ..call })
    }

    pub fn read(&mut self, path: impl AsRef<[u8]>) {
        self.decide(call(Action::Open, path.as_ref(), 0)).unwrap();
    }

    pub fn finish(mut self) -> PathBuf {
        self.stream.finish(0).unwrap().path
    }
}

pub fn lines(path: &Path) -> Vec<String> {
    fs::read_to_string(path).unwrap().lines().map(str::to_owned).collect()
}

pub fn write_lines(path: &Path, lines: &[String]) {
    fs::write(path, lines.join("\n") + "\n").unwrap();
}

/// Chains and signs lines afresh, from the format's description rather than with the writer's code.
pub fn reseal(lines: &[String], key: &SigningKey) -> Vec<String> {
    let mut hash = digest(&SHA256, b"VAREK-LOG-CHAIN-1");
    let seal = |line: &String| {
        let (body, tail) = line.rsplit_once(",\"chain\":").unwrap();
        hash = digest(&SHA256, &[hash.as_ref(), body.as_bytes()].concat());
        let signature = hex::encode(key.sign(&[b"VAREK-LOG-SIG-1", hash.as_ref()].concat()));
        let signature =
            if tail.contains("sig") { format!(",\"sig\":\"{signature}\"") } else { String::new() };
        format!("{body},\"chain\":\"{}\"{signature}}}", hex::encode(hash))
    };
    lines.iter().map(seal).collect()
}

/// Each decision's object and count.
pub fn decisions(stream: &Path) -> Vec<(Vec<u8>, u64)> {
    let (mut reader, mut found) = (Reader::open(stream).unwrap(), Vec::new());
    while let Some(entry) = reader.read().unwrap() {
        if let Record::Decision(record) = entry.record {
            found.push((record.resolved.to_vec(), record.count));
        }
    }
    found
}

#[track_caller]
pub fn assert_has(text: impl ToString, wanted: &str) {
    let text = text.to_string();
    assert!(text.contains(wanted), "`{wanted}` is not in: {text}");
}

pub fn cases(quick: u32, full: u32) -> u32 {
    if std::env::var_os("VAREK_TEST_FULL").is_some_and(|value| value == "1") { full } else { quick }
}

pub fn seeded(quick: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(4);
    proptest::test_runner::Config {
        cases: cases(quick, quick * 50),
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
