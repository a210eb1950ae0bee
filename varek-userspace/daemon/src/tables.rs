//! The tables in the kernel. None gets there unless the checker has accepted the very bytes that were loaded.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use varek_checker::{CertifiedTable, TableCertificate, check_table};
use varek_common::run::TABLE_SLOTS;
use varek_common::table::CHUNK_CELLS;
use varek_policy::Layers;
use varek_sys::bpf::{Map, MapKind};

use crate::error::{Doing, Error};
use crate::programs::Programs;
use crate::protocol::TableKey;
use crate::{digest, lock, slots};

const CHUNK_BYTES: usize = CHUNK_CELLS * size_of::<u32>();
/// Unused tables are kept for the next run, up to this many bytes of them.
const IDLE_BYTES: usize = 64 << 20;
const IDLE_TABLES: usize = 256;
/// What one user other than root may have loaded.
const BYTES_PER_USER: usize = 1 << 30;
const LAYERS_PER_TABLE: usize = 1024;

pub struct Tables {
    map: Arc<Map>,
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

/// A frozen map, and the checker's word for its contents.
struct Checked(Map, #[expect(dead_code, reason = "only its existence matters")] CertifiedTable);

impl Tables {
    /// Keeps the tables that live runs use, each listed once per run, and drops the others.
    pub fn new(programs: &Programs, in_use: &[u32]) -> Result<Self, Error> {
        let map = programs.map("TABLES")?;
        let mut loaded = HashMap::new();
        for &slot in in_use {
            loaded
                .entry(slot)
                .and_modify(|it: &mut Loaded| it.users += 1)
                .or_insert(Loaded::placeholder(0, 0));
        }
        for slot in (0..TABLE_SLOTS as u32).filter(|slot| !loaded.contains_key(slot)) {
            slots::remove(&map, slot)?;
        }
        Ok(Self { map: map.into(), loaded: loaded.into() })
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

    /// Checks a table and acquires it. The inner error is the checker's refusal.
    pub fn load(
        &self,
        layers: &[u8],
        cells: &[u8],
        certificate: &[u8],
        owner: u32,
    ) -> Result<u32, Rejection> {
        let key = TableKey { layers: digest(layers), table: digest(cells) };
        if let Some(slot) = self.acquire(&key) {
            return Ok(slot);
        }
        let checked = check(layers, cells, certificate)?;
        let mut loaded = lock(&self.loaded);
        if let Some((&slot, table)) = loaded.iter_mut().find(|(_, table)| table.digest == key.table) {
            if table.layers.len() >= LAYERS_PER_TABLE {
                table.layers.clear();
            }
            table.layers.insert(key.layers);
            table.users += 1;
            return Ok(slot);
        }
        let owned =
            || loaded.values().filter(|table| table.owner == owner).map(|table| table.bytes).sum::<usize>();
        let bytes = cells.len().next_multiple_of(CHUNK_BYTES);
        if owner != 0 && owned() + bytes > BYTES_PER_USER {
            return Err(Error::Refused(format!(
                "your runs' tables would exceed {} MiB",
                BYTES_PER_USER >> 20
            ))
            .into());
        }
        let free = (0..TABLE_SLOTS as u32).find(|slot| !loaded.contains_key(slot));
        let slot =
            free.ok_or_else(|| Error::Refused(format!("this host already holds {TABLE_SLOTS} tables")))?;
        slots::insert(&self.map, slot, checked.0.into())?;
        let table =
            Loaded { digest: key.table, layers: [key.layers].into(), ..Loaded::placeholder(bytes, owner) };
        loaded.insert(slot, table);
        Ok(slot)
    }

    /// May wait for RCU grace periods.
    pub fn release(&self, slot: u32) -> Result<(), Error> {
        if let Some(table) = lock(&self.loaded).get_mut(&slot) {
            table.users -= 1;
            table.last_used = Instant::now();
        }
        while let Some(slot) = self.claim_surplus() {
            slots::remove(&self.map, slot)?;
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

/// Loads the cells into a map that nothing can change again, and checks what is read back from it.
fn check(layers: &[u8], cells: &[u8], certificate: &[u8]) -> Result<Checked, Rejection> {
    let rejected = |why: &dyn std::fmt::Display| Rejection::Certificate(why.to_string());
    let layers: Layers = serde_json::from_slice(layers).map_err(|error| rejected(&error))?;
    let certificate = TableCertificate::from_bytes(certificate).map_err(|error| rejected(&error))?;
    let mut bytes = cells.to_vec();
    bytes.resize(cells.len().max(1).next_multiple_of(CHUNK_BYTES), 0);
    let kind = MapKind::ReadOnlyArray { value_size: CHUNK_BYTES, entries: bytes.len() / CHUNK_BYTES };
    let map = Map::create(kind).doing("create the table's map")?;
    for (index, chunk) in (0u32..).zip(bytes.chunks(CHUNK_BYTES)) {
        map.write(&index, chunk).doing("fill the table's map")?;
    }
    map.freeze().doing("freeze the table's map")?;
    bytes.fill(0);
    for (index, chunk) in (0u32..).zip(bytes.chunks_mut(CHUNK_BYTES)) {
        map.read(&index, chunk).doing("read the table back")?;
    }
    Ok(Checked(map, check_table(&layers, &bytes, &certificate).map_err(|error| rejected(&error))?))
}
