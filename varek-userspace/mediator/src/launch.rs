//! Launches. Nobody can `exec` for another process, so we decide, let the kernel go on, and compare what it really
//! launched at the tracer's exec stop, before the new program's first instruction.

use std::collections::HashMap;
use std::os::fd::{AsFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use ring::digest::{Context, Digest, SHA256};
use varek_common::Action;
use varek_evidence::Reason;
use varek_policy::{Question, Verdict};
use varek_sys::mediate::files::{self, Inode};

use crate::approval::Content;
use crate::claim::Claim;
use crate::files::{FINDING, only};
use crate::mapping::{Mapped, mapped_files};
use crate::program::Format;
use crate::request::{Reply, Request, lock};
use crate::resolve::Operand;
use crate::subjects::Starting;
use crate::view::{Name, Object};

/// The kernel's limits: on one argument, on all of them with their pointers, and on scripts that run scripts.
const MAX_ARGUMENT: usize = 128 * 1024 - 1;
const MAX_ARGUMENTS: usize = 6 << 20;
const MAX_INTERPRETERS: usize = 5;

#[derive(Default)]
pub struct Launches {
    /// By the id that the thread had when it asked.
    expected: Mutex<HashMap<u32, Expected>>,
    past_first: AtomicBool,
}

impl Launches {
    pub fn forget(&self, tid: u32) {
        lock(&self.expected).remove(&tid);
    }
}

struct Expected {
    /// The mount too, since two paths to one file can have different rules.
    program: (u64, Inode),
    /// A digest, since every thread whose launch fails in the kernel leaves one of these with us.
    argv: Digest,
    loader: Option<(Inode, Name)>,
    starting: Option<Starting>,
}

/// A script or a program, with the arguments that it gets.
pub struct Stage {
    pub file: Object,
    target: Vec<u8>,
    /// If it is a script, the name by which its interpreter will open it.
    pub given_name: Vec<u8>,
    argv: Vec<Vec<u8>>,
}

impl Request<'_> {
    pub fn launch(
        &self,
        at: RawFd,
        address: u64,
        (argv, environment): (u64, u64),
        flags: i32,
    ) -> Result<Reply> {
        let (file, target) = self.operand(Operand::Path { at, address, flags: only(flags, FINDING)? })?;
        ensure_launchable(&file)?;
        let mut stages = vec![Stage {
            file,
            given_name: script_name(at, &target),
            target,
            argv: self.read_arguments(argv)?,
        }];
        // The kernel asks about each stage before it reads it, so a refusal comes before any fault of a later one.
        let loader = self.follow_interpreters(&mut stages);

        let first = !self.run.launches.past_first.load(Ordering::Acquire);
        let mut claims = Vec::new();
        for Stage { file, target, argv, .. } in &stages {
            let path = file.name.text();
            let claim = Claim::new(Action::Exec, target, path, Question::Exec { path, argv, first });
            claims.push(self.named(claim.about(Content::Held(file.fd.as_fd())), &file.name)?);
        }
        if let (Ok(Some(loader)), Some(program)) = (&loader, stages.last()) {
            claims.extend(self.loader_claims(&loader.name, &program.argv)?);
        }
        let permit = self.permit(&claims, (&stages, &loader))?;
        let starting = self.sub_agent(&stages, &claims, permit.rules(), environment)?;
        permit.starting(starting.as_ref()).act(|(stages, loader)| {
            let loader = loader.as_ref().map_err(|&errno| errno)?;
            if let Some(hooks) = &self.run.hooks {
                let inodes: Vec<u64> = stages.iter().map(|stage| stage.file.status.inode.number).collect();
                hooks.grant_launch(self.call.tid, &inodes).or(Err(Errno::EACCES))?;
            }
            let Stage { file, argv, .. } = stages.last().ok_or(Errno::EACCES)?;
            let expected = Expected {
                program: (file.status.mount, file.status.inode),
                argv: digest_of(argv),
                loader: loader.as_ref().map(|loader| (loader.status.inode, loader.name.clone())),
                starting: starting.clone(),
            };
            lock(&self.run.launches.expected).insert(self.call.tid, expected);
            drop(self.run.handing_over.write());
            Ok(Reply::PassOn)
        })
    }

    /// Adds a stage for each script's interpreter, and returns the last stage's ELF loader.
    fn follow_interpreters(&self, stages: &mut Vec<Stage>) -> Result<Option<Object>> {
        while let Some(stage) = stages.last().filter(|_| stages.len() <= MAX_INTERPRETERS + 1) {
            // A file that may be launched but not read has its loader decided at the exec stop.
            let Ok(file) = self.run.view.reopen(stage.file.fd.as_fd(), OFlag::O_RDONLY) else {
                return Ok(None);
            };
            let (interpreter, argument) = match Format::of(&file.into()) {
                Format::Script { interpreter, argument } => (interpreter, argument),
                Format::Dynamic { loader } => return self.find_launchable(&loader).map(Some),
                Format::Other => return Ok(None),
            };
            let leading =
                [Some(interpreter.clone()), argument, Some(stage.given_name.clone())].into_iter().flatten();
            let argv = leading.chain(stage.argv.iter().skip(1).cloned()).collect();
            stages.push(Stage {
                file: self.find_launchable(&interpreter)?,
                target: interpreter.clone(),
                given_name: interpreter,
                argv,
            });
        }
        Err(Errno::ELOOP)
    }

    /// Any program can be named as a loader, and then runs with these arguments. The right to map it is not enough,
    /// for that holds wherever the run cannot write: it must be readable or launchable too.
    fn loader_claims<'c>(&self, loader: &'c Name, argv: &'c [Vec<u8>]) -> Result<[Claim<'c>; 2]> {
        let path = loader.text();
        let launch = Question::Exec { path, argv, first: false };
        let access = match self.policy.solver.decide(&launch).verdict {
            Verdict::Satisfied => Claim::new(Action::Exec, path, path, launch),
            _ => Claim::new(Action::Open, path, path, Question::Open { path, flags: 0 }),
        };
        Ok([self.map_claim(loader)?, access.into_condition()])
    }

    fn find_launchable(&self, path: &[u8]) -> Result<Object> {
        let file = self.find(self.start(libc::AT_FDCWD, path)?.as_ref(), path, true)?;
        ensure_launchable(&file).map(|()| file)
    }

    fn read_arguments(&self, address: u64) -> Result<Vec<Vec<u8>>> {
        // The kernel gives a program at least an empty zeroth argument.
        self.read_strings(address).map(|argv| if argv.is_empty() { vec![Vec::new()] } else { argv })
    }

    /// A list of arguments or variables.
    pub fn read_strings(&self, mut address: u64) -> Result<Vec<Vec<u8>>> {
        let (mut argv, mut size) = (Vec::new(), 0);
        while address != 0
            && let [pointer @ 1..=u64::MAX] = self.caller.read_words(address)?
        {
            let argument = self.caller.read_string(pointer, MAX_ARGUMENT, Errno::E2BIG)?;
            size += argument.len() + 1 + size_of::<u64>();
            if size > MAX_ARGUMENTS {
                return Err(Errno::E2BIG);
            }
            argv.push(argument);
            address += size_of::<u64>() as u64;
        }
        Ok(argv)
    }

    /// At the exec stop of a process whose thread `asker` made the call: whether it may run. A refusal is recorded.
    pub fn confirm_launch(&self, asker: u32, is_alive: impl FnOnce() -> bool) -> bool {
        let expected = lock(&self.run.launches.expected).remove(&asker);
        let command_line = self.caller.contents("cmdline").unwrap_or_default();
        let argv = command_line.strip_suffix(b"\0").unwrap_or(&command_line).split(|&byte| byte == 0);
        let argv: Vec<_> = argv.map(<[u8]>::to_vec).collect();
        let program = self.caller.open("exe", OFlag::O_PATH).and_then(|fd| self.run.view.object(fd, None));
        let mut reason = Reason::LaunchMismatch;
        if let (Some(expected), Ok(program)) = (&expected, &program)
            && expected.program == (program.status.mount, program.status.inode)
            && digest_of(&argv).as_ref() == expected.argv.as_ref()
            && self.confirm_loader(program, expected, &argv).is_ok()
        {
            self.run.launches.past_first.store(true, Ordering::Release);
            if expected.starting.as_ref().is_none_or(|starting| self.settle(starting)) {
                return true;
            }
            reason = Reason::SubagentRefused;
        }
        if is_alive() {
            let path = program.as_ref().map_or(&[][..], |program| program.name.text());
            let question = Question::Exec { path, argv: &argv, first: false };
            self.refuse(&Claim::new(Action::Exec, path, path, question), reason);
            lock(&self.run.notes).launches_killed += u64::from(reason == Reason::LaunchMismatch);
        }
        false
    }

    /// So far the kernel has mapped only the program and its loader. A loader that we did not expect is decided now.
    fn confirm_loader(&self, program: &Object, expected: &Expected, argv: &[Vec<u8>]) -> Result<()> {
        let is_known = |file: &Mapped| {
            file.is(&program.status.inode, program.name.text())
                || expected.loader.as_ref().is_some_and(|(inode, name)| file.is(inode, name.text()))
        };
        let maps = self.caller.contents("maps")?;
        let mut unknown: Vec<_> = mapped_files(&maps).filter(|file| !is_known(file)).collect();
        unknown.dedup_by_key(|file| file.path);
        unknown.iter().try_for_each(|file| {
            let name = self.name_of_mapped(file);
            self.permit(&self.loader_claims(&name, argv)?, ())?.act(Ok)
        })
    }
}

fn digest_of(argv: &[Vec<u8>]) -> Digest {
    let mut digest = Context::new(&SHA256);
    for argument in argv {
        digest.update(argument);
        digest.update(b"\0");
    }
    digest.finish()
}

/// The kernel's checks before its hooks. A search of `PATH` meets these often, and they are not refusals.
fn ensure_launchable(file: &Object) -> Result<()> {
    match file.status.mode & libc::S_IFMT {
        libc::S_IFREG => files::access(file.fd.as_fd(), libc::X_OK),
        libc::S_IFLNK => Err(Errno::ELOOP),
        _ => Err(Errno::EACCES),
    }
}

/// The name by which the kernel tells an interpreter to open a script.
fn script_name(at: RawFd, path: &[u8]) -> Vec<u8> {
    match path {
        _ if at == libc::AT_FDCWD || path.starts_with(b"/") => path.to_vec(),
        b"" => format!("/dev/fd/{at}").into(),
        _ => [format!("/dev/fd/{at}/").as_bytes(), path].concat(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn arguments_that_are_split_differently_do_not_pass_for_each_other() {
        let digest = |line: &str| super::digest_of(&Vec::from_iter(line.split(' ').map(Vec::from)));
        assert_eq!(digest("rm -r f").as_ref(), digest("rm -r f").as_ref());
        for other in ["rm -rf", "rm -rf ", "rm -r f ", "rm -r"] {
            assert_ne!(digest("rm -r f").as_ref(), digest(other).as_ref());
        }
    }
}
