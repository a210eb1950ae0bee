//! What the chart puts into the cluster.

use serde_json::{Value, json};
use varek_tests::must_succeed;

use crate::cluster::{Cluster, EARLY, POLICY, WITH_TOKENS, path};
use crate::{assert_holds, pods};

#[test]
fn the_chart_passes_lint_and_renders_what_is_asked_for() {
    let Some(cluster) = Cluster::shared() else { return };
    let helm = |arguments: &str| {
        let mut helm = cluster.tool("helm");
        helm.args(arguments.split(' ')).args(["./varek", "--set=image.repository=varek"]);
        helm
    };
    must_succeed(&mut helm("lint --strict"));
    assert!(!helm("lint --set=nri.enabeld=false").output().unwrap().status.success());
    assert!(!must_succeed(&mut helm("template")).contains("PodMonitor"));
    assert_holds(
        &must_succeed(&mut helm("template --api-versions=monitoring.coreos.com/v1/PodMonitor")),
        "kind: PodMonitor",
    );
    let bare = must_succeed(&mut helm("template --set=nri.enabled=false,daemon.enabled=false"));
    assert!(
        bare.contains("--no-nri") && !bare.contains("privileged: true") && !bare.contains("/var/run/nri")
    );
    let monitored = "template --api-versions=monitoring.coreos.com/v1/PodMonitor --set=daemon.enabled=false";
    assert!(!must_succeed(&mut helm(monitored)).contains("PodMonitor"));
    assert!(!helm("template --set=daemon.metricsAddress=::").output().unwrap().status.success());
    must_succeed(&mut helm("template --set=daemon.metricsAddress=[::]"));
    let version = format!(":{}", env!("CARGO_PKG_VERSION"));
    for (image, added) in [("r.test:5000/v", &*version), ("r.test/v:1", ""), ("v@sha256:ab", "")] {
        let rendered = must_succeed(helm("template").arg(format!("--set=image.repository={image}")));
        assert_holds(&rendered, &format!("image: \"{image}{added}\""));
    }
    // The DaemonSet's own pod must get past the admission policies.
    let template = cluster.daemon_set()["spec"]["template"].take();
    cluster
        .create("varek", &pods::changed(template, &json!({ "kind": "Pod", "metadata": { "name": "node" } })));
}

#[test]
fn the_example_passes_pod_security_restricted() {
    let Some(cluster) = Cluster::shared() else { return };
    must_succeed(cluster.tool("kubectl").args(["apply", "--filename=examples/agent.yaml"]));
    let policy =
        cluster.send("GET", &format!("{}/reader", path("agents", "VarekPolicy")), &Value::Null).unwrap();
    assert_eq!(policy["spec"]["policy"], POLICY, "the tests that run a pod must use the example's policy");
    let host_path = json!({ "spec": { "volumes": [{ "name": "host", "hostPath": { "path": "/" } }] } });
    let refusal = cluster.try_create("agents", &pods::changed(pods::fit("twin"), &host_path)).unwrap_err();
    assert_holds(&refusal, "violates PodSecurity \"restricted");
}

#[test]
fn fit_pods_are_admitted_and_their_twins_refused() {
    let Some(cluster) = Cluster::shared() else { return };
    cluster.namespace("twins", json!({}));
    for case in pods::admitted() {
        case.submit(&cluster, "twins").unwrap();
    }
    for case in pods::unfit() {
        let refusal = case.submit(&cluster, "twins").expect_err(case.why);
        assert_holds(&refusal, "varek-fit");
        assert_holds(&refusal, case.why);
    }
}

#[test]
fn a_labelled_namespace_takes_only_confined_pods() {
    let Some(cluster) = Cluster::shared() else { return };
    cluster.namespace("free", json!({}));
    cluster.create("free", &pods::plain("plain"));
    for (name, value) in [("waived", "false"), ("mistyped", "True")] {
        cluster.namespace(name, json!({ "varek.dev/policy-required": value }));
        assert_eq!(cluster.try_create(name, &pods::plain("plain")).is_ok(), value == "false");
    }
    cluster.create(EARLY, &pods::fit("confined"));
    assert_holds(&cluster.try_create(EARLY, &pods::plain("new")).unwrap_err(), "requires VAREK");

    let patch = |namespace, part, change| {
        cluster.send("PATCH", &format!("{}/plain{part}", path(namespace, "Pod")), change)
    };
    let debugger = json!({ "spec": { "ephemeralContainers": [pods::container("other")] } });
    patch("free", "/ephemeralcontainers", &debugger).unwrap();
    assert_holds(&patch(EARLY, "/ephemeralcontainers", &debugger).unwrap_err(), "requires VAREK");
    patch(EARLY, "", &json!({ "metadata": { "labels": { "still": "editable" } } })).unwrap();
}

#[test]
fn annotations_cannot_be_changed() {
    let Some(cluster) = Cluster::shared() else { return };
    cluster.namespace("fixed", json!({}));
    cluster.create("fixed", &pods::fit("confined"));
    cluster.create("fixed", &pods::plain("plain"));
    let changes = [("confined", json!("other")), ("confined", Value::Null), ("plain", json!("policy"))];
    for (pod, value) in changes {
        let at = format!("{}/{pod}", path("fixed", "Pod"));
        let ways = [
            ("PATCH", at.clone()),
            ("PATCH", format!("{at}/status")),
            ("POST", format!("{at}/binding")),
            ("POST", path("fixed", "Binding")),
        ];
        for (method, at) in ways {
            let set = |key: &str| {
                let change = json!({ "metadata": { "name": pod, "annotations": { key: value } }, "target": { "name": "node" } });
                cluster.send(method, &format!("{at}?dryRun=All"), &change)
            };
            set("example.org/note").unwrap();
            if !value.is_null() {
                let is_free = pod == "plain" && method == "PATCH";
                assert_eq!(set("io.kubernetes.cri.untrusted-workload").is_ok(), is_free, "{at}");
            }
            assert_holds(&set("varek.dev/policy").expect_err(&at), "cannot be added, changed or removed");
        }
    }
}

#[test]
fn a_node_can_only_read_by_name() {
    let Some(cluster) = Cluster::shared() else { return };
    let token = cluster.node_token();
    let may = |method, path: String| {
        let answer = cluster.send_as(&token, method, &path, &Value::Null);
        !answer.is_err_and(|message| message.contains("forbidden"))
    };
    for kind in ["Pod", "VarekPolicy", "VarekPlan", "Secret"] {
        let all = path(WITH_TOKENS, kind);
        assert!(may("GET", format!("{all}/none")), "{kind}");
        assert!(
            !may("DELETE", format!("{all}/none")) && !may("POST", all.clone()) && !may("GET", all),
            "{kind}"
        );
    }
    assert!(!may("GET", format!("{}/none", path(EARLY, "Secret"))));
}
