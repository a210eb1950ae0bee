//! Building a `varek run` command line, and what a finished command left.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use crate::{Agent, Site, Stream, wait_until};

pub struct Launch<'a> {
    site: &'a Site,
    wrapper: Vec<String>,
    options: Vec<String>,
    /// The policy file, if there is one.
    pub policy: Option<PathBuf>,
    pub log: PathBuf,
}

impl<'a> Launch<'a> {
    pub(crate) fn new(site: &'a Site) -> Self {
        let options = vec!["--quiet".to_owned()];
        Self { site, wrapper: Vec::new(), options, policy: None, log: site.numbered("logs", "log") }
    }

    /// Uses exactly this text as the policy.
    pub fn policy(mut self, text: &str) -> Self {
        let file = self.policy.get_or_insert_with(|| self.site.numbered("policies", "policy"));
        fs::write(file, self.site.expand(text)).unwrap();
        self
    }

    pub fn options(mut self, options: &[&str]) -> Self {
        self.options.extend(options.iter().map(|&word| word.to_owned()));
        self
    }

    /// Starts `varek` through another program, such as `env` or `prlimit`.
    pub fn under(mut self, wrapper: &[&str]) -> Self {
        self.wrapper.extend(wrapper.iter().map(|&word| word.to_owned()));
        self
    }

    /// Leaves out `--quiet`.
    pub fn with_summary(mut self) -> Self {
        self.options.retain(|option| option != "--quiet");
        self
    }

    pub fn words(&self, argv: &[&str]) -> Vec<String> {
        let mut words = self.wrapper.clone();
        words.extend(["$VAREK", "run", "--log", &self.log.to_string_lossy()].map(String::from));
        if !self.options.iter().any(|option| option == "--backend") {
            words.extend(["--backend".to_owned(), self.site.backend.to_string()]);
        }
        words.extend(self.policy.iter().flat_map(|file| ["--policy".to_owned(), file.display().to_string()]));
        words.extend(
            self.options
                .iter()
                .map(String::as_str)
                .chain(["--"])
                .chain(argv.iter().copied())
                .map(String::from),
        );
        words.iter().map(|word| self.site.expand(word)).collect()
    }

    pub fn command(&self, argv: &[&str]) -> Command {
        self.site.command(&self.words(argv).iter().map(String::as_str).collect::<Vec<_>>())
    }

    #[track_caller]
    pub fn agent(&self) -> Agent<'a> {
        Agent::start(self.site, self.command(&["$PROBE"]), Some(self.log.clone()))
    }

    pub fn output(&self, argv: &[&str]) -> Finished {
        Finished::of(self.site, self.command(argv), Some(self.log.clone()))
    }

    /// Runs a script with `sh -e`.
    pub fn shell(&self, script: &str) -> Finished {
        self.output(&["/bin/sh", "-ec", script])
    }
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    pub log: Option<PathBuf>,
}

impl Finished {
    /// Output goes to files, so that nothing which outlives the command can keep us waiting.
    pub fn of(site: &Site, mut command: Command, log: Option<PathBuf>) -> Self {
        let [out, err] = ["out", "err"].map(|extension| site.numbered("", extension));
        command.stdin(Stdio::null()).stdout(File::create(&out).unwrap()).stderr(File::create(&err).unwrap());
        let status = Process::start(&mut command).wait();
        let [stdout, stderr] =
            [out, err].map(|file| String::from_utf8_lossy(&fs::read(file).unwrap()).into());
        Self { status, stdout, stderr, log }
    }

    #[track_caller]
    pub fn exited(self, code: i32) -> Self {
        assert_eq!(self.status.code(), Some(code), "\nstdout: {}\nstderr: {}", self.stdout, self.stderr);
        self
    }

    /// Standard output or standard error must hold this text.
    #[track_caller]
    pub fn said(self, text: &str) -> Self {
        let (out, err) = (&self.stdout, &self.stderr);
        assert!(out.contains(text) || err.contains(text), "no {text:?} in\nstdout: {out}\nstderr: {err}");
        self
    }

    pub fn log(&self) -> &str {
        self.log.as_deref().and_then(|log| log.to_str()).expect("the command was a run")
    }

    #[track_caller]
    pub fn stream(&self) -> Stream {
        Stream::read(self.log().as_ref())
    }
}

/// A child that does not outlive a failed test.
pub(crate) struct Process(pub Child);

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")))
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_until("the command has ended", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
