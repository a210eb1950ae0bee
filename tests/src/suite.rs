//! What all tests of one process share: its settings, and a folder that goes when the process does.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, fmt, fs};

use crate::Site;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Bpf,
    Notify,
}

impl Backend {
    /// The backends that this host must have.
    pub fn under_test() -> Vec<Self> {
        let names = env::var("VAREK_TEST_BACKENDS").unwrap_or_else(|_| "notify".to_owned());
        let backend = |name| match name {
            "bpf" => Self::Bpf,
            "notify" => Self::Notify,
            _ => panic!("VAREK_TEST_BACKENDS names {name:?}; use bpf, notify or bpf,notify"),
        };
        names.split([',', ' ']).map(backend).collect()
    }

    /// Who decides a plain file call, as records spell it.
    pub fn decides_via(self) -> &'static str {
        match self {
            Self::Bpf => "kernel",
            Self::Notify => "mediator",
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Bpf => "bpf",
            Self::Notify => "notify",
        })
    }
}

/// Runs a test in a fresh site for each backend, and fails once all have had their turn.
pub fn on_each_backend(test: impl Fn(&Site)) {
    let fails = |&backend: &Backend| {
        eprintln!("== on {backend}");
        catch_unwind(AssertUnwindSafe(|| test(&Site::new(backend)))).is_err()
    };
    let failed: Vec<_> = Backend::under_test().into_iter().filter(fails).collect();
    assert!(failed.is_empty(), "failed on {failed:?}");
}

/// A site on the first backend, for behaviour in which the backend plays no part.
pub fn any_site() -> Site {
    Site::new(Backend::under_test()[0])
}

/// The first count by default, the second under `VAREK_TEST_FULL=1`.
pub fn count(usual: usize, full: usize) -> usize {
    if env::var_os("VAREK_TEST_FULL").is_some_and(|value| value == "1") { full } else { usual }
}

pub fn in_vm() -> bool {
    env::var_os("VAREK_TEST_VM").is_some()
}

/// Whether this is an emulated kernel, which is slow, and not all tests were asked for.
pub fn is_brief() -> bool {
    in_vm() && count(0, 1) == 0
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// Says that the running test is skipped, past the test runner's capture of output.
pub fn skip(why: &str) {
    let thread = std::thread::current();
    // In one write, or two tests' lines mix and are counted as one.
    let line = format!("SKIP {}: {why}\n", thread.name().unwrap_or("test"));
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// How long anything may take before it counts as hung.
pub fn patience() -> Duration {
    Duration::from_secs(count(60, 3600) as u64)
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < patience(), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(if in_vm() { 40 } else { 5 }));
    }
}

/// Runs a program of the host's, unconfined, and gives its output. It must succeed.
#[track_caller]
pub fn must_succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

pub fn varek_binary() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| executable("VAREK_BIN", "varek"));
    &PATH
}

pub fn probe_binary() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| executable("VAREK_PROBE", "varek-probe"));
    &PATH
}

fn executable(variable: &str, name: &str) -> PathBuf {
    let test = env::current_exe().expect("the test executable has a path");
    let beside =
        || test.ancestors().skip(1).take(2).map(|folder| folder.join(name)).find(|path| path.is_file());
    let path =
        env::var_os(variable).map(PathBuf::from).or_else(beside).and_then(|path| path.canonicalize().ok());
    path.unwrap_or_else(|| panic!("no {name}: run `cargo build -p varek -p varek-tests`, or set {variable}"))
}

/// When its input closes, which is when the tests end however they do, this stops their daemons and tidies up.
const JANITOR: &str = r#"
trap '' INT HUP TERM
read -r _
for file in "$1"/state/run/daemon.pid "$1"/*/state/run/daemon.pid; do
    read -r pid <"$file"
    grep -qaF "$1" "/proc/$pid/environ" "/proc/$pid/cmdline" && kill "$pid"
done
chmod -R u+rwx "$1"
rm -rf "$1"
"#;

/// The folder that holds every site and the shared state. It avoids `/tmp`, which a run sees as its own.
pub(crate) fn suite_folder() -> &'static Path {
    static SUITE: LazyLock<(PathBuf, Child)> = LazyLock::new(|| {
        let folder = tempfile::Builder::new().prefix("varek-suite-").tempdir_in("/var/tmp");
        let folder = folder.expect("/var/tmp is writable").keep().canonicalize().unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        let mut janitor = Command::new("/bin/sh");
        janitor.args(["-c", JANITOR, "janitor"]).arg(&folder);
        let janitor = janitor.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        (folder, janitor.expect("sh starts"))
    });
    &SUITE.0
}
