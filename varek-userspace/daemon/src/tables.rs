//! The tables in the kernel. No run is given one unless the checker has accepted the very bytes that were loaded.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::time::Instant;

use varek_checker::{CertifiedTable, TableCertificate, check_table};
use varek_common::run::TABLE_SLOTS;
use varek_common::table::CHUNK_CELLS;
use varek_policy::Layers;
use varek_sys::bpf::{Map, MapKind};

use crate::error::{Doing, Error};
use crate::lock;
use crate::protocol::TableKey;
use crate::shelf::Shelf;
use varek_policy::sha256_hex;

const CHUNK_BYTES: usize = CHUNK_CELLS * size_of::<u32>();
/// Unused tables are kept for the next run, up to this many bytes of them.
const IDLE_BYTES: usize = 64 << 20;
const IDLE_TABLES: usize = 256;
/// What one user other than root may have loaded.
const BYTES_PER_USER: usize = 1 << 30;
/// No run is given the last slot, so writing to it does nothing but wait for RCU.
const UNUSED_SLOT: u32 = TABLE_SLOTS as u32 - 1;
const LAYERS_PER_TABLE: usize = 1024;

pub fn table_kind(chunks: usize) -> MapKind<'static> {
    MapKind::ReadOnlyArray { value_size: CHUNK_BYTES, entries: chunks }
}

pub struct Tables {
    shelf: Shelf,
    loaded: Mutex<HashMap<u32, Loaded>>,
}

struct Loaded {
    /// Empty for a table that is being filled or emptied, or that an earlier daemon loaded.
    digest: String,
    /// The digests of the layers that it has been certified for.
    layers: HashSet<String>,
    users: usize,
    bytes: usize,
    owner: u32,
    last_used: Instant,
}

impl Loaded {
    /// Holds a slot without offering it to anyone.
    fn placeholder(bytes: usize, owner: u32) -> Self {
        Self {
            digest: String::new(),
            layers: HashSet::new(),
            users: 1,
            bytes,
            owner,
            last_used: Instant::now(),
        }
    }
}

impl Tables {
    /// Keeps the tables that live runs use, each listed once per run, and drops the others.
    pub fn new(shelf: Shelf, in_use: impl Iterator<Item = u32>) -> Result<Self, Error> {
        let mut loaded = HashMap::new();
        for slot in in_use {
            loaded
                .entry(slot)
                .and_modify(|it: &mut Loaded| it.users += 1)
                .or_insert(Loaded::placeholder(0, 0));
        }
        shelf.clear_all_but(|slot| loaded.contains_key(&slot))?;
        Ok(Self { shelf, loaded: loaded.into() })
    }

    /// Returns once every hook that was running at the call has ended.
    pub fn await_hooks(&self) -> Result<(), Error> {
        self.shelf.put(UNUSED_SLOT, &Map::create(table_kind(1)).doing("create a map")?)
    }

    pub fn count(&self) -> usize {
        lock(&self.loaded).len()
    }

    /// The slot of a table already certified for these layers. Release it when done.
    pub fn acquire(&self, key: &TableKey) -> Option<u32> {
        let mut loaded = lock(&self.loaded);
        let matches = |table: &Loaded| table.digest == key.table && table.layers.contains(&key.layers);
        let (&slot, table) = loaded.iter_mut().find(|(_, table)| matches(table))?;
        table.users += 1;
        Some(slot)
    }

    /// Checks a table and acquires it.
    pub fn load(
        &self,
        layers: &[u8],
        cells: &[u8],
        certificate: &[u8],
        owner: u32,
    ) -> Result<u32, Rejection> {
        let key = TableKey { layers: sha256_hex(layers), table: sha256_hex(cells) };
        if let Some(slot) = self.acquire(&key) {
            return Ok(slot);
        }
        let (map, bytes) = freeze(cells)?;
        let slot = self.reserve(bytes.len(), owner)?;
        // No ticket names the slot yet, so the wait for RCU can pass while the checker works.
        let (shelved, certified) = std::thread::scope(|scope| {
            let shelving = std::thread::Builder::new().spawn_scoped(scope, || self.shelf.put(slot, &map));
            let certified = check(layers, &bytes, certificate);
            let joined =
                shelving.and_then(|thread| thread.join().map_err(|_| std::io::ErrorKind::Other.into()));
            (joined.doing("load the table").flatten(), certified)
        });
        let offered =
            certified.and_then(|certified| Ok(shelved.map(|()| self.offer(slot, key, &certified))?));
        if !matches!(offered, Ok(chosen) if chosen == slot) {
            self.release(slot)?;
        }
        offered
    }

    fn reserve(&self, bytes: usize, owner: u32) -> Result<u32, Error> {
        let mut loaded = lock(&self.loaded);
        let owned =
            loaded.values().filter(|table| table.owner == owner).map(|table| table.bytes).sum::<usize>();
        if owner != 0 && owned + bytes > BYTES_PER_USER {
            return Err(Error::Refused(format!(
                "your runs' tables would exceed {} MiB",
                BYTES_PER_USER >> 20
            )));
        }
        let free = (0..UNUSED_SLOT).find(|slot| !loaded.contains_key(slot));
        let slot =
            free.ok_or_else(|| Error::Refused(format!("this host already holds {UNUSED_SLOT} tables")))?;
        loaded.insert(slot, Loaded::placeholder(bytes, owner));
        Ok(slot)
    }

    /// The only way for a slot to reach a run. Returns another slot if that already holds the same table.
    fn offer(&self, reserved: u32, key: TableKey, _: &CertifiedTable) -> u32 {
        let mut loaded = lock(&self.loaded);
        let twin = loaded.iter().find(|(_, table)| table.digest == key.table).map(|(&slot, _)| slot);
        let slot = twin.unwrap_or(reserved);
        loaded.entry(slot).and_modify(|table| {
            if table.layers.len() >= LAYERS_PER_TABLE {
                table.layers.clear();
            }
            table.layers.insert(key.layers);
            table.digest = key.table;
            table.users += usize::from(twin.is_some());
        });
        slot
    }

    /// May wait for RCU grace periods.
    pub fn release(&self, slot: u32) -> Result<(), Error> {
        if let Some(table) = lock(&self.loaded).get_mut(&slot) {
            table.users -= 1;
            table.last_used = Instant::now();
        }
        while let Some(slot) = self.claim_surplus() {
            self.shelf.clear(slot)?;
            lock(&self.loaded).remove(&slot);
        }
        Ok(())
    }

    /// An unused table that no run can ask for, or the stalest while there are too many.
    fn claim_surplus(&self) -> Option<u32> {
        let mut loaded = lock(&self.loaded);
        let idle = || loaded.iter().filter(|(_, table)| table.users == 0);
        let too_many =
            idle().count() > IDLE_TABLES || idle().map(|(_, it)| it.bytes).sum::<usize>() > IDLE_BYTES;
        let surplus = idle().filter(|(_, table)| too_many || table.digest.is_empty());
        let slot = *surplus.min_by_key(|(_, table)| table.last_used)?.0;
        loaded.insert(slot, Loaded::placeholder(0, 0));
        Some(slot)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Rejection {
    #[error("the checker rejected the table: {0}")]
    Certificate(String),
    #[error(transparent)]
    Other(#[from] Error),
}

/// Loads the cells into a map that nothing can change again. Also returns what is read back from it.
fn freeze(cells: &[u8]) -> Result<(Map, Vec<u8>), Error> {
    let mut bytes = cells.to_vec();
    bytes.resize(cells.len().max(1).next_multiple_of(CHUNK_BYTES), 0);
    let map = Map::create(table_kind(bytes.len() / CHUNK_BYTES)).doing("create the table's map")?;
    for (index, chunk) in (0u32..).zip(bytes.chunks(CHUNK_BYTES)) {
        map.write(&index, chunk).doing("fill the table's map")?;
    }
    map.freeze().doing("freeze the table's map")?;
    bytes.fill(0);
    for (index, chunk) in (0u32..).zip(bytes.chunks_mut(CHUNK_BYTES)) {
        map.read(&index, chunk).doing("read the table back")?;
    }
    Ok((map, bytes))
}

fn check(layers: &[u8], table: &[u8], certificate: &[u8]) -> Result<CertifiedTable, Rejection> {
    let rejected = |why: &dyn std::fmt::Display| Rejection::Certificate(why.to_string());
    let layers: Layers = serde_json::from_slice(layers).map_err(|error| rejected(&error))?;
    let certificate = TableCertificate::from_bytes(certificate).map_err(|error| rejected(&error))?;
    check_table(&layers, table, &certificate).map_err(|error| rejected(&error))
}
