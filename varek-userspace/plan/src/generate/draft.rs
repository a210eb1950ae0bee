//! A plan being written. All that a project says stays one word or one comment.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use varek_policy::{Error, printable, server_url, url_authority};

use crate::call::{FILE_OPEN, MCP_CALL, NET_CONNECT, SUBAGENT, TOOLS_CALL, fold};
use crate::read::{VERSION, is_target};
use crate::words::{MAX_NAME, is_in_name};
use crate::{MAX_EDGES, MAX_STEPS, Plan, Step};

/// What a language's runtime opens: a label, a path, and whether it is written.
const RUNTIME: &[(&str, &str, bool)] = &[
    ("sys_usr", "/usr/", false),
    ("sys_lib", "/lib/", false),
    ("sys_lib64", "/lib64/", false),
    ("sys_etc", "/etc/", false),
    ("proc_self", "/proc/self/", false),
    ("dev_null", "/dev/null", true),
    ("dev_urandom", "/dev/urandom", false),
    ("tmp", "/tmp/", true),
    ("proc_stat", "/proc/stat", false),
    ("proc_cpuinfo", "/proc/cpuinfo", false),
    ("proc_meminfo", "/proc/meminfo", false),
    ("fips", "/proc/sys/crypto/fips_enabled", false),
    ("sys_cpu", "/sys/devices/system/cpu/", false),
    ("cgroup", "/sys/fs/cgroup/", false),
];
const MAX_COMMENT_CHARS: usize = 1000;

/// Something that a project gives its agent.
#[derive(Debug, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Need {
    Note {
        text: String,
    },
    /// Something that no step can be written for.
    Gap {
        text: String,
    },
    /// One of the language's own files, or with a final slash a folder of them.
    Runtime {
        path: PathBuf,
    },
    Folder {
        label: String,
        path: PathBuf,
        write: bool,
    },
    /// The host of a URL.
    Host {
        label: String,
        url: String,
    },
    /// Without a list of tools, every one.
    HttpServer {
        name: String,
        url: String,
        tools: Option<Vec<String>>,
    },
    StdioServer {
        name: String,
        command: String,
    },
}

#[derive(Default)]
pub struct Draft {
    has_runtime: bool,
    lines: Vec<String>,
    /// Each step's label, by what it does.
    known: HashMap<String, String>,
    labels: HashSet<String>,
    /// The agent's own file steps.
    files: Vec<Step>,
    edges: Vec<(String, String)>,
    /// What a run will need and the plan lacks, a sentence each.
    pub gaps: Vec<String>,
}

impl Draft {
    pub fn new(has_runtime: bool) -> Self {
        let mut draft = Self { has_runtime, ..Self::default() };
        for &(label, path, write) in RUNTIME.iter().filter(|_| has_runtime) {
            draft.step(label, file(path.as_bytes(), write));
        }
        draft
    }

    /// The agent's own code, which is part of the runtime.
    pub fn code(&mut self, folder: &Path) {
        if self.has_runtime {
            self.folder("app", folder, false);
        }
    }

    pub fn need(&mut self, need: Need) {
        match need {
            Need::Note { text } => self.note(&text),
            Need::Gap { text } => self.gap(&text),
            Need::Runtime { path } if self.has_runtime && !path.starts_with("/usr") => {
                self.step("runtime", file(path.as_os_str().as_bytes(), false))
            }
            Need::Runtime { .. } => {}
            Need::Folder { label, path, write } => self.folder(&label, &path, write),
            Need::Host { label, url } => self.host(&label, &url),
            Need::HttpServer { name, url, tools } => self.http_server(&name, &url, tools),
            Need::StdioServer { name, command } => {
                let name = subject_name(&name);
                self.note(&format!("`{command}` must be the policy's `mcp server {name}`"));
                self.step(&format!("mcp_{name}"), Step::new(SUBAGENT, name));
            }
        }
    }

    pub fn note(&mut self, text: &str) {
        let text: String = printable(text.as_bytes()).chars().take(MAX_COMMENT_CHARS).collect();
        self.lines.push(format!("# {text}"));
    }

    pub fn gap(&mut self, text: &str) {
        self.note(&format!("not covered: {text}"));
        self.gaps.push(printable(text.as_bytes()));
    }

    /// Adds a step unless the plan has it already.
    pub fn step(&mut self, label: &str, step: Step) {
        if !self.known.contains_key(&step.essence()) {
            self.step_as(label, &step, step.essence());
        }
    }

    /// Returns the label of the step that `identity` stands for, which is added if it is new.
    pub(super) fn step_as(&mut self, label: &str, step: &Step, identity: String) -> Option<String> {
        if !is_target(&step.target) || printable(&step.target).as_bytes() != step.target {
            self.gap(&format!("`{step}`, since a target is one word of visible text"));
            return None;
        } else if let Some(known) = self.known.get(&identity) {
            return Some(known.clone());
        }
        let plain = label.bytes().map(|byte| if is_in_name(byte) { char::from(byte) } else { '_' });
        let start = if label.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_') {
            ""
        } else {
            "_"
        };
        let stem: String = start.chars().chain(plain).take(MAX_NAME).collect();
        let numbered =
            (self.labels.len().saturating_sub(MAX_STEPS) + 2..).map(|number| format!("{stem:.56}_{number}"));
        let label = [stem.clone()].into_iter().chain(numbered).find(|label| !self.labels.contains(label))?;
        self.lines.push(format!("action {label} {step}"));
        self.labels.insert(label.clone());
        self.files.extend((step.kind == FILE_OPEN && !step.fields.contains_key("as")).then(|| step.clone()));
        self.known.insert(identity, label.clone());
        Some(label)
    }

    pub(super) fn edge(&mut self, from: String, to: String) {
        if from != to && !self.edges.contains(&(from.clone(), to.clone())) {
            self.edges.push((from, to));
        }
    }

    pub fn folder(&mut self, label: &str, path: &Path, write: bool) {
        self.step(label, file(path.join("").as_os_str().as_bytes(), write));
    }

    pub fn host(&mut self, label: &str, url: &str) {
        // A run reaches the host's loopback by number only.
        let target = url_authority(url).map(|target| match target.strip_prefix("localhost:") {
            Some(port) => format!("127.0.0.1:{port}"),
            None => target,
        });
        let step = target.map(|target| Step::new(NET_CONNECT, target));
        match step.and_then(|step| step.call().map(|_| step)) {
            Ok(step) => self.step(label, step),
            // The URL itself may hold a secret.
            Err(why) => self.gap(&format!("the host of {label}: {why}")),
        }
    }

    pub fn http_server(&mut self, name: &str, url: &str, tools: Option<Vec<String>>) {
        let is_local =
            |target: String| target.starts_with("localhost:") || target.parse::<SocketAddr>().is_ok();
        if server_url(url).is_err() || url_authority(url).is_ok_and(is_local) {
            self.note(&format!("MCP server {name}: no MCP rule can name its URL, so only its host is held"));
            return self.host(&format!("mcp_{name}"), url);
        }
        let call = |method: &str| Step::new(MCP_CALL, url).with("method", method);
        for method in ["initialize", "notifications/initialized", "tools/list"] {
            self.step(&format!("mcp_{name}_{}", method.rsplit('/').next().unwrap_or(method)), call(method));
        }
        match tools {
            Some(tools) => tools.into_iter().for_each(|tool| {
                self.step(&format!("mcp_{name}_{tool}"), call(TOOLS_CALL).with("name", tool));
            }),
            None => {
                self.note(&format!("MCP server {name} lists no tools, so this step covers every one"));
                self.step(&format!("mcp_{name}_tools"), call(TOOLS_CALL));
            }
        }
    }

    pub(super) fn room(&self) -> usize {
        MAX_STEPS.saturating_sub(self.labels.len())
    }

    /// The plan's text, which is known to read back and to have no cycle.
    pub fn finish(&self, title: &str) -> Result<String, Error> {
        let (steps, edges) = (self.labels.len(), self.edges.len());
        if steps > MAX_STEPS || edges > MAX_EDGES {
            return Err(Error::Refused(format!(
                "the plan would have {steps} actions and {edges} edges, and may have {MAX_STEPS} and {MAX_EDGES}"
            )));
        }
        let head = [format!("# {}", printable(title.as_bytes())), format!("plan {VERSION}")];
        let edges = self.edges.iter().map(|(from, to)| format!("edge {from} {to}"));
        let text =
            String::from_iter(head.into_iter().chain(self.lines.clone()).chain(edges).map(|it| it + "\n"));
        Plan::parse("the new plan", text.as_bytes())?
            .flaw()
            .map_or(Ok(text), |flaw| Err(Error::Refused(flaw)))
    }

    pub(super) fn leads_through(&self, folder: &[u8]) -> bool {
        let folder = [folder.strip_suffix(b"/").unwrap_or(folder), b"/"].concat();
        self.files.iter().any(|step| step.target.starts_with(&folder))
    }

    /// Whether the steps so far allow the agent this use of a path.
    pub(super) fn covers(&self, path: &[u8], write: bool) -> bool {
        let folder = [path, b"/"].concat();
        let holds = |known: &[u8]| path == known || (known.ends_with(b"/") && folder.starts_with(known));
        self.files.iter().any(|step| (!write || step.fields.is_empty()) && holds(&step.target))
    }
}

pub(super) fn file(path: &[u8], write: bool) -> Step {
    let step = Step::new(FILE_OPEN, fold(path).unwrap_or(path.into()));
    if write { step } else { step.with("open", "read") }
}

/// As near to a server's name as a policy can come.
fn subject_name(name: &str) -> String {
    let plain = name.chars().map(|it| if it.is_ascii_alphanumeric() { it.to_ascii_lowercase() } else { '_' });
    let start = if name.starts_with(|first: char| first.is_ascii_alphabetic()) { "" } else { "s" };
    start.chars().chain(plain).take(32).collect()
}
