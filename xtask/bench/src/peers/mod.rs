//! VAREK, and what it is compared with.

pub mod floor;
pub mod landlock;

use std::fmt;
use std::path::Path;
use std::process::Command;

use crate::measure::Bench;
use crate::workload::{Kind, Workload};

const READABLE: [&str; 3] = ["/usr", "/etc", "/proc"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Unconfined,
    Landlock,
    Bubblewrap,
    Floor,
    Sandlock,
    Varek,
    VarekManyRules,
    /// Unconfined, once VAREK's hooks are loaded.
    Outside,
}

impl Peer {
    pub fn takes(self, workload: Workload) -> bool {
        use Workload::*;
        match (self, workload.kind()) {
            (Self::Varek, _) => true,
            (_, Kind::Start) => workload == Start && matches!(self, Self::Bubblewrap | Self::Sandlock),
            (Self::Bubblewrap, kind) => kind == Kind::Job,
            (Self::VarekManyRules, kind) => kind == Kind::Call,
            (Self::Floor, kind) => {
                kind == Kind::Call && !matches!(workload, OpenRefused | Rename | Launch | Connect)
            }
            (Self::Outside, _) => matches!(workload, OpenHot | Stat | Rename | Launch | Connect),
            _ => true,
        }
    }

    pub fn refuses_secrets(self) -> bool {
        !matches!(self, Self::Unconfined | Self::Floor | Self::Outside)
    }

    /// Runs `program`, whose arguments may follow, in the workspace.
    pub fn command(self, bench: &Bench, program: &Path) -> Command {
        let site = &bench.site;
        let mut command;
        match self {
            Self::Unconfined | Self::Outside => return site.command(program),
            Self::Landlock | Self::Floor => {
                command = site.command(site.program());
                command.arg(if self == Self::Floor { "floor" } else { "landlock" });
            }
            Self::Bubblewrap => {
                command = site.command("bwrap");
                command.args(["--unshare-all", "--die-with-parent", "--ro-bind", "/", "/"]);
                command.args(["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]);
                command.arg("--bind").args([site.workspace(), site.workspace()]);
            }
            Self::Sandlock => {
                command = site.command(&bench.args.sandlock);
                command.arg("run").args(READABLE.iter().flat_map(|folder| ["--fs-read", folder]));
                command.arg("--fs-read").arg(site.root.join("bin")).arg("--fs-deny").arg(site.secrets());
                command.arg("--fs-write").arg(site.workspace()).args(["--fs-write", "/dev/null"]);
                command.args(["--net-allow", &format!("127.0.0.1:{}", bench.port)]);
            }
            Self::Varek | Self::VarekManyRules => {
                command = bench.varek_run();
                command.arg("--policy").arg(site.policy(self == Self::VarekManyRules));
            }
        }
        command.arg("--").arg(program);
        command
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Unconfined => "unconfined",
            Self::Landlock => "Landlock",
            Self::Bubblewrap => "bubblewrap",
            Self::Floor => "floor",
            Self::Sandlock => "sandlock",
            Self::Varek => "VAREK",
            Self::VarekManyRules => "10,000 rules",
            Self::Outside => "outside a run",
        })
    }
}
