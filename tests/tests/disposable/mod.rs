//! Disposable runs: the view, the change, and what becomes of it.

mod applying;
mod hosts;
mod patches;
mod resuming;
mod view;

use serde_json::Value;
use varek_tests::{
    Backend, Daemon, Finished, Launch, Site, Tree, is_brief, is_root, must_succeed, on_each_backend, skip,
};

const NOBODY: &str = "65534";
const AS_NOBODY: [&str; 4] = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];

const ORIGINAL: &str = r"
    mkdir -p src/deep gone/inner emptied remade to-file moved/in/side; seq 100 >src/edited; echo same >src/same
    echo a >src/renamed; echo b >src/deep/deleted; echo c >gone/inner/c; echo d >emptied/d; echo e >remade/old
    echo f >to-file/f; echo g >to-folder; echo h >moved/in/side/h; echo i >script; echo j >linked; echo k >to-link
    head -c 3000 /bin/sh >binary; ln -s src/same retargeted; ln -s src/same was-link; ln -s h moved/in/side/link";
/// All that a patch can say.
const EDITS: &str = r#"
    sed -i -e 2d -e 's/^50$/fifty/' src/edited; printf 'no newline' >>src/edited; : >>src/same
    mv src/renamed src/deep/arrived; rm src/deep/deleted; rm -r gone; mv moved src/elsewhere
    rm -r remade; mkdir remade; echo new >remade/new; rm -r to-file; echo file >to-file
    rm to-folder; mkdir to-folder; echo in >to-folder/in; chmod +x script; : >empty; printf 'dos\r\n' >crlf
    head -c 70000 /bin/sh | tail -c 60001 >binary; printf '\0\1\2' >new-binary
    ln -sfn src retargeted; ln -s /nowhere dangling; rm was-link; echo plain >was-link; ln -sf script to-link
    echo odd >"$(printf 'a "b"\\\t\033[31m\377\nc')"; echo space >'with space'"#;
const OTHER_EDITS: &str = "
    rm emptied/d; mkdir hollow; chmod 750 src .; chmod 600 src/same; mkfifo fifo; truncate -s 1M sparse
    ln linked second-name; echo more >>second-name; mkdir locked; echo x >locked/x; chmod 555 locked";

/// A site with a store of its own, and the user who works there.
struct Desk<'a> {
    /// One that a run started would stay for minutes, and every call in the guest would pay for its hooks.
    _daemon: Option<Daemon>,
    site: Site,
    user: &'a [&'a str],
}

impl<'a> Desk<'a> {
    fn new(backend: Backend) -> Self {
        let site = Site::with_own_state(backend);
        Self { _daemon: (backend == Backend::Bpf).then(|| Daemon::start(&site)), site, user: &[] }
    }

    /// A desk of the same user's, who shares this one's daemon.
    fn another(&self) -> Self {
        let desk = Self { _daemon: None, site: Site::with_own_state(self.site.backend), user: self.user };
        desk.site.make("$STATE/");
        if self.site.has("$STATE/run") {
            std::os::unix::fs::symlink(self.site.path("$STATE/run"), desk.site.path("$STATE/run")).unwrap();
        }
        if !self.user.is_empty() {
            must_succeed(&mut desk.site.command(&["chown", "-R", &format!("{NOBODY}:{NOBODY}"), "$SITE"]));
        }
        desk
    }

    /// A run under the baseline.
    fn direct(&self) -> Launch<'_> {
        self.site.run_baseline().under(self.user)
    }

    fn disposable(&self) -> Launch<'_> {
        self.direct().options(&["--disposable"])
    }

    fn resumed(&self) -> Launch<'_> {
        self.direct().options(&["--resume"])
    }

    fn output(&self, argv: &[&str]) -> Finished {
        Finished::of(&self.site, self.site.command(&[self.user, argv].concat()), None)
    }

    fn varek(&self, arguments: &[&str]) -> Finished {
        self.output(&[&["$VAREK"], arguments].concat())
    }

    /// Runs a script on the original.
    #[track_caller]
    fn shell(&self, script: &str) -> String {
        self.output(&["sh", "-ec", script]).exited(0).stdout
    }

    fn changes(&self) -> Vec<Value> {
        let report: Value = serde_json::from_str(&self.varek(&["diff", "--json"]).exited(0).stdout).unwrap();
        report["changes"].as_array().unwrap().clone()
    }

    fn tree(&self) -> Tree {
        self.site.tree("", false)
    }
}

/// Runs a test on each backend as the tester, and under root also as a user without it.
fn as_each_user(test: impl Fn(&Desk)) {
    on_each_backend(|site| {
        let own = Desk::new(site.backend);
        if !(is_root() && is_brief()) {
            test(&own);
        }
        if is_root() {
            eprintln!("== without root");
            let nobody = Desk { user: &AS_NOBODY, ..own };
            test(&nobody.another());
        }
    });
}

/// Says so if a test is left to the host.
fn is_left_to_host() -> bool {
    is_brief().then(|| skip("the kernel's version plays no part")).is_some()
}

/// For behaviour in which neither backend nor user plays a part.
fn any_desk() -> Option<Desk<'static>> {
    (!is_left_to_host()).then(|| Desk::new(Backend::under_test()[0]))
}

fn run_id(run: &Finished) -> String {
    run.stream().event("run_start").text("run").into()
}

const GIT: &str = "git() { command git -c user.name=n -c user.email=e@example.com \"$@\"; }\n";

#[track_caller]
fn assert_same(one: &Tree, other: &Tree) {
    let differing = one.keys().chain(other.keys()).filter(|path| one.get(*path) != other.get(*path));
    let shown = |tree: &Tree, path| tree.get(path).map(|facts| facts.chars().take(60).collect::<String>());
    let differences: Vec<_> = differing.map(|path| (path, shown(one, path), shown(other, path))).collect();
    assert!(differences.is_empty(), "{differences:#?}");
}
