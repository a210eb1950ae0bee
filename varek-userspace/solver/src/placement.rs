//! Which classes of call the table cannot settle.

use rustc_hash::FxHashSet;
use varek_common::flags;
use varek_common::table::{HEADER_CELLS, Header, Rights, Table};
use varek_policy::{FlagMatch, Kind, Layers, Lookups, Network, Placement, Rule, RuleId, Settings, Verb};

use crate::Compiled;
use crate::index::rules;
use crate::words::{ones, tested_bits, words};

const ASKED: &str = "an `ask` rule can make the call wait";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placed {
    pub placement: Placement,
    /// For each routed class: its field's name in [`Placement`], why it is routed, and the rule behind that.
    pub causes: Vec<(&'static str, &'static str, Option<RuleId>)>,
}

/// Without a table, as on the `notify` backend, the mediator takes every class that is decided at all.
pub fn place(layers: &Layers, settings: &Settings, table: Option<&Compiled>) -> Placed {
    let mut placed = Placed::default();
    if settings.lookups == Lookups::Strict {
        placed.placement.probes = true;
        placed.causes.push((
            "probes",
            "`lookups strict` decides calls that the hooks see without a path",
            None,
        ));
    }
    if settings.subagents.iter().any(|declared| declared.confined) {
        placed.placement.signals = true;
        placed.causes.push(("signals", "a confined sub-agent may signal only its own processes", None));
    }
    match table.and_then(|compiled| Some((*compiled.table()?.header(), &compiled.cells))) {
        Some((header, cells)) => {
            let rows = cells[HEADER_CELLS as usize..].iter().step_by(header.row_cells.max(1) as usize);
            let rights: FxHashSet<_> = rows.map(|&cell| Rights(cell)).collect();
            placed.route_opens(layers, &header, &rights);
            placed.route_launches(layers, &rights);
            placed.route_asks(layers);
            if settings.network == Network::Private {
                placed.route_network(layers, &rights);
            }
        }
        None => placed.route_everything(settings),
    }
    placed
}

impl Placed {
    fn route_everything(&mut self, settings: &Settings) {
        let Placement { opens, changes, lookups, launches, mappings, connects, binds, sends, .. } =
            &mut self.placement;
        let reason = "there is no table in the kernel";
        opens.push(FlagMatch { mask: 0, value: 0 });
        self.causes.push(("opens", reason, None));
        let lookups = (settings.lookups != Lookups::Pass).then_some(("lookups", lookups));
        let others = [
            ("launches", launches),
            ("mappings", mappings),
            ("connects", connects),
            ("binds", binds),
            ("sends", sends),
        ];
        for (class, routed) in [("changes", changes)].into_iter().chain(lookups).chain(others) {
            *routed = true;
            self.causes.push((class, reason, None));
        }
    }

    /// Routes each word that a hook would take for another, if some state treats the two differently.
    fn route_opens(&mut self, layers: &Layers, header: &Header, rights: &FxHashSet<Rights>) {
        let path_rules = || rules(layers).filter(|(_, rule)| rule.kind == Kind::Path);
        let mut bits = path_rules().fold(flags::CREAT, |bits, (_, rule)| bits | tested_bits(&rule.flags));
        if bits & flags::DSYNC != 0 {
            bits |= flags::SYNC;
        }
        let differ = |one, other| {
            let (one, other) = (header.right_to_open(one), header.right_to_open(other));
            one != other && rights.iter().any(|state| state.include(one) != state.include(other))
        };
        let asked: FxHashSet<_> =
            layers.asks().filter(|rule| rule.kind == Kind::Path).map(|rule| rule.flags).collect();
        // The mediator then makes the links too, and so alone knows which files with several the run may change.
        let writing = if asked.is_empty() { 0 } else { flags::WRITING };
        // An `O_PATH` open is never decided.
        bits = (bits | writing) & !flags::PATH;
        let is_asked =
            |word: &u32| word & writing != 0 || asked.iter().any(|test| test.holds_for_open(*word));
        let mut routed: FxHashSet<_> = words(bits).filter(is_asked).collect();
        let mut explained = FxHashSet::default();
        for word in words(bits) {
            let visible = word & !flags::HIDDEN_FROM_HOOK;
            let seen = visible | if word & flags::SYNC != 0 { flags::DSYNC } else { 0 };
            let (reason, taken_for) = if differ(word, seen) && differ(word, visible) {
                ("the hook cannot see O_CLOEXEC or O_LARGEFILE", visible)
            } else if differ(word, seen) {
                ("the kernel adds O_DSYNC to O_SYNC before the hook", seen)
            } else if word & flags::CREAT != 0 && differ(word, flags::MAKE) {
                ("the hook that allows a new file cannot see the open's flags", flags::MAKE)
            } else {
                continue;
            };
            routed.insert(word);
            if explained.insert(reason) {
                let tells =
                    |rule: &Rule| rule.flags.holds_for_open(word) != rule.flags.holds_for_open(taken_for);
                self.causes.push((
                    "opens",
                    reason,
                    path_rules().find(|(_, rule)| tells(rule)).map(|(id, _)| id),
                ));
            }
        }
        self.placement.opens = cover(&routed, bits);
    }

    fn route_launches(&mut self, layers: &Layers, rights: &FxHashSet<Rights>) {
        for (id, _) in rules(layers).filter(|(_, rule)| rule.options.subagent.is_some()) {
            self.placement.launches = true;
            self.causes.push(("launches", "a sub-agent is moved to its own cgroup as it starts", Some(id)));
        }
        if rights.iter().any(|state| state.include(Rights::GRANTED_LAUNCH) && !state.include(Rights::LAUNCH))
        {
            self.placement.launches = true;
            let causes = rules(layers).filter(|(_, rule)| !rule.argv.is_empty());
            self.causes.extend(causes.map(|(id, _)| ("launches", "the hook cannot see arguments", Some(id))));
        }
    }

    /// A hook cannot wait for an answer.
    fn route_asks(&mut self, layers: &Layers) {
        for (id, rule) in rules(layers).filter(|(_, rule)| rule.options.ask && !rule.patterns.is_empty()) {
            let Placement { changes, launches, connects, binds, .. } = &mut self.placement;
            let (class, routed) = match rule.kind {
                Kind::Path => {
                    self.causes.push(("opens", ASKED, Some(id)));
                    ("changes", changes)
                }
                Kind::Exec => ("launches", launches),
                Kind::Unix | Kind::Address | Kind::Name => ("connects", connects),
                Kind::Listen => ("binds", binds),
                Kind::Request | Kind::Mcp | Kind::Credential => continue,
            };
            *routed = true;
            self.causes.push((class, ASKED, Some(id)));
        }
    }

    fn route_network(&mut self, layers: &Layers, rights: &FxHashSet<Rights>) {
        self.placement.connects = true;
        self.causes.push((
            "connects",
            "`network private` needs a host socket for each outside address",
            None,
        ));
        if rights.iter().any(|state| state.include(Rights::LISTEN)) {
            self.placement.binds = true;
            let allows =
                rules(layers).filter(|(_, rule)| rule.kind == Kind::Listen && rule.verb == Verb::Allow);
            let own =
                allows.max_by_key(|(id, _)| layers.0[id.layer as usize].role == varek_policy::Role::Policy);
            let reason = "`network private` needs a host socket to listen for outside callers";
            self.causes.push(("binds", reason, own.map(|(id, _)| id)));
        }
    }
}

/// A few matches that hold for these words and no other decidable one. Each grows from a word by freeing bits.
fn cover(routed: &FxHashSet<u32>, bits: u32) -> Vec<FlagMatch> {
    let mut matches: Vec<FlagMatch> = Vec::new();
    for word in words(bits).filter(|word| routed.contains(word)) {
        if matches.iter().any(|known| word & known.mask == known.value) {
            continue;
        }
        let mask = ones(bits).fold(bits, |mask, bit| {
            let wider = mask & !bit;
            let mut covered = words(bits & !wider).map(|free| word & wider | free);
            if covered.all(|word| routed.contains(&word) || !flags::decidable(word)) { wider } else { mask }
        });
        matches.push(FlagMatch { mask, value: word & mask });
    }
    matches
}
