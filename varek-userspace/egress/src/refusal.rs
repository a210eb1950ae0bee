//! Why something does not go on, for the record and for the agent.

use hyper::StatusCode;
use varek_evidence::Reason;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{detail}")]
pub struct Refusal {
    pub reason: Reason,
    pub detail: String,
    pub status: StatusCode,
}

impl Refusal {
    pub fn new(reason: Reason, detail: impl Into<String>) -> Self {
        Self { reason, detail: detail.into(), status: StatusCode::FORBIDDEN }
    }

    /// The server is at fault, not the agent.
    pub fn bad_gateway(reason: Reason, detail: impl Into<String>) -> Self {
        Self { status: StatusCode::BAD_GATEWAY, ..Self::new(reason, detail) }
    }

    pub fn too_slow(what: &str) -> Self {
        Self {
            status: StatusCode::REQUEST_TIMEOUT,
            ..Self::new(Reason::ProxyLimit, format!("{what} came too slowly"))
        }
    }

    pub fn revoked() -> Self {
        Self::new(Reason::Revoked, "the run has been revoked")
    }

    pub fn message(&self) -> String {
        match self.status {
            StatusCode::BAD_GATEWAY => format!("varek: {}", self.detail),
            _ => format!("varek: refused ({}): {}", self.reason.name(), self.detail),
        }
    }
}
