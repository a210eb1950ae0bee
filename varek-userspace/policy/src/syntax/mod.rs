//! Policy text to rules, settings and expectations.

pub(crate) mod clause;
mod coherence;
mod declare;
pub(crate) mod directive;
pub(crate) mod host;
pub(crate) mod lexer;
mod options;
pub(crate) mod pattern;
mod rule;
pub(crate) mod server;
mod tenants;
pub(crate) mod traffic;
mod trust;
pub(crate) mod url;

use std::sync::Arc;

pub use lexer::quote;
use lexer::{Variables, Word, Words};

use crate::error::Fault;
use crate::{Access, Error, Expectation, Layer, Origin, Probe, Role, Rule, Token, Verb, printable};

/// The most text in one layer, its includes counted.
pub const MAX_POLICY_BYTES: usize = 32 << 20;
/// The most rules and expectations in one layer.
pub const MAX_RULES: usize = 200_000;
/// A short address rule can spell hundreds of tokens, so the text's size does not bound the rules'.
const MAX_PATTERN_BYTES: usize = 128 << 20;

const VERBS: &[(&str, Verb)] = &[("allow", Verb::Allow), ("deny", Verb::Deny)];
const UNSUPPORTED: &[&str] = &["step_up", "defer"];

/// The rules of a text, one for each rule line and in their order. The file system is not consulted, so there are
/// no variables, includes or derived rules.
pub fn parse_layer(role: Role, name: &str, text: &[u8]) -> Result<Layer, Error> {
    let mut document = Document::default();
    document.read(name, text, &[], &mut NoImports)?;
    if role != Role::Plan {
        document.check_coherence()?;
    }
    Ok(Layer { role, rules: document.rules })
}

/// What the texts of one layer have said so far.
#[derive(Default)]
pub(crate) struct Document {
    pub rules: Vec<Rule>,
    pub expectations: Vec<Expectation>,
    pub chosen: directive::Chosen,
    pub declared: declare::Declared,
    text_bytes: usize,
    pattern_bytes: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Import {
    File,
    Profile,
}

/// Finds what `include` and `use` name, and reads it into the document.
pub(crate) trait Importer {
    /// Any error but [`Error::Text`] is reported at the importing line.
    fn import(&mut self, import: Import, name: &[u8], document: &mut Document) -> Result<(), Error>;
}

struct NoImports;

impl Importer for NoImports {
    fn import(&mut self, _: Import, _: &[u8], _: &mut Document) -> Result<(), Error> {
        Err(Error::Refused("`include` and `use` are not available here".into()))
    }
}

#[derive(Clone, Copy)]
enum Statement {
    Rule(Verb),
    Ask,
    Import(Import),
    Expect,
    Require,
    Limit,
    Record,
    Lookups,
    Network,
    Proxy,
    Credential,
    McpServer,
    Trust,
}

const STATEMENTS: &[(&str, Statement)] = &[
    ("allow", Statement::Rule(Verb::Allow)),
    ("deny", Statement::Rule(Verb::Deny)),
    ("ask", Statement::Ask),
    ("include", Statement::Import(Import::File)),
    ("use", Statement::Import(Import::Profile)),
    ("expect", Statement::Expect),
    ("require", Statement::Require),
    ("limit", Statement::Limit),
    ("record", Statement::Record),
    ("lookups", Statement::Lookups),
    ("network", Statement::Network),
    ("proxy", Statement::Proxy),
    ("credential", Statement::Credential),
    ("mcp", Statement::McpServer),
    ("trust", Statement::Trust),
];

impl Document {
    pub fn read(
        &mut self,
        name: &str,
        text: &[u8],
        variables: &Variables,
        importer: &mut dyn Importer,
    ) -> Result<(), Error> {
        let file: Arc<str> = printable(name.as_bytes()).into();
        self.text_bytes += text.len();
        if self.text_bytes > MAX_POLICY_BYTES {
            return Err(too_large(&file));
        }
        for line in lexer::lines(&file, text) {
            let (number, line) = line?;
            let locate = |fault: Fault| fault.in_line(&file, number, line);
            let mut words = Words::new(line, variables).map_err(locate)?;
            if words.peek().is_none() {
                continue;
            }
            let text = printable(&line[words.span.clone()]);
            let origin = Origin { file: file.clone(), line: number, text, because: None };
            if let Some((import, name)) = self.statement(&mut words, origin).map_err(locate)? {
                importer.import(import, &name.bytes, self).map_err(|error| match error {
                    Error::Text(_) => error,
                    _ => locate(name.fault(error.to_string())),
                })?;
            }
        }
        Ok(())
    }

    /// Returns the import that the line asks for, if it does.
    fn statement(&mut self, words: &mut Words, origin: Origin) -> Result<Option<(Import, Word)>, Fault> {
        if let Some(word) = words.peek().filter(|word| UNSUPPORTED.iter().any(|form| word.is(form))) {
            return Err(unsupported(word, &word.text()));
        }
        let mut import = None;
        let (chosen, declared) = (&mut self.chosen, &mut self.declared);
        match words.choose("statement", STATEMENTS)? {
            statement @ (Statement::Rule(_) | Statement::Ask) => {
                let rule = match statement {
                    Statement::Rule(verb) => rule::parse(verb, words, origin, declared)?,
                    _ => rule::parse_ask(words, origin, declared)?,
                };
                self.pattern_bytes += weight(&rule);
                self.rules.push(rule);
            }
            Statement::McpServer => self.rules.push(server::parse(words, origin, declared)?),
            Statement::Proxy => declared.proxy_line(words, origin)?,
            Statement::Credential => declared.credential(words, origin)?,
            Statement::Import(kind) => import = Some((kind, words.need("a name")?)),
            Statement::Expect => self.expectations.push(expectation(words, origin)?),
            Statement::Require => directive::require(words, declared)?,
            Statement::Trust => trust::parse(words, origin, declared)?,
            Statement::Limit => directive::limit(words, &mut chosen.limits)?,
            Statement::Record => _ = chosen.record.get_or_insert(words.choose("setting", directive::RECORD)?),
            Statement::Lookups => {
                _ = chosen.lookups.get_or_insert(words.choose("setting", directive::LOOKUPS)?)
            }
            Statement::Network => {
                _ = chosen.network.get_or_insert(words.choose("setting", directive::NETWORK)?)
            }
        }
        words.finish()?;
        if self.rules.len() + self.expectations.len() > MAX_RULES || self.pattern_bytes > MAX_PATTERN_BYTES {
            let reason =
                format!("more than {MAX_RULES} rules, or {} MiB of patterns", MAX_PATTERN_BYTES >> 20);
            return Err(Fault::new(words.span.clone(), reason)
                .fix("name folders and blocks in place of their members"));
        }
        Ok(import)
    }
}

fn weight(rule: &Rule) -> usize {
    let tokens = rule.patterns.iter().chain(&rule.argv).flat_map(|pattern| &pattern.0);
    tokens
        .map(|token| size_of::<Token>() + if let Token::Literal(bytes) = token { bytes.len() } else { 0 })
        .sum()
}

fn expectation(words: &mut Words, mut origin: Origin) -> Result<Expectation, Fault> {
    let verb = words.choose("verb", VERBS)?;
    let access = words.choose("kind of access", Access::NAMED)?;
    let target = words.need("a path or an address")?;
    let mut arguments = Vec::new();
    while let Some(word) = words.next() {
        if word.is("because") {
            origin.because = Some(words.need("a reason in double quotes")?.text());
            break;
        }
        arguments.push(word.bytes);
    }
    let mut probe = Probe::new(access, &target.bytes, &arguments).map_err(|reason| target.fault(reason))?;
    if probe.path_mut().is_some_and(|path| !path.starts_with(b"/")) {
        return Err(target
            .fault("this path is not absolute")
            .fix("start it with `/`, `~/` or `${WORKSPACE}/`"));
    }
    Ok(Expectation { verb, probe, origin })
}

fn unsupported(word: &Word, form: &str) -> Fault {
    let fault = word.fault(format!("`{form}` is not supported by this version"));
    fault.fix("it cannot be enforced, so the policy is refused; remove the line to run without it")
}

pub(crate) fn too_large(name: &str) -> Error {
    Error::Refused(format!(
        "{name} is too large: a policy with its includes may hold {} MiB",
        MAX_POLICY_BYTES >> 20
    ))
}
