//! How much a wildcard may tell the outside through the names that it looks up.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use varek_evidence::Reason;
use varek_policy::{HostName, Rule};

use crate::refusal::Refusal;
use crate::rules::cite;

const MAX_PREFIX: usize = 63;
const MINUTE: Duration = Duration::from_secs(60);

/// By the rule's file and text, so that a reload refills nothing.
#[derive(Default)]
pub struct Budgets(HashMap<(String, String), Spent>);

#[derive(Default)]
struct Spent {
    names: HashSet<String>,
    lookups: VecDeque<Instant>,
}

impl Budgets {
    /// Charges every wildcard among the rules, or none. Says whether the name was new to any.
    pub fn charge(
        &mut self,
        rules: &[&Rule],
        name: &str,
        lookup: bool,
        now: Instant,
    ) -> Result<bool, Refusal> {
        let mut charged = Vec::new();
        for rule in rules {
            let Some(HostName::Wildcard { suffix, names, rate }) = &rule.options.host else { continue };
            let key = (rule.origin.file.to_string(), rule.origin.text.clone());
            let spent = self.0.entry(key.clone()).or_default();
            while spent.lookups.pop_front_if(|then| now - *then >= MINUTE).is_some() {}
            let over =
                |what: String| Err(Refusal::new(Reason::DnsRefused, format!("{} allows {what}", cite(rule))));
            if name.len() > MAX_PREFIX + 1 + suffix.len() {
                return over(format!("{MAX_PREFIX} bytes before its suffix"));
            }
            if !spent.names.contains(name) && spent.names.len() >= *names as usize {
                return over(format!("{names} names in a run"));
            }
            if lookup && spent.lookups.len() >= *rate as usize {
                return over(format!("{rate} lookups in a minute"));
            }
            charged.push(key);
        }
        charged.dedup();
        let mut new = false;
        for key in charged {
            let spent = self.0.entry(key).or_default();
            new |= spent.names.insert(name.into());
            spent.lookups.extend(lookup.then_some(now));
        }
        Ok(new)
    }
}

#[test]
fn the_rate_recovers_after_a_minute_and_the_names_do_not() {
    use varek_policy::{Kind, Verb};
    let mut rule = Rule::new(Verb::Allow, Kind::Name, Vec::new(), Default::default());
    rule.options.host = Some(HostName::Wildcard { suffix: "w.test".into(), names: 2, rate: 1 });
    let (mut budgets, start) = (Budgets::default(), Instant::now());
    let mut charge = |name, minutes| {
        budgets.charge(&[&rule], name, true, start + MINUTE * minutes).map_err(|refusal| refusal.detail)
    };
    assert_eq!(charge("a.w.test", 0), Ok(true));
    assert_eq!(charge("a.w.test", 0), Err("the rule `: ` allows 1 lookups in a minute".into()));
    assert_eq!(charge("b.w.test", 0), Err("the rule `: ` allows 1 lookups in a minute".into()));
    assert_eq!(charge("c.w.test", 1), Ok(true));
    assert_eq!(charge("b.w.test", 2), Err("the rule `: ` allows 2 names in a run".into()));
    assert_eq!(charge("a.w.test", 2), Ok(false));
}
