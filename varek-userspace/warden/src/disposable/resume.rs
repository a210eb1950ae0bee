//! Whether a run may carry on in another's view.

use std::collections::HashSet;

use serde::Serialize;
use varek_disposable::{Held, Origin};
use varek_evidence::{display_path, display_safe, sha256_hex};
use varek_policy::{Effective, Role, Rule};

use super::Terms;
use crate::Error;

/// Why a run cannot carry on where another stopped.
pub fn obstacle(held: &Held, origin: &Origin, policy: &[String]) -> Result<Option<String>, Error> {
    let (was, old) = (&held.manifest, held.policy::<Terms>()?.fingerprint);
    let only_in = |one: &[String], other: &[String]| {
        let other: HashSet<_> = other.iter().collect();
        one.iter()
            .find(|line| !other.contains(line))
            .map(|line| display_safe(line.split_once(' ').unwrap_or_default().1))
    };
    Ok(Some(if was.workspace != origin.workspace {
        format!("its workspace is {}; start from there", display_path(&was.workspace))
    } else if was.uid != origin.uid {
        format!("it ran as user {}; give the same `--run-as`", was.uid)
    } else if !was.folders.iter().map(|folder| &folder.path).eq(origin.folders) {
        "the workspace's repository or mounts have changed; apply or discard the run".into()
    } else if old != policy {
        let difference = only_in(policy, &old)
            .map(|line| format!("new or different: {line}"))
            .or_else(|| only_in(&old, policy).map(|line| format!("gone: {line}")))
            .unwrap_or_else(|| "the order of its rules".into());
        format!("its policy has changed ({difference}); give the options that it had, or apply or discard it")
    } else {
        return Ok(None);
    }))
}

/// A line for each thing that makes the policy what it is: a digest, a space, and its name in messages.
///
/// The keystone names each run's own stream, and the guards every worktree that the repository has by then.
pub fn fingerprint(policy: &Effective) -> Vec<String> {
    let all = policy.shadow.iter().chain(policy.subjects().map(|(_, layers)| layers));
    let layers = all.flat_map(|layers| &layers.0).filter(|layer| layer.role != Role::Keystone);
    let rules = layers.flat_map(|layer| layer.rules.iter().map(|rule| (layer.role, rule)));
    let written = rules.filter(|(_, rule)| rule.origin.line > 0 && !rule.origin.guards_repository());
    let mut lines = Vec::from_iter(written.map(|(role, rule)| {
        let anywhere = Rule { origin: Default::default(), ..rule.clone() };
        let text = rule.origin.text.split_whitespace().collect::<Vec<_>>().join(" ");
        format!("{} `{text}`", digest(&(role, anywhere)))
    }));
    let settings = serde_json::json!(policy.settings);
    let settings = settings.as_object().into_iter().flatten();
    lines.extend(settings.map(|setting| format!("{} the setting of {}", digest(&setting), setting.0)));
    lines.push(format!("{} the text of its file", policy.sha256));
    lines
}

fn digest(value: &impl Serialize) -> String {
    sha256_hex(&serde_json::to_vec(value).expect("a policy has only keys that are text"))
}
