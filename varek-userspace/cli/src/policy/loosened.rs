//! The ways in which a policy can allow more although its rules cover nothing new.

use varek_policy::{Effective, Kind, Options, Role, Rule};

/// A line for each. They err towards "wider": nothing here is searched for an example.
pub(super) fn loosened(old: &Effective, new: &Effective) -> Vec<String> {
    let (before, after) = (&old.settings, &new.settings);
    let mut lines = Vec::new();
    if let Some(was) = &before.proxy {
        let keeps = after.proxy.as_ref().is_some_and(|now| {
            let inspects_as_much = now.inspect
                && now.passthrough.iter().all(|name| !was.inspects(name))
                && (now.only.is_empty() || now.only == was.only);
            was.ports.iter().all(|port| now.ports.contains(port)) && (!was.inspect || inspects_as_much)
        });
        lines.extend((!keeps).then(|| "NEW's proxy does not see all the traffic that OLD's does".into()));
    }
    let upstream = |policy: &Effective| policy.settings.proxy.as_ref()?.upstream.clone();
    lines.extend((upstream(old) != upstream(new)).then(|| "NEW sends traffic by another upstream".into()));
    lines.extend((before.require_plan && !after.require_plan).then(|| "NEW needs no plan".into()));
    lines.extend((before.require_user && !after.require_user).then(|| "NEW needs no verified user".into()));
    let trusted = |policy: &Effective| -> Vec<_> {
        let own = policy.settings.trust.iter().filter(|trust| !trust.is_ceiling);
        own.flat_map(varek_policy::Trust::lines).collect()
    };
    let added = trusted(new).into_iter().filter(|line| !trusted(old).contains(line));
    lines.extend(added.map(|line| format!("NEW has `{line}`, and OLD does not")));
    let dropped = before.mcp_resources.iter().filter(|resource| !after.mcp_resources.contains(resource));
    lines.extend(dropped.map(|resource| format!("OLD has `{resource}`, and NEW does not")));
    for subagent in before.subagents.iter().filter(|subagent| subagent.confined) {
        let name = &subagent.name;
        let launches = |policy| own(policy).filter(|rule| rule.options.subagent.as_ref() == Some(name));
        if !after.subagents.contains(subagent) || !same_rules(launches(old), launches(new)) {
            lines.push(format!("NEW does not confine the sub-agent {name} as OLD does"));
        }
    }
    let changed = after.credentials.iter().filter(|credential| !before.credentials.contains(credential));
    lines.extend(
        changed.map(|credential| format!("NEW uses the credential {}, and OLD does not", credential.name)),
    );

    let (mut was, mut now) = (own(old).filter(has_terms), own(new).filter(has_terms));
    let has_any = was.next().or(now.next()).is_some();
    let traffic =
        |policy| own(policy).filter(|rule| matches!(rule.kind, Kind::Name | Kind::Request | Kind::Mcp));
    // The first rule that holds sets the terms, so NEW's allows must be OLD's, in their order.
    let mut remaining = traffic(old);
    let mut allows = traffic(new).filter(|rule| rule.may_allow());
    let terms =
        |rule: &Rule| (rule.kind, rule.patterns[0].clone(), Options { ask: false, ..rule.options.clone() });
    if has_any && !allows.all(|rule| remaining.any(|known| known.may_allow() && terms(known) == terms(rule)))
    {
        lines.push(
            "NEW may allow other credentials, body sizes or DNS budgets than OLD; compare those rules".into(),
        );
    }
    lines
}

/// Every subject's rules in the policy layer.
fn own(policy: &Effective) -> impl Iterator<Item = &Rule> {
    let layers =
        policy.subjects().flat_map(|(_, layers)| &layers.0).filter(|layer| layer.role == Role::Policy);
    layers.flat_map(|layer| &layer.rules).filter(|rule| !rule.patterns.is_empty())
}

fn has_terms(rule: &&Rule) -> bool {
    let has_budget =
        ["names=", "rate="].iter().any(|key| rule.origin.text.to_ascii_lowercase().contains(key));
    rule.options.credential.is_some()
        || rule.options.max_body.is_some()
        || (rule.kind == Kind::Name && has_budget)
}

fn same_rules<'a>(
    one: impl IntoIterator<Item = &'a Rule>,
    other: impl IntoIterator<Item = &'a Rule>,
) -> bool {
    let meaning = |rule: &'a Rule| (rule.verb, rule.kind, &rule.patterns, &rule.argv, &rule.options);
    one.into_iter().map(meaning).eq(other.into_iter().map(meaning))
}
