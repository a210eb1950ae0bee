//! The commands about plans.

mod check;
pub mod gate;
mod generate;
mod stream;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use varek_evidence::display_path;
use varek_plan::Plan;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Decide every step of a plan, and say by which rule
    Check(check::Args),
    /// Draft a plan from a framework's project, or from an earlier run
    Generate(generate::Args),
    /// Unite plans into one
    Merge {
        /// The plans
        #[arg(required = true, value_name = "PLAN")]
        files: Vec<PathBuf>,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(clap::Args)]
pub struct Output {
    /// Write the plan here instead of printing it
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Command {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Check(command) => command.execute(),
            Self::Generate(command) => command.execute(),
            Self::Merge { files, output } => {
                let plans = files.iter().map(|file| Plan::read(file)).collect::<Result<Vec<_>, _>>()?;
                output
                    .write(&varek_plan::generate::merge(&plans)?.finish("Written by `varek plan merge`.")?)?;
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

impl Output {
    fn name(&self) -> String {
        self.output.as_deref().map_or("the plan".into(), display_path)
    }

    fn write(&self, text: &str) -> anyhow::Result<()> {
        match &self.output {
            Some(file) => std::fs::write(file, text).with_context(|| format!("cannot write {}", self.name())),
            None => Ok(crate::print(text)?),
        }
    }
}
