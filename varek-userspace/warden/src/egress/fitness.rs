//! What a run's egress cannot carry, and is therefore refused.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use varek_common::flags::{APPEND, CREAT, EXCHANGE, MAKE, RDWR, REMOVE, RENAME_TO, WRONLY};
use varek_egress::Ready;
use varek_evidence::display_path;
use varek_policy::{Effective, HostName, Kind, Layers, Question, Role, Rule, Verb, Verdict};
use varek_solver::Solver;

const WRITES: [u32; 7] =
    [WRONLY, RDWR, WRONLY | APPEND, WRONLY | APPEND | CREAT, REMOVE, RENAME_TO, EXCHANGE];

/// The table holds numeric rules alone, so it would allow a denied name's addresses.
pub fn beyond_the_hooks(policy: &Effective) -> Option<String> {
    let is = |rule: &Rule, verb, kind| (rule.verb, rule.kind) == (verb, kind) && !rule.patterns.is_empty();
    let in_layers = |layers: &Layers| {
        let mut own =
            layers.0.iter().filter(|layer| layer.role == Role::Policy).flat_map(|layer| &layer.rules);
        own.find(|rule| is(rule, Verb::Allow, Kind::Address))?;
        layers.0.iter().find_map(|layer| {
            let mut rules = layer.rules.iter();
            let origin = &rules.find(|rule| is(rule, Verb::Deny, Kind::Name))?.origin;
            rules.find(|rule| is(rule, Verb::Allow, Kind::Address))?;
            Some(format!(
                "{}:{} denies a name ahead of a rule that allows addresses",
                origin.file, origin.line
            ))
        })
    };
    policy.subjects().find_map(|(_, layers)| in_layers(layers))
}

/// No subject may open a file that holds a secret, or change one that the egress process trusts.
pub fn ensure_shut(policy: &Effective, ready: &Ready) -> Result<(), String> {
    if ready.secret_files.is_empty() && ready.trusted_files.is_empty() {
        return Ok(());
    }
    // A dry run lets nearly every write through, so its real policy is the one to ask.
    let all: Vec<&Arc<Layers>> = match &policy.shadow {
        Some(shadow) => vec![shadow],
        None => policy.subjects().map(|(_, layers)| layers).collect(),
    };
    for solver in all.into_iter().cloned().map(Solver::new) {
        let admits = |file: &PathBuf, words: &[u32]| {
            let real = file.canonicalize().unwrap_or_else(|_| file.clone());
            let open = |&flags: &u32| Question::Open { path: real.as_os_str().as_bytes(), flags };
            words.iter().any(|word| solver.decide(&open(word)).verdict == Verdict::Satisfied)
        };
        if let Some(file) =
            ready.secret_files.iter().find(|file| admits(file, &[0, MAKE]) || admits(file, &WRITES))
        {
            return Err(format!(
                "the agent could open {}, which holds a secret: deny it",
                display_path(file)
            ));
        } else if let Some(file) = ready.trusted_files.iter().find(|file| admits(file, &WRITES)) {
            let file = display_path(file);
            return Err(format!(
                "the agent could write {file}, which VAREK trusts: move it, or make it readonly"
            ));
        }
    }
    Ok(())
}

/// Why a run that was built for `old` cannot carry `new`.
pub fn reload_obstacle(old: &Effective, new: &Effective) -> Option<String> {
    let (before, after) = (&old.settings, &new.settings);
    if new.needs_egress() && !old.needs_egress() {
        return Some(
            "this policy has host names or a proxy, and the run was started without a resolver".into(),
        );
    } else if before.proxy != after.proxy {
        return Some("`proxy` lines cannot change in a live run".into());
    } else if before.credentials != after.credentials {
        return Some("`credential` lines cannot change in a live run".into());
    }
    let proxy = after.proxy.as_ref().filter(|proxy| proxy.inspect)?;
    let known: Vec<_> = allowed_hosts(old).collect();
    let is_new = |host: &&HostName| match host {
        HostName::Exact(name) if !proxy.inspects(name) => false,
        HostName::Wildcard { .. } if !proxy.only.is_empty() => false,
        _ => !known.iter().any(|known| covers(known, host)),
    };
    let name = match allowed_hosts(new).find(is_new)? {
        HostName::Exact(name) => name.clone(),
        HostName::Wildcard { suffix, .. } => format!("*.{suffix}"),
    };
    Some(format!("the run's certificate authority cannot vouch for {name}"))
}

fn allowed_hosts(policy: &Effective) -> impl Iterator<Item = &HostName> {
    let layers =
        policy.subjects().map(|(_, layers)| layers).chain(&policy.shadow).flat_map(|layers| &layers.0);
    let rules = layers.filter(|layer| layer.role == Role::Policy).flat_map(|layer| &layer.rules);
    rules
        .filter(|rule| rule.verb == Verb::Allow && rule.kind == Kind::Name)
        .flat_map(|rule| &rule.options.host)
}

fn covers(known: &HostName, host: &HostName) -> bool {
    match (known, host) {
        (HostName::Exact(_), _) => known == host,
        (HostName::Wildcard { suffix, .. }, HostName::Exact(name)) => name.ends_with(&format!(".{suffix}")),
        (HostName::Wildcard { suffix, .. }, HostName::Wildcard { suffix: other, .. }) => {
            format!(".{other}").ends_with(&format!(".{suffix}"))
        }
    }
}
