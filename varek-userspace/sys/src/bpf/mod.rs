//! BPF maps and rings, held by descriptor.
//!
//! aya loads the programs. It cannot freeze a map, empty a slot of a map of maps, or share an array's memory.

mod bell;
pub mod filters;
mod handles;
mod map;
mod mapping;

pub use bell::Bell;
pub use handles::{close_inherited, hurry_this_thread, is_refused_in_cgroup};
pub use map::{Map, MapKind};
pub use mapping::SharedWords;
