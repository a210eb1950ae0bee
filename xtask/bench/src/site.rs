//! The folder in which everything is measured, and the files in it.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::workload::Workload;

pub const PATH: &str = "/usr/bin:/bin";
pub const FILES_PER_FOLDER: usize = 100;
const PLAN_STEPS: usize = 256;
pub const MANY_RULES: usize = 10_000;

#[derive(Clone)]
pub struct Site {
    pub root: PathBuf,
    pub quick: bool,
}

impl Site {
    /// The site of a process that was started in its workspace.
    pub fn around_here(quick: bool) -> Result<Self> {
        Ok(Self { root: env::current_dir()?.parent().context("not in a workspace")?.to_owned(), quick })
    }

    pub fn workspace(&self) -> PathBuf {
        self.root.join("work")
    }

    pub fn program(&self) -> PathBuf {
        self.root.join("bin/varek-bench")
    }

    /// The one folder that every sandbox is told to refuse.
    pub fn secrets(&self) -> PathBuf {
        self.root.join("secrets")
    }

    pub fn policy(&self, many_rules: bool) -> PathBuf {
        self.root.join(if many_rules { "many.policy" } else { "ten.policy" })
    }

    pub fn plan(&self) -> PathBuf {
        self.root.join("steps.plan")
    }

    /// The most steps that a plan may have, in one chain: the system's folders, then files read and files written.
    fn write_plan(&self) -> Result<()> {
        let system = ["/usr/ open=read", "/etc/ open=read"].map(String::from);
        let file = |n: usize| {
            let path = self.workspace().join(format!("project/part{}/file{n}.txt", n / 16));
            format!("{}{}", path.display(), if n.is_multiple_of(4) { "" } else { " open=read" })
        };
        let steps = system.into_iter().chain((2..PLAN_STEPS).map(file)).enumerate();
        let steps = steps.map(|(n, step)| format!("action s{n} file_open {step}\n"));
        let edges = (1..PLAN_STEPS).map(|n| format!("edge s{} s{n}\n", n - 1));
        Ok(fs::write(self.plan(), String::from_iter(steps.chain(edges)))?)
    }

    /// A command with a small, fixed environment, since a launch copies it.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .current_dir(self.workspace())
            .env_clear()
            .env("PATH", PATH)
            .env("HOME", self.root.join("home"));
        command
    }

    /// The files that a call's workload goes through.
    pub fn files(&self, workload: Workload) -> Vec<PathBuf> {
        let work = self.workspace();
        match workload {
            Workload::OpenShallow => vec![work.join("notes.txt")],
            Workload::OpenDeep => vec![work.join("level/".repeat(30)).join("notes.txt")],
            Workload::OpenDistinct | Workload::StartDisposable => {
                [self.tree("repo"), self.tree("more")].concat()
            }
            Workload::OpenCold => (0..self.size(3000, 500))
                .map(|n| work.join(format!("cold/{:02}/{n:04}/notes.txt", n / 100)))
                .collect(),
            Workload::OpenRefused => vec![self.secrets().join("key")],
            Workload::Rename => vec![work.join("project/draft.txt")],
            // 69 bytes.
            _ => vec![work.join("project/src/module/configuration.txt")],
        }
    }

    pub fn size(&self, full: usize, quick: usize) -> usize {
        if self.quick { quick } else { full }
    }

    fn tree(&self, name: &str) -> Vec<PathBuf> {
        let top = self.workspace().join("tree").join(name);
        let file = |n: usize| top.join(format!("folder{:04}/source{n:05}.c", n / FILES_PER_FOLDER));
        (0..self.size(50_000, 1000)).map(file).collect()
    }

    /// Makes what `workloads` need, and no more: under emulation the large trees take a minute.
    pub fn prepare(&self, workloads: &[Workload]) -> Result<()> {
        for folder in ["bin", "home", "secrets", "elsewhere/a", "work/tmp"] {
            fs::create_dir_all(self.root.join(folder))?;
        }
        fs::copy(env::current_exe()?, self.program())?;
        self.write_plan()?;
        let wants = |workload| workloads.contains(&workload);
        if wants(Workload::GitStatus) || wants(Workload::Grep) || wants(Workload::Untar) {
            let sources = self.tree("repo");
            create(&sources, &"static int twice(int number) { return 2 * number; } /* text */\n".repeat(32))?;
            fs::write(&sources[0], "needle\n")?;
        }
        for &workload in workloads {
            let files = self.files(workload);
            create(&files.into_iter().filter(|file| !file.exists()).collect::<Vec<_>>(), "")?;
        }
        if wants(Workload::GitStatus) {
            let identity = "-c user.name=Bench -c user.email=bench@example.invalid -c maintenance.auto=false";
            self.shell(&format!("cd tree/repo; git init -q; git add -A; git {identity} commit -qm Files"))?;
        }
        if wants(Workload::Untar) {
            self.shell("cd tree/repo; tar -cf ../../sources.tar folder00[0-4]*")?;
        }
        if wants(Workload::Build) {
            self.write_c_project()?;
        }
        self.shell("sync -f .")
    }

    fn shell(&self, script: &str) -> Result<()> {
        ensure!(self.command("sh").args(["-ec", script]).status()?.success(), "`{script}` failed");
        Ok(())
    }

    fn write_c_project(&self) -> Result<()> {
        let folder = self.workspace().join("c");
        fs::create_dir(&folder)?;
        fs::write(folder.join("Makefile"), include_str!("../project/Makefile"))?;
        fs::write(folder.join("main.c"), "int main(void) { return 0; }\n")?;
        for unit in 0..self.size(16, 2) {
            let source =
                include_str!("../project/unit.c").replace("count_words", &format!("count_words_{unit}"));
            fs::write(folder.join(format!("unit{unit}.c")), source)?;
        }
        Ok(())
    }

    /// Ten rules that the workloads need; and the same behind 9,990 that name other files.
    pub fn write_policies(&self, settings: &str, port: u16) -> Result<()> {
        let root = self.root.display();
        let ten = format!(
            "deny path {root}/secrets/\ndeny path glob **/.env\nallow path {root}/work\n\
             allow path {root}/bin/ readonly\nallow path /usr/ readonly\nallow path /etc/ readonly\n\
             allow path /proc/ readonly\nallow path /dev/null\nallow exec prefix /usr/\n\
             allow host 127.0.0.1:{port}\n"
        );
        let mut others = String::new();
        for n in 0..MANY_RULES - ten.lines().count() {
            // Scattered names, so that the table cannot fold the rules into a few states.
            let name = (n as u32).wrapping_mul(0x9e37_79b1);
            let path = format!("/srv/datasets/team-{:02}/project-{:02}/exports/{name:08x}", n % 37, n % 11);
            match n % 2 {
                0 => writeln!(others, "allow path {path}/ readonly")?,
                _ => writeln!(others, "allow path exact {path}.csv")?,
            }
        }
        fs::write(self.policy(false), format!("{settings}\n{ten}"))?;
        Ok(fs::write(self.policy(true), format!("{settings}\n{others}{ten}"))?)
    }
}

fn create(files: &[PathBuf], text: &str) -> Result<()> {
    for folder in files.iter().filter_map(|file| file.parent()).collect::<BTreeSet<_>>() {
        fs::create_dir_all(folder)?;
    }
    Ok(files.iter().try_for_each(|file| fs::write(file, text))?)
}
