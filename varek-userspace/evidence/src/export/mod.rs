//! A stream in the forms that other tools read. Every export audits what it converts.

mod bundle;
mod cyclonedx;
mod jsf;
mod ocsf;
mod services;

pub use bundle::{audit_bundle, export_bundle};
pub use cyclonedx::export_cyclonedx;
pub use jsf::verify_signed_json;
pub use ocsf::{OCSF_VERSION, export_ocsf};

/// Redacted here too, since a stream from another writer may not be.
fn shown(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&crate::redact(bytes)).into_owned()
}
