//! `cargo xtask test`.

mod report;
mod suites;

use std::ffi::OsString;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result};

use self::report::{Outcome, Stage, Tally};
use self::suites::{BEHAVIOUR, Executable, VM_ONLY};
use crate::vm::{self, Choice, Job, Machine, Series, System};
use crate::{cache, ebpf, tools, workspace};

/// Where in the cache `.ci/run` leaves what some tests need, and the variable that tells them.
const INSTALLED_BY_CI: [(&str, &str); 3] = [
    ("VAREK_TEST_PYTHON", "python/bin/python"),
    ("VAREK_TEST_KUBERNETES", "conda/bin"),
    ("VAREK_TEST_NRI_CONTAINERD", "containerd/usr/bin"),
];
/// When both guests run at small counts, each leaves these slow modules to the other. The first guest also has the
/// cases to run, and leaves `notify` to the second and to this host.
const LEFT_TO_THE_OTHER: [&[&str]; 2] =
    [&["advice::", "disposable::", "egress::", "farm::"], &["identity::", "metrics::", "plans::"]];
const NOBODY: u32 = 65534;
const EMULATION_SLOWDOWN: &str = "20";
const FULL_TIMEOUT_S: u64 = 4 * 3600;

#[derive(clap::Args, Default)]
pub struct Args {
    /// Use the full counts in races and property tests, and two CPUs in each VM
    #[arg(long)]
    full: bool,
    #[arg(long, conflicts_with_all = ["vm_only", "kernel", "distro", "image"])]
    host_only: bool,
    #[arg(long)]
    vm_only: bool,
    #[command(flatten)]
    only: Choice,
    /// Run only the tests and acceptance cases whose names contain this
    #[arg(default_value = "", hide_default_value = true)]
    filter: String,
}

#[derive(clap::Args)]
pub struct Soak {
    #[arg(long, default_value_t = 10)]
    minutes: u64,
    /// Soak `bpf` in a VM with this kernel, instead of `notify` on this host
    #[arg(long)]
    kernel: Option<Series>,
}

impl Soak {
    pub fn main(&self) -> Result<u8> {
        let varek = workspace::build_release_varek()?;
        let built = suites::build(&["-pvarek-tests"])?;
        let suite = built.iter().find(|it| it.is_test).context("cargo built no test executables")?;
        let words =
            [suite.path.as_os_str(), "farm::soak".as_ref(), "--nocapture".as_ref()].map(OsString::from);
        let env = |varek: &Path, backend: &str| {
            let seconds = (60 * self.minutes).to_string();
            let pairs = [
                ("BIN", varek.as_os_str()),
                ("TEST_BACKENDS", backend.as_ref()),
                ("TEST_SOAK", seconds.as_ref()),
            ];
            pairs.map(|(name, value)| (OsString::from(format!("VAREK_{name}")), value.to_owned())).to_vec()
        };
        let Some(series) = self.kernel else {
            return Ok(tools::shell_status(command(&words).envs(env(&varek, "notify")).status()?));
        };
        let job = Job {
            env: env(vm::GUEST_VAREK.as_ref(), "bpf"),
            ..Job::new(words.into(), workspace::root().into())
        };
        let machine =
            Machine { timeout: 60 * self.minutes + FULL_TIMEOUT_S, ..Machine::new(System::Kernel(series)) };
        machine.run(&job, &mut io::stdout(), &mut io::stderr())
    }
}

pub fn main(args: &Args) -> Result<u8> {
    let both = || Series::chosen(None).into_iter().rev().map(System::Kernel).collect();
    let machine = |system| {
        let usual = Machine::new(system);
        if args.full { Machine { smp: 2, timeout: FULL_TIMEOUT_S, ..usual } } else { usual }
    };
    let systems = args.only.system()?.map_or_else(both, |system| vec![system]);
    run(args, systems.into_iter().map(machine).collect())
}

pub fn whole_suite_in(machine: Machine) -> Result<u8> {
    run(&Args { vm_only: true, ..Args::default() }, vec![machine])
}

fn run(args: &Args, machines: Vec<Machine>) -> Result<u8> {
    let varek = workspace::build_release_varek()?;
    let selection = if args.vm_only { &["-pvarek-tests", "-pvarek-vm-tests"][..] } else { &["--workspace"] };
    let built = suites::build(selection)?;
    let mut outcomes = Vec::new();
    if !args.vm_only {
        outcomes.push(args.on_host(&varek));
        if tools::is_root()? {
            outcomes.push(args.without_root(&varek, &built)?);
        }
        outcomes.extend(args.cases_on_host(&varek)?);
    }
    if !args.host_only {
        outcomes.extend(args.in_vms(machines, &built)?);
    }
    Ok(summarise(&outcomes))
}

fn summarise(outcomes: &[Outcome]) -> u8 {
    println!();
    for Outcome { label, tally, seconds, failures } in outcomes {
        println!("[{label}] {tally} in {seconds} s");
        for failure in failures {
            println!("    failed: {failure}");
        }
    }
    let total: Tally = outcomes.iter().map(|outcome| outcome.tally).sum();
    let nothing_ran = total == Tally::default();
    if nothing_ran {
        println!("no test matches the filter");
    }
    println!("{total}");
    u8::from(total.failed > 0 || nothing_ran)
}

fn command(words: &[OsString]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

impl Args {
    fn env(&self, varek: &Path, backends: &str) -> Vec<(OsString, OsString)> {
        let mut env =
            vec![("VAREK_BIN".into(), varek.into()), ("VAREK_TEST_BACKENDS".into(), backends.into())];
        env.extend(self.full.then(|| ("VAREK_TEST_FULL".into(), "1".into())));
        env
    }

    fn on_host(&self, varek: &Path) -> Outcome {
        let mut cargo = workspace::cargo();
        cargo
            .args(["test", "--workspace", "--no-fail-fast", "--", &self.filter])
            .envs(self.env(varek, "notify"));
        for (name, place) in INSTALLED_BY_CI {
            let path = cache::root().ok().map(|cache| cache.join(place));
            cargo.envs(
                path.filter(|path| path.exists() && env::var_os(name).is_none()).map(|path| (name, path)),
            );
        }
        Stage::new("host").run(cargo)
    }

    /// The checkout may lie where only root can read, so this runs copies, laid out as in the target folder.
    fn without_root(&self, varek: &Path, built: &[Executable]) -> Result<Outcome> {
        let home = workspace::scratch("home")?;
        let programs = workspace::scratch("programs")?;
        chown(&home, Some(NOBODY), Some(NOBODY))?;
        chown(&programs, Some(NOBODY), Some(NOBODY))?;
        let copy = |original: &Path| -> Result<PathBuf> {
            let copy = programs.path().join(original.strip_prefix(workspace::target())?);
            fs::create_dir_all(copy.with_file_name(""))?;
            fs::copy(original, &copy)?;
            Ok(copy)
        };
        let mut tests = Vec::new();
        for executable in built.iter().filter(|executable| executable.belongs_to(BEHAVIOUR)) {
            let copy = copy(&executable.path)?;
            tests.extend(executable.is_test.then_some(copy));
        }
        let mut suite = command(&suites::command(tests, &self.filter, &[])?);
        suite.uid(NOBODY).gid(NOBODY).current_dir(&home).env_clear().envs(self.env(&copy(varek)?, "notify"));
        suite.env("HOME", home.path()).env("PATH", "/usr/local/bin:/usr/bin:/bin").env("LANG", "C.UTF-8");
        Ok(Stage::new("host, no root").run(suite))
    }

    fn cases_on_host(&self, varek: &Path) -> Result<Option<Outcome>> {
        let stage = Stage::new("host, cases");
        if !cases_folder().exists() {
            return Ok(Some(stage.skip(&format!("there is no {}", cases_folder().display()))));
        }
        let Some(words) = self.cases(varek, "notify") else { return Ok(None) };
        let state = workspace::scratch("state")?;
        let mut cases = command(&words);
        cases.env("VAREK_STATE_DIR", state.path());
        Ok(Some(stage.run(cases)))
    }

    /// The command line for the acceptance cases, if any match the filter.
    fn cases(&self, varek: &Path, backend: &str) -> Option<Vec<OsString>> {
        let mut names = Vec::new();
        for kind in ["work", "guard"] {
            let files = fs::read_dir(cases_folder().join(kind)).into_iter().flatten().flatten();
            names.extend(files.map(|file| format!("{kind}/{}", file.file_name().display())));
        }
        names.retain(|name| name.ends_with(".sh") && name.contains(&self.filter));
        names.sort();
        if names.is_empty() {
            return None;
        }
        let mut words = vec!["bash".into(), cases_folder().join("run").into()];
        words.extend(names.into_iter().map(OsString::from));
        words.extend(["--".into(), varek.into()]);
        words.extend(["run", "--backend", backend, "--"].map(OsString::from));
        Some(words)
    }

    fn in_vms(&self, machines: Vec<Machine>, built: &[Executable]) -> Result<Vec<Outcome>> {
        let varek = Path::new(vm::GUEST_VAREK);
        let debug_object = ebpf::build_debug()?;
        let paths = |of_tests: bool| {
            let wanted = built.iter().filter(|it| it.belongs_to(BEHAVIOUR) || it.belongs_to(VM_ONLY));
            wanted.filter(|it| it.is_test == of_tests).map(|it| it.path.clone()).collect::<Vec<_>>()
        };

        let mut cases = self.cases(varek, "bpf");
        let mut guests = Vec::new();
        let shares_work = machines.len() > 1 && !self.full && self.filter.is_empty();
        for (index, machine) in machines.into_iter().enumerate() {
            let left_out = if shares_work { LEFT_TO_THE_OTHER[index] } else { &[] };
            let suite = suites::command(paths(true), &self.filter, left_out)?;
            let mut env = self.env(varek, if shares_work && cases.is_some() { "bpf" } else { "bpf,notify" });
            env.push(("VAREK_DEBUG_OBJECT".into(), debug_object.clone().into()));
            env.push(("CASE_TIMEOUT_SCALE".into(), EMULATION_SLOWDOWN.into()));
            let command = cases.take().map_or_else(|| suite.clone(), |cases| one_then_other(&suite, &cases));
            guests.push((
                machine,
                Job { command, folder: workspace::root().join(BEHAVIOUR), env, files: paths(false) },
            ));
        }
        let boot = |(machine, job): &(Machine, Job)| {
            let mut stage = Stage::new(machine.system.name());
            let status = machine.run(job, &mut stage, &mut io::stderr());
            stage.finish(status)
        };
        Ok(vm::in_parallel(&guests, boot))
    }
}

fn cases_folder() -> PathBuf {
    workspace::shared().join("cases")
}

/// One command line that runs both, and fails if either does.
fn one_then_other(first: &[OsString], second: &[OsString]) -> Vec<OsString> {
    let count = first.len();
    let script = format!(r#""${{@:1:{count}}}"; first=$?; shift {count}; "$@" && exit $first"#);
    [&["bash".into(), "-c".into(), script.into(), "bash".into()], first, second].concat()
}
