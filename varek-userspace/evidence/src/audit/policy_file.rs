//! Holds a stream against a policy file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use varek_policy::{Layer, MAX_POLICY_BYTES, Role, Rule, parse_layer};

use crate::error::Doing;
use crate::{Error, Policy, display_path, rules, sha256_hex};

pub struct PolicyFile {
    pub name: String,
    pub sha256: String,
    pub text: Vec<u8>,
}

impl PolicyFile {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let (file, mut text) = (File::open(path).doing("open", path)?, Vec::new());
        file.take(MAX_POLICY_BYTES as u64 + 1).read_to_end(&mut text).doing("read", path)?;
        Ok(Self { name: display_path(path), sha256: sha256_hex(&text), text })
    }

    /// The file that the stream names, if it is still there and unchanged.
    pub fn named_by(policy: &Policy) -> Option<Self> {
        let path = Some(Path::new(&policy.path)).filter(|path| path.is_file())?;
        Self::read(path).ok().filter(|file| file.sha256 == policy.sha256)
    }

    pub fn layer(&self) -> Result<Layer, varek_policy::Error> {
        parse_layer(Role::Policy, &self.name, &self.text)
    }

    /// A matching digest is not enough, since the audit decides by the rules that the stream carries. Gives a note
    /// on what the file does not account for.
    pub fn compare(&self, policy: &Policy) -> Result<Option<String>, String> {
        let Ok(layer) = self.layer() else {
            return Ok(Some(format!(
                "{} uses variables or other files, so only its digest was compared",
                self.name
            )));
        };
        let own = policy.deciding(false).0.iter().filter(|layer| layer.role == Role::Policy);
        let mut expected = layer.rules.iter().peekable();
        let mut others = 0;
        for (index, carried) in own.flat_map(|layer| &layer.rules).enumerate() {
            // A sub-agent's rule is whole only in that sub-agent's layers.
            let subject =
                policy.confined.iter().find(|known| carried.options.subject.as_ref() == Some(&known.name));
            let layer =
                subject.and_then(|subject| subject.layers.0.iter().find(|layer| layer.role == Role::Policy));
            let carried = layer.and_then(|layer| layer.rules.get(index)).unwrap_or(carried);
            let found = expected.next_if(|rule| is_same(rule, carried)).is_some();
            let opens = !carried.flags.lookup && carried.flags.value & varek_common::flags::PATH == 0;
            others += usize::from(!found && carried.may_allow() && opens);
        }
        match expected.next() {
            Some(rule) => Err(format!("the stream's rules lack line {} of {}", rule.origin.line, self.name)),
            None => Ok((others > 0)
                .then(|| format!("the run also had {others} allow rules that {} lacks", self.name))),
        }
    }
}

/// Loading a policy adds a rule's forms through symbolic links after those that were written, and a profile's key.
fn is_same(written: &Rule, carried: &Rule) -> bool {
    let head = |rule: &Rule| (rule.origin.line, rule.verb, rule.kind, rule.flags);
    let mut options = carried.options.clone();
    options.credential.take_if(|used| used.is_profiles);
    head(written) == head(carried)
        && written.options == options
        && rules::store_patterns(&carried.patterns).starts_with(&rules::store_patterns(&written.patterns))
        && rules::store_patterns(&carried.argv) == rules::store_patterns(&written.argv)
}
