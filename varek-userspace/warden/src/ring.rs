//! The reading end of a run's ring.

use std::mem::offset_of;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use varek_common::event::record_size;
use varek_common::ring::{Memory, RING_BYTES, SLACK_BYTES};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Broken {
    #[error("so many threads wrote to a full ring at once that a record was lost")]
    Overrun,
    #[error("a hook wrote a record that this version cannot read")]
    Unreadable,
}

/// Any thread may ask how full it is, but only one at a time may read.
pub struct Ring<M>(pub M);

impl<M: Deref<Target = [AtomicU64]>> Ring<M> {
    fn word(&self, offset: usize) -> &AtomicU64 {
        &self.0[offset / size_of::<u64>()]
    }

    /// How many bytes have been read, and how many claimed.
    pub fn positions(&self) -> (u64, u64) {
        (
            self.word(offset_of!(Memory, read)).load(Acquire),
            self.word(offset_of!(Memory, written)).load(Acquire),
        )
    }

    pub fn fill(&self) -> f64 {
        let (read, written) = self.positions();
        written.wrapping_sub(read) as f64 / RING_BYTES as f64
    }

    /// Passes up to `limit` finished records to `take`, in order. Returns how many there were.
    pub fn read(&self, limit: usize, mut take: impl FnMut(&[u64])) -> Result<usize, Broken> {
        let records = &self.0[offset_of!(Memory, records) / 8..];
        let ((mut position, written), mut copy) = (self.positions(), [0; SLACK_BYTES / 8]);
        let mut count = 0;
        while count < limit && position < written {
            let record = &records[position as usize % RING_BYTES / 8..];
            let size = match record[0].load(Acquire) {
                0 if self.word(offset_of!(Memory, overrun)).load(Relaxed) != 0 && count == 0 => {
                    return Err(Broken::Overrun);
                }
                0 => break,
                first => record_size(first)
                    .filter(|size| (8..=SLACK_BYTES).contains(size))
                    .ok_or(Broken::Unreadable)?,
            };
            for (word, copy) in record[..size / 8].iter().zip(&mut copy) {
                *copy = word.load(Relaxed);
                word.store(0, Relaxed);
            }
            take(&copy[..size / 8]);
            position += size as u64;
            count += 1;
        }
        self.word(offset_of!(Memory, read)).store(position, Release);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use varek_common::event::{VOID, first_word};

    use super::*;

    /// Claims room for a record whose other words are `filler`, and returns where it starts.
    fn claim(ring: &Ring<Vec<AtomicU64>>, size: usize, filler: u64) -> &AtomicU64 {
        let start =
            ring.word(offset_of!(Memory, written)).fetch_add(size as u64, Relaxed) as usize % RING_BYTES;
        let at = |offset| ring.word(offset_of!(Memory, records) + start + offset);
        (8..size).step_by(8).for_each(|offset| at(offset).store(filler, Relaxed));
        at(0)
    }

    #[test]
    fn records_come_in_order_over_many_laps_and_wait_behind_an_unfinished_one() {
        let ring = Ring((0..size_of::<Memory>() / 8).map(|_| AtomicU64::new(0)).collect::<Vec<_>>());
        let void = |size| first_word([VOID, 0, 0, 0], size as u32);
        for turn in 1..4000u64 {
            let size = 16 + 8 * (turn as usize % 500);
            let (slow, quick) = (claim(&ring, size, turn), claim(&ring, 16, !turn));
            quick.store(void(16), Release);
            assert_eq!(ring.read(9, |_| panic!("nothing is finished")), Ok(0));
            slow.store(void(size), Release);
            let mut seen = Vec::new();
            assert_eq!(ring.read(9, |record| seen.push((record.len() * 8, record[record.len() - 1]))), Ok(2));
            assert_eq!(seen, [(size, turn), (16, !turn)]);
        }
        assert!(ring.positions().0 > 3 * RING_BYTES as u64 && ring.fill() == 0.0);

        claim(&ring, 16, 1);
        ring.word(offset_of!(Memory, overrun)).store(1, Relaxed);
        assert_eq!(ring.read(9, |_| ()), Err(Broken::Overrun));
    }
}
