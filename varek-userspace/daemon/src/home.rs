//! Where one daemon keeps its socket, pins and cgroups.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// In a state folder, the sockets of live runs; in the daemon's, links to them.
pub const LIVE_FOLDER: &str = "live";
pub(crate) const BPF_FS: &str = "/sys/fs/bpf";

#[derive(Clone, Debug)]
pub struct Home {
    runtime_dir: PathBuf,
    /// Tells the pins and cgroups of a daemon with a moved state folder from the host's own.
    name: String,
}

impl Home {
    pub fn new(runtime_dir: &Path) -> Self {
        let name = if runtime_dir == Path::new(varek_policy::RUNTIME_DIR) {
            "varek".to_owned()
        } else {
            format!("varek-{}", &varek_policy::sha256_hex(runtime_dir.as_os_str().as_bytes())[..12])
        };
        Self { runtime_dir: runtime_dir.to_owned(), name }
    }

    pub fn runtime_dir(&self) -> &Path {
        &self.runtime_dir
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn socket(&self) -> PathBuf {
        self.runtime_dir.join("daemon.sock")
    }

    /// Where container runtimes hand over their seccomp listeners.
    pub fn listener_socket(&self) -> PathBuf {
        self.runtime_dir.join("seccomp.sock")
    }

    /// Root's alone. It holds what is staged for containers, and their wardens' sockets.
    pub fn containers_dir(&self) -> PathBuf {
        self.runtime_dir.join("containers")
    }

    /// Where the warden of the container with this id is sent its seccomp listeners.
    pub fn warden_socket(&self, warden: i32, id: &str) -> PathBuf {
        self.containers_dir()
            .join(format!("warden-{warden}-{}.sock", &varek_policy::sha256_hex(id.as_bytes())[..32]))
    }

    /// Locked for as long as the daemon lives.
    pub(crate) fn pid_file(&self) -> PathBuf {
        self.runtime_dir.join("daemon.pid")
    }

    pub(crate) fn pins(&self) -> PathBuf {
        Path::new(BPF_FS).join(&self.name)
    }
}
