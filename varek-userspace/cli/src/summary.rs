//! What a run says when it ends.

use varek_evidence::{ID_DIGITS, Refusal, display_safe};
use varek_warden::{Ended, Request};

use crate::policy::Adviser;

const SHOWN: usize = 8;

/// One line for a clean run. Otherwise the most frequent refusals, each with its rule and the line that would allow it.
pub fn of(ended: &Ended, request: &Request) -> String {
    let (summary, backend) = (&ended.summary, ended.backend.name());
    let (run, counts) = (&summary.run[..ID_DIGITS], summary.counts);
    let mut tally = Vec::from_iter((counts.allowed > 0).then(|| format!("{} calls allowed", counts.allowed)));
    tally.push(if counts.refused == 0 {
        "none refused".into()
    } else {
        format!("{} refused", counts.refused)
    });
    tally.extend(
        request.sources.dry_run.then(|| format!("{} would have been (dry run)", counts.not_enforced)),
    );
    let mut lines = vec![format!("run {run} on {backend}: {}", tally.join(", "))];

    // A tool that gets `EXDEV` copies instead, and a run that met only that went as the user wished.
    let mut groups = summary.refusals.most_frequent_first();
    groups.retain(|group| !matches!(group.reason.as_str(), "folder_rules_differ" | "rights_gained"));
    let layers = request.policy.written();
    let adviser = (!groups.is_empty()).then(|| Adviser::new(&request.sources, layers).ok()).flatten();
    let mut said = Vec::new();
    let mut is_new = |group: &&Refusal| {
        let subject = (group.access().to_owned(), group.object.clone());
        !said.contains(&subject) && {
            said.push(subject);
            true
        }
    };
    groups.retain(&mut is_new);
    for group in groups.iter().take(SHOWN) {
        let times = if group.count > 1 { format!(" ({} times)", group.count) } else { String::new() };
        lines.push(format!("  {} {}{times}", group.access(), display_safe(&group.object)));
        lines.push(format!("    {}", group.cause()));
        let advice = adviser.as_ref().and_then(|adviser| adviser.rule_to_allow(group));
        lines.extend(advice.map(|option| format!("    to allow it: {option}")));
    }
    if groups.len() > SHOWN || summary.refusals.ungrouped > 0 {
        lines.push(format!(
            "  and more: `varek refusals {run}` lists them, and `varek policy suggest {run}` drafts a policy"
        ));
    }
    lines.extend(crate::disposable::next_steps(request, run));
    lines.join("\n")
}
