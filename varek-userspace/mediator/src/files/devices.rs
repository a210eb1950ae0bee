//! The host's device nodes. Writing to `/dev/null` has the flag words of changing or removing it, so no rule can
//! allow the one alone, and an agent that runs as root owns the node.

use nix::Result;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use varek_evidence::Reason;
use varek_sys::mediate::files::Status;

use crate::claim::Claim;
use crate::request::Request;
use crate::view::Object;

impl Request<'_> {
    /// Refuses a claim on a character device in `/dev`. `place` is the object itself, or its folder.
    pub fn spare_host_device(&self, claim: &Claim, held: &Status, place: &Object) -> Result<()> {
        let is_on_tmpfs = || fstatfs(&place.fd).map_or(true, |found| found.filesystem_type() == TMPFS_MAGIC);
        if held.is(libc::S_IFCHR) && is_on_tmpfs() {
            return Err(self.refuse(claim, Reason::ProtectedObject));
        }
        Ok(())
    }
}
