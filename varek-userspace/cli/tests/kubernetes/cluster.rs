//! etcd and kube-apiserver, with the chart installed by helm. Tests that run at the same time share one.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use serde_json::{Value, json};
use tempfile::TempDir;
use varek_node::Subject;
use varek_tests::{in_vm, must_succeed, wait_until};

use crate::{Server, pods, programs};

pub const HELM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/helm");
/// The example's.
pub const POLICY: &str = "\
deny path /work/.env
allow path /work/
allow path /bin/ readonly
allow path /lib/ readonly
allow path /lib64/ readonly
allow exec /bin/sh
";
/// Its pods were there before the chart, so they need not be fit. It requires VAREK.
pub const EARLY: &str = "early";
/// The one namespace in which nodes may read Secrets.
pub const WITH_TOKENS: &str = "tokens";
const ADMIN: &str = "admin";

pub struct Cluster {
    _api_server: Server,
    _etcd: Server,
    pub port: u16,
    programs: PathBuf,
    folder: TempDir,
}

impl Cluster {
    pub fn shared() -> Option<Arc<Self>> {
        static SHARED: Mutex<Weak<Cluster>> = Mutex::new(Weak::new());
        let programs = programs("VAREK_TEST_KUBERNETES")?;
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        let cluster = shared.upgrade().unwrap_or_else(|| Arc::new(Self::start(programs).with_chart()));
        *shared = Arc::downgrade(&cluster);
        Some(cluster)
    }

    fn start(programs: PathBuf) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let free = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [clients, peers, port] = free.map(|listener| listener.local_addr().unwrap().port());
        let start = |name: &str, arguments: String| {
            let mut command = Command::new(programs.join(name));
            command.current_dir(&folder).args(arguments.split_whitespace());
            Server::start(&mut command, &folder.path().join(format!("{name}.log")))
        };
        let store = format!("http://127.0.0.1:{clients}");
        let etcd = start(
            "etcd",
            format!(
                "--listen-client-urls {store} --advertise-client-urls {store}
                 --listen-peer-urls http://127.0.0.1:{peers}"
            ),
        );
        must_succeed(Command::new("openssl").current_dir(&folder).args([
            "genrsa",
            "-out",
            "accounts.key",
            "2048",
        ]));
        fs::write(folder.path().join("tokens.csv"), format!("{ADMIN},admin,1,system:masters\n")).unwrap();
        // No controller runs here to give each namespace its default account.
        let api_server = start(
            "kube-apiserver",
            format!(
                "--etcd-servers {store} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {port}
                 --endpoint-reconciler-type none --cert-dir . --token-auth-file tokens.csv --authorization-mode RBAC
                 --service-account-key-file accounts.key --service-account-signing-key-file accounts.key
                 --service-account-issuer https://kubernetes.default.svc --service-cluster-ip-range 10.0.0.0/24
                 --allow-privileged --disable-admission-plugins ServiceAccount"
            ),
        );
        let cluster = Self { _api_server: api_server, _etcd: etcd, port, programs, folder };
        wait_until("the API server is ready", || {
            std::thread::sleep(std::time::Duration::from_millis(200));
            cluster.send("GET", "/readyz", &Value::Null).is_ok()
        });
        cluster.write_kubeconfig();
        cluster
    }

    fn with_chart(self) -> Self {
        self.namespace(WITH_TOKENS, json!({}));
        self.namespace(EARLY, json!({ "varek.dev/policy-required": "true" }));
        for class in ["crun", "kata"] {
            let class = json!({ "metadata": { "name": class }, "handler": class });
            self.send("POST", "/apis/node.k8s.io/v1/runtimeclasses", &class).unwrap();
        }
        self.create(EARLY, &pods::plain("plain"));
        // An emulated machine is too slow for them, and runs only what needs its kernel.
        for case in pods::unfit().into_iter().filter(|_| !in_vm()) {
            case.submit(&self, EARLY).unwrap();
        }
        let values =
            format!("image.repository=varek,runtimeClasses={{crun}},onBehalfOf.namespaces={{{WITH_TOKENS}}}");
        let release =
            ["install", "varek", "./varek", "--namespace=varek", "--create-namespace", "--set", &values];
        must_succeed(self.tool("helm").args(release));
        wait_until("the admission policies are in force", || {
            let attempt = |pod| self.send("POST", &format!("{}?dryRun=All", path(EARLY, "Pod")), &pod);
            let annotation = json!({ "metadata": { "annotations": { "varek.dev/policy": "late" } } });
            let plain = format!("{}/plain?dryRun=All", path(EARLY, "Pod"));
            attempt(pods::plain("probe")).is_err()
                && attempt(pods::changed(pods::fit("probe"), &json!({ "spec": { "hostPID": true } })))
                    .is_err()
                && self.send("PATCH", &plain, &annotation).is_err()
        });
        self
    }

    /// `kubectl` or `helm`, as the administrator, in the chart's parent folder.
    pub fn tool(&self, name: &str) -> Command {
        let mut command = Command::new(self.programs.join(name));
        command.env_clear().current_dir(HELM).env("HOME", self.folder.path());
        command.env("KUBECONFIG", self.folder.path().join("admin.json"));
        command
    }

    pub fn authority(&self) -> PathBuf {
        self.folder.path().join("apiserver.crt")
    }

    fn write_kubeconfig(&self) {
        let port = self.port;
        let server = json!({ "server": format!("https://127.0.0.1:{port}"), "certificate-authority": self.authority() });
        let config = json!({
            "clusters": [{ "name": "it", "cluster": server }],
            "users": [{ "name": "it", "user": { "token": ADMIN } }],
            "contexts": [{ "name": "it", "context": { "cluster": "it", "user": "it" } }],
            "current-context": "it",
        });
        fs::write(self.folder.path().join("admin.json"), config.to_string()).unwrap();
    }

    pub fn daemon_set(&self) -> Value {
        self.send("GET", "/apis/apps/v1/namespaces/varek/daemonsets/varek-node", &Value::Null).unwrap()
    }

    /// Of the account that the DaemonSet names.
    pub fn node_token(&self) -> String {
        let account = self.daemon_set()["spec"]["template"]["spec"]["serviceAccountName"].take();
        let path = format!("/api/v1/namespaces/varek/serviceaccounts/{}/token", account.as_str().unwrap());
        self.send("POST", &path, &json!({ "spec": {} })).unwrap()["status"]["token"].as_str().unwrap().into()
    }

    /// As the administrator. The error is the server's message.
    pub fn send(&self, method: &str, path: &str, body: &Value) -> Result<Value, String> {
        self.send_as(ADMIN, method, path, body)
    }

    pub fn send_as(&self, token: &str, method: &str, path: &str, body: &Value) -> Result<Value, String> {
        let format = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--fail-with-body",
            "--noproxy",
            "*",
            "--request",
            method,
            "--oauth2-bearer",
            token,
        ]);
        curl.arg("--cacert").arg(self.authority()).arg(format!("https://127.0.0.1:{}{path}", self.port));
        if !body.is_null() {
            curl.args([
                "--header",
                &format!("Content-Type: application/{format}"),
                "--data-raw",
                &body.to_string(),
            ]);
        }
        let output = curl.output().unwrap();
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        if output.status.success() {
            Ok(answer)
        } else {
            Err(answer["message"].as_str().unwrap_or_default().into())
        }
    }

    pub fn namespace(&self, name: &str, labels: Value) {
        self.send("POST", "/api/v1/namespaces", &json!({ "metadata": { "name": name, "labels": labels } }))
            .unwrap();
    }

    pub fn try_create(&self, namespace: &str, object: &Value) -> Result<Value, String> {
        self.send("POST", &path(namespace, object["kind"].as_str().unwrap()), object)
    }

    #[track_caller]
    pub fn create(&self, namespace: &str, object: &Value) -> Value {
        self.try_create(namespace, object).unwrap()
    }

    /// A `VarekPolicy` or a `VarekPlan`.
    pub fn resource(&self, namespace: &str, kind: &str, name: &str, spec: Value) {
        let object = json!({ "apiVersion": "varek.dev/v1alpha1", "kind": kind, "metadata": { "name": name }, "spec": spec });
        self.create(namespace, &object);
    }

    /// A fit pod under a policy of the same name.
    pub fn confined(&self, namespace: &str, name: &str, policy: &str) -> Subject {
        self.resource(namespace, "VarekPolicy", name, json!({ "policy": policy }));
        let pod = pods::annotated(name, json!({ "varek.dev/policy": name }));
        pods::subject(&self.create(namespace, &pod), "agent")
    }
}

/// Of the collection.
pub fn path(namespace: &str, kind: &str) -> String {
    let (group, plural) = match kind {
        "VarekPolicy" => ("apis/varek.dev/v1alpha1", "varekpolicies".into()),
        "VarekPlan" => ("apis/varek.dev/v1alpha1", "varekplans".into()),
        _ => ("api/v1", format!("{}s", kind.to_lowercase())),
    };
    format!("/{group}/namespaces/{namespace}/{plural}")
}
