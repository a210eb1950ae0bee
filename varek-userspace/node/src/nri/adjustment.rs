//! What the warden adds to a container, in NRI's terms.

use std::path::PathBuf;

use varek_warden::container::{self, Additions};

use super::messages::*;

impl From<Additions> for ContainerAdjustment {
    fn from(Additions { seccomp, hook, mounts, env }: Additions) -> Self {
        let container::Hook { path, args, env: hook_env, timeout } = hook;
        let hook = Hook { path: text(path), args, env: hook_env, timeout: Some(timeout.into()) };
        let mount = |container::Mount { destination, source, kind, options }| Mount {
            destination: text(destination),
            kind,
            source: text(source),
            options,
        };
        Self {
            mounts: mounts.into_iter().map(mount).collect(),
            env: env.into_iter().map(|(key, value)| KeyValue { key, value }).collect(),
            hooks: Hooks { create_runtime: vec![hook] },
            linux: LinuxContainerAdjustment { seccomp_policy: seccomp.into() },
        }
    }
}

// Every field is named, so that one added to the profile cannot be left behind.
impl From<container::Profile> for LinuxSeccomp {
    fn from(container::Profile { default_action, listener_path, syscalls }: container::Profile) -> Self {
        let argument = |container::Argument { index, value, value_two, op }| LinuxSeccompArg {
            index,
            value,
            value_two,
            op: op.into(),
        };
        let rule = |container::Syscalls { names, action, args }| LinuxSyscall {
            names: names.into_iter().map(Into::into).collect(),
            action: action.into(),
            args: args.into_iter().map(argument).collect(),
        };
        Self {
            default_action: default_action.into(),
            listener_path: text(listener_path),
            syscalls: syscalls.into_iter().map(rule).collect(),
        }
    }
}

/// A path that is not UTF-8 then names nothing, and the container does not start.
fn text(path: PathBuf) -> String {
    path.to_string_lossy().into_owned()
}
