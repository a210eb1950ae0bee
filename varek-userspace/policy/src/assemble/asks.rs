//! The plain rules that an `ask` brings with it, so that tables need only know allow and deny.

use varek_common::flags::PATH;

use super::derive::derived_rule;
use crate::{FlagTest, Kind, Options, Pattern, Rule, Verb};

/// The rule with its neighbours. `unfollowed` are its spellings through links that an agent could have made, or with
/// other escapes: those must not come to a person, nor slip to a later allow.
pub fn accompanied(rule: Rule, unfollowed: Vec<Pattern>) -> impl Iterator<Item = Rule> {
    let options = Options { subject: rule.options.subject.clone(), ..Options::default() };
    // An `O_PATH` open confers nothing and always goes on. Allowing it makes lookups pass, as `fstat` of an approved
    // file must, and keeps what an approval can change from being mapped executable without an exec rule.
    let stand_in = (rule.options.ask && rule.kind == Kind::Path).then(|| {
        let flags = FlagTest { mask: rule.flags.mask | PATH, value: rule.flags.value | PATH, ..rule.flags };
        let text = format!("lookups for `{}`", rule.origin.text);
        Rule {
            flags,
            options: options.clone(),
            ..derived_rule(Verb::Allow, rule.kind, rule.patterns.clone(), text)
        }
    });
    let refusal = (!unfollowed.is_empty()).then(|| {
        let way =
            if rule.kind == Kind::Request { "other escapes" } else { "a link that an agent could have made" };
        let text = format!("`{}` leads here through {way}", rule.origin.text);
        let (flags, argv) = (rule.flags, rule.argv.clone());
        Rule { flags, argv, options, ..derived_rule(Verb::Deny, rule.kind, unfollowed, text) }
    });
    stand_in.into_iter().chain([rule]).chain(refusal)
}
