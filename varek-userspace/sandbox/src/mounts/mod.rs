//! The run's view of the file system: the host's, with its own `/proc`, `/dev/pts`, `/tmp` and `/dev/shm`.
//!
//! None of the host's files is made read-only, since `EROFS` would hide refusals from the hooks, and nothing is
//! created on the host.

mod generated;
mod overlay;
mod temporary;
mod terminals;

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use nix::mount::{MsFlags, mount};
use nix::sys::statvfs::{FsFlags, statvfs};

pub use self::overlay::Overlay;
use crate::Spec;
use crate::backstop::may_launch_beneath;
use crate::error::{During, Failure, Step};

const NONE: Option<&str> = None;
const NO_LINKS: OFlag = OFlag::O_PATH.union(OFlag::O_NOFOLLOW).union(OFlag::O_CLOEXEC);

pub struct Mounted {
    pub noexec: Vec<PathBuf>,
    /// While this is open, the user's terminal keeps its name in the run.
    pub terminal_name: Option<OwnedFd>,
    /// The generated files that the warden goes on writing.
    pub live_files: Vec<OwnedFd>,
}

pub fn build(spec: &Spec) -> Result<Mounted, Failure> {
    // The host's later mounts stay out, and these stay in.
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).during(Step::PrivateMounts)?;
    mount_proc().during(Step::Proc)?;
    overlay::cover(&spec.overlays)?;
    let terminal_name = terminals::replace().during(Step::Terminals)?;

    let mut noexec = Vec::new();
    let mut folders: Vec<_> = varek_policy::PRIVATE_FOLDERS.iter().flat_map(std::fs::canonicalize).collect();
    folders.dedup();
    for folder in folders {
        let launchable = spec.backstop.as_ref().is_none_or(|layers| may_launch_beneath(layers, &folder));
        temporary::replace(&folder, spec, launchable)
            .map_err(|error| Step::Temporary.failed(format_args!("{folder:?}: {error}")))?;
        noexec.extend((!launchable).then_some(folder));
    }
    let live_files = spec.egress.as_ref().map(|egress| generated::show(&egress.files));
    let live_files = live_files.transpose().during(Step::Generated)?.unwrap_or_default();
    Ok(Mounted { noexec, live_files, terminal_name })
}

fn mount_proc() -> nix::Result<()> {
    // In a user namespace, a new procfs must treat access times as the host's does.
    let host = statvfs("/proc")?.flags();
    let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    flags.set(MsFlags::MS_NOATIME, host.contains(FsFlags::ST_NOATIME));
    flags.set(MsFlags::MS_NODIRATIME, host.contains(FsFlags::ST_NODIRATIME));
    flags.set(MsFlags::MS_STRICTATIME, !host.intersects(FsFlags::ST_NOATIME | FsFlags::ST_RELATIME));
    // Init is not dumpable, so this hides it.
    mount_new("proc", Path::new("/proc"), flags, "hidepid=ptraceable")
}

fn mount_new(kind: &str, target: &Path, flags: MsFlags, options: &str) -> nix::Result<()> {
    mount(Some(kind), target, Some(kind), flags, Some(options))
}

/// Shows an object that was opened before it was covered.
fn bind(source: &OwnedFd, target: &Path) -> nix::Result<()> {
    mount(Some(&descriptor_path(source)), target, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)
}

fn descriptor_path(object: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", object.as_raw_fd()).into()
}
