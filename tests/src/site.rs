//! One test's own folders.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::suite::suite_folder;
use crate::{Agent, Backend, Finished, Launch, must_succeed, probe_binary, varek_binary};

/// Enough to start the probe and the system's programs.
pub const SYSTEM_RULES: &str = "
allow path /usr/ readonly
allow path /etc/ readonly
allow path /proc/self/ readonly
allow path /sys/devices/system/cpu/ readonly
allow path exact /dev/null
allow path exact /dev/urandom readonly
allow exec prefix /usr/
allow exec prefix /bin/
allow exec $PROBE
";

pub const WORKSPACE_RULES: &str = "
allow path exact $WORK
allow path $WORK/
";

/// Each name beneath a folder, with all that a refused call must leave as it was.
pub type Tree = BTreeMap<PathBuf, String>;

/// A workspace `work`, with `home` and `outside` beside it.
///
/// Names are relative to the workspace. In names, rules, operations and arguments, `$WORK`, `$SITE` (its parent),
/// `$STATE`, `$PROBE` and `$VAREK` stand for those paths.
pub struct Site {
    pub backend: Backend,
    pub root: PathBuf,
    pub state: PathBuf,
    runs: Cell<usize>,
}

impl Site {
    pub fn new(backend: Backend) -> Self {
        static SITES: AtomicUsize = AtomicUsize::new(0);
        let root = suite_folder().join(format!("site-{:03}", SITES.fetch_add(1, Ordering::Relaxed)));
        for folder in ["work", "home", "outside", "logs", "policies"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        Self { backend, root, state: suite_folder().join("state"), runs: Cell::new(0) }
    }

    /// A site with its own keys, caches and daemon, which its test may damage.
    pub fn with_own_state(backend: Backend) -> Self {
        let site = Self::new(backend);
        Self { state: site.root.join("state"), ..site }
    }

    /// Another site with this one's state folder.
    pub fn neighbour(&self, backend: Backend) -> Self {
        Self { state: self.state.clone(), ..Self::new(backend) }
    }

    /// A run under these rules, then [`WORKSPACE_RULES`] and [`SYSTEM_RULES`].
    pub fn run(&self, rules: &str) -> Launch<'_> {
        Launch::new(self).policy(&format!("{rules}\n{WORKSPACE_RULES}{SYSTEM_RULES}"))
    }

    /// A run with no policy file.
    pub fn run_baseline(&self) -> Launch<'_> {
        Launch::new(self)
    }

    /// The probe, confined as by [`Self::run`].
    pub fn agent(&self, rules: &str) -> Agent<'_> {
        self.run(rules).agent()
    }

    /// The probe with no sandbox, but like an agent without root's capabilities.
    pub fn unconfined(&self) -> Agent<'_> {
        let drop_capabilities = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"];
        let wrapper = if crate::is_root() { &drop_capabilities[..] } else { &[] };
        Agent::start(self, self.command(&[wrapper, &["$PROBE"]].concat()), None)
    }

    /// Any `varek` command, run to its end.
    pub fn varek(&self, arguments: &[&str]) -> Finished {
        Finished::of(self, self.command(&[&["$VAREK"], arguments].concat()), None)
    }

    /// A program that starts in the workspace, with nothing of the tester's home or environment.
    pub fn command(&self, argv: &[&str]) -> Command {
        let mut command = Command::new(self.expand(argv[0]));
        command.args(argv[1..].iter().map(|word| self.expand(word))).current_dir(self.path("")).env_clear();
        command.env("PATH", "/usr/bin:/bin:/usr/sbin").env("LANG", "C").env("TERM", "xterm");
        command.env("HOME", self.root.join("home")).env("VAREK_STATE_DIR", &self.state);
        command
    }

    pub fn expand(&self, text: &str) -> String {
        let paths = [
            ("$WORK", &*self.root.join("work")),
            ("$SITE", &self.root),
            ("$STATE", &self.state),
            ("$PROBE", probe_binary()),
        ];
        let replace = |text: String, (name, path): (&str, &Path)| text.replace(name, &path.to_string_lossy());
        let text = paths.into_iter().fold(text.to_owned(), replace);
        if text.contains("$VAREK") { replace(text, ("$VAREK", varek_binary())) } else { text }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join("work").join(self.expand(name))
    }

    /// Makes what each word says, parents too: `NAME=TEXT` is a file, `NAME/` a folder, `NAME->TARGET` a link.
    pub fn make(&self, words: &str) {
        for word in words.split_whitespace() {
            if let Some((name, target)) = word.split_once("->") {
                std::os::unix::fs::symlink(self.expand(target), self.with_parents(name)).unwrap();
            } else if let Some((name, text)) = word.split_once('=') {
                self.write(name, text);
            } else {
                fs::create_dir_all(self.path(word)).unwrap();
            }
        }
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.with_parents(name), contents).unwrap();
    }

    /// Copies a program. Another process does it: our own writing descriptor could leak into a sibling test's fork,
    /// and make the launch fail with `ETXTBSY`.
    pub fn install(&self, program: &str, name: &str) {
        must_succeed(Command::new("install").arg("-D").arg(self.path(program)).arg(self.path(name)));
    }

    pub fn install_script(&self, name: &str, text: &str) {
        self.write("$SITE/script", self.expand(text));
        self.install("$SITE/script", name);
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.path(name).symlink_metadata().is_ok()
    }

    /// With `times`, modification and change times count as well.
    pub fn tree(&self, folder: &str, times: bool) -> Tree {
        let (top, mut tree) = (self.path(folder), Tree::new());
        let mut pending = vec![top.clone()];
        while let Some(path) = pending.pop() {
            let facts = path.symlink_metadata().unwrap();
            let mut entry = format!("{:o} {}", facts.mode(), facts.nlink());
            if times {
                entry += &format!(" {:?}", (facts.modified().unwrap(), facts.ctime(), facts.ctime_nsec()));
            }
            let needed = if facts.is_dir() { 0o500 } else { 0o400 };
            let locked = facts.mode() & needed != needed;
            let set_mode = |mode| fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
            if locked {
                set_mode(facts.mode() | needed);
            }
            if facts.is_dir() {
                pending.extend(fs::read_dir(&path).unwrap().map(|child| child.unwrap().path()));
            } else if facts.is_symlink() {
                entry +=
                    &format!(" -> {}", self.abbreviate(&fs::read_link(&path).unwrap().to_string_lossy()));
            } else if facts.is_file() {
                entry += &format!(" {}", fs::read(&path).unwrap().escape_ascii());
                // Another name of this file may be next. A folder stays open until its children are read.
                if locked {
                    set_mode(facts.mode());
                }
            }
            tree.insert(path.strip_prefix(&top).unwrap().to_owned(), entry);
        }
        tree
    }

    /// The files of the state folder whose names end like this.
    pub fn state_files(&self, ending: &str) -> Vec<PathBuf> {
        let mut find = Command::new("find");
        find.arg(&self.state).args(["-ignore_readdir_race", "-type", "f", "-name", &format!("*{ending}")]);
        must_succeed(&mut find).lines().map(PathBuf::from).collect()
    }

    /// Puts `$WORK` and `$SITE` back, so that text from different sites compares equal.
    pub fn abbreviate(&self, text: &str) -> String {
        text.replace(&*self.root.to_string_lossy(), "$SITE").replace("$SITE/work", "$WORK")
    }

    /// A fresh name in one of the site's folders.
    pub(crate) fn numbered(&self, folder: &str, extension: &str) -> PathBuf {
        self.root.join(folder).join(format!("{}.{extension}", self.runs.replace(self.runs.get() + 1)))
    }

    fn with_parents(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }
}
