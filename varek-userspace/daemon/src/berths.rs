//! Berths: a ring and a list of mounts, in one slot of their shelves.
//!
//! Making one takes two RCU grace periods, longer than all the rest of a run's start, so a few are kept ready.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use varek_common::run::{Estate, RING_BYTES, RUN_SLOTS};
use varek_sys::bpf::{Map, MapKind};

use crate::error::{Doing, Error};
use crate::lock;
use crate::shelf::Shelf;

pub const RING: MapKind = MapKind::Ring { bytes: RING_BYTES };
pub const ESTATE: MapKind = MapKind::Array { value_size: size_of::<Estate>(), entries: 1 };
const SPARES: usize = 4;

pub struct Berth {
    pub slot: u32,
    pub ring: Map,
}

pub struct Berths {
    rings: Shelf,
    estates: Shelf,
    state: Mutex<State>,
}

struct State {
    taken: HashSet<u32>,
    spares: Vec<Berth>,
    spares_coming: usize,
}

impl Berths {
    /// Keeps the berths of live runs, and clears the others away.
    pub fn new(rings: Shelf, estates: Shelf, taken: HashSet<u32>) -> Result<Arc<Self>, Error> {
        for shelf in [&rings, &estates] {
            shelf.clear_all_but(|slot| taken.contains(&slot))?;
        }
        let berths = Arc::new(Self {
            rings,
            estates,
            state: State { taken, spares: Vec::new(), spares_coming: 0 }.into(),
        });
        berths.restock();
        Ok(berths)
    }

    /// A berth that no run has used.
    pub fn take(self: &Arc<Self>) -> Result<Berth, Error> {
        let spare = lock(&self.state).spares.pop();
        self.restock();
        spare.map_or_else(|| self.make(), Ok)
    }

    pub fn release(&self, slot: u32) -> Result<(), Error> {
        self.rings.clear(slot).and(self.estates.clear(slot))?;
        lock(&self.state).taken.remove(&slot);
        Ok(())
    }

    fn restock(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        while state.spares.len() + state.spares_coming < SPARES {
            let berths = self.clone();
            let work = move || {
                let made = berths.make();
                let mut state = lock(&berths.state);
                state.spares_coming -= 1;
                state.spares.extend(made);
            };
            if std::thread::Builder::new().spawn(work).is_err() {
                return;
            }
            state.spares_coming += 1;
        }
    }

    fn make(&self) -> Result<Berth, Error> {
        let ring = Map::create(RING).doing("create the run's ring")?;
        let estate = Map::create(ESTATE).doing("create the run's list of mounts")?;
        let free = {
            let taken = &mut lock(&self.state).taken;
            (0..RUN_SLOTS as u32).find(|&slot| taken.insert(slot))
        };
        let slot = free.ok_or_else(|| Error::Refused("this host has no room for another ring".into()))?;
        let filled = self.rings.put(slot, &ring).and_then(|()| self.estates.put(slot, &estate));
        filled.map(|()| Berth { slot, ring }).or_else(|error| self.release(slot).and(Err(error)))
    }
}
