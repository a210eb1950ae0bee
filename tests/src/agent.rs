//! A conversation with a running probe.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::launch::Process;
use crate::{Finished, Site, patience};

/// How often each answer was given.
pub type Tally = BTreeMap<String, usize>;

pub struct Agent<'a> {
    site: &'a Site,
    process: Process,
    answers: Receiver<String>,
    stderr: PathBuf,
    log: Option<PathBuf>,
}

impl<'a> Agent<'a> {
    /// Returns once the probe answers, so a backend that cannot start fails here.
    #[track_caller]
    pub fn start(site: &'a Site, mut command: Command, log: Option<PathBuf>) -> Self {
        let stderr = site.numbered("", "err");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(&stderr).unwrap());
        let mut process = Process::start(&mut command);
        let lines = BufReader::new(process.0.stdout.take().unwrap()).lines();
        let (sender, answers) = mpsc::channel();
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        let mut agent = Self { site, process, answers, stderr, log };
        agent.expect("ping");
        agent
    }

    /// Each line is `OPERATION -> ANSWER`, or just an operation that must succeed. An answer may offer several
    /// with ` or `, and `failure` stands for any errno. `#` starts a comment line. All wrong answers are reported.
    #[track_caller]
    pub fn expect(&mut self, script: &str) {
        let lines = script.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let steps: Vec<_> = lines.map(|line| line.split_once(" -> ").unwrap_or((line, "success"))).collect();
        let answers = self.ask_all(steps.iter().map(|step| step.0));
        let fits = |answer: &str, wanted: &str| match wanted {
            "success" => answer == "ok" || answer.starts_with("ok "),
            "failure" => answer.starts_with('E'),
            _ => answer == wanted,
        };
        let mut wrong = String::new();
        for ((operation, wanted), answer) in steps.iter().zip(answers) {
            if !wanted.split(" or ").any(|wanted| fits(&answer, wanted.trim())) {
                wrong += &format!("  {}: wanted {wanted}, got {answer}\n", operation.trim_end());
            }
        }
        assert!(wrong.is_empty(), "wrong answers:\n{wrong}{}", self.stderr());
    }

    #[track_caller]
    pub fn ask(&mut self, operation: &str) -> String {
        self.ask_all([operation]).remove(0)
    }

    #[track_caller]
    pub fn ask_all<'o>(&mut self, operations: impl IntoIterator<Item = &'o str>) -> Vec<String> {
        let operations: Vec<_> = operations.into_iter().collect();
        self.tell(&operations.join("\n"));
        let mut answers = Vec::new();
        for operation in operations {
            answers.push(self.answer_to(operation));
        }
        answers
    }

    /// The value of an operation that must succeed.
    #[track_caller]
    pub fn value(&mut self, operation: &str) -> String {
        let answer = self.ask(operation);
        let Some(value) = answer.strip_prefix("ok ") else { panic!("{operation}: {answer}") };
        value.to_owned()
    }

    /// The value of a `repeat`, `burst` or `race`.
    #[track_caller]
    pub fn tally(&mut self, operation: &str) -> Tally {
        serde_json::from_str(&self.value(operation)).unwrap()
    }

    /// Sends an operation without waiting for its answer.
    pub fn tell(&mut self, operation: &str) {
        let line = self.site.expand(operation) + "\n";
        // If the probe is gone, the missing answer says so with more detail.
        let _ = self.process.0.stdin.as_mut().unwrap().write_all(line.as_bytes());
    }

    /// The next answer, or `None` once every process that could give one has ended.
    #[track_caller]
    pub fn next_answer(&mut self) -> Option<String> {
        match self.answers.recv_timeout(patience()) {
            Ok(answer) => Some(self.site.abbreviate(&answer)),
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("the probe hangs\n{}", self.stderr()),
        }
    }

    /// The process that the test started: the warden, unless the probe is unconfined.
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.process.0.id() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    /// Ends the conversation; the run must exit with 0.
    #[track_caller]
    pub fn finish(self) -> Finished {
        self.close().exited(0)
    }

    /// Ends the conversation, however the run then exits.
    pub fn close(mut self) -> Finished {
        drop(self.process.0.stdin.take());
        let status = self.process.wait();
        Finished { status, stdout: String::new(), stderr: self.stderr(), log: self.log.take() }
    }

    #[track_caller]
    fn answer_to(&mut self, operation: &str) -> String {
        let Some(answer) = self.next_answer() else {
            let status = self.process.wait();
            panic!("no answer to `{operation}`: the run ended with {status}\n{}", self.stderr());
        };
        answer
    }

    fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap_or_default()).into_owned()
    }
}
