//! Node mode under a real containerd.

use std::fs;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use varek_node::Subject;
use varek_tests::{in_vm, is_root, must_succeed, skip, wait_until};

use crate::cluster::{Cluster, POLICY};
use crate::cri::{Containerd, Pod};
use crate::node::Node;
use crate::{Server, assert_holds, programs};

const ANNOTATED: &str = "varek.dev/policy";
const SCRIPT: &str = "echo a >/work/notes; echo b >/work/.env";

fn setting() -> Option<(PathBuf, Arc<Cluster>, Node)> {
    if !is_root() {
        skip("needs root");
        return None;
    }
    let (programs, cluster) = (programs("VAREK_TEST_NRI_CONTAINERD")?, Cluster::shared()?);
    let node = Node::new(&cluster, cluster.port);
    fs::create_dir(node.path("work")).unwrap();
    chown(node.path("work"), Some(1000), None).unwrap();
    Some((programs, cluster, node))
}

/// What the script has written since the last look.
fn written(node: &Node) -> Vec<&'static str> {
    ["notes", ".env"]
        .into_iter()
        .filter(|name| fs::remove_file(node.path("work").join(name)).is_ok())
        .collect()
}

#[test]
fn containerd_takes_the_plugins_adjustments_and_refusals() {
    let Some((programs, cluster, node)) = setting() else { return };
    node.start_without_daemon();
    let start = || {
        let runtime = Containerd::start(&programs, node.folder.path(), Path::new("runc"), true);
        wait_until("the plugin is attached", || node.is_ready());
        runtime
    };
    drop(start());
    wait_until("the plugin knows that containerd is gone", || !node.is_ready());
    let runtime = start();
    let (work, profile) = (node.path("work"), node.path("seccomp/varek/unsupervised.json"));
    cluster.namespace("containerd", serde_json::json!({}));

    let pod = runtime.pod(&cluster.confined("containerd", "good", POLICY), ANNOTATED);
    let config = pod.oci_config(&pod.create(SCRIPT, &work, Some(&profile)).unwrap());
    assert_eq!(config["hooks"]["createRuntime"][0]["path"], node.path("bin/varek").to_str().unwrap());

    let pod = runtime.pod(&cluster.confined("containerd", "typo", "alow path /\n"), ANNOTATED);
    assert_holds(&pod.create(SCRIPT, &work, Some(&profile)).unwrap_err(), "containerd/typo");

    // As if the plugin were down: nothing replaces the profile.
    let pod = runtime.pod(&cluster.confined("containerd", "alone", POLICY), "example.org/note");
    assert_ne!(pod.run(&pod.create(SCRIPT, &work, Some(&profile)).unwrap()), Ok(0));
    assert_eq!(written(&node), [""; 0]);
    assert_eq!(pod.run(&pod.create(SCRIPT, &work, None).unwrap()), Ok(0));
    assert_eq!(written(&node), ["notes", ".env"]);
}

#[test]
fn without_nri_the_wrapper_asks_the_node() {
    let Some((programs, cluster, node)) = setting() else { return };
    let server = node.start("--no-nri");
    let runtime = Containerd::start(&programs, node.folder.path(), &node.path("bin/varek-runc"), false);
    cluster.namespace("wrapper", serde_json::json!({}));
    let subject = cluster.confined("wrapper", "agent", POLICY);
    let (confined, free) = (
        runtime.pod(&subject, ANNOTATED),
        runtime.pod(&Subject { pod: "free".into(), ..subject }, "example.org/note"),
    );
    let run = |pod: &Pod| pod.run(&pod.create(SCRIPT, &node.path("work"), None)?);

    assert_holds(&run(&confined).unwrap_err(), "daemon is not running");
    assert_holds(&server.log(), "wrapper/agent/agent: under the policy wrapper/agent");
    drop(server);
    assert_holds(&run(&confined).unwrap_err(), "`varek node` does not answer");
    assert_eq!(written(&node), [""; 0]);
    assert_eq!(run(&free), Ok(0));
    assert_eq!(written(&node), ["notes", ".env"]);
}

/// From the API server to the kernel, through the wrapper, since this containerd takes no seccomp adjustment.
#[test]
fn a_pod_is_confined_with_nri_and_without() {
    if !in_vm() {
        return skip("needs BPF-LSM");
    }
    let _for_both = Cluster::shared();
    for (how, namespace) in [("--nri-socket=nri.sock", "with-nri"), ("--no-nri", "without-nri")] {
        let Some((programs, cluster, node)) = setting() else { return };
        let daemon = Server::start(node.varek().args(["daemon", "--no-metrics"]), &node.path("daemon.log"));
        wait_until("the daemon is ready", || daemon.log().contains("daemon ready"));
        let server = node.start(how);
        let wrapper = node.path("bin/varek-runc");
        let runtime = Containerd::start(&programs, node.folder.path(), &wrapper, how != "--no-nri");
        wait_until("the node is ready", || node.is_ready());
        cluster.namespace(namespace, serde_json::json!({}));
        let pod = runtime.pod(&cluster.confined(namespace, "agent", POLICY), ANNOTATED);
        let (work, profile) = (node.path("work"), node.path("seccomp/varek/unsupervised.json"));
        let run = || pod.run(&pod.create(SCRIPT, &work, Some(&profile))?);

        assert_eq!(run(), Ok(1));
        assert_eq!(written(&node), ["notes"]);
        wait_until("the stream passes its audit", || {
            node.varek().arg("audit").output().unwrap().status.success()
        });
        assert_holds(&must_succeed(node.varek().arg("refusals")), "/work/.env");

        drop(server);
        assert_holds(&run().unwrap_err(), "`varek node` does not answer");
        assert_eq!(written(&node), [""; 0]);
    }
}
