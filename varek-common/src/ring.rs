//! A run's ring: an array that its hooks and its warden both map.
//!
//! A BPF ring buffer takes a lock with interrupts off for each record, which costs more than the decision. Here a
//! writer claims room with one atomic add, fills it, and writes its first word last. The reader takes a record once
//! that word is not zero, and zeroes what it has read. A record never wraps: it runs on into the slack.

pub const RING_BYTES: usize = 2 << 20;
/// Room for the longest record, and for the verifier's bounds on a name within it.
pub const SLACK_BYTES: usize = 4608;
/// Writers look for room before they claim it. This much is left for those that look at the same moment.
pub const MARGIN_BYTES: usize = 128 << 10;
/// The hooks ring the reader's bell each time they have written this much.
pub const WAKE_BYTES: u64 = 64 << 10;

#[repr(C)]
pub struct Memory {
    /// Bytes claimed since the run began.
    pub written: u64,
    /// Set by a writer that claimed more than the margin held. Its record can never be finished.
    pub overrun: u64,
    own_cache_line: [u64; 6],
    pub read: u64,
    rest_of_line: [u64; 7],
    pub records: [u64; (RING_BYTES + SLACK_BYTES) / 8],
}
