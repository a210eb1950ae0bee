//! What each layer says of the text that reaches a state, and the rights that follow.

use rustc_hash::FxHashSet;
use varek_common::table::Rights;
use varek_policy::Layer;

use crate::residual::{Effect, Positions, outcome};

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Label {
    /// For each layer, its [`outcome`] bits.
    pub outcomes: Vec<u32>,
    /// The effects of the `argv` rules that come before their layer's outcome, in order.
    pub conditions: Vec<u32>,
}

impl Label {
    pub fn read(&mut self, positions: &Positions, residual: &[u32], layers: usize) {
        self.outcomes.clear();
        self.outcomes.resize(layers, 0);
        self.conditions.clear();
        let (mut layer, mut decided, mut met) = (0, 0, FxHashSet::default());
        for (number, effect) in positions.matching(residual) {
            if effect.layer != layer {
                (layer, decided) = (effect.layer, 0);
            }
            if !effect.conditional {
                self.outcomes[layer as usize] |= effect.value & !decided;
                decided |= effect.decides;
            } else if effect.decides & !decided != 0 && met.insert(number) {
                self.conditions.push(number);
            }
        }
    }

    /// `writing` has the flag classes that hold a writing word.
    pub fn rights(&self, effects: &[Effect], layers: &[Layer], writing: u32) -> Rights {
        use outcome::*;
        let outcomes = &self.outcomes;
        let Some(everywhere) = outcomes.iter().copied().reduce(|a, b| a & b) else { return Rights::NONE };
        // Each layer's launch bits, if the arguments meet the `argv` rules with this outcome and no others.
        let launches = |met: u32| {
            (0..).zip(outcomes).map(move |(layer, plain)| {
                let mut conditions = self.conditions.iter().map(|&number| &effects[number as usize]);
                let decided = conditions.any(|effect| effect.layer == layer && effect.value == met);
                if decided { met } else { plain & (ALLOW_LAUNCH | DENY_LAUNCH) }
            })
        };
        let allowed = |met, first_launch: bool| {
            let exempt = |layer: &Layer| first_launch && layer.role.admits_first_launch();
            launches(met)
                .zip(layers)
                .all(|(bits, layer)| bits == ALLOW_LAUNCH || (bits == 0 && exempt(layer)))
        };
        let opens = everywhere & Rights::EVERY_OPEN.0;
        let hidden = outcomes.iter().any(|bits| bits & HIDE != 0);
        let denied = launches(ALLOW_LAUNCH).any(|bits| bits == DENY_LAUNCH);
        let named = [
            (Rights::LOOKUP, !hidden && (everywhere & LOOKUP != 0 || opens != 0)),
            (Rights::LAUNCH, allowed(DENY_LAUNCH, false)),
            (Rights::FIRST_LAUNCH, allowed(DENY_LAUNCH, true)),
            (Rights::GRANTED_LAUNCH, allowed(ALLOW_LAUNCH, !allowed(DENY_LAUNCH, true))),
            (Rights::MAP, allowed(ALLOW_LAUNCH, false) || (!denied && opens & writing == 0)),
            (Rights::CONNECT, everywhere & CONNECT != 0),
            (Rights::LISTEN, everywhere & LISTEN != 0),
        ];
        Rights(named.iter().filter(|(_, held)| *held).fold(opens, |rights, (right, _)| rights | right.0))
    }
}
