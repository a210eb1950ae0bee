//! Copy-on-write workspaces: their changes, patches and application.
