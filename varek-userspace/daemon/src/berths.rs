//! Berths: a ring, its bell, a list of mounts and a map of named addresses, in one slot of their shelves.
//!
//! Making one takes RCU grace periods, longer than all the rest of a run's start, so a few are kept ready.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use varek_common::run::{Estate, RUN_SLOTS};
use varek_common::{named, ring};
use varek_sys::bpf::{Map, MapKind};

use crate::error::{Doing, Error};
use crate::lock;
use crate::shelf::Shelf;

pub const RING: MapKind = MapKind::Shared { bytes: size_of::<ring::Memory>() };
pub const BELL: MapKind = MapKind::Ring { bytes: 4096 };
pub const ESTATE: MapKind = MapKind::Array { value_size: size_of::<Estate>(), entries: 1 };
pub const ADDRESSES: MapKind = MapKind::Trie {
    key_size: size_of::<named::Key>(),
    value_size: size_of::<named::Entry>(),
    entries: named::MAX_ENTRIES,
};
const SPARES: usize = 4;

pub struct Berth {
    pub slot: u32,
    pub ring: Map,
    pub bell: Map,
    pub addresses: Map,
}

pub struct Berths {
    /// Of rings, bells, lists of mounts and named addresses.
    shelves: [Shelf; 4],
    state: Mutex<State>,
}

struct State {
    taken: HashSet<u32>,
    spares: Vec<Berth>,
    spares_coming: usize,
}

impl Berths {
    /// Keeps the berths of live runs, and clears the others away.
    pub fn new(shelves: [Shelf; 4], taken: HashSet<u32>) -> Result<Arc<Self>, Error> {
        for shelf in &shelves {
            shelf.clear_all_but(|slot| taken.contains(&slot))?;
        }
        let berths =
            Arc::new(Self { shelves, state: State { taken, spares: Vec::new(), spares_coming: 0 }.into() });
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
        self.on_each_shelf(|_, shelf| shelf.clear(slot))?;
        lock(&self.state).taken.remove(&slot);
        Ok(())
    }

    /// Side by side, so that the changes share their grace periods.
    fn on_each_shelf(&self, change: impl Fn(usize, &Shelf) -> Result<(), Error> + Sync) -> Result<(), Error> {
        let change = |index: usize| change(index, &self.shelves[index]);
        std::thread::scope(|scope| {
            let start = |index| std::thread::Builder::new().spawn_scoped(scope, move || change(index));
            let threads: Vec<_> = (0..self.shelves.len()).map(start).collect();
            threads.into_iter().enumerate().try_for_each(|(index, thread)| {
                thread.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(|| change(index))
            })
        })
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
        let bell = Map::create(BELL).doing("create the ring's bell")?;
        let estate = Map::create(ESTATE).doing("create the run's list of mounts")?;
        let addresses = Map::create(ADDRESSES).doing("create the run's map of named addresses")?;
        let free = {
            let taken = &mut lock(&self.state).taken;
            (0..RUN_SLOTS as u32).find(|&slot| taken.insert(slot))
        };
        let slot = free.ok_or_else(|| Error::Refused("this host has no room for another ring".into()))?;
        let filled =
            self.on_each_shelf(|index, shelf| shelf.put(slot, [&ring, &bell, &estate, &addresses][index]));
        filled
            .map(|()| Berth { slot, ring, bell, addresses })
            .or_else(|error| self.release(slot).and(Err(error)))
    }
}
