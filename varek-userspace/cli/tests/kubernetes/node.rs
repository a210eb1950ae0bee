//! Node mode in a folder of its own, with the chart's service account.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use varek_node::{Options, Subject, desk};
use varek_policy::Places;
use varek_tests::wait_until;
use varek_warden::container::{Order, stage};

use crate::Server;
use crate::cluster::Cluster;

pub struct Node {
    pub folder: TempDir,
    api_server: String,
}

impl Node {
    /// It reaches for the API server at `port`.
    pub fn new(cluster: &Cluster, port: u16) -> Self {
        let node = Self { folder: tempfile::tempdir().unwrap(), api_server: format!("127.0.0.1:{port}") };
        fs::write(node.path("token"), cluster.node_token()).unwrap();
        fs::copy(cluster.authority(), node.path("ca.crt")).unwrap();
        node
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn varek(&self) -> Command {
        let mut command = Command::new(varek_tests::varek_binary());
        command.current_dir(&self.folder).env("VAREK_STATE_DIR", self.path("state"));
        command
    }

    pub fn command(&self, how: &str) -> Command {
        let mut command = self.varek();
        command.args([
            "node",
            "--api-server",
            &self.api_server,
            "--service-account=.",
            "--seccomp-dir=seccomp",
            "--install=bin/varek",
        ]);
        command.args(["--runtime-class=crun", "--cluster-dns=192.0.2.53", how]);
        command
    }

    /// The real program.
    pub fn start(&self, how: &str) -> Server {
        let server = Server::start(&mut self.command(how), &self.path("node.log"));
        wait_until("the node has started", || server.log().contains("node started"));
        server
    }

    /// The same in this process, for hosts without BPF-LSM: it does not ask for the daemon. It serves to the end.
    pub fn start_without_daemon(&self) {
        let state = self.path("state");
        let options = Options {
            places: Places { runtime_dir: self.runtime_dir(), ..Places::beneath(&state, &state) },
            api_server: Some(self.api_server.clone()),
            service_account: self.folder.path().into(),
            cluster_dns: None,
            runtime_classes: Vec::new(),
            nri_socket: Some(self.path("nri.sock")),
            seccomp_dir: self.path("seccomp"),
            program: self.path("bin/varek"),
            prepare: stage,
            say: |line| eprintln!("node: {line}"),
        };
        std::thread::spawn(|| varek_node::serve(options).unwrap());
    }

    pub fn runtime_dir(&self) -> PathBuf {
        self.path("state/run")
    }

    pub fn is_ready(&self) -> bool {
        self.varek().args(["node", "--ready"]).output().unwrap().status.success()
    }

    pub fn order(&self, subject: &Subject) -> Result<Order, String> {
        order(&self.runtime_dir(), subject)
    }
}

pub fn order(runtime_dir: &Path, subject: &Subject) -> Result<Order, String> {
    desk::order(runtime_dir, subject.clone()).map_err(|error| error.to_string())
}
