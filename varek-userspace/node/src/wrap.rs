//! What the runtime's wrapper does with a container that is about to be made.

use std::collections::BTreeMap;
use std::path::Path;

use varek_policy::Places;
use varek_warden::container::{Bundle, Invocation, Order};

use crate::annotations::{PREFIX, asks_for_varek};
use crate::{Error, Subject, desk};

/// Under containerd and CRI-O: says whether a container is a pod's sandbox, and is there only in a pod.
const KIND_ANNOTATIONS: [&str; 2] = ["io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType"];

/// Prepares its bundle, if it is to be confined. `program` is VAREK's own.
pub fn prepare_for(invocation: &Invocation, program: &Path) -> Result<(), Error> {
    let Some(folder) = &invocation.bundle else { return Ok(()) };
    let bundle = Bundle::open(folder).map_err(refused)?;
    let order = if bundle.is_prepared() { None } else { order_for(&bundle.annotations())? };
    if order.is_none() && !bundle.is_prepared() {
        return Ok(());
    } else if invocation.is_roundabout {
        return Err(refused("a confined container cannot be restored, or given `--config`"));
    }
    let places = Places::discover().map_err(refused)?;
    match order {
        Some(order) => bundle.prepare(&places, program, &order).map_err(refused),
        None => bundle.give_profile(&places).map_err(refused),
    }
}

/// `None` for a container that is not to be confined.
fn order_for(annotations: &BTreeMap<String, String>) -> Result<Option<Order>, Error> {
    match KIND_ANNOTATIONS.iter().find_map(|key| annotations.get(*key)).map(String::as_str) {
        Some(kind) if kind == "sandbox" || !asks_for_varek(annotations) => Ok(None),
        Some(_) => {
            let subject = Subject::of(annotations)
                .ok_or_else(|| refused("the runtime does not say whose pod this is"))?;
            desk::order(&Places::discover().map_err(refused)?.runtime_dir, subject).map(Some)
        }
        None => {
            let mut others = annotations.clone();
            let name = others.remove(&format!("{PREFIX}policy"));
            if asks_for_varek(&others) {
                return Err(refused("outside Kubernetes, the only varek.dev annotation is varek.dev/policy"));
            }
            Ok(name.map(|policy_name| Order { policy_name, ..Order::default() }))
        }
    }
}

fn refused(why: impl ToString) -> Error {
    Error::Refused(why.to_string())
}

#[test]
fn a_misspelt_annotation_refuses_its_container() {
    let order = |keys: &[&str]| {
        let order = order_for(&keys.iter().map(|key| (key.to_string(), "app".into())).collect());
        order.map(|order| order.map(|order| order.policy_name)).map_err(drop)
    };
    assert_eq!(
        (order(&["varek.dev/policy"]), order(&["example.org/note"])),
        (Ok(Some("app".into())), Ok(None))
    );
    assert_eq!(
        (order(&["varek.dev/polcy"]), order(&["varek.dev/policy", "varek.dev/plan"])),
        (Err(()), Err(()))
    );
}
