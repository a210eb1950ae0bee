//! The plugin, against the stand-in.

use std::net::TcpListener;
use std::time::Duration;

use serde_json::{Value, json};
use varek_policy::Places;
use varek_tests::{is_root, skip, wait_until};
use varek_warden::container::profile;

use crate::assert_holds;
use crate::cluster::{Cluster, POLICY};
use crate::node::Node;
use crate::protobuf::{Message, message};
use crate::stand_in::Runtime;

const ANNOTATED: &str = "varek.dev/policy";

#[test]
fn an_annotated_container_gets_the_hook_and_the_profile() {
    let Some(cluster) = Cluster::shared() else { return };
    if !is_root() {
        return skip("needs root");
    }
    let node = Node::new(&cluster, cluster.port);
    node.start_without_daemon();
    let mut runtime = Runtime::start(&node.path("nri.sock"));
    cluster.namespace("nri", json!({}));
    let subject = cluster.confined("nri", "good", POLICY);
    assert!(runtime.create(&subject, "example.org/note").unwrap().is_none());

    let adjustment = runtime.create(&subject, ANNOTATED).unwrap().unwrap();
    let hook = adjustment.get(5).get(2);
    assert_eq!(hook.text(1), node.path("bin/varek").to_str().unwrap());
    assert!(hook.get(4).number(1) > 0, "the hook has a timeout");
    let wanted = profile(&Places { runtime_dir: node.runtime_dir(), ..Places::default() });
    assert_eq!(without_empty_lists(as_oci(&adjustment.get(6).get(6))), without_empty_lists(json!(wanted)));

    let refused = [
        ("typo", "allow path /work/\nalow exec /bin/sh\n", "policy:2"),
        ("include", "include /etc/passwd\n", "No such file"),
        (
            "credential",
            "proxy inspect\ncredential key from file:/etc/passwd\n",
            "does not carry `credential`",
        ),
    ];
    for (name, policy, why) in refused {
        let refusal = runtime.create(&cluster.confined("nri", name, policy), ANNOTATED).err().expect(name);
        assert_holds(&refusal, why);
        assert!(!refusal.contains("root:"), "{refusal}");
    }
}

#[test]
fn without_the_daemon_a_container_is_refused_and_a_new_runtime_is_found() {
    let Some(cluster) = Cluster::shared() else { return };
    let node = Node::new(&cluster, cluster.port);
    let _server = node.start("--nri-socket=nri.sock");
    cluster.namespace("restarts", json!({}));
    let subject = cluster.confined("restarts", "agent", POLICY);
    for _ in 0..3 {
        wait_until("the node knows that no runtime is there", || !node.is_ready());
        let mut runtime = Runtime::start(&node.path("nri.sock"));
        assert!(node.is_ready());
        assert_holds(&runtime.create(&subject, ANNOTATED).err().unwrap(), "daemon");
        assert_holds(&runtime.call("Unheard", message()).err().unwrap(), "Unheard");
        assert_holds(&runtime.call("CreateContainer", Message(vec![0xff; 9])).err().unwrap(), "cannot read");
        assert!(runtime.create(&subject, "example.org/note").unwrap().is_none());
    }
}

#[test]
fn a_silent_api_server_stops_only_annotated_containers() {
    let Some(cluster) = Cluster::shared() else { return };
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let node = Node::new(&cluster, silent.local_addr().unwrap().port());
    let _server = node.start("--nri-socket=nri.sock");
    let mut runtime = Runtime::start(&node.path("nri.sock"));
    runtime.timeout = Duration::from_millis(400);
    let [namespace, pod, uid, container] = ["a"; 4].map(String::from);
    let subject = varek_node::Subject { namespace, pod, uid, container };
    assert_holds(&runtime.create(&subject, ANNOTATED).err().unwrap(), "in time");
    assert!(runtime.create(&subject, "example.org/note").unwrap().is_none());
    drop(silent);
    runtime.timeout = varek_tests::patience();
    let subject = varek_node::Subject { namespace: "b".into(), ..subject };
    assert_holds(&runtime.create(&subject, ANNOTATED).err().unwrap(), "cannot be reached");
}

/// What NRI's library makes of a `LinuxSeccomp`.
fn as_oci(seccomp: &Message) -> Value {
    let argument = |it: &Message| json!({ "index": it.number(1), "value": it.number(2), "valueTwo": it.number(3), "op": it.text(4) });
    let rule = |it: &Message| {
        assert!(!it.has(3), "an error number would crash the runtime");
        json!({ "names": it.texts(1), "action": it.text(2), "args": it.all(4).iter().map(argument).collect::<Value>() })
    };
    let rules: Value = seccomp.all(7).iter().map(rule).collect();
    json!({ "defaultAction": seccomp.text(1), "listenerPath": seccomp.text(5), "syscalls": rules })
}

fn without_empty_lists(mut profile: Value) -> Value {
    for rule in profile["syscalls"].as_array_mut().unwrap() {
        rule.as_object_mut().unwrap().retain(|_, value| *value != json!([]));
    }
    profile
}
