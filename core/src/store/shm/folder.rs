//! The folder that holds a store's files, and the rules that keep them private.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::base::error::Error;
use crate::base::platform::is_linux;
use crate::base::text::quoted;

const DEFAULT_PREFIX: &str = "tidegate-";

/// Checking or migrating a large table on a busy host takes far longer than a usual `timeout`.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

const STICKY: u32 = 0o1000;

/// Neither `$XDG_RUNTIME_DIR` nor `$TMPDIR`: a service, cron and a shell disagree on those.
fn default_parent() -> &'static str {
    if is_linux() { "/dev/shm" } else { "/tmp" }
}

pub(super) fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

pub(super) fn failed(action: &str, path: &Path, cause: impl Into<io::Error>) -> Error {
    Error::Store(format!("cannot {action} {path:?}: {}", cause.into()))
}

fn refused(path: &Path, why: &str) -> Error {
    Error::Store(format!("refusing to use {path:?}: {why}"))
}

fn foreign(path: &Path, found: &Metadata) -> Error {
    let (owner, user) = (found.uid(), user());
    refused(path, &format!("it belongs to user {owner}, and this process runs as user {user}"))
}

#[derive(Clone)]
pub(crate) struct Folder(PathBuf);

impl Folder {
    pub(crate) fn of(url: &str) -> Result<Self, Error> {
        let path = url.split_once("://").map_or("", |(_, path)| path);
        if path.is_empty() {
            return Ok(Self(
                Path::new(default_parent()).join(format!("{DEFAULT_PREFIX}{}", user())),
            ));
        }
        if path.contains(['?', '#']) {
            let why = "shm:// takes no options; in a folder's name write ? as %3F and # as %23";
            return Err(Error::Invalid(why.into()));
        }
        if !path.starts_with('/') || path.trim_matches('/').is_empty() {
            return Err(Error::Invalid(format!(
                "shm:// takes nothing, or a folder's full path as in shm:///run/app, not {}",
                quoted(path)
            )));
        }
        let bytes: Vec<u8> = percent_encoding::percent_decode_str(path).collect();
        // This drops a final slash, which would hide a link.
        Ok(Self(Path::new(OsStr::from_bytes(&bytes)).components().collect()))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    pub(crate) fn create(&self) -> Result<(), Error> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&self.0);
        // What is wrong with something already there says more than "it exists".
        self.exists()?;
        created.map_err(|cause| failed("create the folder", &self.0, cause))
    }

    /// Whether the folder exists. It is an error if another user could replace the files in it.
    pub(super) fn exists(&self) -> Result<bool, Error> {
        let found = match fs::symlink_metadata(&self.0) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(false),
            found => found.map_err(|cause| failed("reach the folder", &self.0, cause))?,
        };
        if found.is_symlink() {
            Err(refused(&self.0, "it is a link"))
        } else if !found.is_dir() {
            Err(refused(&self.0, "it is not a folder"))
        } else if ![0, user()].contains(&found.uid()) {
            Err(foreign(&self.0, &found))
        } else if found.mode() & 0o022 != 0 && found.mode() & STICKY == 0 {
            Err(refused(&self.0, "other users can write to it; chmod it 700, or name a subfolder"))
        } else {
            Ok(true)
        }
    }

    /// A hint for an operator who finds no limiters, if the folder seems to be the wrong one.
    pub(super) fn wrong_folder_hint(&self) -> Option<String> {
        if self.0 != Self::of("").ok()?.0 {
            return (!self.0.exists()).then(|| format!("{:?} does not exist", self.0));
        }
        let others = Self(default_parent().into()).files(DEFAULT_PREFIX, "").ok()?;
        let owner = |path: &PathBuf| path.to_str()?.rsplit_once(DEFAULT_PREFIX)?.1.parse().ok();
        let other: u32 = others.iter().filter_map(owner).find(|owner| *owner != user())?;
        Some(format!(
            "each user has a separate shm://; for that of user {other}, use sudo -u '#{other}'"
        ))
    }

    /// The paths of the files whose names have this prefix and suffix.
    pub(crate) fn files(&self, prefix: &str, suffix: &str) -> Result<Vec<PathBuf>, Error> {
        let entries = fs::read_dir(&self.0).map_err(|cause| failed("list", &self.0, cause))?;
        let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let wanted = names.filter(|name| name.starts_with(prefix) && name.ends_with(suffix));
        Ok(wanted.map(|name| self.0.join(name)).collect())
    }

    /// Waits for the right to open, create and remove tables. No check needs it.
    pub(super) fn lock(&self, timeout: Duration) -> Result<FolderLock, Error> {
        let path = self.0.join(format!("tidegate-{}.lock", user()));
        let file = create(&path)?;
        let (started, patience) = (Instant::now(), timeout.max(LOCK_TIMEOUT));
        while !acquired(file.try_lock(), &path)? {
            if started.elapsed() > patience {
                let why = format!("another process has held {path:?} for {patience:?}");
                return Err(Error::Store(format!("{why}; it may be stopped")));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        let folder_lock = FolderLock { lock: file, draft: path.with_extension("draft") };
        // Left by a process that was killed while it made a table.
        let _ = fs::remove_file(&folder_lock.draft);
        Ok(folder_lock)
    }
}

/// Holds the folder's lock.
pub(super) struct FolderLock {
    lock: File,
    /// Where a table is made, before it gets its name.
    pub draft: PathBuf,
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.draft);
        // Closing is not enough, since a child forked meanwhile has a copy of the descriptor.
        let _ = self.lock.unlock();
    }
}

pub(crate) fn acquired(attempt: Result<(), TryLockError>, path: &Path) -> Result<bool, Error> {
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(cause)) => Err(failed("lock", path, cause)),
    }
}

/// Opens a private file, if there is one.
pub(super) fn open(path: &Path) -> Result<Option<File>, Error> {
    match options().open(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        opened => if_private(path, opened).map(Some),
    }
}

/// Opens a private file, which is made if need be.
pub(crate) fn create(path: &Path) -> Result<File, Error> {
    if_private(path, options().create(true).open(path))
}

fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options
}

fn if_private(path: &Path, opened: io::Result<File>) -> Result<File, Error> {
    let found = match &opened {
        Ok(file) => Some(file.metadata().map_err(|cause| failed("examine", path, cause))?),
        Err(_) => fs::symlink_metadata(path).ok(),
    };
    match found {
        Some(found) if found.is_symlink() || (found.is_file() && found.nlink() > 1) => {
            Err(refused(path, "it is a link"))
        }
        Some(found) if !found.is_file() => Err(refused(path, "it is not a regular file")),
        Some(found) if found.uid() != user() => Err(foreign(path, &found)),
        Some(found) if found.mode() & 0o077 != 0 => {
            Err(refused(path, "other users have access to it; chmod it 600"))
        }
        _ => opened.map_err(|cause| failed("open", path, cause)),
    }
}
