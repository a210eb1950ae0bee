//! Approvals and signed grants.
