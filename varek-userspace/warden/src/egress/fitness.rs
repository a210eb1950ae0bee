//! What a run's egress cannot carry, and is therefore refused.

use std::os::unix::ffi::OsStrExt;
use std::path::{PathBuf, absolute};
use std::sync::Arc;

use varek_common::flags::{APPEND, CREAT, EXCHANGE, MAKE, RDWR, REMOVE, RENAME_TO, WRONLY};
use varek_evidence::display_path;
use varek_policy::{Effective, HostName, Kind, Layers, Question, Role, Verdict, way_to};
use varek_solver::Solver;

const WRITES: [u32; 7] =
    [WRONLY, RDWR, WRONLY | APPEND, WRONLY | APPEND | CREAT, REMOVE, RENAME_TO, EXCHANGE];

/// No subject may open a file that holds a secret, or change one that VAREK trusts, even with an approval.
pub fn ensure_shut(
    policy: &Effective,
    secret_files: &[PathBuf],
    trusted_files: &[PathBuf],
) -> Result<(), String> {
    if secret_files.is_empty() && trusted_files.is_empty() {
        return Ok(());
    }
    // A dry run lets nearly every write through, so its real policy is the one to ask.
    let all: Vec<&Arc<Layers>> = match &policy.shadow {
        Some(shadow) => vec![shadow],
        None => policy.subjects().map(|(_, layers)| layers).collect(),
    };
    for solver in all.into_iter().map(|layers| Solver::new(layers.approved().into())) {
        let opens = |name: &PathBuf, words: &[u32]| {
            let open = |&flags: &u32| Question::Open { path: name.as_os_str().as_bytes(), flags };
            words.iter().any(|word| solver.decide(&open(word)).verdict == Verdict::Satisfied)
        };
        let way = |file: &PathBuf| way_to(&absolute(file).unwrap_or_else(|_| file.clone()));
        let reads = |file: &&PathBuf| way(file).last().is_some_and(|real| opens(real, &[0, MAKE]));
        // Whoever can replace a link on the way chooses the file.
        let changes = |file: &&PathBuf| way(file).iter().any(|name| opens(name, &WRITES));
        if let Some(file) = secret_files.iter().find(|file| reads(file) || changes(file)) {
            return Err(format!(
                "the agent could open {}, which holds a secret: deny it",
                display_path(file)
            ));
        } else if let Some(file) = trusted_files.iter().find(changes) {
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
    } else if before.mcp_resources != after.mcp_resources {
        return Some("`trust mcp-resource` lines cannot change in a live run".into());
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
    rules.filter(|rule| rule.may_allow() && rule.kind == Kind::Name).flat_map(|rule| &rule.options.host)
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
