//! What a container must be for a node to carry it. The chart's admission policy asks the same, in the same words.

use crate::pod::{Container, Spec};

/// Beneath the kubelet's seccomp folder.
pub const PROFILE: &str = "varek/unsupervised.json";

/// Everything that the pod's author must change.
pub fn faults(pod: &Spec, container: &Container, runtime_classes: &[String]) -> Vec<&'static str> {
    let (own, shared) = (&container.security_context, &pod.security_context);
    let profile = own.seccomp_profile.as_ref().or(shared.seccomp_profile.as_ref());
    let is_not_root = match own.run_as_user.or(shared.run_as_user) {
        Some(user) => user != 0,
        None => own.run_as_non_root.or(shared.run_as_non_root) == Some(true),
    };
    let demands = [
        (!(pod.host_network || pod.host_pid || pod.host_ipc), "leave hostNetwork, hostPID and hostIPC off"),
        (
            !pod.share_process_namespace && container.target_container_name.is_empty(),
            "leave shareProcessNamespace and targetContainerName off",
        ),
        (
            pod.dns_policy == "ClusterFirst" && pod.dns_config.nameservers.is_empty(),
            "use dnsPolicy ClusterFirst, with no nameservers of the pod's own",
        ),
        (pod.host_users != Some(false), "leave hostUsers on"),
        // It would give the node's files and sockets names that the ceiling does not know.
        (pod.volumes.iter().all(|volume| volume.host_path.is_none()), "use no hostPath volume"),
        (
            container
                .volume_mounts
                .iter()
                .all(|mount| mount.mount_propagation.as_ref().is_none_or(|how| how == "None")),
            "leave mountPropagation off",
        ),
        // A runtime with a kernel of its own would run the container out of the hooks' sight.
        (
            pod.runtime_class_name.as_ref().is_none_or(|class| runtime_classes.contains(class)),
            "leave runtimeClassName out, or have it listed in the chart's runtimeClasses",
        ),
        (
            profile.is_some_and(|profile| profile.localhost_profile == PROFILE),
            "name the Localhost seccomp profile varek/unsupervised.json",
        ),
        (is_not_root, "set runAsNonRoot, or a runAsUser other than 0"),
        (
            own.capabilities.drop.iter().any(|name| name == "ALL") && own.capabilities.add.is_empty(),
            "drop ALL capabilities, and add none",
        ),
        (
            own.allow_privilege_escalation == Some(false) && !own.privileged,
            "set allowPrivilegeEscalation to false",
        ),
        (own.read_only_root_filesystem, "set readOnlyRootFilesystem"),
        (
            container.command.first().is_some_and(|program| program.starts_with('/')),
            "give a command that starts with an absolute path",
        ),
    ];
    demands.into_iter().filter(|(is_met, _)| !is_met).map(|(_, change)| change).collect()
}
