//! Runs among unusual mounts, which are made in a namespace of the tests' own.

use std::fs;
use std::path::Path;
use std::process::Command;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use varek_mediator::Error;
use varek_sandbox::Outcome;

use crate::{ALLOW_ALL, Setup, at_gate};

const NONE: Option<&str> = None;

pub fn enter_own_namespace() -> bool {
    unshare(CloneFlags::CLONE_NEWNS)
        .and_then(|()| mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE))
        .is_ok()
}

fn mount_new(kind: &str, target: &Path) {
    fs::create_dir_all(target).unwrap();
    mount(Some(kind), target, Some(kind), MsFlags::empty(), NONE).unwrap();
}

fn unmount(target: &Path) {
    umount2(target, MntFlags::MNT_DETACH).unwrap();
}

/// The agent stands in `place`, where only `closed` is denied, and `change` then takes that folder's name away.
fn reads_nothing_after(folder: &Path, place: &str, change: impl FnOnce()) {
    for name in ["open", "closed"] {
        fs::write(folder.join(place).join(name), "").unwrap();
    }
    let policy = format!("deny path exact {}/{place}/closed\n{ALLOW_ALL}", folder.display());
    let script = format!(
        "exec 2>&-; top=$PWD; cd {place}; true <open || exit 1; true <closed && exit 2
         mkfifo $top/gate; read line <$top/gate
         true <closed && exit 3; true >new && exit 4; cd $top; true <secret"
    );
    assert_eq!(Setup::new(&policy).run(folder, &script, |_| at_gate(folder, change)).0, Outcome::Exited(0));
}

pub fn a_detached_mount_has_no_names(folder: &Path) {
    let point = folder.join("point");
    mount_new("tmpfs", &point);
    fs::create_dir(point.join("inner")).unwrap();
    reads_nothing_after(folder, "point/inner", || {
        unmount(&point);
        fs::remove_dir(&point).unwrap();
    });
}

pub fn a_folder_moved_out_of_its_mount_has_no_name(folder: &Path) {
    let (source, point) = (folder.join("source"), folder.join("point"));
    fs::create_dir_all(source.join("inner")).and(fs::create_dir(&point)).unwrap();
    mount(Some(&source), &point, NONE, MsFlags::MS_BIND, NONE).unwrap();
    reads_nothing_after(folder, "point/inner", || {
        fs::rename(source.join("inner"), folder.join("moved")).unwrap();
    });
    unmount(&point);
}

pub fn a_second_procfs_stays_closed_when_it_moves(folder: &Path) {
    mount_new("proc", &folder.join("jail/proc"));
    fs::write(folder.join("jail/file"), "").unwrap();
    let script = "true <jail/proc/version && exit 1; mv jail moved || exit 2
                  true <moved/proc/version && exit 3; test -e $PWD/moved/proc/version && exit 4; true <moved/file";
    assert_eq!(Setup::new(ALLOW_ALL).status(folder, script), 0);
    unmount(&folder.join("moved/proc"));
}

pub fn no_run_starts_where_case_would_get_round_a_rule(folder: &Path) {
    // Names that differ only in case do not make a folder seem to ignore it.
    fs::write(folder.join("Secret"), "").unwrap();
    assert_eq!(Setup::new(ALLOW_ALL).status(folder, "true"), 0);

    let folding = folder.join("disk/folding");
    for (kind, format, prepare) in [
        ("ext4", "mkfs.ext4 -O casefold", "chattr +F disk/folding"),
        ("exfat-fuse", "mkfs.exfat", "touch disk/folding/key"),
    ] {
        let script = format!(
            "rm -f image; truncate -s 8M image; mkdir -p disk; PATH=$PATH:/usr/sbin:/sbin
             {format} image && mount -t {kind} -o loop image disk && mkdir disk/folding && {prepare}"
        );
        if !Command::new("sh").args(["-c", &script]).current_dir(folder).output().unwrap().status.success() {
            varek_tests::skip(&format!("no {kind} folder that ignores case can be made here"));
            continue;
        }
        let is_refused = |workspace: &Path, policy: &str| match Setup::new(policy).start(workspace, "true") {
            Err(Error::IgnoresCase(named)) => named.starts_with(folder.join("disk")),
            started => started.map(|_| false).unwrap(),
        };
        let deny = format!("deny path exact {}/key", folding.display());
        assert!(is_refused(&folding, ALLOW_ALL), "{kind}");
        assert!(is_refused(folder, &format!("{deny}\n{ALLOW_ALL}")), "{kind}");
        assert!(!is_refused(folder, &format!("{deny}\nallow path /usr/")), "{kind}");
        assert!(!is_refused(folder, ALLOW_ALL), "{kind}");
        unmount(&folder.join("disk"));
    }
}
