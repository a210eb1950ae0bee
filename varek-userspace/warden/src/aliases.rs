//! Folders that the host's mounts show under two names.
//!
//! Some hooks are not told which name a call used, and want it allowed under all. Where the workspace has a second
//! name, they would refuse every `readlink` and `touch` in it.

use std::path::{Path, PathBuf};

use varek_evidence::display_path;
use varek_sys::process::Mount;

/// Why the hooks cannot serve a run that starts in the current folder, if they cannot.
pub fn second_name() -> Option<String> {
    let search = || -> std::io::Result<_> {
        let (mountinfo, workspace) = (std::fs::read("/proc/self/mountinfo")?, std::env::current_dir()?);
        let mounts = Mount::all_in(&mountinfo)?;
        Ok([&workspace, Path::new("/usr")].into_iter().find_map(|folder| {
            let other = other_name(&mounts, folder)?;
            Some(format!("{} is also mounted as {}", display_path(folder), display_path(&other)))
        }))
    };
    search().unwrap_or_else(|error| Some(format!("the host's mounts cannot be listed: {error}")))
}

fn other_name(mounts: &[Mount], folder: &Path) -> Option<PathBuf> {
    let holders = mounts.iter().filter(|mount| folder.starts_with(mount.point()));
    let holder = holders.max_by_key(|mount| mount.point().as_os_str().len())?;
    let inside = holder.root().join(folder.strip_prefix(holder.point()).ok()?);
    let same_files = mounts.iter().filter(|mount| mount.device == holder.device);
    same_files
        .filter_map(|mount| Some(mount.point().join(inside.strip_prefix(mount.root()).ok()?)))
        .find(|name| name != folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_mount_of_the_same_files_at_another_place_is_a_second_name() {
        let mountinfo = b"1 0 8:1 / / rw - ext4 a rw\n2 1 8:2 / /data rw shared:1 - xfs b rw\n\
                          3 1 8:2 /homes /home rw - xfs b rw\n4 1 8:1 /usr /usr ro - ext4 a rw\n\
                          5 1 8:1 /usr/share/dict /snap/dict ro - ext4 a rw\n\
                          6 1 8:2 /a\\040b /mnt/c\\134040 rw - xfs b rw";
        let mounts = Mount::all_in(mountinfo).unwrap();
        let other = |folder| other_name(&mounts, Path::new(folder));
        assert_eq!(other("/data/a b/x"), Some("/mnt/c\\040/x".into()));
        assert_eq!(other("/home/me"), Some("/data/homes/me".into()));
        assert_eq!(other("/data/homes"), Some("/home".into()));
        assert_eq!(["/data/homesick", "/usr", "/srv"].map(other), [None, None, None]);
    }
}
