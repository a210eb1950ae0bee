//! From a container's name to its order.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Instant;

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};
use varek_policy::printable;
use varek_warden::container::Order;

use crate::annotations::Wishes;
use crate::api::{Api, PLAN, POD, POLICY, SECRET};
use crate::pod::Pod;
use crate::transport::Transport;
use crate::{Error, Options, fitness};

const DNS_PORT: u16 = 53;
/// The keys under which containerd, and then CRI-O, give a [`Subject`]'s fields in a container's configuration.
const RUNTIME_KEYS: [[&str; 4]; 2] = [
    [
        "io.kubernetes.cri.sandbox-namespace",
        "io.kubernetes.cri.sandbox-name",
        "io.kubernetes.cri.sandbox-uid",
        "io.kubernetes.cri.container-name",
    ],
    [
        "io.kubernetes.pod.namespace",
        "io.kubernetes.pod.name",
        "io.kubernetes.pod.uid",
        "io.kubernetes.container.name",
    ],
];

/// One container of one pod, as its runtime names it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subject {
    pub namespace: String,
    pub pod: String,
    pub uid: String,
    pub container: String,
}

impl Subject {
    /// From the annotations of a container's OCI configuration. A missing field is left empty, and matches nothing.
    ///
    /// `None` outside Kubernetes, and if the keys disagree: a pod can give itself those of the other runtime.
    pub fn of(annotations: &BTreeMap<String, String>) -> Option<Self> {
        let present = RUNTIME_KEYS.iter().filter(|keys| annotations.contains_key(keys[0]));
        let mut claims =
            present.map(|keys| keys.map(|key| annotations.get(key).cloned().unwrap_or_default()));
        let first = claims.next()?;
        let is_agreed = claims.all(|other| other == first);
        let [namespace, pod, uid, container] = first;
        is_agreed.then_some(Self { namespace, pod, uid, container })
    }

    /// The node's log line, from the policy's name or the refusal.
    pub(crate) fn outcome(&self, outcome: Result<&String, &String>) -> String {
        let Self { namespace, pod, container, .. } = self;
        let outcome = match outcome {
            Ok(policy) => format!("under the policy {policy}"),
            // The later lines only quote the policy.
            Err(why) => format!("refused: {}", why.lines().next().unwrap_or_default()),
        };
        printable(format!("{namespace}/{pod}/{container}: {outcome}").as_bytes())
    }
}

#[derive(Deserialize)]
struct Object<S> {
    spec: S,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PolicySpec {
    policy: String,
    #[serde(default)]
    dry_run: bool,
    flow_policy: Option<String>,
    trust_bundle: Option<String>,
}

#[derive(Deserialize)]
struct PlanSpec {
    plan: String,
}

#[derive(Deserialize)]
struct Secret {
    #[serde(default)]
    data: BTreeMap<String, ByteString>,
}

pub struct Cluster {
    api: Api,
    runtime_classes: Vec<String>,
    dns_server: Option<SocketAddr>,
}

impl Cluster {
    pub fn new(options: &Options) -> Result<Self, Error> {
        let api = Api::new(Transport::new(options.api_server.as_deref(), &options.service_account)?)?;
        let dns = match options.cluster_dns {
            None if options.api_server.is_none() => Some(own_name_server()?),
            given => given,
        };
        let dns_server = dns.map(|address| (address, DNS_PORT).into());
        Ok(Self { api, runtime_classes: options.runtime_classes.clone(), dns_server })
    }

    /// Nothing is cached: a container starts under what the API server holds at that moment, or not at all.
    pub fn order(&self, subject: &Subject, deadline: Instant) -> Result<Order, Error> {
        let wishes = self.wishes(subject, deadline)?;
        let Subject { namespace, pod, uid, container } = subject;
        let Object::<PolicySpec> { spec } = self.api.get(POLICY, namespace, &wishes.policy, deadline)?;
        let plan =
            wishes.plan.map(|name| self.plan(namespace, &name, wishes.plan_sha256, deadline)).transpose()?;
        let token = wishes.on_behalf_of.map(|name| self.token(namespace, &name, deadline)).transpose()?;
        let labels = [("namespace", namespace), ("pod", pod), ("pod_uid", uid), ("container", container)];
        let unless_empty = |text: Option<String>| text.filter(|text| !text.is_empty());
        Ok(Order {
            policy_name: format!("{namespace}/{}", wishes.policy),
            policy: Some(spec.policy),
            dry_run: spec.dry_run,
            plan,
            flow_policy: unless_empty(spec.flow_policy),
            trust_bundle: unless_empty(spec.trust_bundle),
            on_behalf_of: token,
            dns_server: self.dns_server,
            labels: labels.into_iter().map(|(key, value)| (key.into(), value.clone())).collect(),
        })
    }

    /// What the pod asks for, if the container is fit.
    fn wishes(&self, subject: &Subject, deadline: Instant) -> Result<Wishes, Error> {
        let Pod { metadata, spec } = self.api.get(POD, &subject.namespace, &subject.pod, deadline)?;
        if metadata.uid != subject.uid {
            return Err(Error::Refused(
                "the API server holds another pod of this name; a static or replaced pod cannot be confined"
                    .into(),
            ));
        }
        let unknown = || Error::Refused("the pod has no container of this name".into());
        let container = spec.container(&subject.container).ok_or_else(unknown)?;
        let wishes = Wishes::read(&metadata.annotations)?;
        let faults = fitness::faults(&spec, container, &self.runtime_classes);
        if faults.is_empty() { Ok(wishes) } else { Err(Error::Unfit(faults.join("; "))) }
    }

    fn plan(
        &self,
        namespace: &str,
        name: &str,
        pinned: Option<String>,
        deadline: Instant,
    ) -> Result<String, Error> {
        let Object::<PlanSpec> { spec } = self.api.get(PLAN, namespace, name, deadline)?;
        let digest = varek_policy::sha256_hex(spec.plan.as_bytes());
        match pinned {
            Some(pinned) if pinned != digest => Err(Error::Refused(format!(
                "the VarekPlan {name} has the digest {digest}, which is not the pod's varek.dev/plan-sha256; restore \
                 the plan, or replace the pod"
            ))),
            _ => Ok(spec.plan),
        }
    }

    fn token(&self, namespace: &str, name: &str, deadline: Instant) -> Result<String, Error> {
        let Secret { mut data } = self.api.get(SECRET, namespace, name, deadline)?;
        let token = data.remove("token").and_then(|token| String::from_utf8(token.0).ok());
        token
            .ok_or_else(|| Error::Refused(format!("the Secret {name} must hold a JWT under the key `token`")))
    }
}

/// The kubelet gives the node's pod the cluster's. A tenant's own `resolv.conf` could be covered by a volume.
fn own_name_server() -> Result<IpAddr, Error> {
    let file = Path::new("/etc/resolv.conf");
    let text = std::fs::read(file).map_err(Error::file("read", file))?;
    varek_egress::first_name_server(&text)
        .map(|server| server.ip())
        .ok_or_else(|| Error::Refused("/etc/resolv.conf names no server; give --cluster-dns".into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_cannot_pass_for_another_with_the_other_runtimes_keys() {
        let of = |namespaces: &[(usize, &str)]| {
            let pairs = namespaces.iter().flat_map(|&(runtime, namespace)| {
                RUNTIME_KEYS[runtime].into_iter().zip([namespace, "p", "u", "c"])
            });
            Subject::of(&pairs.map(|(key, value)| (key.into(), value.into())).collect())
                .map(|it| it.namespace)
        };
        for honest in [&[(0, "own")][..], &[(1, "own")], &[(0, "own"), (1, "own")]] {
            assert_eq!(of(honest).as_deref(), Some("own"));
        }
        assert_eq!(of(&[(0, "other"), (1, "own")]), None);
        assert_eq!(of(&[]), None);
    }
}
