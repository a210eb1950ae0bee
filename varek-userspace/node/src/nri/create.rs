//! The answer to one `CreateContainer`, before the runtime's deadline.

use std::sync::Arc;
use std::time::{Duration, Instant};

use varek_warden::container::Additions;

use super::messages::{ContainerAdjustment, CreateContainerRequest};
use crate::node::Node;
use crate::{Options, Subject, asks_for_varek};

/// NRI's default, for a request that states none.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2);

/// `None` leaves a pod without our annotations alone, whatever has become of the API server.
pub fn adjust(
    node: &Arc<Node>,
    CreateContainerRequest { pod, container }: CreateContainerRequest,
    timeout_nano: i64,
) -> Result<Option<ContainerAdjustment>, String> {
    if !asks_for_varek(&pod.annotations) {
        return Ok(None);
    }
    let timeout =
        if timeout_nano > 0 { Duration::from_nanos(timeout_nano.unsigned_abs()) } else { DEFAULT_TIMEOUT };
    let subject =
        Subject { namespace: pod.namespace, pod: pod.name, uid: pod.uid, container: container.name };
    let work = {
        let (node, subject, api_deadline) = (node.clone(), subject.clone(), Instant::now() + timeout / 4 * 3);
        move || {
            let order = node.cluster.order(&subject, api_deadline)?;
            let env: Vec<String> =
                container.env.iter().map(|it| String::from_utf8_lossy(it).into_owned()).collect();
            let Options { prepare, places, program, .. } = &node.options;
            Ok((prepare(places, program, &order, &env)?, order.policy_name))
        }
    };
    let outcome = node
        .workers
        .within(&subject.namespace, timeout / 8 * 7, work, |(additions, _): (Additions, String)| {
            additions.discard()
        })
        .map_err(|error| error.to_string());
    (node.options.say)(subject.outcome(outcome.as_ref().map(|(_, policy)| policy)));
    outcome.map(|(additions, _)| Some(additions.into()))
}
