//! Who the agent runs as.

use std::ffi::CString;
use std::path::PathBuf;
use std::{env, fs};

use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::unistd::{self, Gid, Uid, User};
use varek_sys::process;

use crate::error::{During, Error, Failure, Step};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// An identity, with what the environment says of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    pub identity: Identity,
    pub name: String,
    pub home: PathBuf,
    pub shell: PathBuf,
}

impl Identity {
    /// This process's own ids.
    pub fn caller() -> Result<Self, Error> {
        let groups = unistd::getgroups().during(Step::Account)?.into_iter().map(Gid::as_raw).collect();
        Ok(Self { uid: Uid::effective().as_raw(), gid: Gid::effective().as_raw(), groups })
    }

    /// Lets this process past the modes of the caller's own files, as root is. It must have one thread.
    pub fn override_own_modes() -> Result<(), Error> {
        let caller = Self::caller()?;
        if caller.uid != 0 {
            unshare(CloneFlags::CLONE_NEWUSER).during(Step::Namespaces)?;
            caller.map_into_namespace()?;
        }
        Ok(())
    }

    /// Maps these ids to themselves in the user namespace that this process has just entered.
    pub(crate) fn map_into_namespace(&self) -> Result<(), Failure> {
        let Self { uid, gid, .. } = self;
        // The files of a process that is not dumpable belong to root.
        prctl::set_dumpable(true).during(Step::UserNamespace)?;
        fs::write("/proc/self/setgroups", "deny")
            .and_then(|()| fs::write("/proc/self/gid_map", format!("{gid} {gid} 1")))
            .and_then(|()| fs::write("/proc/self/uid_map", format!("{uid} {uid} 1")))
            .during(Step::UserNamespace)
    }

    /// Takes these ids for good, and gives up every capability.
    pub(crate) fn assume(&self) -> nix::Result<()> {
        let groups: Vec<Gid> = self.groups.iter().copied().map(Gid::from_raw).collect();
        // Anyone else is in a user namespace, whose groups are fixed. So are root's in some containers.
        // `getgroups` comes second because it reads a file, which the hooks would record as the agent's call.
        if Uid::effective().is_root()
            && let Err(error) = unistd::setgroups(&groups)
            && unistd::getgroups()? != groups
        {
            return Err(error);
        }
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        unistd::setresgid(gid, gid, gid)?;
        unistd::setresuid(uid, uid, uid)?;
        process::clear_capabilities()
    }
}

impl Account {
    /// This process's own user. `HOME` and `SHELL` count for more than the user database, as they do in a shell.
    pub fn caller() -> Result<Self, Error> {
        let identity = Identity::caller()?;
        let user = User::from_uid(identity.uid.into()).during(Step::Account)?;
        let listed = Self::new(identity, user);
        let given = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        Ok(Self {
            home: given("HOME").unwrap_or(listed.home),
            shell: given("SHELL").unwrap_or(listed.shell),
            ..listed
        })
    }

    /// The user who ran `sudo`, if this is root under it, and otherwise the caller.
    pub fn invoking() -> Result<Self, Error> {
        match env::var_os("SUDO_UID") {
            Some(uid) if Uid::effective().is_root() && uid != "0" => Self::named(&uid.to_string_lossy()),
            _ => Self::caller(),
        }
    }

    /// A user by name or number. A number that is not listed gets the group of the same number, and no home.
    pub fn named(name: &str) -> Result<Self, Error> {
        // All ones would tell `setresuid` to change nothing.
        let number = name.parse().ok().filter(|&uid| uid != u32::MAX);
        let user = match (User::from_name(name).during(Step::Account)?, number) {
            (None, Some(uid)) => User::from_uid(Uid::from_raw(uid)).during(Step::Account)?,
            (user, _) => user,
        };
        let identity = match (&user, number) {
            (Some(user), _) => {
                let name = CString::new(user.name.as_str()).during(Step::Account)?;
                let groups = unistd::getgrouplist(&name, user.gid).during(Step::Account)?;
                let groups = groups.into_iter().map(Gid::as_raw).collect();
                Identity { uid: user.uid.as_raw(), gid: user.gid.as_raw(), groups }
            }
            (None, Some(uid)) => Identity { uid, gid: uid, groups: Vec::new() },
            (None, None) => return Err(Error::UnknownUser(name.to_owned())),
        };
        Ok(Self::new(identity, user))
    }

    fn new(identity: Identity, user: Option<User>) -> Self {
        let (name, home, shell) = match user {
            Some(user) => (user.name, user.dir, user.shell),
            None => (identity.uid.to_string(), "/nonexistent".into(), PathBuf::new()),
        };
        let shell = if shell.is_absolute() { shell } else { "/bin/sh".into() };
        Self { identity, name, home, shell }
    }
}
