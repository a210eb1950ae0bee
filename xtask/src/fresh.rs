//! `cargo xtask fresh`: the README's commands, for someone who has installed only what it lists.

use anyhow::Result;

use crate::debian::Root;
use crate::tools;

#[derive(clap::Args)]
pub struct Args {
    /// What to run in the clone, which has the last commit
    #[arg(default_value = "cargo xtask run && .ci/run")]
    script: String,
}

pub fn main(args: &Args) -> Result<u8> {
    let script = format!("set -e; git clone --quiet /checkout /home/varek; cd /home/varek; {}", args.script);
    Ok(tools::shell_status(Root::with_rust()?.shell(&script)?.status()?))
}
