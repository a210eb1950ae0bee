//! The cheapest sandbox in common use: a few Landlock rules, and a seccomp filter that allows the call.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr,
};

use super::READABLE;
use crate::site::Site;

pub fn exec(command: &[OsString]) -> Result<()> {
    let site = Site::around_here(false)?;
    // What 6.1 has is required; later rights are handled where the kernel knows them.
    let mut rules = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(ABI::V2))?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(ABI::V5))?
        .create()?;
    for folder in READABLE.map(Into::into).into_iter().chain([site.root.join("bin")]) {
        rules = rules.add_rule(PathBeneath::new(PathFd::new(folder)?, AccessFs::from_read(ABI::V5)))?;
    }
    rules
        .add_rule(PathBeneath::new(PathFd::new(site.workspace())?, AccessFs::from_all(ABI::V5)))?
        .add_rule(PathBeneath::new(PathFd::new("/dev/null")?, AccessFs::from_file(ABI::V5)))?
        .restrict_self()?;
    // With no listener, a notified call fails.
    varek_sys::probe::add_filter(&[nix::libc::SYS_ptrace], 0, false)?;
    Err(Command::new(&command[0]).args(&command[1..]).exec()).context("cannot start the command")
}
