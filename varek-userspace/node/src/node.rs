//! One node's service, from its start on.

use std::convert::Infallible;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use varek_policy::Places;
use varek_warden::container::{Additions, Order};

use crate::cluster::Cluster;
use crate::desk::Desk;
use crate::install::{install_profile, install_program};
use crate::workers::Workers;
use crate::{Error, nri};

pub struct Options {
    pub places: Places,
    /// `HOST:PORT`; `None` in a pod, which is told.
    pub api_server: Option<String>,
    /// Holds `token` and `ca.crt`.
    pub service_account: PathBuf,
    /// Where wardens look names up. In a pod, the default is that pod's own server.
    pub cluster_dns: Option<IpAddr>,
    /// Pods may name these, or none.
    pub runtime_classes: Vec<String>,
    /// `None` where the runtime has no NRI.
    pub nri_socket: Option<PathBuf>,
    /// The kubelet's.
    pub seccomp_dir: PathBuf,
    /// Where the runtime is to find this program.
    pub program: PathBuf,
    /// Takes an order and the container's variables, as [`varek_warden::container::prepare`] does.
    pub prepare: fn(&Places, &Path, &Order, &[String]) -> Result<Additions, varek_warden::Error>,
    /// Takes a line for the node's log.
    pub say: fn(String),
}

pub(crate) struct Node {
    pub options: Options,
    pub cluster: Cluster,
    /// Whether the runtime has the plugin in its list.
    pub is_attached: AtomicBool,
    pub workers: Workers,
}

/// Returns only if it cannot start.
pub fn serve(options: Options) -> Result<Infallible, Error> {
    let cluster = Cluster::new(&options)?;
    let desk = Desk::open(&options.places.runtime_dir)?;
    install_profile(&options.seccomp_dir)?;
    install_program(&options.program)?;
    let node =
        Arc::new(Node { options, cluster, is_attached: AtomicBool::new(false), workers: Workers::default() });
    (node.options.say)("node started".into());
    std::thread::scope(|scope| {
        if let Some(socket) = &node.options.nri_socket {
            scope.spawn(|| nri::serve(&node, socket));
        }
        desk.serve(&node)
    })
}
