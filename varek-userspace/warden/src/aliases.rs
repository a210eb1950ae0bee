//! Folders that the host's mounts show under two names.
//!
//! Some hooks are not told which name a call used, and want it allowed under all. Where the workspace has a second
//! name, they would refuse every `readlink` and `touch` in it.

use std::path::{Path, PathBuf};

/// Why the hooks cannot serve a run that starts in the current folder, if they cannot.
pub fn second_name() -> Option<String> {
    let mountinfo = std::fs::read("/proc/self/mountinfo").ok()?;
    let mountinfo = String::from_utf8_lossy(&mountinfo);
    // As `mountinfo` spells it.
    let workspace = ['\\', ' ', '\t', '\n']
        .into_iter()
        .fold(std::env::current_dir().ok()?.to_string_lossy().into_owned(), |path, special| {
            path.replace(special, &format!("\\{:03o}", special as u8))
        });
    [&workspace, "/usr"].into_iter().find_map(|folder| {
        let other = other_name(&mountinfo, Path::new(folder))?;
        let names = format!("{folder} is also mounted as {}", other.display());
        Some(varek_evidence::display_safe(names.as_bytes()).to_string())
    })
}

fn other_name(mountinfo: &str, folder: &Path) -> Option<PathBuf> {
    let mounts = mountinfo.lines().filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, _, device, root, point, ..] => Some((device, Path::new(root), Path::new(point))),
        _ => None,
    });
    let holders = mounts.clone().filter(|(.., point)| folder.starts_with(point));
    let (device, root, point) = holders.max_by_key(|(.., point)| point.as_os_str().len())?;
    let inside = root.join(folder.strip_prefix(point).ok()?);
    let names = mounts.filter(|mount| mount.0 == device);
    names
        .filter_map(|(_, root, point)| Some(point.join(inside.strip_prefix(root).ok()?)))
        .find(|it| it != folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_mount_of_the_same_files_at_another_place_is_a_second_name() {
        let mounts = "1 0 8:1 / / rw\n2 1 8:2 / /data rw\n3 1 8:2 /homes /home rw\n4 1 8:1 /usr /usr ro\n\
                      5 1 8:1 /usr/share/dict /snap/dict ro";
        let other = |folder| other_name(mounts, Path::new(folder));
        assert_eq!(other("/home/me"), Some("/data/homes/me".into()));
        assert_eq!(other("/data/homes"), Some("/home".into()));
        assert_eq!(["/data/homesick", "/usr", "/srv"].map(other), [None, None, None]);
    }
}
