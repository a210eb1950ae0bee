//! A real containerd in namespaces of its own, and the kubelet's calls to it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use varek_node::Subject;
use varek_tests::{must_succeed, wait_until};

use crate::Server;
use crate::protobuf::{Message, message};

const IMAGE: &str = "localhost/busybox:test";
/// Stands in for a cluster's network: the pod gets an address in name only.
const NETWORK_PLUGIN: &str = r#"#!/bin/sh
[ "$CNI_COMMAND" != ADD ] || echo '{"cniVersion": "0.3.1", "interfaces": [{"name": "eth0", "sandbox": "pod"}],
    "ips": [{"version": "4", "interface": 0, "address": "192.0.2.2/24"}]}'
"#;

pub struct Containerd {
    folder: PathBuf,
    _server: Server,
}

pub struct Pod<'a> {
    runtime: &'a Containerd,
    id: String,
    config: Message,
}

impl Containerd {
    /// `runc` is the runtime that its shim launches, and `folder` gets all its files, `nri.sock` among them.
    pub fn start(programs: &Path, folder: &Path, runc: &Path, has_nri: bool) -> Self {
        let at = folder.display();
        fs::create_dir_all(folder.join("cni")).unwrap();
        write_program(&folder.join("cni/loopback"), NETWORK_PLUGIN);
        let network = json!({ "cniVersion": "0.3.1", "name": "pods", "type": "loopback" });
        fs::write(folder.join("cni/pods.conf"), network.to_string()).unwrap();
        let (no_nri, runc) = (!has_nri, runc.display());
        let config = format!(
            r#"version = 2
            root = "{at}/root"
            state = "/run/containerd"
            grpc.address = "{at}/containerd.sock"
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.nri.v1.nri"]
            disable = {no_nri}
            socket_path = "{at}/nri.sock"
            plugin_path = "{at}/none"
            plugin_registration_timeout = "60s"
            plugin_request_timeout = "60s"
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{IMAGE}"
            disable_apparmor = true
            restrict_oom_score_adj = true
            cni = {{ bin_dir = "{at}/cni", conf_dir = "{at}/cni" }}
            containerd.snapshotter = "native"
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            pod_annotations = ["varek.dev/*"]
            options.BinaryName = "{runc}"
            "#
        );
        fs::write(folder.join("containerd.toml"), config).unwrap();
        let script = "mount -t tmpfs none /run && busybox ip link set lo up && exec containerd --config containerd.toml";
        let path = format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", programs.display());
        let mut command = Command::new("unshare");
        command.args(["--mount", "--net", "sh", "-c", script]).current_dir(folder).env("PATH", path);
        command.env("VAREK_STATE_DIR", folder.join("state"));
        let runtime = Self {
            folder: folder.into(),
            _server: Server::start(&mut command, &folder.join("containerd.log")),
        };
        wait_until("containerd serves", || runtime.call("Version", message()).is_ok());
        let mut import = Command::new(programs.join("ctr"));
        import.arg("--address").arg(folder.join("containerd.sock"));
        import.args(["--namespace=k8s.io", "images", "import", "--no-unpack"]);
        must_succeed(import.arg(build_image(folder)).current_dir(folder));
        let status =
            || runtime.request("ImageService/ImageStatus", message().with(1, message().with(1, IMAGE)));
        wait_until("containerd knows the image", || status().is_ok_and(|status| status.has(1)));
        runtime
    }

    pub fn pod(&self, subject: &Subject, annotation: &str) -> Pod<'_> {
        let metadata = message().with(1, &subject.pod).with(2, &subject.uid).with(3, &subject.namespace);
        let config = (message().with(1, metadata).with(3, self.folder.to_str().unwrap()))
            .with(4, message().with(1, "192.0.2.53"))
            .with_pair(7, annotation, &subject.pod)
            .with(8, message().with(1, "/").with(2, message().with(1, own_processes())));
        let id = self.call("RunPodSandbox", message().with(1, &config)).unwrap().text(1);
        Pod { runtime: self, id, config }
    }

    fn call(&self, method: &str, request: Message) -> Result<Message, String> {
        self.request(&format!("RuntimeService/{method}"), request)
    }

    /// gRPC, through curl. The error is the response's head.
    fn request(&self, method: &str, request: Message) -> Result<Message, String> {
        let framed = [&[0][..], &(request.0.len() as u32).to_be_bytes(), &request.0].concat();
        fs::write(self.folder.join("request"), framed).unwrap();
        let mut curl = Command::new("curl");
        curl.args("--silent --noproxy * --http2-prior-knowledge --unix-socket containerd.sock".split(' '));
        curl.args(
            "--header content-type:application/grpc --data-binary @request --dump-header /dev/stderr"
                .split(' '),
        );
        let output = curl
            .arg(format!("http://localhost/runtime.v1.{method}"))
            .current_dir(&self.folder)
            .output()
            .unwrap();
        output
            .stdout
            .get(5..)
            .map(|body| Message(body.into()))
            .ok_or(String::from_utf8_lossy(&output.stderr).into())
    }
}

impl Pod<'_> {
    /// A fit container named `agent` that runs `script`, with `work` at `/work`. Returns its id.
    pub fn create(&self, script: &str, work: &Path, profile: Option<&Path>) -> Result<String, String> {
        let seccomp =
            profile.map_or(message(), |file| message().with_number(1, 2).with(2, file.to_str().unwrap()));
        let security = (message().with(1, message().with(2, "ALL")).with(3, own_processes()))
            .with(5, message().with_number(1, 1000))
            .with_number(7, 1)
            .with_number(11, 1)
            .with(15, seccomp);
        let config = (message().with(1, message().with(1, "agent")).with(2, message().with(1, IMAGE)))
            .with(3, "/bin/sh")
            .with(3, "-c")
            .with(3, script)
            .with(7, message().with(1, "/work").with(2, work.to_str().unwrap()))
            .with(15, message().with(2, security));
        let request = message().with(1, &self.id).with(2, config).with(3, &self.config);
        Ok(self.runtime.call("CreateContainer", request)?.text(1))
    }

    pub fn oci_config(&self, container: &str) -> Value {
        let status =
            self.runtime.call("ContainerStatus", message().with(1, container).with_number(2, 1)).unwrap();
        serde_json::from_str::<Value>(&status.get(2).text(2)).unwrap()["runtimeSpec"].take()
    }

    /// Returns its exit status, and removes it.
    pub fn run(&self, container: &str) -> Result<u64, String> {
        const EXITED: u64 = 2;
        let call = |method| self.runtime.call(method, message().with(1, container));
        let status = call("StartContainer").map(|_| {
            let status = || call("ContainerStatus").unwrap().get(1);
            wait_until("the container has ended", || status().number(3) == EXITED);
            status().number(7)
        });
        call("RemoveContainer").unwrap();
        status
    }
}

impl Drop for Pod<'_> {
    fn drop(&mut self) {
        for method in ["StopPodSandbox", "RemovePodSandbox"] {
            let _ = self.runtime.call(method, message().with(1, &self.id));
        }
    }
}

fn write_program(path: &Path, script: &str) {
    fs::write(path, script).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

/// The pod's network and IPC, and a PID namespace for each container.
fn own_processes() -> Message {
    message().with_number(2, 1)
}

/// An archive of an image that holds only the host's busybox, and any libraries that it needs.
fn build_image(folder: &Path) -> &'static str {
    let libraries =
        String::from_utf8(Command::new("ldd").arg("/bin/busybox").output().unwrap().stdout).unwrap();
    for file in libraries.split_whitespace().filter(|word| word.starts_with('/')).chain(["/bin/busybox"]) {
        let copy = folder.join(format!("layer{file}"));
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(file, copy).unwrap();
    }
    symlink("busybox", folder.join("layer/bin/sh")).unwrap();
    let tar =
        |arguments: &str| must_succeed(Command::new("tar").args(arguments.split(' ')).current_dir(folder));
    tar("-cf layer.tar -C layer .");
    fs::remove_dir_all(folder.join("layer")).unwrap();
    let digest = varek_policy::sha256_hex(&fs::read(folder.join("layer.tar")).unwrap());
    let config = json!({
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" }, "os": "linux",
        "config": { "Entrypoint": ["/bin/busybox", "sleep", "600"] },
        "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{digest}")] },
    });
    let manifest = json!([{ "Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"] }]);
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    fs::write(folder.join("manifest.json"), manifest.to_string()).unwrap();
    tar("-cf image.tar manifest.json config.json layer.tar");
    "image.tar"
}
