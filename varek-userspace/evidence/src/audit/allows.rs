//! Decides each allowed record again.

use std::sync::Arc;

use varek_checker::{Checker, Step};
use varek_common::Action;
use varek_policy::{Kind, Layer, Layers, Question, Role, Rule, Token, Verb, Verdict};

use super::exempt::Exemptions;
use crate::{DecisionRecord, Ground, MARK, Reason, display_safe};

/// How an allowed record was accounted for.
pub enum Finding {
    DecidedAgain,
    Exempt,
    Redacted,
    WithoutRules,
}

pub struct Rules {
    pub layers: Arc<Layers>,
    pub checker: Checker,
    shadow: Option<Checker>,
    tests_arguments: bool,
    tests_queries: bool,
}

impl Rules {
    pub fn new(layers: Arc<Layers>, shadow: Option<Arc<Layers>>) -> Self {
        let tests_queries = layers.rules().any(tests_query);
        let tests_arguments = [&layers]
            .into_iter()
            .chain(&shadow)
            .flat_map(|layers| layers.rules())
            .any(|rule| !rule.argv.is_empty());
        Self {
            tests_queries,
            checker: Checker::new(layers.clone()),
            layers,
            shadow: shadow.map(Checker::new),
            tests_arguments,
        }
    }

    /// The checker under which the record must hold. Its approval, if it has one, is checked apart.
    fn checker_for(&self, record: &DecisionRecord) -> &Checker {
        if record.approval.is_some() { self.checker.approved() } else { &self.checker }
    }

    pub fn check(&self, record: &DecisionRecord, exemptions: &mut Exemptions) -> Result<Finding, String> {
        let reason = Reason::from_name(&record.reason);
        if record.first || reason == Some(Reason::BootstrapExecAllow) {
            exemptions.first_launch(record)?;
        } else {
            exemptions.other_call(record);
        }
        if record.enforced && reason.is_none_or(|reason| reason.ground() != Ground::Certified) {
            return exemptions.check(record, self).map(|()| Finding::Exempt).map_err(str::to_owned);
        }
        let question = match record.question() {
            None if record.action == "file.chdir" => {
                Question::Open { path: &record.resolved, flags: record.flags }
            }
            question => question.ok_or("this VAREK cannot decide such a call again")?,
        };
        if record.check != "ok" {
            return Err("it has no accepted certificate".into());
        }
        if record.redacted {
            if let Some(kept) = memchr::memmem::find(&record.resolved, MARK.as_bytes()) {
                if matches!(question, Question::Request { .. })
                    && record.resolved[..kept].contains(&b'?')
                    && !self.tests_queries
                {
                    // No rule looks inside a query, so what was removed cannot matter.
                    return match self.checker_for(record).verdict(&question) {
                        Verdict::Satisfied => Ok(Finding::DecidedAgain),
                        verdict => Err(format!("the checker finds it {verdict}")),
                    };
                }
                return self
                    .could_allow(record, &question, &record.resolved[..kept])
                    .map(|()| Finding::Redacted);
            }
            let marked = |argument: &Vec<u8>| memchr::memmem::find(argument, MARK.as_bytes()).is_some();
            if record.known_action() != Some(Action::Exec) || !record.argv.iter().any(marked) {
                return Err("it is marked as redacted, but nothing was removed from it".into());
            } else if self.tests_arguments {
                return self.could_allow(record, &question, &record.resolved).map(|()| Finding::Redacted);
            }
        }
        self.check_certificate(record, &question)?;
        match &self.shadow {
            Some(shadow)
                if record.enforced
                    && record.approval.is_none()
                    && shadow.verdict(&question) != Verdict::Satisfied =>
            {
                Err("the dry run's policy would have refused it".into())
            }
            _ => Ok(Finding::DecidedAgain),
        }
    }

    /// The start of every allow rule's patterns, as far as it is literal.
    pub fn literal_starts(rules: &[Rule], kind: Kind) -> impl Iterator<Item = &[u8]> {
        let allows = rules.iter().filter(move |rule| rule.verb == Verb::Allow && rule.kind == kind);
        allows.flat_map(|rule| &rule.patterns).map(|pattern| match pattern.0.first() {
            Some(Token::Literal(start)) => start.as_slice(),
            _ => &[],
        })
    }

    fn check_certificate(&self, record: &DecisionRecord, question: &Question) -> Result<(), String> {
        let rule = record.cert_rule.and_then(|rule| rule.try_into().ok());
        let step = rule.zip(record.cert_witness.parse().ok()).map(|(rule, witness)| Step { rule, witness });
        let checked = if record.cert.is_empty() {
            let step = step.ok_or("its certificate is missing or malformed")?;
            self.checker.check_policy_step(question, &step)
        } else {
            let certificate: varek_checker::Certificate =
                record.cert.parse().map_err(|why| format!("{why}"))?;
            if certificate.policy_step(&self.layers) != step.as_ref() {
                return Err("`cert_rule` and `cert_witness` are not those of `cert`".into());
            }
            self.checker_for(record).check(question, &certificate)
        };
        checked.map_err(|why| format!("the checker rejects it: {why}"))
    }

    /// What is left of a redacted object must still fit some allow rule in every layer.
    fn could_allow(&self, record: &DecisionRecord, question: &Question, kept: &[u8]) -> Result<(), String> {
        let (kind, kept) = match question {
            Question::Open { .. } | Question::Lookup { .. } => (Kind::Path, kept),
            Question::Exec { first: false, .. } => (Kind::Exec, kept),
            Question::Unix { .. } => (Kind::Unix, kept.strip_prefix(b"unix:").unwrap_or(kept)),
            Question::Request { .. } => (Kind::Request, kept),
            Question::Mcp { .. } => (Kind::Mcp, kept),
            Question::Host { .. } => (Kind::Name, kept),
            _ => return Ok(()),
        };
        let fits = |start: &[u8]| start.iter().zip(kept).all(|(one, other)| one == other);
        // Only the policy itself needs a rule for each request.
        let needs_rule =
            |layer: &&Layer| layer.role == Role::Policy || !matches!(kind, Kind::Request | Kind::Mcp);
        match self
            .checker_for(record)
            .layers()
            .0
            .iter()
            .filter(needs_rule)
            .all(|layer| Self::literal_starts(&layer.rules, kind).any(fits))
        {
            true => Ok(()),
            false => Err(format!("no rule allows anything that starts with {}", display_safe(kept))),
        }
    }
}

/// Whether a request rule asks more of a query than `?**` does.
fn tests_query(rule: &Rule) -> bool {
    let admits_any = |tokens: &[Token]| match tokens {
        [.., Token::Literal(bytes), Token::Any] => bytes.ends_with(b"?"),
        _ => tokens == [Token::Any],
    };
    rule.kind == Kind::Request
        && rule.patterns.iter().any(|pattern| pattern.covers_queries() && !admits_any(&pattern.0))
}
