//! What a policy means once its text is gone: the terms that solver, checker and evidence share.

mod placement;
mod question;
mod rule;
mod settings;

pub use placement::*;
pub use question::*;
pub use rule::*;
pub use settings::*;
