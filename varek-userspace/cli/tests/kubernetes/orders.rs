//! What `varek node` reads from the API server, seen as the runtime's wrapper sees it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use varek_node::Subject;
use varek_tests::{is_root, must_succeed, skip, wait_until};

use crate::cluster::{Cluster, EARLY, POLICY, WITH_TOKENS, path};
use crate::node::{Node, order};
use crate::{Server, assert_holds, pods};

#[test]
fn a_node_reads_the_policy_the_plan_and_the_token() {
    let Some(cluster) = Cluster::shared() else { return };
    let node = Node::new(&cluster, cluster.port);
    let _server = node.start("--no-nri");
    let spec = json!({ "policy": POLICY, "dryRun": true, "flowPolicy": "flow", "trustBundle": "bundle" });
    let annotations = json!({
        "varek.dev/plan": "plan", "varek.dev/on-behalf-of": "user",
        "varek.dev/plan-sha256": varek_policy::sha256_hex(b"steps").to_uppercase(),
    });
    let subject_in = |namespace| {
        pods::subject(&cluster.create(namespace, &pods::annotated("all", annotations.clone())), "agent")
    };
    let refusal = |subject: &Subject| node.order(subject).err().unwrap();
    let patch = |kind, name, change| {
        cluster.send("PATCH", &format!("{}/{name}", path(WITH_TOKENS, kind)), &change).unwrap()
    };
    let secret =
        json!({ "kind": "Secret", "metadata": { "name": "user" }, "stringData": { "jwt": "a.b.c" } });

    let subject = subject_in(WITH_TOKENS);
    assert_holds(&refusal(&subject), "VarekPolicy tokens/policy: there is none");
    cluster.resource(WITH_TOKENS, "VarekPolicy", "policy", spec.clone());
    assert_holds(&refusal(&subject), "VarekPlan tokens/plan: there is none");
    cluster.resource(WITH_TOKENS, "VarekPlan", "plan", json!({ "plan": "other steps" }));
    assert_holds(&refusal(&subject), "not the pod's varek.dev/plan-sha256");
    patch("VarekPlan", "plan", json!({ "spec": { "plan": "steps" } }));
    cluster.create(WITH_TOKENS, &secret);
    assert_holds(&refusal(&subject), "under the key `token`");
    patch("Secret", "user", json!({ "stringData": { "token": "a.b.c" } }));

    let order = node.order(&subject).unwrap();
    assert_eq!((order.policy_name.as_str(), order.dry_run), ("tokens/policy", true));
    assert_eq!(order.dns_server, "192.0.2.53:53".parse().ok());
    let texts = [order.policy, order.flow_policy, order.trust_bundle, order.plan, order.on_behalf_of];
    assert_eq!(texts.map(Option::unwrap), [POLICY, "flow", "bundle", "steps", "a.b.c"]);
    assert_eq!(
        json!(order.labels),
        json!({ "namespace": "tokens", "pod": "all", "pod_uid": subject.uid, "container": "agent" })
    );

    assert_holds(
        &refusal(&Subject { uid: "replaced".into(), ..subject.clone() }),
        "another pod of this name",
    );
    assert_holds(
        &refusal(&Subject { container: "none".into(), ..subject.clone() }),
        "no container of this name",
    );
    assert_holds(
        &refusal(&Subject { namespace: "a/../b".into(), ..subject }),
        "no object can have that name",
    );

    cluster.namespace("no-tokens", json!({}));
    cluster.resource("no-tokens", "VarekPolicy", "policy", spec);
    cluster.resource("no-tokens", "VarekPlan", "plan", json!({ "plan": "steps" }));
    assert_holds(&refusal(&subject_in("no-tokens")), "onBehalfOf.namespaces");
}

#[test]
fn a_node_judges_containers_as_the_admission_policy_does() {
    let Some(cluster) = Cluster::shared() else { return };
    let node = Node::new(&cluster, cluster.port);
    let _server = node.start("--no-nri");
    cluster.resource(EARLY, "VarekPolicy", "policy", json!({ "policy": POLICY }));
    for case in pods::admitted() {
        let pod = case.submit(&cluster, EARLY).unwrap();
        assert_eq!(node.order(&pods::subject(&pod, case.container)).unwrap().policy.unwrap(), POLICY);
    }
    for case in pods::unfit() {
        let pod = cluster.send("GET", &case.path(EARLY), &Value::Null).unwrap();
        assert_holds(&node.order(&pods::subject(&pod, case.container)).err().expect(case.why), case.why);
    }
}

#[test]
fn a_node_verifies_the_server_and_takes_a_renewed_token() {
    let Some(cluster) = Cluster::shared() else { return };
    let node = Node::new(&cluster, cluster.port);
    let _server = node.start("--no-nri");
    cluster.namespace("renewal", json!({}));
    let subject = cluster.confined("renewal", "agent", POLICY);
    let stranger = "req -x509 -newkey ed25519 -nodes -keyout /dev/null -subj /CN=stranger";
    let stranger = must_succeed(Command::new("openssl").args(stranger.split(' ')));
    for (file, wrong, why) in [("token", "expired", "answers 401"), ("ca.crt", &stranger, "certificate")] {
        let right = fs::read(node.path(file)).unwrap();
        fs::write(node.path(file), wrong).unwrap();
        assert_holds(&node.order(&subject).err().unwrap(), why);
        fs::write(node.path(file), right).unwrap();
        assert!(node.order(&subject).is_ok());
    }
}

#[test]
fn one_node_serves_a_host_and_leaves_its_files() {
    let Some(cluster) = Cluster::shared() else { return };
    let node = Node::new(&cluster, cluster.port);
    cluster.namespace("one", json!({}));
    let subject = cluster.confined("one", "agent", POLICY);
    let server = node.start("--no-nri");
    assert!(node.is_ready());
    assert_holds(
        &String::from_utf8_lossy(&node.command("--no-nri").output().unwrap().stderr),
        "another `varek node`",
    );
    assert_eq!(fs::metadata(node.runtime_dir().join("node")).unwrap().permissions().mode() & 0o777, 0o700);
    assert!(Command::new(node.path("bin/varek")).arg("--version").output().unwrap().status.success());

    drop(server);
    assert!(!node.is_ready());
    assert_holds(&node.order(&subject).err().unwrap(), "`varek node` does not answer");
    let _server = node.start("--no-nri");
    assert!(node.order(&subject).is_ok());
}

/// With the DaemonSet's arguments and capabilities, and its token where a kubelet would put it.
#[test]
fn a_node_works_as_the_daemon_set_starts_it() {
    let Some(cluster) = Cluster::shared() else { return };
    if !is_root() {
        return skip("needs root");
    }
    let container = cluster.daemon_set()["spec"]["template"]["spec"]["containers"][0].take();
    let words = |list: &Value| serde_json::from_value::<Vec<String>>(list.clone()).unwrap();
    let kept: String = words(&container["securityContext"]["capabilities"]["add"])
        .iter()
        .map(|it| format!(",+{it}"))
        .collect();
    let script = r#"mount -t tmpfs none /opt
        echo 'nameserver 192.0.2.10' >/opt/resolv.conf && mount --bind /opt/resolv.conf /etc/resolv.conf
        mount -t tmpfs none /var/lib && mount -t tmpfs none /run
        mkdir -p /run/secrets/kubernetes.io/serviceaccount && cd /run/secrets/kubernetes.io/serviceaccount
        printf %s "$TOKEN" >token && printf %s "$AUTHORITY" >ca.crt && exec "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", script, "sh", "setpriv", "--no-new-privs"]);
    command.arg(format!("--bounding-set=-all{}", kept.to_lowercase()));
    // The checkout may lie beneath a folder that is covered.
    command.arg("/proc/self/fd/0").stdin(fs::File::open(varek_tests::varek_binary()).unwrap());
    command.args(words(&container["args"])).env_remove("VAREK_STATE_DIR");
    command
        .env("TOKEN", cluster.node_token())
        .env("AUTHORITY", fs::read_to_string(cluster.authority()).unwrap());
    command
        .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        .env("KUBERNETES_SERVICE_PORT", cluster.port.to_string());
    let folder = tempfile::tempdir().unwrap();
    let server = Server::start(&mut command, &folder.path().join("node.log"));
    wait_until("the node has started", || server.log().contains("node started"));

    cluster.namespace("in-cluster", json!({}));
    let root = Path::new("/proc").join(server.child.id().to_string()).join("root");
    let order = order(&root.join("run/varek"), &cluster.confined("in-cluster", "agent", POLICY)).unwrap();
    assert_eq!(order.policy.unwrap(), POLICY);
    assert_eq!(order.dns_server, "192.0.2.10:53".parse().ok());
    for file in ["opt/varek/bin/varek", "var/lib/kubelet/seccomp/varek/unsupervised.json"] {
        assert!(root.join(file).is_file(), "{file}");
    }
}
