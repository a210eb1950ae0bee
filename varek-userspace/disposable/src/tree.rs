//! A folder whose contents an agent chose. No link in it is followed, and no mount crossed.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxFlags, openat2};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::error::{Doing, Error};

const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// Seconds and nanoseconds.
pub type Time = (i64, i64);

/// What `lstat` says of a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub mode: u32,
    pub group: u32,
    pub size: u64,
    pub modified: Time,
    pub changed: Time,
    #[serde(skip)]
    pub links: u64,
    #[serde(skip)]
    pub owner: u32,
    #[serde(skip)]
    pub device_number: u64,
}

impl Stamp {
    pub fn of(facts: &Metadata) -> Self {
        Self {
            inode: facts.ino(),
            mode: facts.mode(),
            size: facts.size(),
            modified: (facts.mtime(), facts.mtime_nsec()),
            changed: (facts.ctime(), facts.ctime_nsec()),
            links: facts.nlink(),
            owner: facts.uid(),
            group: facts.gid(),
            device_number: facts.rdev(),
        }
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn is_folder(&self) -> bool {
        self.kind() == FileType::Directory
    }

    pub fn permissions(&self) -> u32 {
        self.mode & 0o7777
    }

    /// Whether this is the other object, at most renamed. What a folder holds does not count.
    pub fn is_still(&self, other: &Self) -> bool {
        (self.inode, self.mode) == (other.inode, other.mode)
            && (self.is_folder() || (self.size, self.modified) == (other.size, other.modified))
    }
}

pub struct Tree {
    top: OwnedFd,
    /// For messages.
    pub name: PathBuf,
}

/// A name in a folder that is held open.
pub struct Spot {
    _folder: OwnedFd,
    /// Only for calls that do not follow a link at the last name.
    pub path: PathBuf,
}

impl Tree {
    pub fn open(top: &Path) -> Result<Self, Error> {
        let held = openat2(CWD, top, FOLDER, Mode::empty(), ResolveFlags::NO_SYMLINKS).doing("open", top)?;
        Ok(Self { top: held, name: top.into() })
    }

    /// The empty path is the top.
    pub fn spot(&self, path: &Path) -> Result<Spot, Error> {
        let folder = self.beneath(path.parent().unwrap_or(path), FOLDER);
        let folder = self.doing(folder, "reach", path)?;
        Ok(Spot { path: by_number(&folder).join(path.file_name().unwrap_or(".".as_ref())), _folder: folder })
    }

    /// Runs a call that does not follow a link at the last name.
    pub fn at<T, E: Into<io::Error>>(
        &self,
        path: &Path,
        doing: &'static str,
        call: impl FnOnce(&Path) -> Result<T, E>,
    ) -> Result<T, Error> {
        self.doing(call(&self.spot(path)?.path), doing, path)
    }

    pub fn stamp(&self, path: &Path) -> Result<Option<Stamp>, Error> {
        match self.at(path, "examine", |spot| fs::symlink_metadata(spot)) {
            Err(error) if error.is_kind(ErrorKind::NotFound) => Ok(None),
            facts => Ok(Some(Stamp::of(&facts?))),
        }
    }

    pub fn names(&self, folder: &Path) -> Result<Vec<OsString>, Error> {
        let list = |held| fs::read_dir(by_number(&held))?.map(|entry| Ok(entry?.file_name())).collect();
        self.doing(self.beneath(folder, FOLDER).and_then(list), "list", folder)
    }

    /// Opens an ordinary file, and nothing that has taken its place.
    pub fn file(&self, path: &Path) -> Result<File, Error> {
        let open = |held: OwnedFd| match fs::metadata(by_number(&held))?.is_file() {
            true => File::open(by_number(&held)),
            false => Err(io::Error::other("it is no longer a file")),
        };
        self.doing(self.beneath(path, OFlags::PATH | OFlags::CLOEXEC).and_then(open), "read", path)
    }

    pub fn link_target(&self, path: &Path) -> Result<PathBuf, Error> {
        self.at(path, "read", |spot| fs::read_link(spot))
    }

    pub fn attribute(&self, path: &Path, name: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        self.at(path, "read the attributes of", |spot| {
            sized(|value| rustix::fs::lgetxattr(spot, name, value))
        })
    }

    /// The extended attributes that belong to the object, by name. Overlayfs's own and capabilities do not.
    pub fn attributes(&self, path: &Path) -> Result<BTreeMap<Vec<u8>, Vec<u8>>, Error> {
        const NOT_ITS_OWN: [&[u8]; 3] = [b"user.overlay.", b"trusted.overlay.", b"security.capability"];
        let names =
            self.at(path, "list the attributes of", |spot| sized(|list| rustix::fs::llistxattr(spot, list)))?;
        let mut found = BTreeMap::new();
        for name in names.unwrap_or_default().split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
            if !NOT_ITS_OWN.iter().any(|start| name.starts_with(start)) {
                found.extend(self.attribute(path, name)?.map(|value| (name.to_vec(), value)));
            }
        }
        Ok(found)
    }

    /// Gives an object another's attributes. The labels of security modules are the host's to refuse.
    pub fn copy_attributes(&self, path: &Path, from: &Self, source: &Path) -> Result<(), Error> {
        for (name, value) in from.attributes(source)? {
            let flags = rustix::fs::XattrFlags::empty();
            let set = self.at(path, "set an attribute of", |spot| {
                rustix::fs::lsetxattr(spot, &name[..], &value, flags)
            });
            if !name.starts_with(b"security.")
                && !set.as_ref().is_err_and(|it| it.is_kind(ErrorKind::Unsupported))
            {
                set?;
            }
        }
        Ok(())
    }

    pub fn set_mode(&self, path: &Path, mode: u32) -> Result<(), Error> {
        let set = |held| fs::set_permissions(by_number(&held), fs::Permissions::from_mode(mode));
        self.doing(self.beneath(path, OFlags::PATH | OFlags::CLOEXEC).and_then(set), "set the mode of", path)
    }

    /// Whether a rename can take a name from here to there.
    pub fn shares_mount_with(&self, other: &Self) -> bool {
        let mount = |tree: &Self| {
            let facts = rustix::fs::statx(&tree.top, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID).ok()?;
            Some((facts.stx_mnt_id, facts.stx_dev_major, facts.stx_dev_minor))
        };
        mount(self).is_some_and(|own| mount(other) == Some(own))
    }

    /// Writes its whole file system to disk.
    pub fn sync(&self) -> Result<(), Error> {
        File::open(by_number(&self.top))
            .and_then(|top| Ok(rustix::fs::syncfs(top)?))
            .doing("flush", &self.name)
    }

    /// The name of a path in messages.
    pub fn full(&self, path: &Path) -> PathBuf {
        self.name.iter().chain(path).collect()
    }

    pub fn doing<T, E: Into<io::Error>>(
        &self,
        result: Result<T, E>,
        doing: &'static str,
        path: &Path,
    ) -> Result<T, Error> {
        result.or_else(|cause| Err(cause).doing(doing, &self.full(path)))
    }

    fn beneath(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let bounds = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        Ok(openat2(&self.top, path, flags, Mode::empty(), bounds)?)
    }
}

fn by_number(held: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", held.as_raw_fd()).into()
}

/// Reads an attribute, or a list of them. `None` if there is no such thing.
fn sized(ask: impl Fn(&mut [u8]) -> rustix::io::Result<usize>) -> rustix::io::Result<Option<Vec<u8>>> {
    const USUAL: usize = 256;
    const KERNELS_LIMIT: usize = 1 << 16;
    let within = |limit| {
        let mut bytes = vec![0; limit];
        ask(&mut bytes).map(|size| Some(bytes[..size].to_vec()))
    };
    match within(USUAL) {
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
        Err(Errno::RANGE) => within(KERNELS_LIMIT),
        read => read,
    }
}
