//! What only the mediator's caller can see or do. Behaviour through `varek run` is in the workspace's `tests`.

mod guards;
mod mounted;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use nix::unistd::{dup, dup2_stderr, dup2_stdout};
use varek_checker::Checker;
use varek_evidence::{Decision, Reason};
use varek_mediator::{Config, Error, Hooks, Identity, Mediator, Notes, Recorder};
use varek_policy::{Layers, Lookups, Role, Settings, parse_layer};
use varek_sandbox::{Outcome, Paused, Spec, filter};
use varek_solver::{Solver, place};

const ALLOW_ALL: &str = "allow path /\nallow exec prefix /";
const DENY_SECRET: &str = "deny path suffix /secret\nallow path /\nallow exec prefix /";

fn main() {
    macro_rules! run {
        ($($test:path,)*) => {$(
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join("secret"), "text").unwrap();
            $test(folder.path());
            println!("test {} ... ok", stringify!($test));
        )*};
    }
    run! {
        every_routed_call_has_a_handler,
        a_wrong_solver_gets_nothing_past_the_checker,
        a_closed_recorder_refuses_everything,
        a_replaced_policy_decides_later_calls,
        hooks_are_granted_a_script_and_its_interpreter,
        blocked_calls_leave_no_threads_behind,
        guards::a_device_on_tmpfs_keeps_its_name_and_mode,
        guards::a_loader_must_be_readable_or_launchable,
        guards::a_memfd_inherited_for_reading_is_not_changed,
        guards::the_hosts_ipc_objects_are_not_listed,
        guards::the_sandboxs_own_processes_are_hidden,
    }
    if !mounted::enter_own_namespace() {
        return varek_tests::skip("the tests that mount need root");
    }
    run! {
        mounted::a_detached_mount_has_no_names,
        mounted::a_folder_moved_out_of_its_mount_has_no_name,
        mounted::a_second_procfs_stays_closed_when_it_moves,
        mounted::no_run_starts_where_case_would_get_round_a_rule,
    }
}

fn every_routed_call_has_a_handler(folder: &Path) {
    let routed = filter::calls().iter().filter(|call| call.class().is_some());
    let numbers: Vec<_> = routed.map(|call| call.number.to_string()).collect();
    // These arguments ask for `PROT_EXEC` and name an address, but are valid for no call.
    let program = "for (@ARGV) { syscall($_, -1, -1, 4, 2, -1, 0) == -1 && $! != 38 or die qq(call $_: $!) }";
    let script = format!("perl -e '{program}' {}", numbers.join(" "));
    let (outcome, notes) = Setup::new(ALLOW_ALL).run(folder, &script, |_| {});
    assert_eq!(outcome, Outcome::Exited(0));
    assert!(notes.ptrace_refused);
}

fn a_wrong_solver_gets_nothing_past_the_checker(folder: &Path) {
    // The solver skips the deny, and names the very rule that would come next.
    let setup =
        Setup { solver: "deny path /nowhere\nallow path /\nallow exec prefix /", ..Setup::new(DENY_SECRET) };
    assert_eq!(
        setup.run(folder, "echo x >other && cat other >/dev/null && ! cat secret 2>&-", |_| {}).0,
        Outcome::Exited(0)
    );
    assert_eq!(setup.log.reasons_for("secret"), [Reason::CertificateRefused]);
}

fn a_closed_recorder_refuses_everything(folder: &Path) {
    let setup = Setup::new(ALLOW_ALL);
    let outcome = read_before_and_after(&setup, folder, |_| setup.log.closed.store(true, SeqCst));
    assert_eq!(outcome, [Reason::ResolvedFdInjection, Reason::Revoked]);
}

fn a_replaced_policy_decides_later_calls(folder: &Path) {
    let stricter = layers(DENY_SECRET);
    let replace = |mediator: &Mediator| {
        mediator.replace(Arc::new(Solver::new(stricter.clone())), Arc::new(Checker::new(stricter.clone())));
    };
    let reasons = read_before_and_after(&Setup::new(ALLOW_ALL), folder, replace);
    assert_eq!(reasons, [Reason::ResolvedFdInjection, Reason::PolicyMatch]);
}

fn read_before_and_after(setup: &Setup, folder: &Path, change: impl FnOnce(&Mediator)) -> Vec<Reason> {
    let script = "exec 2>&-; true <secret || exit 1; mkfifo gate; read line <gate; ! true <secret";
    let (outcome, _) = setup.run(folder, script, |mediator| {
        at_gate(folder, || change(mediator));
    });
    assert_eq!(outcome, Outcome::Exited(0));
    setup.log.reasons_for("secret")
}

fn hooks_are_granted_a_script_and_its_interpreter(folder: &Path) {
    let grants = Arc::new(Grants::default());
    let setup = Setup { hooks: Some(grants.clone()), ..Setup::new(ALLOW_ALL) };
    let script = "printf '#!/bin/sh\nexit 7' >script; chmod +x script; ./script";
    assert_eq!(setup.run(folder, script, |_| {}).0, Outcome::Exited(7));
    let inodes = [&folder.join("script"), Path::new("/bin/sh")].map(|path| path.metadata().unwrap().ino());
    assert_eq!(grants.0.lock().unwrap().last().unwrap(), &inodes);
}

fn blocked_calls_leave_no_threads_behind(folder: &Path) {
    let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
    let script = "mkfifo gate end; for i in $(seq 30); do true <gate & done; wait; true <end";
    let (outcome, _) = Setup::new(ALLOW_ALL).run(folder, script, |_| {
        wait_until(|| threads() > 33);
        let _gate = open(&folder.join("gate"), OFlag::O_WRONLY, Mode::empty()).unwrap();
        wait_until(|| threads() < 13);
        open(&folder.join("end"), OFlag::O_WRONLY, Mode::empty()).unwrap();
    });
    assert_eq!(outcome, Outcome::Exited(0));
}

/// Does `work` while the agent waits to read a line from the FIFO `gate`.
fn at_gate(folder: &Path, work: impl FnOnce()) {
    wait_until(|| folder.join("gate").exists());
    let _gate = std::fs::OpenOptions::new().write(true).open(folder.join("gate")).unwrap();
    work();
}

fn wait_until(condition: impl Fn() -> bool) {
    let reached = (0..6000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        condition()
    });
    assert!(reached, "nothing happened for a minute");
}

fn layers(policy: &str) -> Arc<Layers> {
    Arc::new(Layers(vec![parse_layer(Role::Policy, "test", policy.as_bytes()).unwrap()]))
}

struct Setup<'a> {
    solver: &'a str,
    checker: &'a str,
    /// Inherited as well as the standard streams.
    handed: Option<OwnedFd>,
    hooks: Option<Arc<dyn Hooks>>,
    log: Arc<Log>,
}

impl<'a> Setup<'a> {
    fn new(policy: &'a str) -> Self {
        Self { solver: policy, checker: policy, handed: None, hooks: None, log: Arc::default() }
    }

    fn run(&self, folder: &Path, script: &str, meanwhile: impl FnOnce(&Mediator)) -> (Outcome, Notes) {
        let (paused, mediator) = self.start(folder, script).unwrap();
        let [stdout, stderr] = streams();
        let running = paused.release();
        // Releasing a run gives up the pipes that it inherits, but we still have results to print.
        dup2_stdout(stdout).and(dup2_stderr(stderr)).unwrap();
        meanwhile(&mediator);
        (running.wait(), mediator.finish())
    }

    /// The script's status, with its complaints dropped.
    fn status(&self, folder: &Path, script: &str) -> u8 {
        self.run(folder, &format!("exec 2>/dev/null; {script}"), |_| {}).0.exit_code()
    }

    fn start(&self, folder: &Path, script: &str) -> Result<(Paused, Mediator), Error> {
        let settings = Settings { lookups: Lookups::Strict, ..Settings::default() };
        let placement = place(&layers(self.checker), &settings, None).placement;
        let identity = Identity::caller().unwrap();
        let spec = Spec {
            program: "/bin/sh".into(),
            argv: ["sh", "-c", script].map(Into::into).into(),
            env: vec![("PATH".into(), "/usr/bin:/bin".into())],
            cwd: folder.to_owned(),
            user: identity.clone(),
            network: settings.network,
            egress: None,
            host_tmp: Vec::new(),
            placement: placement.clone(),
            backstop: None,
            cgroup: None,
            overlays: Vec::new(),
            tmp_size: None,
            open_files: None,
        };
        let mut paused = varek_sandbox::start(spec).unwrap();
        let handed = self.handed.iter().map(|file| file.try_clone().unwrap());
        let config = Config {
            killable_wait: true,
            office: None,
            listener: paused.take_listener(),
            root: paused.root().unwrap(),
            agent_pid: paused.agent_pid().as_raw().cast_unsigned(),
            identity,
            sock_diag: paused.sock_diag().unwrap(),
            inherited: streams().into_iter().chain(handed).collect(),
            solver: Arc::new(Solver::new(layers(self.solver))),
            checker: Arc::new(Checker::new(layers(self.checker))),
            settings,
            placement,
            recorder: self.log.clone(),
            egress: None,
            hooks: self.hooks.clone(),
            subagents: None,
        };
        Ok((paused, Mediator::start(config)?))
    }
}

fn streams() -> [OwnedFd; 2] {
    [dup(io::stdout()), dup(io::stderr())].map(Result::unwrap)
}

#[derive(Default)]
struct Log {
    records: Mutex<Vec<(Vec<u8>, Reason)>>,
    closed: AtomicBool,
}

impl Log {
    fn reasons_for(&self, target: &str) -> Vec<Reason> {
        let records = self.records.lock().unwrap();
        records.iter().filter(|(asked, _)| asked == target.as_bytes()).map(|(_, reason)| *reason).collect()
    }
}

impl Recorder for Log {
    fn record(&self, decision: &Decision) {
        self.records.lock().unwrap().push((decision.target.to_vec(), decision.reason));
    }

    fn is_open(&self) -> bool {
        !self.closed.load(SeqCst)
    }
}

#[derive(Default)]
struct Grants(Mutex<Vec<Vec<u64>>>);

impl Hooks for Grants {
    fn grant_launch(&self, _tid: u32, inodes: &[u64]) -> io::Result<()> {
        self.0.lock().unwrap().push(inodes.to_vec());
        Ok(())
    }

    fn run_made_links(&self, _file: BorrowedFd) -> bool {
        false
    }
}
