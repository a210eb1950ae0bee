//! Drafting plans: from a framework's project, from the calls of an earlier run, or from other plans.

pub mod agentcore;
pub mod claude;
mod draft;
mod footprint;
pub mod imported;
mod merge;
pub mod watsonx;

use std::path::Path;

pub use draft::{Draft, Need};
pub use footprint::Footprint;
pub use merge::merge;
use serde::de::DeserializeOwned;
use varek_policy::{Error, printable, printable_path as shown, read_text, without_mark};

/// A framework's JSON or YAML file.
fn load<T: DeserializeOwned>(file: &Path) -> Result<T, Error> {
    let text = read_text(file)?;
    let text = without_mark(&text);
    let (line, why) = if file.extension().is_some_and(|ending| ending == "json") {
        match serde_json::from_slice(text) {
            Ok(value) => return Ok(value),
            Err(error) => (error.line(), error.to_string()),
        }
    } else {
        match serde_yaml_ng::from_slice(text) {
            Ok(value) => return Ok(value),
            Err(error) => (error.location().map_or(1, |place| place.line()), error.to_string()),
        }
    };
    Err(Error::Text(format!("{}:{}: {}", shown(file), line.max(1), printable(why.as_bytes()))))
}

fn load_if_present<T: DeserializeOwned>(file: &Path) -> Result<Option<T>, Error> {
    file.exists().then(|| load(file)).transpose()
}
