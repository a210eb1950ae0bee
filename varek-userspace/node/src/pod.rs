//! The fields of a pod that node mode reads. k8s-openapi's `Pod` would put a reader for every kind of volume into
//! the binary.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub uid: String,
    pub annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    pub ephemeral_containers: Vec<Container>,
    pub security_context: Security,
    pub host_network: bool,
    #[serde(rename = "hostPID")]
    pub host_pid: bool,
    #[serde(rename = "hostIPC")]
    pub host_ipc: bool,
    pub host_users: Option<bool>,
    pub volumes: Vec<Volume>,
    pub share_process_namespace: bool,
    pub dns_policy: String,
    pub dns_config: Dns,
    pub runtime_class_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Dns {
    pub nameservers: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub command: Vec<String>,
    pub security_context: Security,
    pub target_container_name: String,
    pub volume_mounts: Vec<VolumeMount>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    pub host_path: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeMount {
    pub mount_propagation: Option<String>,
}

/// A container's context. A pod's has only the first three fields, which serve where a container leaves them out.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Security {
    pub run_as_user: Option<i64>,
    pub run_as_non_root: Option<bool>,
    pub seccomp_profile: Option<SeccompProfile>,
    pub capabilities: Capabilities,
    pub allow_privilege_escalation: Option<bool>,
    pub privileged: bool,
    pub read_only_root_filesystem: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SeccompProfile {
    /// The API server admits it only with the type `Localhost`.
    pub localhost_profile: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Capabilities {
    pub add: Vec<String>,
    pub drop: Vec<String>,
}

impl Spec {
    pub fn container(&self, name: &str) -> Option<&Container> {
        let all = [&self.containers, &self.init_containers, &self.ephemeral_containers];
        all.into_iter().flatten().find(|container| container.name == name)
    }
}
