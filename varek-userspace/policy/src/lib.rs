//! The policy language: syntax, diagnostics and layers.

mod advice;
mod assemble;
mod config;
mod error;
mod expectation;
mod files;
mod links;
mod lint;
mod load;
mod model;
mod places;
mod syntax;

pub use advice::Draft;
pub use assemble::{Effective, Request, assemble, outer_bounds, policy_file};
pub use config::Config;
pub use error::{Error, Fault, choose_from, printable, shown as printable_path};
pub use expectation::{Access, Expectation, Probe};
pub use files::{Outlasts, Texts, read_text, replace_file, sha256_hex, without_mark};
pub use links::{resolve, way_to};
pub use lint::{Severity, Warning, lint};
pub use load::PACK_ENDINGS;
pub use load::builtin::{PACKS, PROFILES, is_built_in};
pub use load::headers::about;
pub use load::repository::git_folder;
pub use model::*;
pub use places::{
    CEILING_NAME, PRIVATE_FOLDERS, Places, RUNTIME_DIR, SYSTEM_CONFIG_DIR, host_ceiling, make_open_folder,
};
pub use syntax::clause::BITS as OPEN_FLAGS;
pub use syntax::lexer::lines as numbered_lines;
pub use syntax::url::{check_target, server_url, url_authority};
pub use syntax::{MAX_POLICY_BYTES, MAX_RULES, parse_layer, quote};
