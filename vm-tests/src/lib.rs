//! Help for tests that change the machine they run on, and so run only inside the project's virtual machines.

use std::fs;
use std::path::{Path, PathBuf};

use nix::mount::{MsFlags, mount};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use varek_tests::{Agent, Site, wait_until};

/// Ends a test, visibly, outside a virtual machine.
#[macro_export]
macro_rules! needs_vm {
    () => {
        if !varek_tests::in_vm() {
            return varek_tests::skip("needs a virtual machine: run `cargo xtask test --vm-only`");
        }
    };
}

/// Runs a command with the site's `etc` over the machine's, which the other tests keep.
pub const WITH_OWN_ETC: [&str; 5] = [
    "unshare",
    "-m",
    "sh",
    "-c",
    "mount -t overlay overlay -o lowerdir=$SITE/etc:/etc /etc && exec \"$0\" \"$@\"",
];

/// Mounts a file system at a folder of the site, until the value is dropped.
pub struct Mount(pub PathBuf);

impl Mount {
    pub fn new(site: &Site, kind: &str, folder: &str, options: &str) -> Self {
        let (folder, options) = (site.path(folder), site.expand(options));
        fs::create_dir_all(&folder).unwrap();
        mount(Some(kind), &folder, Some(kind), MsFlags::empty(), Some(options.as_str())).unwrap();
        Self(folder)
    }

    /// Gives `source` a second name.
    pub fn bind(site: &Site, source: &str, folder: &str) -> Self {
        let folder = site.path(folder);
        mount(Some(&site.path(source)), &folder, None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
        Self(folder)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = nix::mount::umount2(&self.0, nix::mount::MntFlags::MNT_DETACH);
    }
}

/// The cgroup of a `bpf` run, which is named after its warden.
pub fn cgroup_of(run: &Agent) -> PathBuf {
    let name = format!("run-{}-", run.pid());
    let mut runs = entries("/sys/fs/cgroup", "varek").into_iter().flat_map(|daemons| entries(daemons, &name));
    runs.next().expect("the run has a cgroup")
}

/// The folder in which the daemon of this run has its pins.
pub fn pins_of(run: &Agent) -> PathBuf {
    Path::new("/sys/fs/bpf").join(cgroup_of(run).parent().unwrap().file_name().unwrap())
}

/// A folder's entries whose names start like this.
pub fn entries(folder: impl AsRef<Path>, start: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).unwrap().map(Result::unwrap);
    all.filter(|entry| entry.file_name().to_string_lossy().starts_with(start))
        .map(|entry| entry.path())
        .collect()
}

/// Signals the daemon that serves the site's state folder, and waits for its end.
pub fn stop_daemon(site: &Site, signal: Signal) {
    let pid = Pid::from_raw(site.read("$STATE/run/daemon.pid").trim().parse().unwrap());
    kill(pid, signal).unwrap();
    // The lock goes when the process does, whether or not anyone reaps it.
    let file = fs::File::open(site.path("$STATE/run/daemon.pid"));
    wait_until("the daemon has ended", || file.as_ref().map_or(true, |file| file.try_lock().is_ok()));
}
