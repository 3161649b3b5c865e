//! Joining the one table that all processes use for a rate.
//!
//! Whoever maps a table holds a shared `flock` on its file, which forked children inherit and the
//! kernel releases however the process ends. With the folder's lock held, an exclusive `flock`
//! thus proves that nobody has the table and that nobody can come. Only then is a file replaced or
//! removed, so live processes are never split over two tables.
//!
//! A table is made under a draft name and then renamed, so nobody sees half of one.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder::{self, Folder, FolderLock, acquired, failed};
use super::header::{FileHeader, Format, TABLE_SUFFIX, TableId, hash_signature};
use super::mapped::{Format1File, MappedTable, Opened, Unusable, fits_only_in_place_of};

use super::timebase::Timebase;
use crate::base::clock::{Clock, SECOND};
use crate::base::error::Error;
use crate::base::log::warn;
use crate::limit::quota::Quota;
use crate::store::settings::Settings;

/// A table's file, locked for as long as this lives.
pub(super) struct LockedFile {
    pub file: Arc<File>,
    pub path: PathBuf,
    /// Whether no other process has the file. That stays true while the folder's lock is held.
    pub is_sole_user: bool,
}

impl LockedFile {
    pub(super) fn open(path: &Path, _folder_lock: &FolderLock) -> Result<Option<Self>, Error> {
        folder::open(path)?.map(|file| Self::lock(file, path)).transpose()
    }

    fn lock(file: File, path: &Path) -> Result<Self, Error> {
        let is_sole_user = acquired(file.try_lock(), path)?;
        if is_sole_user {
            file.unlock().map_err(|cause| failed("unlock", path, cause))?;
        }
        if !acquired(file.try_lock_shared(), path)? {
            return Err(Error::Store(format!("another program has locked {path:?}")));
        }
        Ok(Self { file: Arc::new(file), path: path.to_owned(), is_sole_user })
    }

    pub(super) fn map(&self, clock: Clock) -> Result<Opened, Unusable> {
        MappedTable::open(&self.file, &self.path, clock, self.is_sole_user)
    }

    /// Replaces a format 1 file that no other process has with a current one, keeping its counts.
    pub(super) fn migrate(
        self,
        old: Format1File,
        folder_lock: &FolderLock,
    ) -> Result<(Self, MappedTable), Error> {
        let path = self.path.clone();
        if !self.is_sole_user {
            return Err(Error::Store(format!(
                "{path:?} is in use by an older version of Tidegate; stop every process that has \
                 it open, and the next to start carries its counts over, or choose another name"
            )));
        }
        let needs_its_space = fits_only_in_place_of(&self.file, old.counts.keys.len());
        let convert =
            || Self::publish(&path, folder_lock, |file| MappedTable::convert(file, &path, &old));
        // The old file stays until the rename if it can, so that a failure or a kill loses nothing.
        match convert() {
            Err(_) if needs_its_space => {
                let _ = fs::remove_file(&folder_lock.draft);
                fs::remove_file(&path).map_err(|cause| failed("remove", &path, cause))?;
                drop(self);
                convert()
            }
            outcome => outcome,
        }
    }

    /// Makes a table in the draft file, and then renames that to `path`.
    pub(super) fn publish<T>(
        path: &Path,
        folder_lock: &FolderLock,
        make: impl FnOnce(&Arc<File>) -> Result<T, Error>,
    ) -> Result<(Self, T), Error> {
        let draft = Self::lock(folder::create(&folder_lock.draft)?, path)?;
        let mapped = make(&draft.file)?;
        fs::rename(&folder_lock.draft, path).map_err(|cause| failed("create", path, cause))?;
        Ok((draft, mapped))
    }

    pub(super) fn explain(&self, unusable: Unusable) -> Error {
        match unusable {
            Unusable::System(error) => error,
            Unusable::Contents(why) => Error::Store(format!(
                "{:?} {why}; it starts clean once no process uses it, or choose another name",
                self.path
            )),
        }
    }

    /// Only the processes that use such a table know what time it is there.
    pub(super) fn is_on_manual_clock(&self) -> bool {
        FileHeader::read(&self.file).is_ok_and(|header| header.id.name.manual_clock)
    }

    /// Whether processes that start now will use some other table.
    pub(super) fn is_removed(&self) -> bool {
        self.file.metadata().is_ok_and(|found| found.nlink() == 0)
    }
}

/// Finds or makes the table for one rate of a limiter.
pub(super) struct TableOpener<'a> {
    pub folder: &'a Folder,
    pub settings: &'a Settings,
    pub id: TableId,
    pub quota: Quota,
    /// The hash seed, if the table has to be made.
    pub seed: u64,
}

impl TableOpener<'_> {
    /// Returns the table, judging by this rate's quota. The quota is not yet announced in a table
    /// that already existed.
    pub(super) fn find_or_make(&self) -> Result<(LockedFile, MappedTable), Error> {
        let path = self.folder.path().join(self.id.file_name());
        let folder_lock = self.folder.lock(self.settings.timeout)?;
        let Some(locked) = LockedFile::open(&path, &folder_lock)? else {
            return self.make(&path, &folder_lock);
        };
        let (locked, found) = match locked.map(self.clock()) {
            Ok(Opened::Format1(old)) => {
                let (locked, mapped) = locked.migrate(old, &folder_lock)?;
                (locked, Ok(mapped))
            }
            Ok(Opened::Current(mapped)) => (locked, Ok(mapped)),
            Err(unusable) => (locked, Err(unusable)),
        };
        // If others use the table, release the folder's lock, so that the audit delays nobody.
        let folder_lock = locked.is_sole_user.then_some(folder_lock);
        let audited = found.and_then(|old| old.audit(&path, locked.is_sole_user).map(|()| old));
        match (audited, folder_lock) {
            (Ok(mut old), folder_lock) => {
                old.table.go_by(self.quota);
                if folder_lock.is_some() {
                    old.table.set_max_keys(self.settings.max_keys);
                    self.follow_wall_clock(&locked, &mut old)?;
                }
                Ok((locked, old))
            }
            (Err(Unusable::Contents(why)), Some(folder_lock)) => {
                if !self.id.name.manual_clock {
                    warn(&format!("{path:?} {why}; its counts start clean"));
                }
                drop(locked);
                fs::remove_file(&path).map_err(|cause| failed("remove", &path, cause))?;
                self.make(&path, &folder_lock)
            }
            (Err(unusable), _) => Err(locked.explain(unusable)),
        }
    }

    fn clock(&self) -> Clock {
        Clock::new(self.settings.clock.clone())
    }

    fn make(
        &self,
        path: &Path,
        folder_lock: &FolderLock,
    ) -> Result<(LockedFile, MappedTable), Error> {
        self.remove_unused_tables(folder_lock)?;
        let (id, seed, clock) = (self.id.clone(), self.seed, self.clock());
        let format = Format::current();
        let hash = hash_signature(seed);
        let timebase = Timebase::of(&clock);
        let header = FileHeader { format, id, seed, hash, timebase };
        let (quota, max_keys) = (self.quota, self.settings.max_keys);
        LockedFile::publish(path, folder_lock, |file| {
            MappedTable::create(file, path, header, quota, max_keys, clock)
        })
    }

    /// A table outlives its processes, and the wall clock may have been set since it was made.
    fn follow_wall_clock(
        &self,
        locked: &LockedFile,
        mapped: &mut MappedTable,
    ) -> Result<(), Error> {
        let here = Timebase::of(&self.clock());
        if here.drift(&mapped.header.timebase) > SECOND {
            mapped.header.timebase = here;
            let written = mapped.header.write(&locked.file);
            written.map_err(|cause| failed("write", &locked.path, cause))?;
            mapped.table.clock.align(0, here.origin);
        }
        Ok(())
    }

    /// Frees the space of tables that no process has and that limit nobody.
    fn remove_unused_tables(&self, folder_lock: &FolderLock) -> Result<(), Error> {
        for path in self.folder.files("", TABLE_SUFFIX)? {
            let Ok(Some(locked @ LockedFile { is_sole_user: true, .. })) =
                LockedFile::open(&path, folder_lock)
            else {
                continue;
            };
            let is_unused = match locked.map(Clock::new(None)) {
                Ok(Opened::Current(MappedTable { table, .. })) => {
                    table.map_whole().is_ok() && !table.has_live_keys()
                }
                Ok(Opened::Format1(old)) => old.counts.keys.is_empty(),
                // Any other unusable file may be of use to the build or the namespace that made it.
                Err(_) => locked.is_on_manual_clock(),
            };
            if is_unused {
                let _ = fs::remove_file(&path);
            }
        }
        Ok(())
    }
}
