//! What a pod's `varek.dev` annotations ask for.

use std::collections::BTreeMap;

use crate::Error;

pub const PREFIX: &str = "varek.dev/";
/// Under these a runtime says whose container it is, or takes orders about how to run it.
const RUNTIME_PREFIXES: [&str; 8] = [
    "io.kubernetes.cri.",
    "io.kubernetes.cri-o.",
    "io.kubernetes.pod.",
    "io.kubernetes.container.",
    "seccomp-profile.kubernetes.cri-o.io/",
    "run.oci.",
    "module.wasm.image/",
    "org.systemd.property.",
];
const MAX_NAME: usize = 253;

/// The names are of objects in the pod's namespace.
#[derive(Debug, PartialEq, Eq)]
pub struct Wishes {
    pub policy: String,
    pub plan: Option<String>,
    pub plan_sha256: Option<String>,
    pub on_behalf_of: Option<String>,
}

/// A misspelt annotation counts too: its pod is refused rather than left unconfined.
pub fn asks_for_varek(annotations: &BTreeMap<String, String>) -> bool {
    annotations.keys().any(|key| key.starts_with(PREFIX))
}

impl Wishes {
    pub fn read(annotations: &BTreeMap<String, String>) -> Result<Self, Error> {
        let (mut policy, mut plan, mut plan_sha256, mut on_behalf_of) = (None, None, None, None);
        for (key, value) in annotations {
            match key.strip_prefix(PREFIX) {
                None if RUNTIME_PREFIXES.iter().any(|prefix| key.starts_with(prefix)) => {
                    return Err(Error::unfit(
                        "leave the runtime's own annotations, such as io.kubernetes.cri.* and run.oci.*, to the runtime",
                    ));
                }
                None => {}
                Some("policy") => policy = Some(object_name(value)?),
                Some("plan") => plan = Some(object_name(value)?),
                Some("on-behalf-of") => on_behalf_of = Some(object_name(value)?),
                Some("plan-sha256") => plan_sha256 = Some(value.to_ascii_lowercase()),
                Some(_) => {
                    return Err(Error::unfit(
                        "the varek.dev annotations are policy, plan, plan-sha256 and on-behalf-of",
                    ));
                }
            }
        }
        let policy = policy.ok_or(Error::unfit("name a VarekPolicy in the annotation varek.dev/policy"))?;
        let is_digest = |text: &String| hex::decode_to_slice(text, &mut [0; 32]).is_ok();
        if plan_sha256.as_ref().is_some_and(|digest| plan.is_none() || !is_digest(digest)) {
            return Err(Error::unfit("varek.dev/plan-sha256 must be 64 hex digits, beside varek.dev/plan"));
        }
        Ok(Self { policy, plan, plan_sha256, on_behalf_of })
    }
}

/// Whether this could name an object, and so can stand in a URL or a path as it is.
pub fn is_name(text: &str) -> bool {
    let is_plain = |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit();
    text.len() <= MAX_NAME
        && text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|letter| is_plain(letter) || "-.".contains(letter))
}

fn object_name(text: &str) -> Result<String, Error> {
    let unfit = Error::unfit("a varek.dev annotation must be the name of an object in the pod's namespace");
    is_name(text).then(|| text.into()).ok_or(unfit)
}
