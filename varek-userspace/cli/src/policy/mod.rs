//! The commands about policy.

mod advice;
mod check;
mod diff;
mod init;
mod loosened;
mod packs;
mod selection;
mod servers;
mod show;
mod suggest;
mod why;

use std::process::ExitCode;

pub use advice::{Adviser, is_marked};
pub use selection::Selection;
use serde_json::{Value, json};
pub use show::describe;
use varek_policy::{Layers, Origin, Role, RuleId, cite};
pub use why::probe;

use crate::print;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Say what a policy decides about one call, and by which rule
    Why(why::Args),
    /// Check, show, compare and draft policies
    #[command(subcommand)]
    Policy(Policy),
    /// Write varek.conf, and make the signing key and the log folder
    Init(init::Args),
}

#[derive(clap::Subcommand)]
pub enum Policy {
    /// Load a policy, certify its table, test its `expect` lines and say where its calls are decided
    Check(check::Args),
    /// Print every layer that a run from this folder would have
    Show(show::Args),
    /// List the packs and profiles
    List(packs::List),
    /// Prove that NEW allows nothing that OLD refuses, or print an example
    Diff(diff::Args),
    /// Draft a policy that allows what a run did
    Suggest(suggest::Args),
    /// Give a live run another policy
    Reload(crate::live::Reload),
    /// Make a pack or a file the policy of runs that name none
    Use(packs::Use),
    /// Install a file as a pack
    Add(packs::Add),
}

impl Command {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Why(command) => command.execute(),
            Self::Init(command) => command.execute(),
            Self::Policy(Policy::Check(command)) => command.execute(),
            Self::Policy(Policy::Show(command)) => command.execute(),
            Self::Policy(Policy::List(command)) => command.execute(),
            Self::Policy(Policy::Diff(command)) => command.execute(),
            Self::Policy(Policy::Suggest(command)) => command.execute(),
            Self::Policy(Policy::Reload(command)) => command.execute(),
            Self::Policy(Policy::Use(command)) => command.execute(),
            Self::Policy(Policy::Add(command)) => command.execute(),
        }
    }
}

/// Prints the lines, or the JSON if it was asked for, and gives the status for yes or no.
fn answer(yes: bool, lines: &[String], json: Option<Value>) -> anyhow::Result<ExitCode> {
    print(&(json.map_or_else(|| lines.join("\n"), |json| varek_evidence::to_json(&json)) + "\n"))?;
    Ok(if yes { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn rule_at(layers: &Layers, id: Option<RuleId>) -> Option<(Role, &Origin)> {
    Some((layers.0.get(id?.layer as usize)?.role, &layers.rule(id?)?.origin))
}

fn rule_json((layer, origin): (Role, &Origin)) -> Value {
    json!({ "layer": layer, "file": origin.file, "line": origin.line, "text": origin.text, "because": origin.because })
}
