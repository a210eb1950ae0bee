//! What this host can do, found by trying, and how to get what it lacks.

use serde::Serialize;
use serde_json::Value;
use varek_daemon::Backend;

use crate::trial::trial;

#[derive(Debug, Serialize)]
pub struct Finding {
    pub feature: &'static str,
    pub works: bool,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    /// The backend that `auto` would take, if either works.
    pub backend: Option<Backend>,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Distribution {
    Debian,
    Ubuntu,
    RedHat,
    Amazon,
    Other,
}

/// What a fix depends on.
struct Host {
    distribution: Distribution,
    is_root: bool,
    /// The active LSMs, if the kernel says.
    modules: Option<String>,
}

pub fn diagnose() -> Diagnosis {
    let host = Host {
        distribution: Distribution::of(&std::fs::read_to_string("/etc/os-release").unwrap_or_default()),
        is_root: nix::unistd::geteuid().is_root(),
        modules: std::fs::read_to_string("/sys/kernel/security/lsm").ok().map(|list| list.trim().to_owned()),
    };
    let (bpf, notify) = (trial(Backend::Bpf, ""), trial(Backend::Notify, ""));
    let backend = [(Backend::Bpf, &bpf), (Backend::Notify, &notify)]
        .into_iter()
        .find(|(_, it)| it.is_ok())
        .map(|it| it.0);
    let mut findings = vec![
        Finding::new(
            "bpf backend",
            bpf.map(|_| "BPF-LSM hooks refused a call and allowed its twin".into()),
            || host.for_bpf(),
        ),
        Finding::new(
            "notify backend",
            notify
                .clone()
                .map(|_| "namespaces, seccomp-notify and tracing refused a call and allowed its twin".into()),
            || host.for_notify(),
        ),
    ];
    if let Ok(isolation) = &notify {
        findings.extend(host.refinements(isolation));
    }
    if let Some(backend) = backend {
        let limited = trial(backend, "limit memory 1G\nlimit pids 100\nlimit cpu 1");
        let limited = limited.map(|_| "cgroup v2 enforces `limit memory`, `cpu` and `pids`".into());
        findings.push(Finding::new("limits", limited, || host.for_limits()));
    }
    Diagnosis { backend, findings }
}

impl Finding {
    fn new(feature: &'static str, outcome: Result<String, String>, fix: impl FnOnce() -> String) -> Self {
        let works = outcome.is_ok();
        Self { feature, works, detail: outcome.unwrap_or_else(|why| why), fix: (!works).then(fix) }
    }
}

impl Distribution {
    fn of(os_release: &str) -> Self {
        let ids = ["ID=", "ID_LIKE="].map(|key| os_release.lines().find_map(|line| line.strip_prefix(key)));
        let known = |id| match id {
            "debian" => Some(Self::Debian),
            "ubuntu" => Some(Self::Ubuntu),
            "amzn" => Some(Self::Amazon),
            "rhel" | "centos" | "fedora" => Some(Self::RedHat),
            _ => None,
        };
        ids.into_iter()
            .flatten()
            .flat_map(|ids| ids.trim_matches('"').split(' '))
            .find_map(known)
            .unwrap_or(Self::Other)
    }
}

impl Host {
    fn refinements(&self, isolation: &Value) -> [Finding; 2] {
        let landlock =
            isolation["landlock"]["abi"].as_i64().map(|abi| format!("ABI {abi} backs the mediator up"));
        let landlock = landlock.ok_or_else(|| "`notify` runs have the mediator alone".to_owned());
        let killable = match isolation["killable_wait"].as_bool() {
            Some(true) => Ok("a signal cannot interrupt a call that the mediator has begun".into()),
            _ => Err("a signal can interrupt a call that the mediator has begun".into()),
        };
        [
            Finding::new("Landlock", landlock, || self.for_landlock()),
            Finding::new("killable waits", killable, || {
                "use a kernel that has seccomp's WAIT_KILLABLE_RECV (5.19)".into()
            }),
        ]
    }

    fn for_bpf(&self) -> String {
        let oldest = match self.distribution {
            Distribution::RedHat => "9.2 or later, which has the path hooks",
            Distribution::Amazon => "a current Amazon Linux 2023 kernel (`dnf upgrade kernel`)",
            _ => "Linux 6.1.54 or later with CONFIG_BPF_LSM, CONFIG_SECURITY_PATH and CONFIG_DEBUG_INFO_BTF",
        };
        match self.add_module("bpf") {
            _ if !cfg!(target_arch = "x86_64") => "none on this architecture; `auto` takes `notify`".into(),
            Some(fix) => fix,
            None if !self.is_root => {
                "start the daemon as root: `sudo systemctl enable --now varek`, or `sudo varek daemon`".into()
            }
            None => format!("boot {oldest}, outside any container, and without `lockdown=confidentiality`"),
        }
    }

    fn for_notify(&self) -> String {
        match self.distribution {
            _ if self.is_root => {
                "in a container, grant CAP_SYS_ADMIN and CAP_SYS_PTRACE, and leave seccomp and /proc unconfined; \
                 and keep `sysctl kernel.yama.ptrace_scope` under 3"
            }
            Distribution::Ubuntu => {
                "let varek use user namespaces: `sudo install -m 644 deploy/apparmor/varek /etc/apparmor.d/ && sudo \
                 apparmor_parser -r /etc/apparmor.d/varek`"
            }
            Distribution::Debian => {
                "`sudo sysctl kernel.unprivileged_userns_clone=1 user.max_user_namespaces=15000 \
                 kernel.yama.ptrace_scope=1`"
            }
            _ => "`sudo sysctl user.max_user_namespaces=15000 kernel.yama.ptrace_scope=1`",
        }
        .into()
    }

    fn for_landlock(&self) -> String {
        match self.distribution {
            Distribution::RedHat => "upgrade to 9.6 or later".into(),
            Distribution::Amazon => "upgrade to release 2023.8.20250804 or later".into(),
            _ => self.add_module("landlock").unwrap_or("use a kernel with CONFIG_SECURITY_LANDLOCK".into()),
        }
    }

    fn for_limits(&self) -> String {
        if self.is_root || !varek_daemon::cgroup::Runs::host_has_controllers() {
            self.boot_with("systemd.unified_cgroup_hierarchy=1 cgroup_no_v1=all")
        } else {
            "start the daemon as root, which makes cgroups for other users' runs: `sudo varek daemon`".into()
        }
    }

    /// `None` unless the LSM is known not to be active.
    fn add_module(&self, name: &str) -> Option<String> {
        let modules =
            self.modules.as_ref().filter(|modules| !modules.split(',').any(|module| module == name))?;
        Some(self.boot_with(&format!("lsm={modules},{name}")))
    }

    fn boot_with(&self, words: &str) -> String {
        match self.distribution {
            Distribution::Debian | Distribution::Ubuntu => {
                format!(
                    "add `{words}` to GRUB_CMDLINE_LINUX in /etc/default/grub, run `sudo update-grub`, and reboot"
                )
            }
            Distribution::RedHat | Distribution::Amazon => {
                format!("run `sudo grubby --update-kernel=ALL --args='{words}'`, and reboot")
            }
            Distribution::Other => format!("add `{words}` to the kernel's command line, and reboot"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_distribution_is_known_by_its_own_id_before_its_kin() {
        let cases = [
            ("ID=ubuntu\nID_LIKE=debian\n", Distribution::Ubuntu),
            ("VERSION_ID=\"9.6\"\nID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"\n", Distribution::RedHat),
            ("ID=\"amzn\"\nID_LIKE=\"fedora\"\n", Distribution::Amazon),
            ("ID=debian\n", Distribution::Debian),
            ("ID=arch\n", Distribution::Other),
        ];
        for (text, expected) in cases {
            assert_eq!(Distribution::of(text), expected, "{text}");
        }
    }

    #[test]
    fn the_fix_for_an_inactive_lsm_keeps_the_active_ones() {
        let host =
            |distribution, modules: &str| Host { distribution, is_root: true, modules: Some(modules.into()) };
        let fix = host(Distribution::Ubuntu, "lockdown,landlock,apparmor").add_module("bpf").unwrap();
        assert!(fix.contains("`lsm=lockdown,landlock,apparmor,bpf`") && fix.contains("update-grub"), "{fix}");
        assert!(host(Distribution::RedHat, "selinux").add_module("bpf").unwrap().contains("grubby"));
        assert_eq!(host(Distribution::Debian, "apparmor,bpf").add_module("bpf"), None);
    }
}
