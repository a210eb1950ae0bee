//! The independent checker of tables, decisions and seccomp programs.
//!
//! It shares only the policy's data types with the solver. Matching, the table's layout and the kernel's constants
//! are written a second time here, on purpose.
#![forbid(unsafe_code)]

mod certificate;
mod decision;
pub mod filter;
mod layout;
mod matching;
mod ports;
mod residual;
mod table;
mod traffic;
mod words;

pub use certificate::{Certificate, Malformed, Step, Witness};
pub use decision::{Call, Certified, Checker};
pub use table::{CertifiedTable, TableCertificate, check_table};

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
    #[error("the table is malformed: {0}")]
    Layout(&'static str),
    #[error("the table does not tell apart flag words that a rule does")]
    FlagClasses,
    #[error("the table's moves do not follow the rules, or the certificate does not cover them all")]
    NotInductive,
    #[error("the rights of table state {state} are not what the rules say")]
    Rights { state: u32 },
    #[error("table state {state} joins paths that some layer treats differently")]
    RenameClass { state: u32 },
    #[error("the rules or the certificate are larger than any that VAREK compiles")]
    TooBig,
}
