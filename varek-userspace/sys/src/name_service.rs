//! The C library's lookups of users, groups and hosts.

/// Keeps lookups to `/etc/passwd`, `/etc/group`, `/etc/hosts` and DNS, whatever `nsswitch.conf` says. A static
/// glibc would otherwise load the host's modules, which are built for another glibc and can crash it.
pub fn use_built_in_sources() {
    #[cfg(target_env = "gnu")]
    for (database, sources) in
        [(c"passwd", c"files"), (c"group", c"files"), (c"initgroups", c"files"), (c"hosts", c"files dns")]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const libc::c_char, sources: *const libc::c_char) -> i32;
        }
        // SAFETY: both strings end in a NUL and live for ever, and glibc frees no list that a lookup may be using.
        unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
    }
}
