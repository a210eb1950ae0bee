//! Ed25519 keys and their files: 64 hex digits and a line end.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

use crate::error::{Doing, Error};
use crate::files::with_suffix;

pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    /// Makes the key, and `KEY.pub` beside it, if there is none. Racing callers all get the same key.
    pub fn load_or_create(path: &Path) -> Result<Self, Error> {
        if !path.try_exists().doing("look for the signing key", path)? {
            Self::create(path)?;
        }
        Self::load(path)
    }

    pub fn load(path: &Path) -> Result<Self, Error> {
        let opened = File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path);
        let file = opened.doing("open the signing key", path)?;
        if file.metadata().doing("examine", path)?.permissions().mode() & 0o077 != 0 {
            return Err(Error::file(
                path,
                "is a signing key that other users can reach; run `chmod 600` on it",
            ));
        }
        Ok(Self::from_seed(&read_hex(file, path)?))
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.public_key().as_ref().try_into().expect("Ed25519 keys are 32 bytes"))
    }

    pub fn sign(&self, message: &[u8]) -> [u8; 64] {
        self.0.sign(message).as_ref().try_into().expect("Ed25519 signatures are 64 bytes")
    }

    fn from_seed(seed: &[u8; 32]) -> Self {
        Self(Ed25519KeyPair::from_seed_unchecked(seed).expect("any 32 bytes are a seed"))
    }

    fn create(path: &Path) -> Result<(), Error> {
        // Root's key lies beside the host's ceiling, which every user's runs must be able to read.
        let folder = path.parent().unwrap_or(Path::new(""));
        varek_policy::make_open_folder(&Path::new(".").join(folder))
            .map_err(io::Error::other)
            .doing("create", path)?;
        let seed = random();
        let draft = with_suffix(path, &format!(".{}", hex::encode(random::<8>())));
        // Unlike a rename, a link never replaces the key of a caller who came first.
        let linked = write_hex(&draft, &seed, 0o600).and_then(|()| fs::hard_link(&draft, path));
        let _ = fs::remove_file(&draft);
        if linked.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists) {
            return Ok(());
        }
        linked.doing("create the signing key", path)?;
        let public = with_suffix(path, ".pub");
        write_hex(&draft, &Self::from_seed(&seed).public().0, 0o644)
            .and_then(|()| fs::rename(&draft, &public))
            .doing("write the public key", &public)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PublicKey(pub [u8; 32]);

impl PublicKey {
    pub fn load(path: &Path) -> Result<Self, Error> {
        read_hex(File::open(path).doing("open the public key", path)?, path).map(Self)
    }

    /// The public half of the signing key at `path`, if there is one that this user can read.
    pub fn of_host(path: &Path) -> Option<Self> {
        SigningKey::load(path)
            .map(|key| key.public())
            .or_else(|_| Self::load(&with_suffix(path, ".pub")))
            .ok()
    }

    /// Strict: ring rejects a non-canonical scalar, and this adds weak points, under which anyone can sign.
    pub fn verifies(&self, message: &[u8], signature: &[u8]) -> bool {
        !is_weak(self.0)
            && signature.first_chunk().is_some_and(|&commitment| !is_weak(commitment))
            && UnparsedPublicKey::new(&ED25519, self.0).verify(message, signature).is_ok()
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&hex::encode(self.0))
    }
}

/// Whether a point has small order, or a `y` that is not reduced.
fn is_weak(mut point: [u8; 32]) -> bool {
    const ORDER_EIGHT: [&str; 2] = [
        "26e8958fc2b227b045c3f489f2ef98f0d5dfac05d3c63339b13802886d53fc05",
        "c7176a703d4dd84fba3c0b760d10670f2a2053fa2c39ccc64ec7fd7792ac037a",
    ];
    point[31] &= 0x7f;
    let zero_or_one = point[0] <= 1 && point[1..] == [0; 31];
    let minus_one_or_more = point[0] >= 0xec && point[1..31] == [0xff; 30] && point[31] == 0x7f;
    zero_or_one || minus_one_or_more || ORDER_EIGHT.contains(&hex::encode(point).as_str())
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("every supported kernel has getrandom");
    bytes
}

fn read_hex(file: File, path: &Path) -> Result<[u8; 32], Error> {
    let mut text = Vec::new();
    file.take(4096).read_to_end(&mut text).doing("read the key", path)?;
    let digits = varek_policy::without_mark(&text).trim_ascii();
    hex::FromHex::from_hex(digits)
        .map_err(|_| Error::file(path, "is not a key file, which holds 64 hex digits"))
}

fn write_hex(path: &Path, bytes: &[u8; 32], mode: u32) -> std::io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(mode).open(path)?;
    file.write_all(format!("{}\n", hex::encode(bytes)).as_bytes())?;
    // Once per host: a key left empty by a power cut would refuse every later run.
    file.sync_data()
}
