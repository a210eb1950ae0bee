//! The independent checker of tables, decisions and seccomp programs.
//!
//! It shares only the policy's data types with the solver. Matching, the table's layout and the kernel's constants
//! are written a second time here, on purpose.
#![forbid(unsafe_code)]

mod certificate;
mod decision;
pub mod filter;
mod matching;
mod words;

pub use certificate::{Certificate, Malformed, Step, Witness};
pub use decision::{Call, Certified, Checker};

/// Why a certificate proves nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejected {
    #[error("the call asks {questions} questions, but came with {certificates} certificates")]
    Count { questions: usize, certificates: usize },
    #[error("the certificate does not have one step for each layer")]
    Layers,
    #[error("no rule can allow a path this long, or these flags")]
    Undecidable,
    #[error("layer {layer} does not allow the call")]
    NotAllowed { layer: usize },
    #[error("the certificate does not name the first rule that holds in layer {layer}")]
    WrongRule { layer: usize },
    #[error("the witness for layer {layer} does not match the object")]
    Witness { layer: usize },
    #[error("the new name has a right that the old one lacks")]
    Gains,
    #[error("nothing shows that the rules beneath the two names are alike")]
    Unlike,
}
