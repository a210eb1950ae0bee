//! The language and the layers, judged by what the checker decides under them.

mod baseline;
mod drafts;
mod language;
mod layers;
mod properties;
mod traffic;
mod upstream;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::sync::Arc;

use tempfile::TempDir;
use varek_checker::Checker;
use varek_policy::{Access, Effective, Layers, Places, Probe, Request, Role, Verdict, assemble, parse_layer};

fn checker(text: impl AsRef<[u8]>) -> Checker {
    let layer = parse_layer(Role::Policy, "p", text.as_ref()).unwrap_or_else(|error| panic!("{error}"));
    Checker::new(Arc::new(Layers(vec![layer])))
}

fn allows(checker: &Checker, access: Access, target: &[u8]) -> bool {
    checker.verdict(&Probe::new(access, target, &[]).unwrap().question()) == Verdict::Satisfied
}

/// Each line is `yes|no ACCESS TARGET [ARGUMENT...]`.
#[track_caller]
fn expect(checker: &Checker, lines: &str) {
    for line in lines.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let words: Vec<_> = line.split_whitespace().collect();
        let &(_, access) = Access::NAMED.iter().find(|(name, _)| *name == words[1]).unwrap();
        let arguments: Vec<_> = words[3..].iter().map(|word| word.as_bytes().to_vec()).collect();
        let verdict =
            checker.verdict(&Probe::new(access, words[2].as_bytes(), &arguments).unwrap().question());
        assert_eq!(verdict == Verdict::Satisfied, words[0] == "yes", "{line}: {verdict}");
    }
}

/// A folder with a home and a workspace in it. In paths and texts, `@` stands for the folder.
struct Host(TempDir);

impl Host {
    fn new() -> Self {
        // The baseline opens all of `/tmp`.
        let host = Self(TempDir::new_in("/var/tmp").unwrap());
        host.write("@/home/work/file", "");
        host
    }

    fn expand(&self, text: &str) -> String {
        text.replace('@', self.0.path().canonicalize().unwrap().to_str().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.expand(name).into()
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), self.expand(text)).unwrap();
    }

    fn link(&self, name: &str, target: &str) {
        symlink(self.path(target), self.path(name)).unwrap();
    }

    fn request(&self) -> Request {
        Request {
            uid: nix::unistd::geteuid().as_raw(),
            home: self.path("@/home"),
            workspace: self.path("@/home/work"),
            path: "/usr/bin:/bin".into(),
            places: Places::beneath(&self.path("@/state"), &self.path("@/config")),
            ..Request::default()
        }
    }

    fn with_policy(&self, text: &str) -> Request {
        self.write("@/policy", text);
        Request { policy: Some(self.path("@/policy")), ..self.request() }
    }

    #[track_caller]
    fn expect(&self, request: &Request, lines: &str) -> Effective {
        let policy = assemble(request).unwrap_or_else(|error| panic!("{error}"));
        expect(&Checker::new(policy.enforced.clone()), &self.expand(lines));
        policy
    }
}

#[track_caller]
fn refused(request: &Request, words: &str) {
    let message = assemble(request).expect_err("the request was accepted").to_string();
    assert!(message.contains(words), "no `{words}` in: {message}");
}
