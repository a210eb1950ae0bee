//! `varek policy diff`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use serde_json::json;
use varek_common::flags;
use varek_policy::{Layers, Lookups, Probe, Role, printable};
use varek_solver::{Widening, diff};

use super::{Selection, answer};

#[derive(clap::Args)]
pub struct Args {
    /// A policy file, or a pack's name
    old: PathBuf,
    /// Likewise
    new: PathBuf,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
}

/// A call, in the words that `varek why` takes.
struct Example {
    access: &'static str,
    target: Vec<u8>,
    flags: Option<u32>,
    arguments: Vec<Vec<u8>>,
    remark: &'static str,
}

impl Args {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let (old, new) = (Selection::of(Some(self.old)).load()?, Selection::of(Some(self.new)).load()?);
        // Each keystone closes its own policy's files. That is no difference between the two, so both get both.
        let within_both = |own: &Layers| {
            let outer = [&old, &new]
                .into_iter()
                .flat_map(|side| &side.enforced.0)
                .filter(|layer| layer.role != Role::Policy);
            Layers(outer.chain(own.0.last()).cloned().collect())
        };
        let (mut example, mut lines) = (None, Vec::new());
        for (subject, layers) in new.subjects() {
            // A sub-agent that OLD does not confine has the agent's rules there.
            let before =
                old.subjects().find(|(name, _)| *name == subject).map_or(&old.enforced, |(_, layers)| layers);
            let (before, after) = (within_both(before), within_both(layers));
            let compare =
                |old: &Layers, new: &Layers| diff(old, new).context("cannot compare these policies");
            let mut widening = None;
            if after.asks().next().is_some() {
                let remark = " (perhaps only once it is approved)";
                let found = compare(&before.approved(), &after.approved())?;
                widening = found.map(|found| Example { remark, ..Example::of(found) });
            }
            if widening.is_none() {
                widening = compare(&before, &after)?.map(Example::of);
            }
            if let Some(found) = widening {
                lines.push(
                    found.describe()
                        + &subject.map(|name| format!("\n  for the sub-agent {name}")).unwrap_or_default(),
                );
                example.get_or_insert(found);
            }
        }
        lines.extend(super::loosened::loosened(&old, &new).into_iter().map(|line| format!("wider: {line}")));
        let strictness =
            |lookups| [Lookups::Pass, Lookups::Decide, Lookups::Strict].iter().position(|&it| it == lookups);
        if strictness(new.settings.lookups) < strictness(old.settings.lookups) {
            lines.push("wider: NEW's `lookups` setting lets through lookups that OLD decides".into());
        }
        let is_wider = !lines.is_empty();
        if !is_wider {
            lines.push("proved: NEW allows nothing that OLD refuses".into());
        }
        let settings_differ = old.settings != new.settings;
        lines.extend(
            settings_differ.then(|| "note: their settings or limits differ; see `varek policy show`".into()),
        );
        let json = self.json.then(|| {
            let example = example.map(|Example { access, target, flags, arguments, .. }| {
                let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
                let arguments: Vec<_> = arguments.iter().map(|argument| text(argument)).collect();
                let flags = flags.map(|word| format!("{word:#x}"));
                json!({ "access": access, "target": text(&target), "flags": flags, "arguments": arguments })
            });
            json!({ "wider": is_wider, "example": example, "settings_differ": settings_differ })
        });
        answer(!is_wider, &lines, json)
    }
}

impl Example {
    fn of(widening: Widening) -> Self {
        let plain = |access, target| Self { access, target, flags: None, arguments: Vec::new(), remark: "" };
        let launch = |path, argv: Vec<_>| Self {
            arguments: argv.into_iter().skip(1).collect(),
            ..plain("exec", path)
        };
        match widening {
            Widening::Call(Probe::Open { path, flags }) => Self {
                flags: Some(flags).filter(|word| ![0, Probe::WRITE].contains(word)),
                ..plain(if flags & flags::WRITING == 0 { "read" } else { "write" }, path)
            },
            Widening::Call(Probe::Lookup { path }) => plain("lookup", path),
            Widening::Call(Probe::Exec { path, argv }) => launch(path, argv),
            Widening::Call(Probe::Unix { path }) => plain("connect", [b"unix:", &path[..]].concat()),
            Widening::Call(Probe::Connect(address)) => plain("connect", address.to_string().into()),
            Widening::Call(Probe::Listen(address)) => plain("listen", address.to_string().into()),
            Widening::Call(probe @ Probe::Host { .. }) => plain("connect", probe.object().into()),
            Widening::Call(Probe::Request(object)) => plain("request", object.into()),
            Widening::Call(Probe::Mcp(object)) => {
                let mut parts = object.split('#').map(Vec::from);
                let call = plain("mcp", parts.next().unwrap_or_default());
                Self { arguments: parts.collect(), ..call }
            }
            Widening::FirstLaunch { path, argv } => {
                Self { remark: " (as a run's first command)", ..launch(path, argv) }
            }
            Widening::Map { path } => Self { remark: " (mapped as a library)", ..plain("exec", path) },
        }
    }

    fn describe(&self) -> String {
        let mut words = vec![self.access.to_owned(), shell_word(&self.target)];
        words.extend(self.flags.map(|word| format!("--flags {word:#x}")));
        words.extend(self.arguments.first().map(|_| "--".into()));
        words.extend(self.arguments.iter().map(|argument| shell_word(argument)));
        format!("wider: NEW allows this, and OLD does not{}\n  {}", self.remark, words.join(" "))
    }
}

/// As bash reads it back, and safe to print.
fn shell_word(bytes: &[u8]) -> String {
    if !bytes.is_empty()
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-+:=,@".contains(byte))
    {
        return printable(bytes);
    }
    format!("$'{}'", bytes.escape_ascii())
}
