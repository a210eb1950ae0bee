//! `varek node`.

use std::net::IpAddr;
use std::path::{PathBuf, absolute};
use std::process::ExitCode;

use varek_node::{Options, desk};
use varek_policy::Places;

#[derive(clap::Args)]
pub struct Arguments {
    /// The Kubernetes API server [default: that of the pod that this runs in]
    #[arg(long, value_name = "HOST:PORT")]
    api_server: Option<String>,
    /// Holds the files `token` and `ca.crt`
    #[arg(long, value_name = "FOLDER", default_value = "/var/run/secrets/kubernetes.io/serviceaccount")]
    service_account: PathBuf,
    /// Look pods' host names up at this server [default: that of the pod that this runs in]
    #[arg(long, value_name = "ADDR")]
    cluster_dns: Option<IpAddr>,
    /// Where the runtime takes NRI plugins
    #[arg(long, value_name = "FILE", default_value = "/var/run/nri/nri.sock")]
    nri_socket: PathBuf,
    /// The runtime has no NRI: serve only `varek container wrap`
    #[arg(long, conflicts_with = "nri_socket")]
    no_nri: bool,
    /// The kubelet's folder of seccomp profiles, which gets varek/unsupervised.json
    #[arg(long, value_name = "FOLDER", default_value = "/var/lib/kubelet/seccomp")]
    seccomp_dir: PathBuf,
    /// Copy this program here, for the runtime to launch; the host must know it by the same path
    #[arg(long, value_name = "FILE", default_value = "/opt/varek/bin/varek")]
    install: PathBuf,
    /// Let confined pods name this runtime class, which must be runc or crun
    #[arg(long, value_name = "NAME")]
    runtime_class: Vec<String>,
    /// Only ask whether this host's node is ready: exit 0 if so, and 1 if not
    #[arg(long, exclusive = true)]
    ready: bool,
}

impl Arguments {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let places = Places::discover()?;
        if self.ready {
            return Ok(crate::status_of(desk::readiness(&places.runtime_dir).map_err(crate::say).is_ok()));
        }
        match varek_node::serve(Options {
            places,
            api_server: self.api_server,
            service_account: self.service_account,
            cluster_dns: self.cluster_dns,
            runtime_classes: self.runtime_class,
            nri_socket: (!self.no_nri).then_some(self.nri_socket),
            seccomp_dir: self.seccomp_dir,
            program: absolute(self.install)?,
            prepare: varek_warden::container::prepare,
            say: crate::say,
        })? {}
    }
}
