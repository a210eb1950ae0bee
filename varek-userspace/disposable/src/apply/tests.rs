//! An apply that stops after each of its steps. The upper folder is made here as overlayfs would make it.

use std::fs;
use std::path::Path;
use std::process::Command;

use rustix::fs::{XattrFlags, getxattr, setxattr};

use super::{Journal, prepare};
use crate::{Error, Origin, Store, Witness, Workspace};

const ORIGINAL: &str =
    "mkdir -p gone/deep stays to-file; echo 1 >gone/deep/a; ln gone/deep/a gone/b; echo 2 >edited
    echo 3 >to-folder; echo 4 >to-file/x; echo 5 >stays/kept; ln -s edited link";
const WANTED: &str = "rm -r gone to-file to-folder link; echo two >edited; echo 6 >to-file; ln -s stays link
    mkdir -p to-folder/in; echo 7 >to-folder/in/y; ln to-folder/in/y stays/z; chmod 700 stays";
const UPPER: &str = "mknod gone c 0 0; echo two >edited; echo 6 >to-file; ln -s stays link
    mkdir -p to-folder/in stays; echo 7 >to-folder/in/y; ln to-folder/in/y stays/z; chmod 700 stays";

fn shell(folder: &Path, script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

struct Scene {
    top: tempfile::TempDir,
    store: Store,
}

impl Scene {
    fn new() -> Self {
        let top = tempfile::tempdir_in("/var/tmp").unwrap();
        let work = top.path().canonicalize().unwrap().join("work");
        shell(top.path(), &format!("mkdir work outside; cd work; {ORIGINAL}"));
        let store = Store::new(top.path());
        let origin =
            Origin { workspace: &work, folders: std::slice::from_ref(&work), uid: 0, dry_run: false };
        let mut held = store.create(&origin).unwrap();
        held.begin("run", &()).unwrap();
        shell(&held.upper(0), UPPER);
        let witness = Witness::new(&held).unwrap();
        held.end(&witness).unwrap();
        Self { top, store }
    }

    fn workspace(&self) -> Workspace {
        self.store.find(Some("run"), self.top.path()).unwrap()
    }

    fn shell(&self, script: &str) -> String {
        shell(&self.top.path().join("work"), script)
    }

    fn listing(&self) -> String {
        self.shell("{ find . -printf '%p %M %n %l\\n'; grep -r . .; } | sort")
    }

    /// Stops as a killed apply would. Says whether steps were left.
    fn interrupt_after(&self, steps: usize) -> bool {
        let held = self.workspace().hold().unwrap();
        let (journal, _) = prepare(&held).unwrap();
        let places = journal.places(&held).unwrap();
        journal.steps.iter().take(steps).for_each(|step| step.take(&places[0]).unwrap());
        steps < journal.steps.len()
    }
}

#[test]
fn an_apply_that_stops_anywhere_can_be_undone_and_finished() {
    let direct = Scene::new();
    let before = direct.listing();
    direct.shell(WANTED);
    // Each apply flushes the disk, so every third place stands for the rest unless all are asked for.
    let stride = if std::env::var_os("VAREK_TEST_FULL").is_some() { 1 } else { 3 };
    for steps in (0..).step_by(stride) {
        let scene = Scene::new();
        let has_more = scene.interrupt_after(steps);
        assert!(matches!(scene.workspace().discard(), Err(Error::HalfApplied(_))));
        scene.workspace().undo().unwrap();
        assert_eq!(scene.listing(), before, "undone after {steps}");
        scene.interrupt_after(steps);
        scene.workspace().apply().unwrap();
        assert_eq!(scene.listing(), direct.listing(), "finished after {steps}");
        if !has_more {
            break;
        }
    }
}

#[test]
fn what_gets_in_after_the_check_is_neither_lost_nor_followed() {
    for intrusion in [
        "echo mine >>edited",
        "echo mine >gone/deep/new",
        "echo mine >stays/z",
        "for file in ../disposable/*/stage-0/*; do [ -L $file -o -d $file ] || echo forged >$file; done",
        "mv stays ../outside/; ln -s ../outside/stays stays",
        "mv gone ../outside/; ln -s ../outside/gone gone",
    ] {
        let scene = Scene::new();
        scene.interrupt_after(0);
        scene.shell(intrusion);
        let listings = || (scene.listing(), scene.shell("ls -lR ../outside"));
        let before = listings();
        assert!(matches!(scene.workspace().apply(), Err(Error::RolledBack { .. })), "{intrusion}");
        assert_eq!(listings(), before, "{intrusion}");
    }
}

#[test]
fn an_undo_keeps_a_file_that_was_edited_after_the_interruption() {
    let scene = Scene::new();
    let before = scene.listing();
    scene.interrupt_after(usize::MAX);
    scene.shell("echo mine >>edited");
    assert!(matches!(scene.workspace().undo(), Err(Error::Stuck { .. })));
    assert_eq!(scene.shell("cat edited; mv edited ../outside/"), "two\nmine\n");
    scene.workspace().undo().unwrap();
    assert_eq!(scene.listing(), before);
    assert!(Journal::read(&scene.workspace()).unwrap().is_none());
}

#[test]
fn another_format_is_refused_and_left_alone() {
    let scene = Scene::new();
    let manifest = scene.workspace().home.join("manifest.json");
    fs::write(&manifest, r#"{"format":2,"other":true}"#).unwrap();
    assert!(matches!(scene.store.find(None, scene.top.path()), Err(Error::Format { found: 2, .. })));
    let outcomes = scene.store.discard_older_than(std::time::Duration::ZERO).unwrap();
    assert!(matches!(outcomes[..], [Err(Error::Format { .. })]) && manifest.exists());
}

#[test]
fn a_files_attributes_are_applied_but_for_overlayfss_own() {
    let scene = Scene::new();
    let (upper, long) = (scene.workspace().upper(0).join("edited"), [7; 1000]);
    for name in ["user.note", "user.overlay.origin"] {
        setxattr(&upper, name, &long, XattrFlags::empty()).unwrap();
    }
    scene.workspace().apply().unwrap();
    let (applied, mut value) = (scene.top.path().join("work/edited"), [0; 1000]);
    assert_eq!((getxattr(&applied, "user.note", &mut value), value), (Ok(1000), long));
    assert_eq!(getxattr(&applied, "user.overlay.origin", &mut value), Err(rustix::io::Errno::NODATA));
}
