//! A map of maps, and a note of which of its slots are filled.
//!
//! Every change to one waits out an RCU grace period, and on Linux 6.1 so does every lookup. The note is an ordinary
//! array, pinned beside it, from which a restarted daemon learns at once what to clear away.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use bytemuck::bytes_of;
use varek_sys::bpf::{Map, MapKind};

use crate::error::{Doing, Error};

pub struct Shelf {
    maps: Map,
    filled: Map,
}

impl Shelf {
    /// Opens the pinned shelf, or makes it. aya would describe its members with BTF, and Linux 6.1 then takes no
    /// member that was made without; so this comes before the programs are loaded.
    pub fn open(folder: &Path, name: &str, member: MapKind, entries: usize) -> Result<Self, Error> {
        let pinned = |name: &str, create: &dyn Fn() -> io::Result<Map>| {
            let pin = folder.join(name);
            let map = if pin.exists() {
                Map::open_pinned(&pin)
            } else {
                create().and_then(|it| it.pin(&pin).and(Ok(it)))
            };
            map.doing(format_args!("open the map {name}"))
        };
        Ok(Self {
            maps: pinned(name, &|| Map::create(MapKind::OfMaps { like: &Map::create(member)?, entries }))?,
            filled: pinned(&format!("{name}_FILLED"), &|| {
                Map::create(MapKind::Array { value_size: 1, entries })
            })?,
        })
    }

    /// When this returns, every hook that was running before the call has ended.
    pub fn put(&self, slot: u32, member: &Map) -> Result<(), Error> {
        let noted = self.filled.write(&slot, &[1]);
        noted
            .and_then(|()| self.maps.write(&slot, bytes_of(&member.as_fd().as_raw_fd())))
            .doing("fill a map of maps")
    }

    pub fn clear(&self, slot: u32) -> Result<(), Error> {
        let mut is_filled = [0];
        self.filled.read(&slot, &mut is_filled).doing("read a map")?;
        if is_filled != [0] {
            self.maps
                .remove(&slot)
                .and_then(|_| self.filled.write(&slot, &[0]))
                .doing("empty a map of maps")?;
        }
        Ok(())
    }

    pub fn clear_all_but(&self, is_kept: impl Fn(u32) -> bool) -> Result<(), Error> {
        (0..self.maps.entries() as u32).filter(|&slot| !is_kept(slot)).try_for_each(|slot| self.clear(slot))
    }
}
