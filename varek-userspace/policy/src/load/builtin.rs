//! The files of `policies/`, embedded.

macro_rules! embed {
    ($folder:literal, $ending:literal: $($name:literal)*) => {
        &[$(($name, include_str!(concat!("../../../../policies/", $folder, $name, $ending))),)*]
    };
}

/// Names and texts.
pub type Embedded = &'static [(&'static str, &'static str)];

pub const PACKS: Embedded = embed!("packs/", ".policy": "ci" "data-job" "review");
pub const PROFILES: Embedded = embed!("profiles/", ".profile.txt": "claude" "codex" "gemini" "aider" "python" "node" "rust" "go" "denied-commands");

const WHOLES: Embedded = embed!("", ".policy": "baseline" "dry-run" "everything" "keystone");
const PARTS: Embedded = embed!(
    "baseline/", ".policy": "authority" "caches" "credential-stores" "not-secrets" "resolver" "run-later" "secret-files" "system" "toolchains"
);

pub(crate) fn all() -> impl Iterator<Item = (&'static str, &'static str)> {
    [WHOLES, PARTS, PROFILES, PACKS].into_iter().flatten().copied()
}

pub(crate) fn text(name: &str) -> Option<&'static str> {
    all().find(|&(known, _)| known == name).map(|(_, text)| text)
}

/// Whether a pack, a profile or a part of the baseline has this name.
pub fn is_built_in(name: &str) -> bool {
    all().any(|(known, _)| known.eq_ignore_ascii_case(name))
}
