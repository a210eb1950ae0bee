//! Checking a decision about a name, a request or an MCP call. Each may have several texts that rules match.

use std::net::{IpAddr, SocketAddr};

use varek_policy::{Kind, Pattern, Question, Role, Token, Verb, Verdict};

use crate::decision::{destination, key};
use crate::matching::{Hit, matches, witnessed};
use crate::{Certificate, Checker, Rejected, Step};

const MAX_NAME: usize = 4095;
const MAX_REQUEST: usize = 16 << 10;

/// The blocks that no name reaches: first address and length.
const SPECIAL_V4: [(u32, u32); 7] = [
    (0, 8),
    (127 << 24, 8),
    (0xa9fe << 16, 16),
    (224 << 24, 3),
    (0x6464_64c8, 32),
    (0xa83f_8110, 32),
    (0xc000_00c0, 32),
];
const SPECIAL_V6: [(u128, u32); 6] = [
    (0, 96),
    (0xfe80 << 112, 10),
    (0xff << 120, 8),
    (0xfd00_0ec2 << 96, 32),
    (0xfd20_00ce << 96 | 0x254, 128),
    (0xfd00_00c1 << 96 | 0xa9fe_a9fe, 128),
];
/// The blocks whose last 32 bits are an IPv4 address: mapped, and the two of NAT64.
const HOLDING_V4: [(u128, u32); 3] = [(0xffff << 32, 96), (0x64_ff9b << 96, 96), (0x64_ff9b_0001 << 80, 48)];

/// One layer's verdict, and the rule behind it if one is needed.
type Outcome<'a> = (Verdict, Option<Hit<'a>>);

pub(crate) struct Traffic<'a> {
    texts: Vec<(Kind, Vec<u8>)>,
    layers: Vec<Outcome<'a>>,
}

impl Checker {
    /// `None` for a question of another kind.
    pub(crate) fn traffic(&self, question: &Question) -> Option<Result<Traffic<'_>, Rejected>> {
        let named = |name: &str, port: u16| (Kind::Name, format!("{name}:{port}").into_bytes());
        let texts = match *question {
            Question::Dial { address, names } => {
                let names = names.iter().map(|name| named(name, address.port()));
                [(Kind::Address, key(destination(address)))].into_iter().chain(names).collect()
            }
            Question::Host { name, port } => vec![named(name, port)],
            Question::Request { object } => vec![(Kind::Request, object.to_vec())],
            Question::Mcp { object } => {
                let url = object.iter().take_while(|&&byte| byte != b'#');
                vec![
                    (Kind::Mcp, object.to_vec()),
                    (Kind::Request, b"POST ".iter().chain(url).copied().collect()),
                ]
            }
            _ => return None,
        };
        Some(self.decide_traffic(question, texts))
    }

    fn decide_traffic(
        &self,
        question: &Question,
        texts: Vec<(Kind, Vec<u8>)>,
    ) -> Result<Traffic<'_>, Rejected> {
        let numeric_only = matches!(*question, Question::Dial { address, .. } if is_special(address));
        let mut hits = Vec::new();
        for (kind, text) in &texts {
            let longest = if *kind == Kind::Name { MAX_NAME } else { MAX_REQUEST };
            let count = |wanted| text.iter().filter(|&&byte| byte == wanted).count();
            let is_ambiguous =
                (*kind == Kind::Request && count(b'?') > 1) || (*kind == Kind::Mcp && count(b'#') != 2);
            if text.len() > longest || is_ambiguous || self.layers.0.is_empty() {
                return Err(Rejected::Undecidable);
            }
            let holds = |hit: &Hit| match kind {
                Kind::Name => !numeric_only || hit.rule.verb == Verb::Deny,
                Kind::Request => {
                    !text.contains(&b'?')
                        || hit
                            .rule
                            .patterns
                            .iter()
                            .any(|pattern| names_a_query(pattern) && matches(pattern, text))
                }
                _ => true,
            };
            hits.extend(self.index.hits(&self.layers, &[*kind], text).into_iter().filter(holds));
        }
        hits.sort_by_key(|hit| hit.index);
        let mut layers: Vec<_> =
            (0..self.layers.0.len()).map(|layer| self.decide_layer(question, layer, &hits)).collect();
        if layers.iter().all(|(verdict, _)| *verdict == Verdict::Satisfied) {
            self.hold_credential(&mut layers);
        }
        Ok(Traffic { texts, layers })
    }

    fn decide_layer<'a>(&self, question: &Question, layer: usize, hits: &[Hit<'a>]) -> Outcome<'a> {
        let (role, [has_requests, has_mcp]) = (self.layers.0[layer].role, self.speaks[layer]);
        let is_outer = matches!(role, Role::Keystone | Role::Ceiling);
        let is_silent = is_outer && !has_requests && !has_mcp;
        let mut own = hits.iter().copied().filter(|hit| hit.layer == layer);
        let (hit, passes) = match question {
            Question::Request { .. } => (own.next(), is_silent || (role == Role::Plan && !has_requests)),
            Question::Mcp { .. } => {
                let post = own.clone().find(|hit| is_outer && hit.rule.kind == Kind::Request);
                let post =
                    post.filter(|post| !has_mcp || post.rule.verb == Verb::Deny).map(|post| post.index);
                (own.find(|hit| hit.rule.kind == Kind::Mcp || Some(hit.index) == post), is_silent)
            }
            _ => (own.next(), false),
        };
        match hit {
            Some(Hit { rule, .. }) => (crate::decision::verdict_of(rule), hit),
            None if passes => (Verdict::Satisfied, None),
            None => (Verdict::Unknown, None),
        }
    }

    fn hold_credential(&self, outcomes: &mut [Outcome]) {
        let role = |layer: usize| self.layers.0[layer].role;
        let own = outcomes.iter().filter_map(|(_, hit)| *hit).rfind(|hit| role(hit.layer) == Role::Policy);
        let Some(credential) = own.and_then(|hit| hit.rule.options.credential.as_ref()) else { return };
        let named = self.index.hits(&self.layers, &[Kind::Credential], credential.name.as_bytes());
        for (layer, outcome) in
            outcomes.iter_mut().enumerate().filter(|(layer, _)| role(*layer) == Role::Plan)
        {
            if named.iter().find(|hit| hit.layer == layer).is_none_or(|hit| hit.rule.verb == Verb::Deny) {
                *outcome = (Verdict::Unknown, None);
            }
        }
    }
}

impl Traffic<'_> {
    pub fn verdict(&self) -> Verdict {
        self.layers.iter().map(|(verdict, _)| *verdict).max().unwrap_or(Verdict::Unknown)
    }

    pub fn check(&self, certificate: &Certificate) -> Result<(), Rejected> {
        if certificate.steps.len() != self.layers.len() || certificate.word.is_some() {
            return Err(Rejected::Layers);
        }
        certificate
            .steps
            .iter()
            .enumerate()
            .try_for_each(|(layer, step)| self.check_step(layer, step.as_ref()))
    }

    /// Checks one layer's step, and that the others allow the call.
    pub fn check_one(&self, layer: usize, step: &Step) -> Result<(), Rejected> {
        match self.layers.iter().position(|(verdict, _)| *verdict != Verdict::Satisfied) {
            Some(layer) => Err(Rejected::NotAllowed { layer }),
            None => self.check_step(layer, Some(step)),
        }
    }

    fn check_step(&self, layer: usize, step: Option<&Step>) -> Result<(), Rejected> {
        match (self.layers[layer], step) {
            ((Verdict::Unknown | Verdict::Unsatisfied, _), _) => Err(Rejected::NotAllowed { layer }),
            ((_, None), None) => Ok(()),
            ((_, Some(Hit { index, rule, .. })), Some(step)) if index == step.rule as usize => {
                let shown = self.texts.iter().filter(|(kind, _)| *kind == rule.kind).any(|(kind, text)| {
                    rule.patterns.iter().any(|pattern| witnessed(&step.witness, *kind, pattern, text))
                });
                if shown { Ok(()) } else { Err(Rejected::Witness { layer }) }
            }
            _ => Err(Rejected::WrongRule { layer }),
        }
    }
}

/// Whether the pattern spells out a `?`, or is the one that covers everything.
fn names_a_query(pattern: &Pattern) -> bool {
    let asks = |token: &Token| matches!(token, Token::Literal(bytes) if bytes.contains(&b'?'));
    pattern.0.iter().any(asks) || pattern.0 == [Token::Any]
}

fn is_special(address: SocketAddr) -> bool {
    let bits = match address.ip() {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().to_bits(),
        IpAddr::V6(v6) => v6.to_bits(),
    };
    let within = |&(first, length): &(u128, u32)| (bits ^ first) >> (128 - length) == 0;
    SPECIAL_V6.iter().any(within)
        || (HOLDING_V4.iter().any(within)
            && SPECIAL_V4.iter().any(|&(first, length)| (bits as u32 ^ first) >> (32 - length) == 0))
}
