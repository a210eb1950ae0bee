//! A plan as one more layer of rules.

use varek_common::flags;
use varek_policy::{
    Effective, Error, FlagTest, Kind, Layers, Origin, Pattern, Probe, Request, Role, Rule, Token, Verb,
    mcp_object, parse_layer,
};

use crate::Review;
use crate::call::Call;
use crate::judge::allows;

const READ_ONLY: FlagTest =
    FlagTest { mask: flags::WRITING | flags::APPEND, value: 0, write: false, lookup: false };

/// Gives each subject a layer that allows what its steps cover, and nothing else.
pub fn hold(policy: &mut Effective, request: &Request, review: &Review) -> Result<(), Error> {
    let mut covered = vec![Vec::new(); policy.subjects().count()];
    for (step, finding) in review.plan.steps.iter().zip(&review.findings) {
        let Some((subject, call)) = &finding.call else { continue };
        let text = format!("action {}", step.label);
        let origin = Origin { file: review.plan.file.clone(), line: step.line, text, because: None };
        covered[*subject]
            .extend(rules(call)?.into_iter().map(|rule| Rule { origin: origin.clone(), ..rule }));
    }
    policy.hold(request, |subject, layers| {
        std::mem::take(&mut covered[subject]).into_iter().chain(api_keys(layers)).collect()
    })
}

fn rules(call: &Call) -> Result<Vec<Rule>, Error> {
    Ok(match call {
        Call::Open { path, word } => {
            let is_read = word.is_some_and(|word| READ_ONLY.holds_for_open(word));
            let flags = if is_read { READ_ONLY } else { FlagTest::default() };
            covering(Kind::Path, path).map(|rule| Rule { flags, ..rule }).collect()
        }
        Call::Launch { path, .. } => covering(Kind::Exec, path).collect(),
        Call::Connect(Probe::Unix { path }) => covering(Kind::Unix, path).collect(),
        Call::Connect(host) => reaching(host)?,
        Call::Mcp { url, method, name } => {
            let object = mcp_object(url, method, name.as_deref().unwrap_or_default());
            let mut rules =
                Probe::Mcp(object.clone()).connection().map_or(Ok(Vec::new()), |it| reaching(&it))?;
            rules.push(allow(Kind::Mcp, object.as_bytes(), name.is_none()));
            rules
        }
        Call::Credential(name) => vec![allow(Kind::Credential, name.as_bytes(), false)],
        Call::SubAgent(_) => Vec::new(),
    })
}

fn allow(kind: Kind, text: &[u8], is_prefix: bool) -> Rule {
    let tokens = [Token::Literal(text.into())].into_iter().chain(is_prefix.then_some(Token::Any));
    Rule::new(Verb::Allow, kind, vec![Pattern(tokens.collect())], Origin::default())
}

/// The path, or with a final slash the folder and all beneath it.
fn covering(kind: Kind, path: &[u8]) -> impl Iterator<Item = Rule> {
    let folder = path.strip_suffix(b"/");
    let itself = folder.filter(|folder| !folder.is_empty()).map(|folder| allow(kind, folder, false));
    [allow(kind, path, folder.is_some())].into_iter().chain(itself)
}

fn reaching(host: &Probe) -> Result<Vec<Rule>, Error> {
    Ok(parse_layer(Role::Plan, "plan", format!("allow host {}", host.object()).as_bytes())?.rules)
}

/// A key that a profile hides stands for one that the agent would have held itself, and goes to its provider alone.
/// So the step for that host is all it needs.
fn api_keys(layers: &Layers) -> impl Iterator<Item = Rule> {
    allows(layers).filter_map(|rule| {
        let name = &rule.options.credential.as_ref().filter(|used| used.is_profiles)?.name;
        Some(Rule { origin: rule.origin.clone(), ..allow(Kind::Credential, name.as_bytes(), false) })
    })
}
