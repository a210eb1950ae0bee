//! What is measured, and where.

use std::fmt;

use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Place {
    /// The `notify` backend, by the wall clock.
    Host,
    /// The `bpf` backend in an `--icount` VM, where a nanosecond of CPU time is one instruction.
    Guest,
}

impl Place {
    pub fn backend(self) -> &'static str {
        match self {
            Self::Host => "notify",
            Self::Guest => "bpf",
        }
    }

    pub fn name(self, workload: Workload) -> String {
        format!("{}/{workload}", self.backend())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Workload {
    OpenHot,
    OpenShallow,
    OpenDeep,
    OpenDistinct,
    OpenCold,
    OpenAmidRenames,
    OpenRefused,
    OpenThreads,
    Stat,
    Rename,
    Launch,
    Connect,
    GitStatus,
    Grep,
    Untar,
    Python,
    Build,
    Node,
    Start,
    StartNewWorkspace,
    StartPlan,
    StartHeldPlan,
    /// With 100,000 files in the workspace, where the plain start is then measured too.
    StartDisposable,
    CompileBaseline,
    CompileManyRules,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// One system call, repeated; the figure is per call.
    Call,
    /// A real program, timed from inside the sandbox.
    Job,
    /// The sandbox's own start and end, round `true`.
    Start,
}

impl Workload {
    pub fn at(place: Place) -> impl Iterator<Item = Self> {
        // Compiling is the same work on both backends.
        let compiles = |workload: &Self| matches!(workload, Self::CompileBaseline | Self::CompileManyRules);
        Self::value_variants().iter().copied().filter(move |it| place == Place::Host || !compiles(it))
    }

    pub fn kind(self) -> Kind {
        if self < Self::GitStatus {
            Kind::Call
        } else if self < Self::Start {
            Kind::Job
        } else {
            Kind::Start
        }
    }

    /// A job's command line, to be run in the workspace.
    pub fn job(self) -> &'static [&'static str] {
        const IMPORTS: &str = "import asyncio, email.mime.multipart, http.server, logging.handlers, \
            multiprocessing.pool, pydoc, unittest.mock, xml.dom.minidom";
        match self {
            Self::GitStatus => &["git", "-C", "tree/repo", "status", "--porcelain"],
            Self::Grep => &["grep", "-r", "--exclude-dir=.git", "needle", "tree/repo"],
            Self::Untar => &["tar", "-xf", "sources.tar", "--no-same-owner", "-C", "out"],
            Self::Python => &["python3", "-c", IMPORTS],
            Self::Build => &["make", "-s", "-C", "out", "-f", "../c/Makefile"],
            Self::Node => &["node", "-e", "0"],
            _ => &[],
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.to_possible_value().expect("none is skipped").get_name())
    }
}
