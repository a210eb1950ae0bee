//! Operations on files, by name and by held descriptor.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::time::{Duration, UNIX_EPOCH};

use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, RenameFlags};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::{Mode, UtimensatFlags};
use nix::sys::time::TimeSpec;
use nix::unistd::{self, AccessFlags};
use rustix::fs::XattrFlags;
use varek_sys::probe;

use crate::words::{bytes, c_string, held, hold, octal, open_flags, parse, path, release, text};
use crate::{Outcome, done};

const ATTRIBUTE: &str = "user.probe";
/// The time that `utime` sets.
const STAMP: u32 = 1_000_000_000;

pub fn perform(words: &[&str]) -> Outcome {
    Ok(Some(match *words {
        ["read", name] => contents(&open(name, OFlag::O_RDONLY)?)?,
        ["write", name, data] => {
            done(open(name, open_flags("WRONLY,CREAT,TRUNC")?)?.write_all(&bytes(data))?)
        }
        ["append", name, data] => done(open(name, open_flags("WRONLY,APPEND")?)?.write_all(&bytes(data))?),
        ["open", name, flags] => done(open(name, open_flags(flags)?)?),
        ["list", name] => list(name)?,
        ["copy", from, to] => done(fs::copy(path(from), path(to))?),
        ["raw", call, name] => {
            let outcome = probe::call_on_path(call, &c_string(name)?);
            done(outcome.ok_or_else(|| io::Error::other("no such call"))??)
        }

        ["stat", name] => describe(&fs::metadata(path(name))?),
        ["lstat", name] => describe(&fs::symlink_metadata(path(name))?),
        ["readlink", name] => text(fs::read_link(path(name))?.as_os_str().as_bytes()),
        ["access", name, modes] => done(unistd::access(&path(name), access_modes(modes))?),
        ["statfs", name] => done(nix::sys::statfs::statfs(&path(name))?),
        ["watch", name] => {
            done(Inotify::init(InitFlags::IN_CLOEXEC)?.add_watch(&path(name), AddWatchFlags::IN_MODIFY)?)
        }
        ["getxattr", name] => filled(|room| rustix::fs::getxattr(path(name), ATTRIBUTE, room))?,
        ["listxattr", name] => filled(|room| rustix::fs::listxattr(path(name), room))?,

        ["mkdir", name] => done(fs::create_dir(path(name))?),
        ["mkfifo", name] => done(unistd::mkfifo(&path(name), Mode::from_bits_retain(0o666))?),
        ["symlink", target, name] => done(std::os::unix::fs::symlink(path(target), path(name))?),
        ["rmdir", name] => done(fs::remove_dir(path(name))?),
        ["unlink", name] => done(fs::remove_file(path(name))?),
        ["rename", from, to] => done(fs::rename(path(from), path(to))?),
        ["rename-new", from, to] => rename(from, to, RenameFlags::RENAME_NOREPLACE)?,
        ["exchange", from, to] => rename(from, to, RenameFlags::RENAME_EXCHANGE)?,
        ["link", from, to] => done(fs::hard_link(path(from), path(to))?),
        ["link-target", from, to] => {
            done(unistd::linkat(AT_FDCWD, &path(from), AT_FDCWD, &path(to), AtFlags::AT_SYMLINK_FOLLOW)?)
        }
        ["truncate", name, length] => done(unistd::truncate(&path(name), parse(length)?)?),
        ["chmod", name, mode] => done(fs::set_permissions(path(name), Permissions::from_mode(octal(mode)?))?),
        ["chown", name] => done(unistd::chown(&path(name), Some(unistd::getuid()), Some(unistd::getgid()))?),
        ["utime", name] => {
            let (time, follow) = (TimeSpec::new(STAMP.into(), 0), UtimensatFlags::FollowSymlink);
            done(nix::sys::stat::utimensat(AT_FDCWD, &path(name), &time, &time, follow)?)
        }
        ["setxattr", name, value] => {
            done(rustix::fs::setxattr(path(name), ATTRIBUTE, &bytes(value), XattrFlags::empty())?)
        }
        ["removexattr", name] => done(rustix::fs::removexattr(path(name), ATTRIBUTE)?),
        ["map", name] => done(probe::map_as_code(open(name, OFlag::O_RDONLY)?.as_fd(), true)?),
        ["map-later", name] => done(probe::map_as_code(open(name, OFlag::O_RDONLY)?.as_fd(), false)?),
        ["cd", name] => done(std::env::set_current_dir(path(name))?),
        ["umask", mask] => done(nix::sys::stat::umask(Mode::from_bits_retain(octal(mask)?))),

        ["hold", handle, name, flags] => hold(handle, open(name, open_flags(flags)?)?),
        ["memfd", handle] => hold(handle, memfd_create("probe", MFdFlags::empty())?),
        ["pipe", reader, writer] => io::pipe().map(|ends| hold(reader, ends.0) + &hold(writer, ends.1))?,
        ["close", handle] => done(release(handle)),
        ["fread", handle] => contents(&*held(handle)?)?,
        ["fwrite", handle, data] => done((&*held(handle)?).write_all(&bytes(data))?),
        ["fill", handle, name] => done(io::copy(&mut File::open(path(name))?, &mut &*held(handle)?)?),
        ["fstat", handle] => describe(&held(handle)?.metadata()?),
        ["fflags", handle] => status_flags(&*held(handle)?)?,
        ["ftruncate", handle, length] => done(held(handle)?.set_len(parse(length)?)?),
        ["fchmod", handle, mode] => {
            done(held(handle)?.set_permissions(Permissions::from_mode(octal(mode)?))?)
        }
        ["fchown", handle] => done(unistd::fchown(held(handle)?, Some(unistd::getuid()), None)?),
        ["futime", handle] => {
            done(held(handle)?.set_modified(UNIX_EPOCH + Duration::from_secs(STAMP.into()))?)
        }
        ["fsetxattr", handle, value] => {
            done(rustix::fs::fsetxattr(held(handle)?, ATTRIBUTE, &bytes(value), XattrFlags::empty())?)
        }
        ["fcd", handle] => done(unistd::fchdir(held(handle)?)?),
        ["read-at", handle, name] => {
            contents(&nix::fcntl::openat(held(handle)?, &path(name), OFlag::O_RDONLY, Mode::empty())?.into())?
        }
        _ => return Ok(None),
    }))
}

/// What one read gives, so that pipes and devices do not block on a second.
pub fn contents(mut file: &File) -> io::Result<String> {
    let mut room = [0; 256];
    let length = file.read(&mut room)?;
    Ok(text(&room[..length]))
}

fn open(name: &str, flags: OFlag) -> io::Result<File> {
    Ok(nix::fcntl::open(&path(name), flags, Mode::from_bits_retain(0o666))?.into())
}

fn rename(from: &str, to: &str, flags: RenameFlags) -> io::Result<String> {
    Ok(done(nix::fcntl::renameat2(AT_FDCWD, &path(from), AT_FDCWD, &path(to), flags)?))
}

fn list(name: &str) -> io::Result<String> {
    let names = fs::read_dir(path(name))?.map(|entry| Ok(text(entry?.file_name().as_bytes())));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names.join(" "))
}

fn describe(metadata: &Metadata) -> String {
    let mode = metadata.mode() & 0o7777;
    match metadata.file_type() {
        kind if kind.is_dir() => format!("folder {mode:o}"),
        kind if kind.is_symlink() => "symlink".to_owned(),
        kind if kind.is_fifo() => "fifo".to_owned(),
        kind if kind.is_file() => format!("file {mode:o} size={} links={}", metadata.len(), metadata.nlink()),
        _ => "other".to_owned(),
    }
}

fn status_flags(file: &File) -> io::Result<String> {
    use nix::fcntl::{FcntlArg, fcntl};
    Ok(format!("{:#x} cloexec={}", fcntl(file, FcntlArg::F_GETFL)?, fcntl(file, FcntlArg::F_GETFD)?))
}

fn access_modes(letters: &str) -> AccessFlags {
    let modes = [('r', AccessFlags::R_OK), ('w', AccessFlags::W_OK), ('x', AccessFlags::X_OK)];
    modes.into_iter().filter(|&(letter, _)| letters.contains(letter)).map(|(_, mode)| mode).collect()
}

fn filled(fill: impl FnOnce(&mut [u8]) -> rustix::io::Result<usize>) -> io::Result<String> {
    let mut room = [0; 256];
    let length = fill(&mut room)?;
    Ok(text(&room[..length]))
}
