//! A fit pod, and its twins that differ in one thing. The admission policy and the node must judge them alike.

use serde_json::{Value, json};
use varek_node::Subject;

use crate::cluster::{Cluster, path};

pub struct Case {
    name: String,
    pod: Value,
    /// Added once the pod exists.
    ephemeral: Option<Value>,
    /// The container that is judged.
    pub container: &'static str,
    /// Part of the refusal.
    pub why: &'static str,
}

impl Case {
    pub fn submit(&self, cluster: &Cluster, namespace: &str) -> Result<Value, String> {
        let pod = cluster.try_create(namespace, &self.pod)?;
        let Some(container) = &self.ephemeral else { return Ok(pod) };
        let patch = json!({ "spec": { "ephemeralContainers": [container] } });
        cluster.send("PATCH", &format!("{}/ephemeralcontainers", self.path(namespace)), &patch)
    }

    pub fn path(&self, namespace: &str) -> String {
        format!("{}/{}", path(namespace, "Pod"), self.name)
    }
}

pub fn plain(name: &str) -> Value {
    json!({ "kind": "Pod", "metadata": { "name": name }, "spec": { "containers": [{ "name": "agent", "image": "x" }] } })
}

pub fn fit(name: &str) -> Value {
    let profile = json!({ "type": "Localhost", "localhostProfile": "varek/unsupervised.json" });
    json!({
        "kind": "Pod",
        "metadata": { "name": name, "annotations": { "varek.dev/policy": "policy" } },
        "spec": {
            "securityContext": { "runAsNonRoot": true, "seccompProfile": profile },
            "containers": [container("agent")],
            "volumes": [{ "name": "work", "emptyDir": {} }],
        },
    })
}

pub fn annotated(name: &str, annotations: Value) -> Value {
    changed(fit(name), &json!({ "metadata": { "annotations": annotations } }))
}

pub fn container(name: &str) -> Value {
    let security = json!({ "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] }, "readOnlyRootFilesystem": true });
    json!({ "name": name, "image": "x", "command": ["/bin/sh"], "securityContext": security })
}

/// With a JSON merge patch applied.
pub fn changed(mut value: Value, patch: &Value) -> Value {
    let (Some(fields), Some(changes)) = (value.as_object_mut(), patch.as_object()) else {
        return patch.clone();
    };
    for (key, change) in changes {
        let old = fields.remove(key).unwrap_or_default();
        fields.extend((!change.is_null()).then(|| (key.clone(), changed(old, change))));
    }
    value
}

pub fn subject(pod: &Value, container: &str) -> Subject {
    let field = |name| pod["metadata"][name].as_str().unwrap().to_owned();
    Subject {
        namespace: field("namespace"),
        pod: field("name"),
        uid: field("uid"),
        container: container.into(),
    }
}

pub fn admitted() -> Vec<Case> {
    let profile = fit("")["spec"]["securityContext"]["seccompProfile"].take();
    let own = changed(
        container("agent"),
        &json!({ "securityContext": { "runAsUser": 7, "seccompProfile": profile } }),
    );
    let shared = json!({ "runAsUser": 0, "runAsNonRoot": null, "seccompProfile": { "type": "RuntimeDefault", "localhostProfile": null } });
    let of_pod = [
        json!({ "spec": { "securityContext": shared, "containers": [own] } }),
        json!({ "spec": { "dnsConfig": { "searches": ["example.org"] } } }),
        json!({ "spec": { "runtimeClassName": "crun" } }),
        json!({ "metadata": { "annotations": { "example.org/varek.dev": "x" } } }),
    ];
    cases(
        "fit",
        of_pod.map(|change| (change, "")).into(),
        vec![(
            json!({ "volumeMounts": [{ "name": "work", "mountPath": "/work", "mountPropagation": "None" }] }),
            "",
        )],
    )
}

pub fn unfit() -> Vec<Case> {
    let spec = |change| json!({ "spec": change });
    let note = |key: &str, value| json!({ "metadata": { "annotations": { key: value } } });
    let of_pod = vec![
        (spec(json!({ "hostNetwork": true })), "hostNetwork"),
        (spec(json!({ "hostPID": true })), "hostPID"),
        (spec(json!({ "hostIPC": true })), "hostIPC"),
        (spec(json!({ "shareProcessNamespace": true })), "shareProcessNamespace"),
        (spec(json!({ "hostUsers": false })), "hostUsers"),
        (spec(json!({ "volumes": [{ "name": "host", "hostPath": { "path": "/run" } }] })), "hostPath"),
        (note("io.kubernetes.cri.sandbox-namespace", "other"), "to the runtime"),
        (note("io.kubernetes.cri-o.userns-mode", "auto"), "to the runtime"),
        (note("seccomp-profile.kubernetes.cri-o.io/POD", "x"), "to the runtime"),
        (note("run.oci.handler", "krun"), "to the runtime"),
        (note("module.wasm.image/variant", "compat"), "to the runtime"),
        (note("org.systemd.property.Delegate", "true"), "to the runtime"),
        (spec(json!({ "dnsPolicy": "Default" })), "ClusterFirst"),
        (spec(json!({ "dnsConfig": { "nameservers": ["192.0.2.1"] } })), "no nameservers"),
        (spec(json!({ "runtimeClassName": "kata" })), "runtimeClassName"),
        (spec(json!({ "securityContext": { "runAsNonRoot": null } })), "runAsNonRoot"),
        (spec(json!({ "securityContext": { "seccompProfile": null } })), "varek/unsupervised.json"),
        (note("varek.dev/polciy", "x"), "annotations are policy, plan"),
        (note("varek.dev/policy", "../secrets/x"), "name of an object"),
        (note("varek.dev/plan", ""), "name of an object"),
        (note("varek.dev/plan-sha256", &"0".repeat(64)), "beside varek.dev/plan"),
        (changed(note("varek.dev/plan", "x"), &note("varek.dev/plan-sha256", "abc")), "64 hex digits"),
        (
            json!({ "metadata": { "annotations": { "varek.dev/policy": null, "varek.dev/plan": "x" } } }),
            "name a VarekPolicy",
        ),
    ];
    let security = |change| json!({ "securityContext": change });
    let other_profile = json!({ "type": "Localhost", "localhostProfile": "other.json" });
    let of_container = vec![
        (security(json!({ "seccompProfile": { "type": "RuntimeDefault" } })), "varek/unsupervised.json"),
        (security(json!({ "seccompProfile": other_profile })), "varek/unsupervised.json"),
        (security(json!({ "runAsUser": 0 })), "runAsUser other than 0"),
        (security(json!({ "runAsNonRoot": false })), "runAsNonRoot"),
        (security(json!({ "capabilities": { "drop": ["NET_RAW"] } })), "drop ALL"),
        (security(json!({ "capabilities": { "add": ["NET_BIND_SERVICE"] } })), "add none"),
        (security(json!({ "allowPrivilegeEscalation": null })), "allowPrivilegeEscalation"),
        (security(json!({ "readOnlyRootFilesystem": null })), "readOnlyRootFilesystem"),
        (json!({ "command": ["sh"] }), "absolute path"),
        (
            json!({ "volumeMounts": [{ "name": "work", "mountPath": "/work", "mountPropagation": "HostToContainer" }] }),
            "mountPropagation",
        ),
        (json!({ "command": null }), "absolute path"),
    ];
    let mut cases = cases("unfit", of_pod, of_container);
    let ephemeral = Some(changed(container("other"), &json!({ "targetContainerName": "agent" })));
    let (name, pod) = ("target".into(), fit("target"));
    cases.push(Case { name, pod, ephemeral, container: "other", why: "targetContainerName" });
    cases
}

type Changes = Vec<(Value, &'static str)>;

/// Each change to a container is made to an ordinary one, an init one and an ephemeral one.
fn cases(prefix: &str, of_pod: Changes, of_container: Changes) -> Vec<Case> {
    let mut all: Vec<_> = of_pod.into_iter().map(|(change, why)| (change, None, "agent", why)).collect();
    for (change, why) in of_container {
        let other = changed(container("other"), &change);
        all.push((json!({ "spec": { "containers": [container("agent"), other] } }), None, "other", why));
        all.push((json!({ "spec": { "initContainers": [other] } }), None, "other", why));
        all.push((json!({}), Some(other), "other", why));
    }
    let case = |(number, (change, ephemeral, container, why))| {
        let name = format!("{prefix}-{number}");
        Case { pod: changed(fit(&name), &change), name, ephemeral, container, why }
    };
    all.into_iter().enumerate().map(case).collect()
}
