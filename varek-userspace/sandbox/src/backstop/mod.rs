//! Landlock behind the mediator.
//!
//! The mediator performs the agent's file and socket calls, so the agent itself keeps only the right to launch.

mod reach;

use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetError, Scope,
};
pub use reach::may_launch_beneath;
use varek_policy::{FlagMatch, Placement};
use varek_sys::process;

use crate::program::launch_chain;
use crate::{Landlock, Spec};

/// The ELF loaders of glibc and musl, which need no exec rule.
#[cfg(target_arch = "x86_64")]
const LOADERS: [&str; 2] = ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-musl-x86_64.so.1"];
#[cfg(target_arch = "aarch64")]
const LOADERS: [&str; 2] = ["/lib/ld-linux-aarch64.so.1", "/lib/ld-musl-aarch64.so.1"];

/// Whether the mediator performs every file call that the backstop withholds.
pub fn suits(placement: &Placement) -> bool {
    placement.changes && placement.opens.contains(&FlagMatch { mask: 0, value: 0 })
}

/// A ruleset that is ready to enforce, and what will then be true.
pub struct Backstop(Option<RulesetCreated>, Landlock);

impl Backstop {
    /// Opens paths, so it must run in the run's mount namespace and outside its cgroup.
    pub fn prepare(spec: &Spec, program: &Path) -> Result<Self, RulesetError> {
        let Some(layers) = &spec.backstop else { return Ok(Self(None, Landlock::Unused)) };
        let Some(abi) = process::landlock_abi() else { return Ok(Self(None, Landlock::Absent)) };

        // Later versions add device ioctls and reaching Unix sockets, which the agent does itself.
        let files = AccessFs::from_all(ABI::from(abi.min(3)));
        let tcp = AccessNet::from_all(ABI::from(abi.min(4)));
        let mut rights: Vec<String> = files.iter().map(|right| format!("{right:?}")).collect();
        rights.extend(tcp.iter().map(|right| format!("{right:?}")));
        let base = || {
            let ruleset =
                Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(files)?;
            if tcp.is_empty() { Ok(ruleset) } else { ruleset.handle_access(tcp) }
        };
        // Some kernels claim the version that scopes signals and then reject the flag.
        let mut ruleset = match base()?.scope(Scope::Signal).and_then(Ruleset::create) {
            Ok(scoped) => {
                rights.push("Signal".to_owned());
                scoped
            }
            Err(_) => base()?.create()?,
        };

        let programs = launch_chain(program).chain(LOADERS.map(PathBuf::from)).filter(|file| file.is_file());
        // What init cannot open, the agent cannot launch.
        for object in programs.chain(reach::launch_anchors(layers)).flat_map(PathFd::new) {
            // The kernel opens a program for reading as well.
            ruleset = ruleset.add_rule(PathBeneath::new(object, AccessFs::Execute | AccessFs::ReadFile))?;
        }
        Ok(Self(Some(ruleset), Landlock::Enforced { abi, rights }))
    }

    pub fn enforce(self) -> Result<Landlock, RulesetError> {
        self.0.map(RulesetCreated::restrict_self).transpose()?;
        Ok(self.1)
    }
}
