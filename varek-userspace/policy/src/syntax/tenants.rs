//! Domains beneath which strangers can get names, so that no wildcard may allow them.

/// The rules of the Public Suffix List, one a line.
const PUBLIC_SUFFIXES: &str = include_str!("../../data/public_suffixes.txt");
const PRIVATE_SECTION: &str = "// ===BEGIN PRIVATE DOMAINS===";
const MULTI_TENANT: &str = include_str!("../../data/multi_tenant.txt");

/// Why `*.SUFFIX` would cover hosts of strangers, if it would.
pub(super) fn check(suffix: &str) -> Result<(), String> {
    let (registries, private) = PUBLIC_SUFFIXES.split_once(PRIVATE_SECTION).unwrap_or((PUBLIC_SUFFIXES, ""));
    let parent = suffix.split_once('.').map(|(_, parent)| parent);
    let is_excepted = || entries(registries).any(|entry| entry.strip_prefix('!') == Some(suffix));
    let covers = |entry: &&str| match entry.strip_prefix("*.") {
        Some(base) => is_within(base, suffix) || (parent == Some(base) && !is_excepted()),
        None => is_within(entry, suffix),
    };
    let meets = |entry: &&str| covers(entry) || is_within(suffix, entry.trim_start_matches("*."));
    let registry = entries(registries).filter(|entry| !entry.starts_with('!')).find(covers);
    match registry.or_else(|| entries(MULTI_TENANT).chain(entries(private)).find(meets)) {
        None => Ok(()),
        Some(entry) => Err(format!(
            "anyone can get a name under {}, so `*.{suffix}` could reach a stranger's host",
            entry.trim_start_matches("*.")
        )),
    }
}

fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.lines().filter(|line| !line.is_empty() && !line.starts_with("//"))
}

/// Whether the name is the domain, or lies beneath it.
fn is_within(name: &str, domain: &str) -> bool {
    name.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}
