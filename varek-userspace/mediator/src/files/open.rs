//! Opening and creating.

use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::sync::PoisonError;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat, readlinkat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};
use varek_common::{Action, flags};
use varek_policy::Question;

use super::terminal::CONTROLLING_TERMINAL;
use crate::claim::Claim;
use crate::judge::Use;
use crate::request::{Reply, Request};
use crate::resolve::{Entry, MAX_LINKS, is_plain};
use crate::view::{Name, Object, open_without_links};

/// Added to every open of ours: the warden must neither leak the file nor take it as its terminal.
const OURS: OFlag = OFlag::O_CLOEXEC.union(OFlag::O_NOCTTY);

/// A caller's open flags as policies spell them.
pub fn policy_word(native: i32) -> u32 {
    /// The bits whose places differ between architectures.
    const MOVED: [u32; 4] = [flags::DIRECTORY, flags::NOFOLLOW, flags::DIRECT, flags::LARGEFILE];
    let (native, place_of) = (native.cast_unsigned(), varek_sandbox::filter::description().native_open_flags);
    MOVED.iter().fold(native, |word, &bit| if native & place_of(bit) == 0 { word & !bit } else { word | bit })
}

#[derive(Clone, Copy)]
struct Open<'a> {
    path: &'a [u8],
    flags: OFlag,
    word: u32,
    mode: Mode,
}

impl Open<'_> {
    fn has(&self, bits: u32) -> bool {
        self.word & bits == bits
    }
}

impl Request<'_> {
    pub fn open(&self, at: RawFd, address: u64, native: i32, mode: u32) -> Result<Reply> {
        let (word, flags) = (policy_word(native), OFlag::from_bits_retain(native));
        if word & flags::PATH != 0 && flags::decidable(word) {
            // Such a descriptor confers no access, and the flags are in a register that nobody can change.
            return Ok(Reply::PassOn);
        }
        if word & flags::TMPFILE != 0 || flags.contains(OFlag::O_CREAT | OFlag::O_DIRECTORY) {
            // Kernels differ on which of these are valid, and check that before they see that the path is empty.
            if let Err(Errno::EINVAL) = openat(&self.run.view.root, c"", flags, Mode::empty()) {
                return Err(Errno::EINVAL);
            }
        }
        let path = self.caller.read_path(address)?;
        let open = Open { path: &path, flags, word, mode: Mode::from_bits_truncate(mode) };
        let mut start = self.start(at, &path)?;
        if word & (flags::WRITING | flags::TMPFILE) == 0 {
            let folder = start.map(|folder| self.run.view.object(folder, None)).transpose()?;
            if let Some(file) = self.open_by_text(folder.as_ref(), open) {
                return self.hand_over(file?, open);
            }
            start = folder.map(|folder| folder.fd);
        }
        if open.has(flags::CREAT) {
            return self.open_or_create(start, open);
        }
        self.open_existing(&self.find(start.as_ref(), &path, !open.has(flags::NOFOLLOW))?, open)
    }

    /// The fast way, for reading: decide on the text, then open it in one call that follows no link.
    /// `None` leaves the call to the full resolver, with nothing recorded.
    fn open_by_text(&self, folder: Option<&Object>, open: Open) -> Option<Result<OwnedFd>> {
        let joined;
        let view = &self.run.view;
        let (base, relative, path) = match folder {
            None => (view.root.as_fd(), &open.path[1..], open.path),
            Some(folder) => {
                let relative = open.path.strip_prefix(b"./").unwrap_or(open.path);
                joined = folder.name.join(relative);
                let Name::Path(path) = &joined else { return None };
                (folder.fd.as_fd(), relative, &path[..])
            }
        };
        if !is_plain(relative) || !view.mounts.is_ordinary(path) {
            return None;
        }
        let question = Question::Open { path, flags: open.word };
        let claims = [Claim::new(Action::Open, open.path, path, question)];
        let permit = self.try_permit(&claims, (base, relative)).ok()?;
        match permit.act(|(base, relative)| open_without_links(base, relative, open.flags | OURS)) {
            Err(Errno::ELOOP) => None,
            result => Some(result),
        }
    }

    fn open_existing(&self, object: &Object, open: Open) -> Result<Reply> {
        let (status, view) = (&object.status, &self.run.view);
        let is_folder = status.is(libc::S_IFDIR);
        if open.has(flags::DIRECTORY) && !is_folder {
            return Err(Errno::ENOTDIR);
        }
        if status.is(libc::S_IFLNK) {
            return Err(Errno::ELOOP);
        }
        if open.has(flags::TMPFILE) {
            return self.open_unnamed(object, open);
        }
        if is_folder && open.word & flags::WRITING != 0 {
            return Err(Errno::EISDIR);
        }
        if object.name.text().starts_with(b"/proc/sysvipc/") {
            // These list the objects of whoever opens them, so the host's. Without them, `ipcs` asks the kernel.
            return Err(Errno::ENOENT);
        }
        let file = self.use_object(Action::Open, open.path, object, Use::Content(open.word), |object| {
            if status.is(libc::S_IFCHR) && status.special == CONTROLLING_TERMINAL {
                return self.open_controlling_terminal(object, open.flags);
            }
            if status.is(libc::S_IFIFO) && matches!(object.name, Name::Path(_)) && !open.has(flags::NONBLOCK)
            {
                self.run.pool.expect_to_block();
            }
            view.reopen(object.fd.as_fd(), open.flags)
        })?;
        self.hand_over(file, open)
    }

    fn open_unnamed(&self, folder: &Object, open: Open) -> Result<Reply> {
        let name = folder.name.join(b"");
        let claims = [self.file_claim(Action::Open, open.path, &name, Some(open.word))?];
        self.caller.lend_umask()?;
        let file = self
            .permit(&claims, folder)?
            .act(|folder| openat(&folder.fd, c".", open.flags | OURS, open.mode))?;
        self.hand_over(file, open)
    }

    fn open_or_create(&self, mut start: Option<OwnedFd>, open: Open) -> Result<Reply> {
        let (exclusive, follow) = (open.has(flags::EXCL), !open.has(flags::NOFOLLOW));
        let (mut path, mut links) = (open.path.to_vec(), 0);
        // Each further turn follows a dangling link, or follows another thread's making or removing the name.
        loop {
            if !exclusive && !path.ends_with(b"/") {
                match self.find(start.as_ref(), &path, follow) {
                    Err(Errno::ENOENT) => {}
                    found => return self.open_existing(&found?, open),
                }
            }
            let entry = self.entry(start.as_ref(), &path)?;
            if !entry.is_proper() || entry.slash {
                return Err(if exclusive && !entry.is_proper() { Errno::EEXIST } else { Errno::EISDIR });
            }
            match entry.status()? {
                None => match self.create(&entry, open) {
                    Err(Errno::EEXIST) if !exclusive => {}
                    result => return result,
                },
                Some(_) if exclusive => return Err(Errno::EEXIST),
                Some(link) if link.is(libc::S_IFLNK) && follow => {
                    self.may_follow(entry.folder.fd.as_fd(), &link)?;
                    if let Ok(text) = readlinkat(&entry.folder.fd, entry.last.as_c_str()) {
                        (start, path) = (Some(entry.folder.fd), text.into_vec());
                    }
                    links += 1;
                }
                // Init's entries in `/proc` are here and yet never found.
                Some(held) if self.run.view.mounts.is_proc(held.mount) => return Err(Errno::ENOENT),
                Some(_) => {}
            }
            if links > MAX_LINKS {
                return Err(Errno::ELOOP);
            }
            self.ensure_waiting()?;
        }
    }

    fn create(&self, entry: &Entry, open: Open) -> Result<Reply> {
        let claims = [self.entry_claim(Action::Open, open.path, entry, open.word)?];
        self.caller.lend_umask()?;
        self.ensure_waiting()?;
        // With `O_EXCL` we open nothing that has taken the name since we looked.
        let flags = open.flags | OURS | OFlag::O_EXCL;
        let permit = self.permit(&claims, entry.at())?;
        let file = permit.act(|(folder, name)| openat(folder, name, flags, open.mode))?;
        self.hand_over(file, open).inspect_err(|&errno| {
            // The caller has no free descriptor, or has withdrawn the call. It will try again, and expect no file.
            if errno == Errno::EMFILE || self.run.withdrawn.is_some() && open.has(flags::EXCL) {
                let _ = unlinkat(&entry.folder.fd, entry.last.as_c_str(), UnlinkatFlags::NoRemoveDir);
            }
        })
    }

    fn hand_over(&self, file: OwnedFd, open: Open) -> Result<Reply> {
        // Until our copy is closed, a launch of this file would fail with `ETXTBSY`.
        let writing = open.word & flags::ACCESS_MODE != 0;
        let _held = writing.then(|| self.run.handing_over.read().unwrap_or_else(PoisonError::into_inner));
        let result = self.run.listener.answer_with_file(self.call.id, file.as_fd(), open.has(flags::CLOEXEC));
        drop(file);
        result.map(|()| Reply::Sent)
    }
}
