//! Creating and confining processes.

mod confine;
mod descriptors;
mod lifecycle;
mod signals;

pub use confine::*;
pub use descriptors::*;
pub use lifecycle::*;
pub use signals::*;
