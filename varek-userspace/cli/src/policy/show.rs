//! `varek policy show`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use serde_json::json;
use varek_policy::{Effective, Kind, Layer, Proxy, Role, Rule, assemble, printable};

use super::selection::Subject;
use super::{answer, cite, rule_json};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    subject: Subject,
    /// Print the layers as JSON
    #[arg(long)]
    json: bool,
    /// The command, from which a profile is picked
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Args {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let policy = assemble(&varek_policy::Request {
            command: self.command,
            ..self.subject.selection().usual_request()?
        })?;
        policy.notices.iter().for_each(crate::say);
        let json = self.json.then(|| {
            let layers = policy.enforced.0.iter().map(|layer| {
                let rules: Vec<_> =
                    layer.rules.iter().map(|rule| rule_json((layer.role, &rule.origin))).collect();
                json!({ "role": layer.role, "rules": rules })
            });
            json!({
                "policy": policy.path, "sha256": policy.sha256, "profiles": policy.profiles,
                "settings": policy.settings, "layers": layers.collect::<Vec<_>>(),
            })
        });
        answer(true, &[describe(&policy)], json)
    }
}

/// Every layer's rules in order, then the settings and variables. Safe to print, with no final line end.
pub fn describe(policy: &Effective) -> String {
    let mut lines = Vec::new();
    for layer in &policy.written().0 {
        lines.push(format!("{:?} layer", layer.role).to_lowercase());
        lines.extend(rule_lines(layer));
    }
    for subject in &policy.confined {
        lines.push(format!("policy layer of the sub-agent {}", subject.name));
        lines.extend(subject.layers.0.iter().filter(|layer| layer.role == Role::Policy).flat_map(rule_lines));
    }
    lines.extend(policy.settings.proxy.iter().flat_map(Proxy::lines));
    lines.extend(policy.settings.require_plan.then(|| "require plan".into()));
    lines.extend(policy.settings.require_user.then(|| "require on-behalf-of".into()));
    for trust in &policy.settings.trust {
        let whose = if trust.is_ceiling { "  # ceiling" } else { "" };
        lines.extend(trust.lines().map(|line| line + whose));
    }
    lines.extend(policy.settings.mcp_resources.iter().map(ToString::to_string));
    let settings = json!(policy.settings);
    let word = |name: &str| settings[name].as_str().map(|value| format!("{name} {value}"));
    lines.push(format!(
        "settings: {}",
        ["record", "lookups", "network"].map(word).into_iter().flatten().collect::<Vec<_>>().join(", ")
    ));
    let limits = settings["limits"].as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    lines.extend(limits.map(|(name, value)| {
        let unit = match name.as_str() {
            "cpu" => " thousandths of a core",
            "time" => " ms",
            "pids" | "files" => "",
            _ => " bytes",
        };
        format!("limit {name}: {value}{unit}")
    }));
    let mut list = |title: &str, words: Vec<String>| {
        lines.extend((!words.is_empty()).then(|| format!("{title}: {}", words.join(" "))));
    };
    let text = |word: &OsString| printable(word.as_bytes());
    list("credentials", policy.settings.credentials.iter().map(|known| known.name.clone()).collect());
    list("profiles", policy.profiles.clone());
    list("variables kept", policy.keep_env.iter().map(text).collect());
    list(
        "variables set",
        policy.set_env.iter().map(|(name, value)| format!("{}={}", text(name), text(value))).collect(),
    );
    list(
        "shared with the host",
        policy.host_tmp.iter().map(|path| printable(path.as_os_str().as_bytes())).collect(),
    );
    lines.join("\n")
}

/// Without those of other subjects.
fn rule_lines(layer: &Layer) -> impl Iterator<Item = String> {
    let own = layer.rules.iter().filter(|rule| !rule.patterns.is_empty());
    own.map(|rule| format!("  {}{}", cite(&rule.origin), other_spellings(rule)))
}

fn other_spellings(rule: &Rule) -> String {
    let names_files = matches!(rule.kind, Kind::Path | Kind::Exec | Kind::Unix);
    let others = rule.patterns.iter().skip(1).filter(|_| names_files);
    others.map(|pattern| format!("  [also {}]", printable(pattern.literal_start()))).collect()
}
