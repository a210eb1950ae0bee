//! A node of a test's own, and bundles for it. Their root is an overlay, with the machine's `/usr` and the probe in it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};
use varek_tests::{Agent, Backend, Daemon, Finished, Site, Stream, wait_until};
use varek_vm_tests::Mount;

pub const RUNTIMES: [&str; 2] = ["runc", "crun"];

/// Enough to start the probe and the system's programs. `/bin` is a link that only the container has.
const USUAL_RULES: &str = "
allow path /usr/ readonly
allow path /etc/ readonly
allow path /proc/self/ readonly
allow path /sys/devices/system/cpu/ readonly
allow path exact /dev/null
allow path exact /work
allow path /work/
allow exec prefix /usr/lib/
allow exec /bin/sh
allow exec /probe
";

const IMAGE: &str = "
$SITE/image/bin->usr/bin $SITE/image/lib->usr/lib $SITE/image/lib64->usr/lib64
$SITE/image/etc/passwd=agent:x:1000:1000::/home/agent:/bin/sh $SITE/image/etc/hosts= $SITE/image/etc/nsswitch.conf=
$SITE/image/etc/ssl/certs/ca-certificates.crt= $SITE/image/etc/motd=welcome $SITE/image/srv/unlisted=text
$SITE/image/home/agent/key=secret $SITE/image/vault->etc/vault $SITE/image/etc/vault/key=secret
$SITE/upper/ $SITE/scratch/ closed/secret=secret file=text
";

pub struct Node<'a> {
    pub site: &'a Site,
    pub daemon: Option<Daemon>,
    _root: Mount,
}

/// Ends a test, visibly, outside a virtual machine, or in one whose distribution lacks a program.
/// A test that names a kernel keeps to it, unless all tests are asked for.
macro_rules! needs {
    ($kernel:literal: $($program:literal),*) => {
        if super::node::is_left_to($kernel) {
            return varek_tests::skip(concat!("runs on Linux ", $kernel, "; set VAREK_TEST_FULL=1"));
        }
        needs!($($program),*);
    };
    ($($program:literal),*) => {
        varek_vm_tests::needs_vm!();
        if let Some(absent) = [$($program),*].into_iter().find(|name| super::node::lacks(name)) {
            return varek_tests::skip(&format!("needs {absent}"));
        }
    };
}
pub(super) use needs;

pub fn is_left_to(kernel: &str) -> bool {
    let is_other = |own: String| own.starts_with("6.") && own != kernel;
    std::env::var("VAREK_TEST_VM").is_ok_and(is_other) && varek_tests::count(0, 1) == 0
}

pub fn lacks(program: &str) -> bool {
    !["/usr/bin", "/usr/sbin"].iter().any(|folder| std::path::Path::new(folder).join(program).exists())
}

pub fn site() -> Site {
    Site::with_own_state(Backend::Bpf)
}

impl<'a> Node<'a> {
    pub fn start(site: &'a Site) -> Self {
        site.make(IMAGE);
        site.write("$SITE/image/etc/resolv.conf", "search example.com\nnameserver 192.0.2.53\n");
        for tool in ["allowed", "refused"] {
            site.install("/usr/bin/true", &format!("$SITE/image/opt/{tool}"));
        }
        for folder in ["", "closed"] {
            fs::set_permissions(site.path(folder), fs::Permissions::from_mode(0o777)).unwrap();
        }
        let layers = "lowerdir=$SITE/image,upperdir=$SITE/upper,workdir=$SITE/scratch";
        Self {
            site,
            _root: Mount::new(site, "overlay", "$SITE/root", layers),
            daemon: Some(Daemon::start(site)),
        }
    }

    /// Installs a pack of these rules and then the usual ones.
    pub fn pack(&self, name: &str, rules: &str) {
        self.site.write(&format!("$STATE/packs/{name}.policy"), format!("{rules}\n{USUAL_RULES}"));
    }

    /// A container that passes Kubernetes' "restricted" standard, annotated with the pack of its own name.
    pub fn config(&self, name: &str, argv: &[&str]) -> Value {
        let bind = |from: &str, to: &str, access: &str| json!({ "destination": to, "source": self.site.expand(from), "type": "bind", "options": ["bind", access] });
        let own = |kind: &str, to: &str| json!({ "destination": to, "source": kind, "type": kind });
        let none: [&str; 0] = [];
        json!({
            "ociVersion": "1.0.2",
            "annotations": { "varek.dev/policy": name },
            "root": { "path": self.site.path("$SITE/root"), "readonly": true },
            "process": {
                "args": argv, "cwd": "/work", "env": ["PATH=/usr/bin"], "user": { "uid": 1000, "gid": 1000 },
                "noNewPrivileges": true, "capabilities": { "bounding": none, "permitted": none },
            },
            "mounts": [
                own("proc", "/proc"), own("tmpfs", "/dev"), own("tmpfs", "/tmp"),
                bind("/usr", "/usr", "ro"), bind("$PROBE", "/probe", "ro"), bind("$WORK", "/work", "rw"),
            ],
            "linux": {
                "cgroupsPath": format!("/pods/burstable/{}/{name}", self.name()),
                "namespaces": (["pid", "mount", "ipc", "uts", "network"].map(|kind| json!({ "type": kind }))),
            },
        })
    }

    /// The folder of a bundle with this configuration.
    pub fn bundle(&self, name: &str, config: &Value) -> String {
        self.site.write(&format!("$SITE/bundles/{name}/config.json"), config.to_string());
        self.site.expand(&format!("$SITE/bundles/{name}"))
    }

    /// The runtime alone.
    pub fn plain(&self, runtime: &str, arguments: &[&str]) -> Command {
        self.site.command(&[&[runtime, "--root", &format!("$SITE/{runtime}")], arguments].concat())
    }

    /// Adds a process to a container. crun takes none of these settings from the container.
    pub fn exec(&self, runtime: &str, words: &[&str]) -> Command {
        self.plain(
            runtime,
            &[&["exec", "--user", "1000:1000", "--no-new-privs", "--cwd", "/work"], words].concat(),
        )
    }

    /// The runtime, behind the wrapper, running a container to its end.
    pub fn launch(&self, runtime: &str, name: &str, config: &Value) -> Command {
        let (root, bundle) = (format!("$SITE/{runtime}"), self.bundle(name, config));
        self.site.command(&[
            "$VAREK",
            "container",
            "wrap",
            runtime,
            "--root",
            &root,
            "run",
            "-b",
            &bundle,
            name,
        ])
    }

    pub fn run(&self, runtime: &str, name: &str, config: &Value) -> Finished {
        self.finish(self.launch(runtime, name, config))
    }

    pub fn finish(&self, command: Command) -> Finished {
        Finished::of(self.site, command, None)
    }

    /// The probe as a container's first process, under these rules.
    pub fn agent(&self, runtime: &str, name: &str, rules: &str) -> Agent<'a> {
        self.pack(name, rules);
        Agent::start(self.site, self.launch(runtime, name, &self.config(name, &["/probe"])), None)
    }

    /// The one stream of a container. It must pass the audit, as a dry run if the container is named so.
    #[track_caller]
    pub fn audited(&self, name: &str) -> Stream {
        let is_its = |log: &std::path::PathBuf| {
            Stream::read(log).event("run_start").0["isolation"]["container"]["id"] == name
        };
        let logs: Vec<_> = self.streams().into_iter().filter(is_its).collect();
        assert_eq!(logs.len(), 1, "{}", self.site.read("$STATE/containers.log"));
        let is_dry = name == "dry";
        self.site
            .varek(&["audit", logs[0].to_str().unwrap(), "--pubkey", "$STATE/log.key.pub"])
            .exited(if is_dry { 3 } else { 0 });
        Stream::read(&logs[0])
    }

    pub fn streams(&self) -> Vec<std::path::PathBuf> {
        let folder = self.site.path("$STATE/log");
        self.site.state_files(".log").into_iter().filter(|file| file.starts_with(&folder)).collect()
    }

    /// The warden of the node's one container.
    pub fn warden(&self) -> nix::unistd::Pid {
        let sockets = || varek_vm_tests::entries(self.site.path("$STATE/run/containers"), "warden-");
        wait_until("one warden is left", || sockets().len() == 1);
        let name = sockets()[0].file_stem().unwrap().to_string_lossy().into_owned();
        nix::unistd::Pid::from_raw(name.split('-').nth(1).unwrap().parse().unwrap())
    }

    /// Unlike that of any other test's node.
    pub fn name(&self) -> String {
        self.site.root.file_name().unwrap().to_string_lossy().into()
    }
}
