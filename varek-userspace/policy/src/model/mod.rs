//! What a policy means once its text is gone: the terms that solver, checker and evidence share.

mod egress;
mod options;
mod placement;
mod question;
mod rule;
mod settings;
mod subject;
mod trust;

pub use egress::*;
pub use options::*;
pub use placement::*;
pub use question::*;
pub use rule::*;
pub use settings::*;
pub use subject::*;
pub use trust::*;
