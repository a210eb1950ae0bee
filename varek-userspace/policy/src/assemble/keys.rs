//! Hiding the API keys that a profile names, so that the agent holds placeholders.

use std::collections::HashSet;
use std::ffi::OsString;

use super::Request;
use crate::load::Loader;
use crate::load::headers::Key;
use crate::load::lines::Lines;
use crate::syntax::Document;
use crate::{CredentialUse, Error, Kind, Network, Origin, Proxy, Rule, Settings, Token};

const HTTPS: u16 = 443;

/// Turns each key that the caller has into a credential for its provider alone, and returns the run's settings.
/// Wherever a placeholder could fail to work, the agent keeps the key itself, and a notice says so.
pub fn hide(
    request: &Request,
    loader: &mut Loader,
    policy: &mut Document,
    notices: &mut Vec<String>,
) -> Result<Settings, Error> {
    let mut proxy = policy.declared.proxy();
    let inspected_all = proxy.as_ref().is_some_and(|proxy| proxy.inspect);
    for key in std::mem::take(&mut loader.needs.keys) {
        let (variable, name) = (OsString::from(&key.variable), key.variable.to_ascii_lowercase());
        let mut declared = policy.declared.credentials.iter().map(|(known, _)| known);
        let is_settled = request.given_variables.contains(&variable)
            || declared.clone().any(|known| known.variables().contains(&key.variable));
        if is_settled || !request.variables.contains(&variable) {
            continue;
        }
        let clash =
            declared.any(|known| known.name == name).then(|| format!("a credential is named `{name}`"));
        if let Some(why) = clash.or_else(|| obstacle(request, policy, proxy.as_ref(), &key)) {
            notices
                .push(format!("the agent gets {} itself, and no placeholder, because {why}", key.variable));
            continue;
        }
        let proxy = proxy.get_or_insert_with(|| Proxy { ports: vec![HTTPS], ..Proxy::default() });
        proxy.inspect = true;
        let is_hosts_first = !proxy.keyed.contains(&key.host);
        carry(&key, &name, is_hosts_first, loader, policy)?;
        notices.extend(keyless_allow(policy, &key.host).map(|Origin { file, line, .. }| {
            let variable = &key.variable;
            format!(
                "the rule at {file}:{line} does not carry {variable}, so its requests go with the placeholder; \
                 declare `credential NAME from env:{variable}` and name it in that host's rules"
            )
        }));
        if is_hosts_first {
            proxy.only.extend((!inspected_all).then(|| key.host.clone()));
            proxy.keyed.push(key.host);
        }
    }
    Ok(Settings { proxy, ..policy.settings() })
}

fn obstacle(request: &Request, policy: &Document, proxy: Option<&Proxy>, key: &Key) -> Option<String> {
    let host = &key.host;
    let leads_elsewhere = |name: &&String| {
        let name = OsString::from(name);
        let is_provider = request.addresses.contains(&(name.clone(), format!("{host}:{HTTPS}")));
        request.given_variables.contains(&name) || (request.variables.contains(&name) && !is_provider)
    };
    let cannot_carry = |origin: &Origin, is_exact: bool| {
        let is_free = |rule: &Rule| rule.options.credential.as_ref().is_none_or(|used| used.is_profiles);
        let mut allows = policy.rules.iter().filter(|rule| rule.origin == *origin && is_agents_allow(rule));
        allows.any(|rule| !is_exact || rule.kind != Kind::Request || !is_free(rule))
    };
    let mut servers = policy.declared.servers.iter().filter(|(_, it)| it.is_https && it.covers(host));
    Some(if request.dry_run {
        "this is a dry run".into()
    } else if policy.chosen.network == Some(Network::Shared) {
        "of `network shared`".into()
    } else if let Some(other) = key.unless.iter().find(leads_elsewhere) {
        format!("{other} may send it elsewhere than to {host}")
    } else if proxy.is_some_and(|proxy| !proxy.ports.contains(&HTTPS) || proxy.passthrough.contains(host)) {
        format!("requests to {host} are not inspected")
    } else {
        let (origin, _) = servers.find(|(origin, server)| cannot_carry(origin, server.host == *host))?;
        format!("the rule at {}:{} cannot carry it", origin.file, origin.line)
    })
}

/// Declares the credential, and has each allow for its host carry it. If the policy has no rule for that host, all
/// requests to it are allowed.
fn carry(
    Key { variable, host, header, .. }: &Key,
    name: &str,
    is_hosts_first: bool,
    loader: &mut Loader,
    policy: &mut Document,
) -> Result<(), Error> {
    let (start, has_rules) =
        (policy.rules.len(), policy.declared.servers.iter().any(|(_, it)| it.covers(host)));
    let mut text = format!("credential {name} from env:{variable}\n");
    for target in ["/**", "/**?**"] {
        text +=
            &format!("allow request * https://{host}{target} credential={name} header={header} optional\n");
    }
    loader.read_lines("api-keys", Lines { text, ..Lines::default() }, policy)?;
    let mut allows = policy.rules.split_off(start);
    let used = allows.iter_mut().filter_map(|rule| rule.options.credential.take()).last();
    let Some(used) = used.map(|used| CredentialUse { is_profiles: true, ..used }) else { return Ok(()) };
    // Ahead of `use everything` they allow nothing new, and what it would have let through gets the key.
    let is_everything = |rule: &Rule| {
        rule.kind == Kind::Request && is_agents_allow(rule) && rule.patterns[0].0 == [Token::Any]
    };
    let everything = policy.rules.iter().position(is_everything).filter(|_| is_hosts_first);
    if let Some(place) = everything.or((!has_rules).then_some(start)) {
        policy.rules.splice(place..place, allows);
    }
    let prefix = format!(" https://{host}:{HTTPS}/");
    let is_for_host = |rule: &&mut Rule| {
        let mut texts = rule.patterns[0].0.iter().filter_map(|token| match token {
            Token::Literal(text) => Some(String::from_utf8_lossy(text)),
            _ => None,
        });
        texts.next().is_some_and(|text| {
            text.trim_start_matches(|it: char| it.is_ascii_uppercase()).starts_with(&prefix)
        })
    };
    let requests = policy.rules.iter_mut().filter(|rule| rule.kind == Kind::Request && is_agents_allow(rule));
    for rule in requests.filter(is_for_host) {
        match &mut rule.options.credential {
            Some(first) => first.stand_ins.push(used.clone()),
            none => *none = Some(used.clone()),
        }
    }
    Ok(())
}

/// An allow for the host that was left without the key: a sub-agent's, or one for another port.
fn keyless_allow<'a>(policy: &'a Document, host: &str) -> Option<&'a Origin> {
    let keyless = policy.rules.iter().filter(|rule| rule.may_allow() && rule.options.credential.is_none());
    let lines = HashSet::<_>::from_iter(keyless.map(|rule| (&rule.origin.file, rule.origin.line)));
    let mut servers = policy.declared.servers.iter();
    let found = servers.find(|(origin, it)| it.covers(host) && lines.contains(&(&origin.file, origin.line)));
    found.map(|(origin, _)| origin)
}

fn is_agents_allow(rule: &Rule) -> bool {
    rule.may_allow() && rule.options.subject.is_none()
}
