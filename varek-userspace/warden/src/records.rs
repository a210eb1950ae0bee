//! Turning the hooks' records back into calls on paths.

use std::io::Write;
use std::net::SocketAddr;

use bytemuck::{bytes_of, cast_slice, try_from_bytes};
use varek_common::Action;
use varek_common::address::Endpoint;
use varek_common::event::*;

use crate::ring::Broken;

/// Stands for the path of a pipe, a memfd, or an object outside the run's mounts.
const NO_PATH: &[u8] = b"(no path)";

/// A call that a hook decided.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call<'a> {
    pub action: Action,
    pub outcome: Outcome,
    pub object: &'a [u8],
    pub flags: u32,
    /// For an address that names hold, its [`naming`](varek_common::named::Entry::naming); otherwise 0.
    pub naming: u32,
    pub pid: u32,
    pub monotonic_ns: u64,
    pub ticket: u64,
}

#[derive(Default)]
pub struct Decoder {
    /// By number, modulo the window: the number and its path.
    places: Vec<(u32, Vec<u8>)>,
    /// What each inherited descriptor led to.
    inherited: Vec<(i32, Vec<u8>)>,
    object: Vec<u8>,
}

impl Decoder {
    pub fn new(inherited: Vec<(i32, Vec<u8>)>) -> Self {
        Self { inherited, ..Self::default() }
    }

    /// `None` for a record that is not a decision.
    pub fn decode(&mut self, record: &[u64]) -> Result<Option<Call<'_>>, Broken> {
        let record: &[u8] = cast_slice(record);
        match record.first() {
            Some(&VOID) => Some(None),
            Some(&PLACE) => self.note_place(record).map(|()| None),
            Some(&DECISION) => try_from_bytes(record).ok().and_then(|record| self.call(record)).map(Some),
            _ => None,
        }
        .ok_or(Broken::Unreadable)
    }

    fn note_place(&mut self, record: &[u8]) -> Option<()> {
        let (head, text) = record.split_at_checked(size_of::<PlaceRecord>())?;
        let head: &PlaceRecord = try_from_bytes(head).ok()?;
        let path = [place(&self.places, head.base)?, text.get(..head.len.into())?].concat();
        let index = (head.number % PLACE_WINDOW) as usize;
        if index >= self.places.len() {
            self.places.resize(index + 1, (NOWHERE, Vec::new()));
        }
        // A hook that was preempted can announce a place after the one that has taken its room.
        let (held, _) = self.places[index];
        if held == NOWHERE || head.number.wrapping_sub(held) % PLACE_NUMBERS < PLACE_NUMBERS / 2 {
            self.places[index] = (head.number, path);
        }
        Some(())
    }

    fn call(&mut self, record: &DecisionRecord) -> Option<Call<'_>> {
        let action = *Action::ALL.get(usize::from(record.action))?;
        let (name, mut flags) = (bytes_of(&record.name), record.flags);
        self.object.clear();
        match record.place {
            ADDRESS => {
                let endpoint =
                    Endpoint { address: *name.first_chunk()?, port: std::mem::take(&mut flags) as u16 };
                write!(self.object, "{}", SocketAddr::from(endpoint)).ok()?;
            }
            NOWHERE => {
                let held = self.inherited.iter().find(|(number, _)| *number as u64 + 1 == record.name[0]);
                self.object.extend(held.map_or(NO_PATH, |(_, path)| path));
            }
            number => {
                if matches!(action, Action::Connect | Action::Send) {
                    self.object.extend(b"unix:");
                }
                self.object.extend_from_slice(place(&self.places, number)?);
                self.object.extend_from_slice(name.get(..record.name_len.into())?);
            }
        }
        let outcome = *Outcome::ALL.get(usize::from(record.outcome))?;
        // An inherited memfd's name starts with a slash, and must not pass for a path.
        let object = if outcome == Outcome::Nameless { NO_PATH } else { &self.object };
        Some(Call {
            action,
            outcome,
            object,
            flags,
            naming: if record.place == ADDRESS { record.name[2] as u32 } else { 0 },
            pid: record.pid,
            monotonic_ns: record.time_ns,
            ticket: record.ticket,
        })
    }
}

fn place(places: &[(u32, Vec<u8>)], number: u32) -> Option<&[u8]> {
    if number == ROOT {
        return Some(b"/");
    }
    places
        .get((number % PLACE_WINDOW) as usize)
        .filter(|(held, _)| *held == number)
        .map(|(_, path)| &path[..])
}

#[cfg(test)]
mod tests {
    use bytemuck::{Zeroable, bytes_of_mut, cast_slice_mut};

    use super::*;

    fn announce(decoder: &mut Decoder, number: u32, base: u32, text: &str) -> Result<(), Broken> {
        let head = PlaceRecord { kind: PLACE, len: text.len() as u16, number, base, ..Zeroable::zeroed() };
        let (bytes, mut aligned) = ([bytes_of(&head), text.as_bytes()].concat(), [0u64; 16]);
        cast_slice_mut(&mut aligned)[..bytes.len()].copy_from_slice(&bytes);
        decoder.decode(&aligned).map(|call| assert_eq!(call, None))
    }

    fn open(decoder: &mut Decoder, place: u32, name: &str) -> Result<String, Broken> {
        let mut record =
            DecisionRecord { kind: DECISION, place, name_len: name.len() as u8, ..Zeroable::zeroed() };
        bytes_of_mut(&mut record.name)[..name.len()].copy_from_slice(name.as_bytes());
        Ok(String::from_utf8(decoder.decode(cast_slice(bytes_of(&record)))?.unwrap().object.into()).unwrap())
    }

    #[test]
    fn a_path_is_its_places_and_then_its_name() {
        let mut decoder = Decoder::default();
        announce(&mut decoder, 0, ROOT, "usr/").unwrap();
        announce(&mut decoder, 1, 0, "lib/gcc/").unwrap();
        assert_eq!(open(&mut decoder, 1, "cc1").unwrap(), "/usr/lib/gcc/cc1");
        assert_eq!(open(&mut decoder, 2, "cc1"), Err(Broken::Unreadable));
    }

    #[test]
    fn a_late_announcement_never_displaces_a_newer_place() {
        for old in [5, PLACE_NUMBERS - 5] {
            let (mut decoder, new) = (Decoder::default(), (old + PLACE_WINDOW) % PLACE_NUMBERS);
            announce(&mut decoder, new, ROOT, "new/").unwrap();
            announce(&mut decoder, old, ROOT, "old/").unwrap();
            assert_eq!(open(&mut decoder, new, "a").unwrap(), "/new/a");
            assert_eq!(open(&mut decoder, old, "a"), Err(Broken::Unreadable));
        }
    }
}
