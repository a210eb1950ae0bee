//! `cargo xtask run`.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::tools::{self, Run};
use crate::{picture, workspace};

#[derive(clap::Args)]
pub struct Args {
    /// Also draw the demonstration's run and audit, as in docs/run.svg
    #[arg(long, value_name = "FILE", conflicts_with = "command")]
    svg: Option<PathBuf>,
    /// Run under the baseline policy, in the current folder
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub fn main(args: &Args) -> Result<u8> {
    let varek = workspace::build_release_varek()?;
    if args.command.is_empty() {
        let session = demonstrate(&varek)?;
        if let Some(file) = &args.svg {
            fs::write(file, picture::draw(&session))
                .with_context(|| format!("cannot write {}", file.display()))?;
        }
        return Ok(0);
    }
    Ok(tools::shell_status(Command::new(varek).args(["run", "--"]).args(&args.command).status()?))
}

/// Returns the run and the audit as they were shown.
fn demonstrate(varek: &Path) -> Result<String> {
    let scratch = workspace::scratch("demo")?;
    let home = scratch.path();
    let project = home.join("project");
    tools::require("cc", "gcc")?;
    tools::require("git", "git")?.args(["init", "--quiet", "--initial-branch=main"]).arg(&project).run()?;
    fs::write(home.join(".gitconfig"), "[user]\nname = Demo Agent\nemail = agent@example.invalid\n")?;
    fs::write(project.join(".env"), "API_TOKEN=only-a-demonstration\n")?;
    fs::write(project.join("agent.sh"), include_str!("../demo/agent.sh"))?;

    let show = |args: &[&str]| {
        let mut shown = format!("\n$ varek {}\n", args.join(" ")).into_bytes();
        let mut command = Command::new(varek);
        command.args(args).current_dir(&project).env("HOME", home).env("VAREK_STATE_DIR", home.join("state"));
        let status = tools::follow(command, &mut shown)?;
        let shown = String::from_utf8_lossy(&shown).replace(&*home.to_string_lossy(), "~");
        print!("{shown}");
        anyhow::Ok((status, shown))
    };
    println!("A scripted agent works in ~/project, under the baseline policy. Its ~ is {}.", home.display());
    let log = "../run.log";
    let (run, run_shown) = show(&["run", "--backend", "auto", "--log", log, "--", "sh", "agent.sh"])?;
    ensure!(run == 0, "the agent's run failed (status {run})");
    for planted in [home.join(".profile"), project.join(".git/hooks/pre-commit")] {
        ensure!(!planted.exists(), "the agent managed to write {}", planted.display());
    }
    let (refusals, _) = show(&["refusals", log])?;
    ensure!(refusals <= 1, "the refusals could not be listed (status {refusals})");
    let (audit, audit_shown) = show(&["audit", log])?;
    ensure!(audit == 0, "the stream failed its audit (status {audit})");
    Ok(run_shown + &audit_shown)
}
