//! The run's mounts. They are private and fixed, so they are read once.

use nix::Result;
use nix::errno::Errno;

pub struct Mounts {
    /// Sorted.
    own: Vec<u64>,
    /// Those of `own` that make up the run's `/proc`.
    proc: Vec<u64>,
    /// Paths beneath which an open's text does not tell enough: devices, and every procfs.
    special: Vec<Vec<u8>>,
}

impl Mounts {
    /// Reads a `mountinfo`. A procfs anywhere but at `/proc` is the host's, where `self` would be the warden: it is foreign.
    pub fn parse(mountinfo: &[u8]) -> Result<Self> {
        let mut mounts =
            Self { own: Vec::new(), proc: Vec::new(), special: vec!["/proc".into(), "/dev".into()] };
        for line in mountinfo.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
            let mut fields = line.split(|&byte| byte == b' ');
            let id = fields.next().and_then(|id| str::from_utf8(id).ok()?.parse().ok()).ok_or(Errno::EIO)?;
            let point = fields.nth(3).ok_or(Errno::EIO)?;
            if fields.skip_while(|field| field != b"-").nth(1).ok_or(Errno::EIO)? == b"proc" {
                if !is_within(point, b"/proc") {
                    // Up to the first escaped byte is enough: more paths than need to take the slower way.
                    mounts.special.extend(point.split(|&byte| byte == b'\\').next().map(<[u8]>::to_vec));
                    continue;
                }
                mounts.proc.push(id);
            }
            mounts.own.push(id);
        }
        mounts.own.sort_unstable();
        Ok(mounts)
    }

    pub fn is_own(&self, mount: u64) -> bool {
        self.own.binary_search(&mount).is_ok()
    }

    pub fn is_proc(&self, mount: u64) -> bool {
        self.proc.contains(&mount)
    }

    /// Whether this resolved path can be opened without a look at what it holds.
    pub fn is_ordinary(&self, path: &[u8]) -> bool {
        !self.special.iter().any(|start| path.starts_with(start))
    }
}

/// Whether `path` is `folder` or lies beneath it.
pub fn is_within(path: &[u8], folder: &[u8]) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with(b"/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_procfs_is_foreign() {
        let mounts = Mounts::parse(
            b"30 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n\
              31 30 0:5 / /proc rw - proc proc rw\n\
              32 30 0:6 / /srv/old\\040root/proc rw - proc proc rw\n",
        )
        .unwrap();
        assert_eq!([30, 31, 32, 33].map(|id| mounts.is_own(id)), [true, true, false, false]);
        assert_eq!([30, 31, 32].map(|id| mounts.is_proc(id)), [false, true, false]);
        assert!(mounts.is_ordinary(b"/srv/www"));
        assert!(!mounts.is_ordinary(b"/srv/old root/proc/self/mem"));
    }
}
