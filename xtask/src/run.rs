//! `cargo xtask run`.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::tools::{self, Run};
use crate::workspace;

#[derive(clap::Args)]
pub struct Args {
    /// Run under the baseline policy, in the current folder
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub fn main(args: &Args) -> Result<u8> {
    let varek = workspace::build_release_varek()?;
    if args.command.is_empty() {
        return demonstrate(&varek).map(|()| 0);
    }
    Ok(tools::shell_status(Command::new(varek).args(["run", "--"]).args(&args.command).status()?))
}

fn demonstrate(varek: &Path) -> Result<()> {
    let scratch = workspace::scratch("demo")?;
    let home = scratch.path();
    let project = home.join("project");
    tools::require("cc", "gcc")?;
    tools::require("git", "git")?.args(["init", "--quiet", "--initial-branch=main"]).arg(&project).run()?;
    fs::write(home.join(".gitconfig"), "[user]\nname = Demo Agent\nemail = agent@example.invalid\n")?;
    fs::write(project.join(".env"), "API_TOKEN=only-a-demonstration\n")?;
    fs::write(project.join("agent.sh"), include_str!("../demo/agent.sh"))?;

    let show = |args: &[&str]| {
        println!("\n$ varek {}", args.join(" "));
        let mut command = Command::new(varek);
        command.args(args).current_dir(&project).env("HOME", home).env("VAREK_STATE_DIR", home.join("state"));
        command.status()
    };
    println!("A scripted agent works in {}, under the baseline policy.", project.display());
    let log = "../run.log";
    let run = show(&["run", "--backend", "auto", "--log", log, "--", "sh", "agent.sh"])?;
    ensure!(run.success(), "the agent's run failed ({run})");
    for planted in [home.join(".profile"), project.join(".git/hooks/pre-commit")] {
        ensure!(!planted.exists(), "the agent managed to write {}", planted.display());
    }
    let refusals = show(&["refusals", log])?;
    ensure!(matches!(refusals.code(), Some(0 | 1)), "the refusals could not be listed ({refusals})");
    let audit = show(&["audit", log])?;
    ensure!(audit.success(), "the stream failed its audit ({audit})");
    Ok(())
}
