//! `varek refusals`.

use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::{Value, json};
use varek_evidence::{
    DecisionRecord, OnBehalfOf, Reader, Record, Refusal, Refusals, display_path, display_safe, to_json,
};

use super::{find_log, print};

/// Beyond so many different refusals, the rest are only counted.
const MAX_GROUPS: usize = 100_000;

#[derive(clap::Args)]
pub struct Args {
    /// A stream, or a run's id [default: the latest run]
    log: Option<PathBuf>,
    /// Show only the N most frequent
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    /// Only this sub-agent's
    #[arg(long, visible_alias = "for", value_name = "NAME")]
    subagent: Option<String>,
    /// Only if the run acted for this user, or had no verified user and was started by this login
    #[arg(long, value_name = "SUBJECT")]
    user: Option<String>,
    /// Only calls that were really refused
    #[arg(long, conflicts_with = "not_enforced")]
    enforced: bool,
    /// Only calls that a dry run let through
    #[arg(long)]
    not_enforced: bool,
    /// Print the refusals as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let (refusals, behalf) = self.collect()?;
        let mut groups = refusals.most_frequent_first();
        groups.truncate(self.limit.unwrap_or(usize::MAX));
        let total = refusals.total();
        let not_shown = groups.iter().fold(total, |left, group| left.saturating_sub(group.count));
        print(&if self.json {
            let groups = Value::from_iter(groups.into_iter().map(as_json));
            to_json(
                &json!({ "total": total, "not_shown": not_shown, "refusals": groups, "on_behalf_of": behalf }),
            ) + "\n"
        } else if total == 0 {
            "no refusals\n".into()
        } else {
            let rest = (not_shown > 0).then(|| format!("{not_shown:>7}  more, not shown\n"));
            let whom = behalf.describe().map(|whom| format!("the run acted {whom}\n"));
            whom.into_iter().chain(groups.into_iter().map(describe)).chain(rest).collect()
        })?;
        Ok(ExitCode::SUCCESS)
    }

    fn collect(&self) -> anyhow::Result<(Refusals, OnBehalfOf)> {
        let mut reader = Reader::open(&find_log(self.log.as_deref(), None)?)?;
        let (mut refusals, mut for_user) = (Refusals::new(MAX_GROUPS), None);
        let mut behalf = OnBehalfOf::default();
        while let Some(entry) = reader.read()? {
            match &entry.record {
                Record::Event(start) if start.name == "run_start" => {
                    behalf = OnBehalfOf::of(start);
                    // A login is only claimed, so it never stands in for a verified user.
                    let verified = behalf.user.as_ref().map(|user| &*user.subject);
                    let name = verified.or(start.fields["operator"]["login"].as_str());
                    for_user = Some(self.user.as_deref().is_none_or(|user| name == Some(user)));
                }
                Record::Decision(record) if for_user == Some(true) && self.wants(record) => {
                    refusals.add_record(record, entry.policy);
                }
                _ => {}
            }
        }
        anyhow::ensure!(
            for_user.is_some(),
            "{} is not a stream: it has no `run_start`",
            display_path(reader.path())
        );
        Ok((refusals, behalf))
    }

    fn wants(&self, record: &DecisionRecord) -> bool {
        let mut subagents = record.obo.iter().filter_map(|subject| subject.0.strip_prefix("subagent:"));
        let is_named =
            |name: &String| subagents.any(|found| found == name || found.split('#').next() == Some(name));
        (if record.enforced { !self.not_enforced } else { !self.enforced })
            && self.subagent.as_ref().is_none_or(is_named)
    }
}

fn describe(group: &Refusal) -> String {
    let (access, object) = (display_safe(group.access()), display_safe(&group.object));
    let let_through = if group.enforced { "" } else { ", not enforced" };
    let (action, count, verdict) = (display_safe(&group.action), group.count, group.verdict);
    let named = group.named.as_ref().map(|named| format!(", which is {}", display_safe(named)));
    let subject = group.subject.as_ref().map(|name| format!(", by {}", display_safe(name)));
    let object = object + &named.unwrap_or_default() + &subject.unwrap_or_default();
    format!("{count:>7}  {access} {object} ({action}, {verdict}{let_through})\n         {}\n", group.cause())
}

fn as_json(group: &Refusal) -> Value {
    let rule = group.rule.as_ref().map(|(layer, rule)| {
        json!({ "layer": layer, "file": rule.file, "line": rule.line, "text": rule.text, "because": rule.because })
    });
    json!({
        "count": group.count,
        "access": group.access(),
        "action": group.action,
        "object": String::from_utf8_lossy(&group.object),
        "named": group.named.as_deref().map(String::from_utf8_lossy),
        "subagent": group.subject,
        "verdict": group.verdict.to_string(),
        "reason": group.reason,
        "why": group.why,
        "enforced": group.enforced,
        "policy_line": group.policy_line,
        "rule": rule,
    })
}
