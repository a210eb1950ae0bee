//! Copy-on-write workspaces: their changes, patches and application.
//!
//! The [`Store`] keeps a [`Workspace`] for each disposable run, which the sandbox mounts with overlayfs. Its
//! [`Changes`] are read from overlayfs's upper folders, and can be written as a [`Patch`] or applied.

mod apply;
mod change;
mod error;
mod layer;
mod manifest;
mod patch;
mod record;
mod seal;
mod store;
mod tree;
mod witness;
mod workspace;

pub use apply::Applied;
pub use change::{Change, Changes, Kind, Object};
pub use error::Error;
pub use manifest::{Manifest, State};
pub use patch::{Patch, Piece};
pub use store::{Origin, Store};
pub use witness::Witness;
pub use workspace::{Held, Workspace};

/// The version of the store's layout and files.
pub const FORMAT: u32 = 1;
