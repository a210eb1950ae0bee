//! Working in a container's view of the files, on a thread that has no other.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::libc::{O_NOCTTY, O_NONBLOCK};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, socket};
use nix::unistd::{chroot, fchdir};
use varek_egress::STUB;
use varek_sandbox::{Egress, GENERATED_FOLDER, Generated, Identity};
use varek_sys::mediate::thread;

use crate::Error;

const NONE: Option<&str> = None;
const MAX_SETTINGS_BYTES: u64 = 4 << 20;

/// Does `work` beneath a root folder, and in the mount and UTS namespaces of `process` if one is given.
pub fn beneath<T: Send>(
    root: BorrowedFd,
    process: Option<BorrowedFd>,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> Result<T, Error> {
    let enter = || {
        unshare(CloneFlags::CLONE_FS)?;
        process
            .map_or(Ok(()), |process| setns(process, CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS))?;
        fchdir(root).and_then(|()| chroot("."))
    };
    std::thread::scope(|scope| {
        let life = || enter().map_err(Error::during("enter the container's files")).and_then(|()| work());
        let thread = std::thread::Builder::new().spawn_scoped(scope, life);
        let ended = thread.map_err(Error::during("start a thread"))?.join();
        ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Like [`beneath`] in a container, but with its user's rights alone. The image decides where a path leads, and its
/// `/proc` has links that root could follow to the node.
pub fn as_user<T: Send>(
    root: BorrowedFd,
    process: BorrowedFd,
    Identity { uid, gid, groups }: &Identity,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> Result<T, Error> {
    beneath(root, Some(process), || {
        let assumed = thread::set_ids(*uid, *gid, groups).and_then(|()| thread::use_capabilities(0));
        assumed.map_err(Error::during("take the container's ids")).and_then(|()| work())
    })
}

/// The hooks remember folders by their mounts, so the node's later mounts must stay out.
pub fn fix_mounts() -> Result<(), Error> {
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)
        .map_err(Error::during("make the container's mounts private"))
}

/// What a runtime puts in `HOME` when the configuration has none.
pub fn home_of(uid: u32) -> PathBuf {
    let home = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
        [_, _, number, _, _, home, ..] if number.parse() == Ok(uid) => Some(home.into()),
        _ => None,
    };
    settings("/etc/passwd").lines().find_map(home).unwrap_or("/".into())
}

/// The first that a program beneath this thread's root would ask.
pub fn name_server() -> Option<SocketAddr> {
    varek_egress::first_name_server(settings("/etc/resolv.conf").as_bytes())
}

/// Whether reading a file to its end would neither wait nor take long.
pub fn is_plain_or_missing(path: &str) -> bool {
    fs::metadata(path).map_or(true, |file| file.is_file() && file.len() <= MAX_SETTINGS_BYTES)
}

/// Empty unless it is a plain file. The image decides what lies there.
fn settings(path: &str) -> String {
    let mut text = Vec::new();
    if Path::new(path).is_file()
        && let Ok(file) = File::options().read(true).custom_flags(O_NONBLOCK | O_NOCTTY).open(path)
    {
        let _ = file.take(MAX_SETTINGS_BYTES).read_to_end(&mut text);
    }
    String::from_utf8_lossy(&text).into_owned()
}

/// Opens the resolver's socket and the proxy's listener. The containers of a pod share a network, so the usual
/// address may be taken; the files then name another.
pub fn listen(egress: &mut Egress) -> io::Result<Vec<OwnedFd>> {
    let usual = egress.resolver.unwrap_or(Ipv4Addr::LOCALHOST);
    let mut others = (1..=254).map(|last| Ipv4Addr::new(127, 53, 54, last)).filter(|_| STUB.ip() == usual);
    let doors = loop {
        match egress.listen() {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                egress.resolver = Some(others.next().ok_or(error)?)
            }
            doors => break doors?,
        }
    };
    for file in egress.files.iter_mut().filter(|file| file.name == "resolv.conf") {
        let text = String::from_utf8_lossy(&file.contents)
            .replace(&usual.to_string(), &egress.resolver.unwrap_or(usual).to_string());
        file.contents = text.into();
    }
    Ok(doors)
}

/// The hooks let a container reach its resolver's address by TCP too, so no neighbour may listen there.
pub fn occupy(resolver: Ipv4Addr) -> nix::Result<OwnedFd> {
    let held = socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    bind(held.as_raw_fd(), &SockaddrIn::from(SocketAddrV4::new(resolver, STUB.port()))).map(|()| held)
}

/// Writes the files into the folder that the container has at [`GENERATED_FOLDER`], and puts them in the place of its own.
pub fn show(files: &[Generated], folder: &Path, root: BorrowedFd, process: BorrowedFd) -> Result<(), Error> {
    let showing = "give the container its name service's files";
    let write = |file: &Generated| {
        let path = folder.join(file.name);
        fs::write(&path, &file.contents)?;
        fs::set_permissions(&path, Permissions::from_mode(0o444)).and_then(|()| path.metadata())
    };
    let written = files.iter().map(write).collect::<io::Result<Vec<_>>>().map_err(Error::during(showing))?;
    // The container's `/proc` does not know this process.
    let descriptors = File::open("/proc/self/fd").map_err(Error::during(showing))?;
    let cover_all = || {
        fchdir(&descriptors)?;
        files.iter().zip(&written).try_for_each(|(file, written)| cover(file, written))
    };
    beneath(root, Some(process), || cover_all().map_err(Error::during(showing)))
}

fn cover(file: &Generated, written: &fs::Metadata) -> io::Result<()> {
    // Through a link of `/proc`, the way could lead out of the container.
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC);
    let how = how.resolve(ResolveFlag::RESOLVE_NO_MAGICLINKS);
    let hold = |path: &Path| openat2(AT_FDCWD, path, how).map(File::from).map_err(io::Error::from);
    let source = hold(&Path::new(GENERATED_FOLDER).join(file.name))?;
    if source.metadata().map(|shown| (shown.dev(), shown.ino()))? != (written.dev(), written.ino()) {
        return Err(io::Error::other(format!("something else is at {GENERATED_FOLDER}")));
    }
    for covered in &file.covers {
        let target = match hold(covered) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => continue,
            target => target?,
        };
        let [from, to] = [&source, &target].map(|held| held.as_raw_fd().to_string());
        mount(Some(from.as_str()), to.as_str(), NONE, MsFlags::MS_BIND, NONE)?;
    }
    Ok(())
}
