//! `run --disposable`, and what becomes of its change: `varek diff`, `apply` and `discard`.

mod report;

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use varek_disposable::{Change, Changes, Error, Patch, Piece, Store, Workspace};
use varek_evidence::display_path;
use varek_policy::{Places, printable, resolve};
use varek_warden::disposable::{Mode, open_store, readable_in};

use crate::{complain, print, say, status_of};

#[derive(clap::Args)]
#[group(skip)]
pub struct Flags {
    /// Work on a copy-on-write view of the workspace; `varek diff`, `apply` and `discard` deal with the change
    #[arg(long)]
    disposable: bool,
    /// Carry on in the view of a disposable run, under the same policy [default: the latest]
    #[arg(long, value_name = "RUN")]
    resume: Option<Option<String>>,
}

impl Flags {
    pub fn mode(self) -> Mode {
        self.resume.map_or(if self.disposable { Mode::Disposable } else { Mode::Direct }, Mode::Resume)
    }
}

/// The end of a run's summary.
pub fn next_steps(request: &varek_warden::Request, run: &str) -> Option<String> {
    let take =
        if request.sources.dry_run { String::new() } else { format!("`varek apply {run}` takes it, ") };
    (request.workspace_mode != Mode::Direct).then(|| {
        format!(
            "  the workspace is untouched: `varek diff {run}` shows the run's change,\n  \
             {take}`varek discard {run}` drops it, and `varek run --resume {run}` carries on"
        )
    })
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what a disposable run changed, or export it as a patch
    Diff(Diff),
    /// Apply all of a disposable run's change to the workspace, or none of it
    Apply(Apply),
    /// Drop a disposable run's change
    Discard(Discard),
}

#[derive(clap::Args)]
pub struct Diff {
    /// A run's id, or its start [default: the latest]
    run: Option<String>,
    /// Print a patch that `git apply` takes
    #[arg(long, short, conflicts_with_all = ["json", "list"])]
    patch: bool,
    /// Have the patch also overwrite what has changed in the original since
    #[arg(long, requires = "patch")]
    with_conflicts: bool,
    /// List the disposable runs whose changes are kept
    #[arg(long, conflicts_with = "run")]
    list: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Only these files and folders, named from the current folder, or from the workspace if that lies elsewhere
    #[arg(last = true, value_name = "PATH", conflicts_with = "list")]
    paths: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct Apply {
    /// A run's id, or its start [default: the latest]
    run: Option<String>,
    /// Take back an apply that was interrupted, instead of finishing it
    #[arg(long)]
    undo: bool,
}

#[derive(clap::Args)]
pub struct Discard {
    /// A run's id, or its start [default: the latest]
    run: Option<String>,
    /// Every change whose last run is older than this, such as `12h` or `7d`
    #[arg(long, value_name = "AGE", conflicts_with = "run", value_parser = humantime::parse_duration)]
    older_than: Option<Duration>,
}

impl Command {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let store = open_store(&Places::discover()?);
        let outcome = match self {
            Self::Diff(command) => command.execute(&store),
            Self::Apply(command) => command.execute(&store).inspect(|_| store.tidy()),
            Self::Discard(command) => command.execute(&store).inspect(|_| store.tidy()),
        };
        outcome.or_else(|error| match error.downcast_ref() {
            Some(refusal) if Error::is_refusal(refusal) => Ok(complain(refusal, 1)),
            // The message already holds its cause.
            _ => Err(anyhow::anyhow!("{error}")),
        })
    }
}

fn find(store: &Store, run: Option<String>) -> Result<Workspace, Error> {
    store.find(run.as_deref(), &std::env::current_dir().unwrap_or_default())
}

impl Diff {
    fn execute(self, store: &Store) -> anyhow::Result<ExitCode> {
        if self.list {
            let (workspaces, faults) = store.list()?;
            faults.iter().for_each(say);
            print(&report::kept(&workspaces, self.json)?)?;
            return Ok(status_of(faults.is_empty()));
        }
        let workspace = find(store, self.run)?;
        let mut changes = workspace.changes()?;
        keep_only(&mut changes, &self.paths, &workspace.manifest.workspace);
        if workspace.is_busy() {
            say("the run is still live, so this is its change so far");
        }
        if self.patch {
            return match write_patch(&workspace, &changes, self.with_conflicts) {
                Err(error)
                    if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) =>
                {
                    Ok(ExitCode::SUCCESS)
                }
                written => written.map(status_of),
            };
        }
        print(&if self.json {
            report::json(&workspace, &changes)
        } else {
            report::text(&workspace, &changes)
        })?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Without paths, all changes stay.
fn keep_only(changes: &mut Changes, paths: &[PathBuf], top: &Path) {
    let here =
        std::env::current_dir().ok().filter(|here| here.starts_with(top)).unwrap_or_else(|| top.into());
    let wanted = Vec::from_iter(paths.iter().map(|path| {
        // The last name may be a link that changed, or exist only in the view.
        let path = here.join(path);
        let named = path.parent().zip(path.file_name()).map(|(folder, name)| resolve(folder).join(name));
        named.unwrap_or_else(|| resolve(&path))
    }));
    let holds = |path: &PathBuf, change: &Change| top.join(&change.path).starts_with(path);
    changes.list.retain(|change| wanted.is_empty() || wanted.iter().any(|path| holds(path, change)));
    for path in wanted.iter().filter(|path| !changes.list.iter().any(|change| holds(path, change))) {
        say(format_args!("the run changed nothing at {}", display_path(path)));
    }
}

/// Says no if it left out something that a patch could hold.
fn write_patch(workspace: &Workspace, changes: &Changes, with_conflicts: bool) -> anyhow::Result<bool> {
    let is_readable = readable_in(workspace)?;
    let (patch, is_terminal) = (Patch::new(changes, &is_readable)?, io::stdout().is_terminal());
    let (mut out, mut is_whole, mut unexpressed) = (BufWriter::new(io::stdout().lock()), true, 0);
    for (at, change) in changes.list.iter().enumerate() {
        let mut leave_out = |why| {
            is_whole = false;
            say(format_args!("left out {}: {why}", display_path(&change.path)));
        };
        match patch.piece(at)? {
            Piece::Needless => {}
            Piece::Inexpressible => unexpressed += 1,
            Piece::Withheld => leave_out("the run's policy refuses to read it; `varek apply` takes it"),
            Piece::Conflicting(_) if !with_conflicts => {
                leave_out("the original has changed there; `--with-conflicts` overwrites that");
            }
            Piece::Text(text) | Piece::Conflicting(text) if is_terminal => show(&mut out, &text)?,
            Piece::Text(text) | Piece::Conflicting(text) => out.write_all(&text)?,
        }
    }
    out.flush()?;
    if unexpressed > 0 {
        say(format_args!(
            "a patch cannot hold git's own files, empty folders, special files or most mode bits ({unexpressed} here); \
             `varek apply` takes them"
        ));
    }
    Ok(is_whole)
}

/// Writes whole lines so that a terminal acts on nothing but their tabs and ends.
fn show(out: &mut impl Write, text: &[u8]) -> io::Result<()> {
    text.split_inclusive(|byte| b"\t\n".contains(byte)).try_for_each(|piece| {
        let (words, blank) = piece.split_at(piece.len() - 1);
        write!(out, "{}{}", printable(words), char::from(blank[0]))
    })
}

impl Apply {
    fn execute(self, store: &Store) -> anyhow::Result<ExitCode> {
        let workspace = find(store, self.run)?;
        let (run, folder) = (workspace.manifest.name(), display_path(&workspace.manifest.workspace));
        if self.undo {
            workspace.undo()?;
            print(&format!("{run} undone: {folder} is as it was, and the change is kept\n"))?;
        } else {
            let applied = workspace.apply()?;
            for path in &applied.without_set_id {
                say(format_args!("{} was written without its set-id bits", display_path(path)));
            }
            print(&format!("{run} applied: {} in {folder}\n", report::counted(applied.changes, "change")))?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Discard {
    fn execute(self, store: &Store) -> anyhow::Result<ExitCode> {
        let outcomes = match self.older_than {
            Some(age) => store.discard_older_than(age)?,
            None => {
                let workspace = find(store, self.run)?;
                let run = workspace.manifest.name();
                workspace.discard()?;
                vec![Ok(run)]
            }
        };
        let mut all_went = true;
        for outcome in outcomes {
            match outcome {
                Ok(run) => print(&format!("{run} discarded\n"))?,
                // What is in use is not old.
                Err(Error::Busy(_) | Error::Closed(..)) => {}
                Err(why) => {
                    all_went = false;
                    say(why);
                }
            }
        }
        Ok(status_of(all_went))
    }
}
