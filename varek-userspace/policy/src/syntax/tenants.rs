//! Domains beneath which strangers can get names, so that no wildcard may allow them.

use std::sync::LazyLock;

use rustc_hash::{FxHashMap, FxHashSet};

/// The rules of the Public Suffix List, one a line. `*.NAME` makes each name in NAME a suffix, and `!NAME` excepts one.
const PUBLIC_SUFFIXES: &str = include_str!("../../data/public_suffixes.txt");
const PRIVATE_SECTION: &str = "// ===BEGIN PRIVATE DOMAINS===";
const MULTI_TENANT: &str = include_str!("../../data/multi_tenant.txt");

/// Built only for a policy that allows a wildcard.
static SHARED: LazyLock<Shared> = LazyLock::new(Shared::read);

struct Shared {
    /// Each shared domain and all above it, with that domain.
    above: FxHashMap<&'static str, &'static str>,
    /// The registries' own rules, as written.
    registries: FxHashSet<&'static str>,
    /// Services, all of whose names are refused.
    services: FxHashSet<&'static str>,
}

impl Shared {
    fn read() -> Self {
        let (public, private) = PUBLIC_SUFFIXES.split_once(PRIVATE_SECTION).unwrap_or((PUBLIC_SUFFIXES, ""));
        let entries = |list: &'static str| list.lines().filter(|line| !line.starts_with("//"));
        let base = |entry: &'static str| entry.trim_start_matches("*.");
        let services = entries(private).chain(entries(MULTI_TENANT)).map(base);
        let domains = entries(public).map(base).chain(services.clone());
        let mut above = FxHashMap::default();
        above.extend(domains.clone().flat_map(|domain| ancestors(domain).map(move |name| (name, domain))));
        above.extend(domains.map(|domain| (domain, domain)));
        Self { above, registries: entries(public).collect(), services: services.collect() }
    }
}

/// Why `*.SUFFIX` would cover hosts of strangers, if it would.
pub(super) fn check(suffix: &str) -> Result<(), String> {
    let Shared { above, registries, services } = &*SHARED;
    let is_registry =
        ancestors(suffix).nth(1).is_some_and(|parent| registries.contains(&*format!("*.{parent}")))
            && !registries.contains(&*format!("!{suffix}"));
    let service = ancestors(suffix).find(|name| services.contains(name));
    match service.or(is_registry.then_some(suffix)).or(above.get(suffix).copied()) {
        None => Ok(()),
        Some(domain) => Err(format!(
            "anyone can get a name under {domain}, so `*.{suffix}` could reach a stranger's host"
        )),
    }
}

/// The name, then each domain above it.
fn ancestors(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| Some(name.split_once('.')?.1))
}
