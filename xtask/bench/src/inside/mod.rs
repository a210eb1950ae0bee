//! The side that runs in the sandbox. For each workload it prints `NAME COST CALLS`.

mod calls;

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::time::ClockId;

use crate::figures::median;
use crate::site::Site;
use crate::workload::{Kind, Place, Workload};

/// Asks the director to rename a folder outside the sandbox, and to answer with a line.
pub const RENAME_REQUEST: &str = "rename?";

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    place: Place,
    #[arg(long)]
    quick: bool,
    /// The director's listener on the loopback interface
    #[arg(long)]
    port: u16,
    /// The secret must be refused; otherwise it must open
    #[arg(long)]
    confined: bool,
    workloads: Vec<Workload>,
}

pub fn main(args: &Args) -> Result<()> {
    let site = Site::around_here(args.quick)?;
    for &workload in &args.workloads {
        let measured = match workload.kind() {
            Kind::Call => calls::measure(args, &site, workload),
            _ => cost(args.place, || job(&site, workload)).map(|cost| (vec![cost], 1)),
        };
        let (costs, calls) = measured.with_context(|| format!("in {workload}"))?;
        println!("{workload} {} {calls}", median(&costs));
    }
    Ok(())
}

fn job(site: &Site, workload: Workload) -> Result<()> {
    let (program, args) = workload.job().split_first().context("not a job")?;
    let mut command = site.command(program);
    command.args(args).stdout(Stdio::null()).env("HOME", site.workspace());
    // Without optional locks git leaves its index alone, so each peer finds the same one.
    command.env("TMPDIR", site.workspace().join("tmp")).env("GIT_OPTIONAL_LOCKS", "0");
    let status = command.status().with_context(|| format!("cannot start {program}"))?;
    ensure!(status.success(), "{program} failed ({status})");
    Ok(())
}

/// In nanoseconds. A guest counts only this process and its children, which leaves out the warden's turns.
fn cost(place: Place, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    if place == Place::Host {
        let started = Instant::now();
        work()?;
        return Ok(started.elapsed().as_nanos() as f64);
    }
    let children = || {
        let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
        anyhow::Ok((usage.user_time() + usage.system_time()).num_nanoseconds())
    };
    let own = || ClockId::CLOCK_PROCESS_CPUTIME_ID.now().map(Duration::from);
    let (children_before, own_before) = (children()?, own()?);
    work()?;
    Ok((own()? - own_before).as_nanos() as f64 + (children()? - children_before) as f64)
}
