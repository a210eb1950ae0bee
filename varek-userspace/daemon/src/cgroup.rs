//! Runs' cgroups, and the limits that they enforce.
//!
//! A run's cgroup is named `run-PID-START-N` after its warden, so whoever finds it can tell whether it is still owned.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use varek_policy::Limits;

use crate::error::{Doing, Error};
use crate::process::{Credentials, Process};
use crate::{Backend, Home};

const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const CPU_PERIOD_US: u64 = 100_000;
const DEFAULT_PIDS: u64 = 16_384;
pub(crate) const REMOVAL_PATIENCE: Duration = Duration::from_secs(60);

/// The cgroup that holds one backend's runs. The hooks confine whatever lies beneath the `bpf` one.
pub struct Runs {
    path: PathBuf,
    id: u64,
    controllers: String,
}

impl Runs {
    pub fn open(home: &Home, backend: Backend) -> Result<Self, Error> {
        let path =
            Self::path(home, backend).ok_or(io::ErrorKind::NotFound).doing("find the cgroup v2 tree")?;
        // The hooks count levels from the true root, and a daemon that saw other runs than theirs might detach them.
        if backend == Backend::Bpf
            && tree().and_then(|tree| fs::metadata(tree).ok()).is_none_or(|root| root.ino() != 1)
        {
            return Err(Error::NoBpf(
                "only a part of the cgroup tree is visible here, as in a container".into(),
            ));
        }
        fs::create_dir_all(&path).doing(format_args!("create {}", path.display()))?;
        let enabled = || fs::read_to_string(path.join("cgroup.subtree_control")).unwrap_or_default();
        let before = enabled();
        for controller in CONTROLLERS.iter().filter(|controller| !has_word(&before, controller)) {
            for cgroup in [&path.join(".."), &path] {
                // A controller that stays off is reported when a limit needs it.
                let _ = fs::write(cgroup.join("cgroup.subtree_control"), format!("+{controller}"));
            }
        }
        let id = fs::metadata(&path).doing(format_args!("examine {}", path.display()))?.ino();
        Ok(Self { id, controllers: enabled(), path })
    }

    /// Whether a cgroup here could enforce any limit.
    pub fn host_has_controllers() -> bool {
        let available = tree().and_then(|tree| fs::read_to_string(tree.join("cgroup.controllers")).ok());
        available.is_some_and(|list| CONTROLLERS.iter().any(|controller| has_word(&list, controller)))
    }

    fn path(home: &Home, backend: Backend) -> Option<PathBuf> {
        let suffix = if backend == Backend::Bpf { "" } else { "-notify" };
        Some(tree()?.join(format!("{}{suffix}", home.name())))
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn placeholder(&self) -> PathBuf {
        self.path.join("containers")
    }

    pub fn create(&self, warden: i32) -> Result<Cgroup, Error> {
        let start = Process::start_of(warden)?;
        let mut names = (0..1000).map(|attempt| self.path.join(format!("run-{warden}-{start}-{attempt}")));
        let path =
            names.find(|path| !path.exists()).ok_or(io::ErrorKind::AlreadyExists).doing("name a cgroup")?;
        fs::create_dir(&path).and_then(|()| Cgroup::at(path)).doing("create the run's cgroup")
    }

    /// Applies the stated limits, and defaults for the others. Returns the limits that are now in force.
    /// The run leaves its warden's cgroup, so it gets no more than that may have.
    pub fn limit(&self, cgroup: &Cgroup, stated: &Limits, warden: i32) -> Result<Limits, Error> {
        let home = cgroup_of(warden).unwrap_or_default();
        let memory = nix::sys::sysinfo::sysinfo().doing("read the size of memory")?.ram_total() / 4 * 3;
        let threads =
            fs::read_to_string("/proc/sys/kernel/threads-max").ok().and_then(|it| it.trim().parse().ok());
        let pids = threads.map_or(DEFAULT_PIDS, |threads: u64| DEFAULT_PIDS.min(threads / 4));
        let apply = |controller, stated: Option<u64>, default, text: fn(u64) -> String| {
            if !has_word(&self.controllers, controller) {
                return stated.map_or(Ok(None), |_| Err(unenforceable(controller)));
            }
            let bounds = stated.or(default).into_iter().chain(ceilings(&home, controller));
            let Some(value) = bounds.min() else { return Ok(None) };
            cgroup.write(&format!("{controller}.max"), &text(value)).map(|()| Some(value))
        };
        let memory = apply("memory", stated.memory, Some(memory), |bytes| bytes.to_string())?;
        // Swap would let a run hold more than it was given. The file is missing where swap is not accounted.
        if stated.memory.is_some() && cgroup.path.join("memory.swap.max").exists() {
            cgroup.write("memory.swap.max", "0")?;
        }
        let quota = |thousandths: u64| {
            format!("{} {CPU_PERIOD_US}", thousandths.saturating_mul(CPU_PERIOD_US) / 1000)
        };
        let pids = apply("pids", stated.pids, Some(pids), |count| count.to_string())?;
        Ok(Limits { memory, pids, cpu: apply("cpu", stated.cpu, None, quota)?, ..*stated })
    }

    /// Destroys the runs whose wardens are gone, and returns the others with their wardens.
    pub fn sweep(&self) -> Vec<(Cgroup, i32)> {
        let keep = |(cgroup, warden): (Cgroup, Option<i32>)| {
            if warden.is_none()
                && let Err(error) = cgroup.destroy()
            {
                eprintln!("varek: {error}");
            }
            Some((cgroup, warden?))
        };
        self.list().into_iter().filter_map(keep).collect()
    }

    pub fn is_empty(&self) -> bool {
        let is_folder = |entry: io::Result<fs::DirEntry>| {
            entry.and_then(|it| it.file_type()).map_or(true, |it| it.is_dir())
        };
        match fs::read_dir(&self.path) {
            Ok(mut entries) => !entries.any(is_folder),
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        }
    }

    /// Every run's cgroup, with its warden if that still lives.
    fn list(&self) -> Vec<(Cgroup, Option<i32>)> {
        let run = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let mut parts = name.strip_prefix("run-")?.split('-');
            let (pid, start): (i32, u64) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
            Some((Cgroup::at(entry.path()).ok()?, Process::lives(pid, start).then_some(pid)))
        };
        fs::read_dir(&self.path).into_iter().flatten().flatten().filter_map(run).collect()
    }

    /// Fails quietly while a run is left.
    pub fn remove(&self) {
        let _ = fs::remove_dir(&self.path);
    }
}

/// The limits that a cgroup and those above it set, in the units of [`Limits`].
pub(crate) fn ceilings(cgroup: &Path, controller: &str) -> impl Iterator<Item = u64> {
    cgroup.ancestors().filter_map(move |cgroup| {
        let text = fs::read_to_string(cgroup.join(format!("{controller}.max"))).ok()?;
        let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
        let most = numbers.next()??;
        // The CPU's limit is a quota and its period.
        Some(numbers.next().flatten().map_or(most, |period| (most.saturating_mul(1000) / period).max(10)))
    })
}

/// The limits in force on a run that can have no cgroup.
pub fn without_cgroup(stated: &Limits) -> Result<Limits, Error> {
    let needs = [("memory", stated.memory), ("cpu", stated.cpu), ("pids", stated.pids)];
    match needs.iter().find(|(_, limit)| limit.is_some()) {
        Some((controller, _)) => Err(unenforceable(controller)),
        None => Ok(*stated),
    }
}

fn unenforceable(controller: &str) -> Error {
    Error::Refused(format!(
        "`limit {controller}` cannot be enforced here: it needs cgroup v2's {controller} controller, and root or a \
         running `varek daemon`. Remove the limit, or see `varek doctor`"
    ))
}

pub(crate) fn tree() -> Option<&'static Path> {
    let is_v2 =
        |path: &&Path| statfs(*path).is_ok_and(|found| found.filesystem_type() == CGROUP2_SUPER_MAGIC);
    ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new).into_iter().find(is_v2)
}

fn has_word(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

/// One run's cgroup.
#[derive(Clone)]
pub struct Cgroup {
    pub(crate) path: PathBuf,
    pub(crate) id: u64,
    /// A container's, which is its runtime's to remove.
    pub(crate) is_foreign: bool,
}

impl Cgroup {
    pub(crate) fn at(path: PathBuf) -> io::Result<Self> {
        Ok(Self { id: fs::metadata(&path)?.ino(), path, is_foreign: false })
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn folder(&self) -> Result<File, Error> {
        File::open(&self.path).doing(format_args!("open {}", self.path.display()))
    }

    /// Opens a control file for writing.
    pub(crate) fn open(&self, file: &str) -> Result<File, Error> {
        let opened = File::options().write(true).open(self.path.join(file));
        let opened =
            if self.is_foreign && self.has_gone() { Err(io::ErrorKind::NotFound.into()) } else { opened };
        opened.doing(format_args!("open the run's {file}"))
    }

    pub(crate) fn write(&self, file: &str, text: &str) -> Result<(), Error> {
        self.open(file)?.write_all(text.as_bytes()).doing(format_args!("write `{text}` to the run's {file}"))
    }

    /// Moves a warden's agent in, which must be the warden's grandchild.
    pub(crate) fn adopt(&self, agent: i32, warden: i32, owner: u32) -> Result<(), Error> {
        let is_agent = |process: &Process| {
            Credentials::of(agent).is_some_and(|it| it.are_only_ever(owner))
                && Process::of(process.parent).is_some_and(|it| it.parent == warden)
        };
        self.take_in(agent, "this run's agent", is_agent)
    }

    /// Moves a process in. It must be the same, and as `wanted`, before and after: its number could be reused.
    pub(crate) fn take_in(
        &self,
        pid: i32,
        wanted: &str,
        is_wanted: impl Fn(&Process) -> bool,
    ) -> Result<(), Error> {
        let start_of = || Process::of(pid).filter(&is_wanted).map(|process| process.start);
        let refusal = || Error::Refused(format!("process {pid} is not {wanted}"));
        let (start, before) = (start_of().ok_or_else(refusal)?, cgroup_of(pid));
        self.write("cgroup.procs", &pid.to_string())?;
        if start_of() == Some(start) {
            return Ok(());
        }
        if let Some(before) = before {
            let _ = fs::write(before.join("cgroup.procs"), pid.to_string());
        }
        Err(refusal())
    }

    /// The cgroups of a run's sub-agents.
    pub(crate) fn nested(&self) -> Vec<Self> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.flat_map(|entry| Self::at(entry.path())).collect()
    }

    /// Kills whatever is left inside, and removes the cgroup unless it is a container's.
    pub fn destroy(&self) -> Result<(), Error> {
        if self.is_foreign {
            return self.empty();
        }
        let (mut waited, mut pause) = (Duration::ZERO, Duration::from_millis(1));
        loop {
            match remove_tree(&self.path) {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy && waited < REMOVAL_PATIENCE => {}
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
                outcome => return outcome.doing(format_args!("remove {}", self.path.display())),
            }
            self.write("cgroup.kill", "1")?;
            std::thread::sleep(pause);
            waited += pause;
            pause = (2 * pause).min(Duration::from_millis(500));
        }
    }
}

/// A cgroup goes with its control files, but not with its children.
fn remove_tree(cgroup: &Path) -> io::Result<()> {
    fs::remove_dir(cgroup).or_else(|_| {
        for entry in
            fs::read_dir(cgroup)?.flatten().filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir()))
        {
            remove_tree(&entry.path())?;
        }
        fs::remove_dir(cgroup)
    })
}

pub(crate) fn cgroup_of(pid: i32) -> Option<PathBuf> {
    let memberships = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    Some(tree()?.join(memberships.lines().find_map(|line| line.strip_prefix("0::/"))?))
}
