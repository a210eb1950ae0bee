//! The egress process, from its first order to its last.

use std::os::fd::AsFd;
use std::process::ExitCode;

use crate::wire::{self, Report};

/// The whole life of the process that [`crate::Egress::start`] launches.
pub fn main() -> ExitCode {
    if let Ok(reports) = std::io::stdout().as_fd().try_clone_to_owned() {
        let _ =
            wire::send(&reports.into(), &Report::Started(Err("this build has no resolver or proxy".into())));
    }
    ExitCode::FAILURE
}
