//! BPF maps and rings, held by descriptor.
//!
//! aya loads the programs. It cannot freeze a map, empty a slot of a map of maps, or say how full a ring is.

mod handles;
mod map;
mod mapping;
mod ring;

pub use handles::{close_inherited, hurry_this_thread, launch_in_cgroup, receive_with_descriptors};
pub use map::{Map, MapKind};
pub use mapping::SharedWords;
pub use ring::{Gauge, Ring};
