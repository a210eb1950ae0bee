//! Loading, attaching and pinning the LSM programs.
//!
//! Pins outlive the daemon, because a hook that is not attached allows everything. They lie under the daemon's folder
//! in bpffs: `maps/NAME`, and `links/HOOK-BUILD` and `programs/HOOK-BUILD`, where BUILD is the object's digest.

use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aya::programs::links::FdLink;
use aya::programs::{FExit, Lsm, LsmAttachType, Program, ProgramError, ProgramFd, ProgramInfo, ProgramType};
use aya::{Btf, Ebpf, EbpfLoader, Endianness};
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use ring::rand::SystemRandom;
use varek_common::kernel::SHIFTING_HOOKS;
use varek_common::run::Host;
use varek_sys::bpf::Map;

use crate::btf::{self, Types};
use crate::cgroup::Runs;
use crate::error::{Doing, Error};
use crate::home::{BPF_FS, Home};

pub static OBJECT: &[u8] = aya::include_bytes_aligned!("../bpf/varek.bpf.o");

/// The maps that hold runs' state, which a newer daemon takes over. The folder cache is each build's own.
const SHARED_MAPS: [&str; 11] = [
    "RUNS",
    "TABLES",
    "RINGS",
    "BELLS",
    "ESTATES",
    "ADDRESSES",
    "CONTAINERS",
    "BRANCHES",
    "GRANTS",
    "LINK_MARKS",
    "SUBJECTS",
];
/// Names the layout of those maps. A daemon with another must not take them over.
const LAYOUT: &str = "layout-1";
/// Takes its place with the first run or container, whose named addresses or cgroup an older daemon's hooks would
/// not know.
const PRESENT_LAYOUT: &str = "layout-2";
/// Hooks that older kernels lack, because others of ours see the same calls there.
const NEWER_HOOKS: [&str; 4] = ["file_truncate", "inode_get_acl", "inode_set_acl", "inode_remove_acl"];
const MOVE_WATCHER: &str = "d_move";
const FREE_WATCHER: &str = "inode_free_security";
const MOVE_FUNCTION: &str = "__d_move";

/// The attached programs.
pub struct Programs {
    pins: PathBuf,
    programs: Vec<ProgramFd>,
}

impl Programs {
    /// Fails, leaving nothing behind, where the kernel will not take an LSM program at all.
    pub fn try_kernel() -> Result<(), Error> {
        // The hooks read x86-64's registers, and the folder cache relies on its memory ordering.
        if !cfg!(target_arch = "x86_64") {
            return Err(Error::NoBpf("they are built for x86-64 alone".into()));
        }
        match aya::sys::is_program_supported(ProgramType::Lsm(LsmAttachType::Mac)) {
            Ok(true) => Ok(()),
            Ok(false) => Err(Error::NoBpf("its kernel cannot attach them".into())),
            Err(error) => Err(Error::NoBpf(format!("its kernel refuses them ({})", with_causes(&error)))),
        }
    }

    /// Takes over the pinned programs if they are this build's. Otherwise attaches this build's, then drops the old.
    pub fn attach(home: &Home, runs: &Runs, object: &[u8]) -> Result<Self, Error> {
        let mut attached = Self { pins: home.pins(), programs: Vec::new() };
        let build = format!("{}-{}", &varek_policy::sha256_hex(object)[..12], runs.id());
        let complete = attached.pins.join(format!("complete-{build}"));
        if !complete.exists() {
            let attempt = format!("{build}-{}", std::process::id());
            attached.replace(runs, object, &attempt)?;
            fs::create_dir(&complete).doing("mark the programs as complete")?;
        }
        for pin in entries(&attached.pins.join("programs"))? {
            let fd = ProgramInfo::from_pin(&pin).and_then(|info| info.fd());
            attached
                .programs
                .push(fd.map_err(io::Error::other).doing(format_args!("open {}", pin.display()))?);
        }
        see_a_refusal(runs)?;
        Ok(attached)
    }

    pub fn map(&self, name: &str) -> Result<Map, Error> {
        Map::open_pinned(&self.pins.join("maps").join(name)).doing(format_args!("open the map {name}"))
    }

    /// Whether the kernel has skipped a program because it was already running. A skipped hook allows its call.
    pub fn were_skipped(&self) -> bool {
        self.programs.iter().any(|program| {
            let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", program.as_fd().as_raw_fd()));
            let misses =
                |line: &str| line.strip_prefix("recursion_misses:").is_some_and(|count| count.trim() != "0");
            info.is_ok_and(|info| info.lines().any(misses))
        })
    }

    pub fn bar_older_daemons(&self) -> Result<(), Error> {
        private_folder(&self.pins.join(PRESENT_LAYOUT)).doing("mark the maps' layout")?;
        let _ = fs::remove_dir(self.pins.join(LAYOUT));
        Ok(())
    }

    /// Detaches everything. Only for when no run is left.
    pub fn unpin(home: &Home) {
        let _ = fs::remove_dir_all(home.pins());
    }

    /// Makes the folders for pins, and returns the one for maps.
    pub fn prepare_pins(home: &Home) -> Result<PathBuf, Error> {
        if statfs(BPF_FS).doing(format_args!("examine {BPF_FS}"))?.filesystem_type() != BPF_FS_MAGIC {
            // Pins last as long as their mount, and the hooks must outlast this process.
            let namespace = |process| fs::metadata(format!("/proc/{process}/ns/mnt")).ok().map(|it| it.ino());
            if namespace("self") != namespace("1") {
                return Err(Error::Refused(format!("mount the `bpf` file system at {BPF_FS} first")));
            }
            mount(Some("bpf"), BPF_FS, Some("bpf"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some("mode=700"))
                .doing(format_args!("mount {BPF_FS}"))?;
        }
        let pins = home.pins();
        let layout = if pins.join(PRESENT_LAYOUT).exists() { PRESENT_LAYOUT } else { LAYOUT };
        if pins.join("maps").exists() && !pins.join(layout).exists() {
            return Err(Error::NoBpf(format!(
                "{} is another version's; end its runs, then remove it",
                pins.display()
            )));
        }
        for folder in [layout, "maps", "links", "programs"] {
            private_folder(&pins.join(folder)).doing(format_args!("create {}", pins.display()))?;
        }
        Ok(pins.join("maps"))
    }

    /// Loads every program before it attaches any, and then swaps hook by hook: no call goes unseen, and few are seen twice.
    fn replace(&self, runs: &Runs, object: &[u8], build: &str) -> Result<(), Error> {
        let bytes = btf::read()?;
        let types = Types::parse(&bytes)?;
        // Before this function came, a program was skipped while another instance of it was preempted.
        if !types.has_function("__bpf_prog_enter_recur") {
            return Err(Error::NoBpf("its kernel can skip a preempted hook; 6.1.54 and later do not".into()));
        }
        let btf =
            Btf::parse(&bytes, Endianness::default()).map_err(|error| Error::NoBpf(with_causes(&error)))?;
        let mut ebpf = self.open_object(object, &types, runs, true)?;
        let watching = on::<FExit, _>(&mut ebpf, MOVE_WATCHER, |program| program.load(MOVE_FUNCTION, &btf))
            .and_then(|()| self.attach_one::<FExit>(&mut ebpf, MOVE_WATCHER, build));
        if let Err(error) = watching {
            eprintln!(
                "varek: running without the folder cache, since folder moves cannot be watched: {error}"
            );
            ebpf = self.open_object(object, &types, runs, false)?;
        }
        forward_log(&mut ebpf);
        let exists =
            |hook: &&str| types.has_function(&format!("bpf_lsm_{hook}")) || !NEWER_HOOKS.contains(hook);
        let names = ebpf.programs().map(|(name, _)| name).filter(|name| *name != MOVE_WATCHER);
        let mut hooks: Vec<String> = names.filter(exists).map(String::from).collect();
        hooks
            .iter()
            .try_for_each(|hook| on::<Lsm, _>(&mut ebpf, hook, |program| program.load(hook, &btf)))
            .or_else(|error| self.unpin_where(|name| name.ends_with(build)).and(Err(error)))?;
        for marker in entries(&self.pins)? {
            if marker.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"complete-")) {
                fs::remove_dir(&marker).doing(format_args!("remove {}", marker.display()))?;
            }
        }
        // A build's watchers keep its folder cache true, so they come first and go last.
        hooks.sort_by_key(|hook| hook != FREE_WATCHER);
        for hook in &hooks {
            self.attach_one::<Lsm>(&mut ebpf, hook, build)?;
            if hook != FREE_WATCHER {
                self.unpin_where(|name| name.starts_with(&format!("{hook}-")) && !name.ends_with(build))?;
            }
        }
        self.unpin_where(|name| !name.ends_with(build))
    }

    fn open_object(
        &self,
        object: &[u8],
        types: &Types,
        runs: &Runs,
        watches_moves: bool,
    ) -> Result<Ebpf, Error> {
        let offsets: Vec<u32> = types.offsets()?.iter().map(|found| found.offset).collect();
        let dentry_argument = |hook| {
            let arguments = types.pointees(&format!("bpf_lsm_{hook}")).unwrap_or_default();
            let position = arguments.iter().take(2).position(|name| name == b"dentry");
            position
                .map(|position| position as u32)
                .ok_or(Error::NoBpf(format!("its `{hook}` hook is unfamiliar")))
        };
        let dentry_arguments =
            SHIFTING_HOOKS.into_iter().map(dentry_argument).collect::<Result<Vec<_>, _>>()?;
        let random = ring::rand::generate(&SystemRandom::new()).map_err(|_| io::ErrorKind::Other);
        let hash_key = u64::from_ne_bytes(random.doing("get random bytes")?.expose()) | 1;
        let host = Host { runs_cgroup: runs.id(), hash_key, watches_moves: watches_moves.into() };
        let mut loader = EbpfLoader::new();
        loader
            .btf(None)
            .override_global("OFFSETS", offsets.as_slice(), true)
            .override_global("DENTRY_ARGUMENTS", dentry_arguments.as_slice(), true)
            .override_global("HOST", bytemuck::bytes_of(&host), true);
        for name in SHARED_MAPS {
            loader.map_pin_path(name, self.pins.join("maps").join(name));
        }
        loader.load(object).map_err(|error| Error::NoBpf(with_causes(&error)))
    }

    fn attach_one<P: Hook>(&self, ebpf: &mut Ebpf, name: &str, build: &str) -> Result<(), Error>
    where
        for<'a> &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
    {
        let pin = |folder| self.pins.join(folder).join(format!("{name}-{build}"));
        let link = on::<P, _>(ebpf, name, P::link)?;
        let pinned = link
            .pin(pin("links"))
            .and_then(|_| ebpf.program_mut(name).map_or(Ok(()), |it| it.pin(pin("programs"))));
        pinned.map_err(io::Error::other).doing(format_args!("pin `{name}`"))
    }

    fn unpin_where(&self, is_unwanted: impl Fn(&str) -> bool) -> Result<(), Error> {
        for pin in [entries(&self.pins.join("links"))?, entries(&self.pins.join("programs"))?].concat() {
            if pin.file_name().is_some_and(|name| is_unwanted(&name.to_string_lossy())) {
                fs::remove_file(&pin).doing(format_args!("remove {}", pin.display()))?;
            }
        }
        Ok(())
    }
}

/// Does something with one of the object's programs.
fn on<P, T>(
    ebpf: &mut Ebpf,
    name: &str,
    act: impl FnOnce(&mut P) -> Result<T, ProgramError>,
) -> Result<T, Error>
where
    for<'a> &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
{
    let program =
        ebpf.program_mut(name).ok_or_else(|| Error::NoBpf(format!("their object lacks `{name}`")))?;
    let outcome = <&mut P>::try_from(program).and_then(act);
    outcome.map_err(|error| Error::NoBpf(format!("its kernel refused `{name}`: {}", with_causes(&error))))
}

trait Hook {
    fn link(&mut self) -> Result<FdLink, ProgramError>;
}

impl Hook for Lsm {
    fn link(&mut self) -> Result<FdLink, ProgramError> {
        self.attach().and_then(|link| self.take_link(link)).map(FdLink::from)
    }
}

impl Hook for FExit {
    fn link(&mut self) -> Result<FdLink, ProgramError> {
        self.attach().and_then(|link| self.take_link(link)).map(FdLink::from)
    }
}

/// Programs load and attach even where `bpf` is not an active LSM. So open something in a run's cgroup that has
/// no table, which only working hooks refuse.
fn see_a_refusal(runs: &Runs) -> Result<(), Error> {
    let cgroup = runs.create(std::process::id() as i32)?;
    let is_refused = varek_sys::bpf::is_refused_in_cgroup(cgroup.open("cgroup.procs")?);
    cgroup.destroy()?;
    if is_refused.doing("try the hooks")? {
        return Ok(());
    }
    Err(Error::NoBpf("the hooks attach but never run; add `bpf` to the kernel's `lsm=` list".into()))
}

/// Prints what a debug build of the programs logs. A release build has no log.
fn forward_log(ebpf: &mut Ebpf) {
    struct StandardError;
    impl log::Log for StandardError {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }
        fn log(&self, record: &log::Record) {
            eprintln!("varek: hook: {}", record.args());
        }
        fn flush(&self) {}
    }
    if let Ok(mut logger) = aya_log::EbpfLogger::init_with_logger(ebpf, StandardError) {
        std::thread::spawn(move || {
            use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
            loop {
                let _ = poll(&mut [PollFd::new(logger.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
                logger.flush();
            }
        });
    }
}

fn private_folder(path: &Path) -> io::Result<()> {
    use std::os::unix::fs::DirBuilderExt;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let paths = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    paths.doing(format_args!("list {}", folder.display()))
}

/// aya keeps the errno and the verifier's log in an error's sources.
fn with_causes(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
