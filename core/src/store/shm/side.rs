//! A limiter's two files beside its counts: its controls, and the tally of its refusals. They are
//! made, locked and trusted as a rate's file is.

use std::fs;
use std::path::{Path, PathBuf};

use super::attach::LockedFile;
use super::folder::{self, Folder, FolderLock, failed};
use super::header::{FileHeader, Format, LimiterName, TableId, hash_signature};
use super::mapped::{Unusable, no_space};
use super::timebase::Timebase;
use crate::base::clock::{Clock, MILLISECOND};
use crate::base::error::Error;
use crate::base::log::warn;
use crate::limit::options::Algorithm;
use crate::limit::period::Period;
use crate::local::controls::{CONTROL_ENTRIES, Controls};
use crate::local::side_table::SideTable;
use crate::local::tally::{MINUTES_KEPT, TALLY_ENTRIES, Tally};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SideFile {
    Controls,
    Refusals,
}

impl SideFile {
    pub(super) fn suffix(self) -> &'static str {
        match self {
            Self::Controls => "tidegate-controls",
            Self::Refusals => "tidegate-refusals",
        }
    }

    pub(super) fn path(self, folder: &Folder, name: &LimiterName) -> PathBuf {
        folder.path().join(name.prefix() + self.suffix())
    }

    /// The seed of the file, if there is one. With the same seed, a check hashes its key once.
    pub(super) fn seed(self, folder: &Folder, name: &LimiterName) -> Option<u64> {
        Some(FileHeader::read(&folder::open(&self.path(folder, name)).ok()??).ok()?.seed)
    }

    /// `seed` is for a file that has to be made.
    pub(super) fn find_or_make(
        self,
        folder: &Folder,
        name: &LimiterName,
        seed: u64,
        clock: Clock,
        folder_lock: &FolderLock,
    ) -> Result<(LockedFile, SideTable), Error> {
        let path = self.path(folder, name);
        if let Some(locked) = LockedFile::open(&path, folder_lock)? {
            match map(&locked, clock.clone()) {
                Ok((_, table)) => return Ok((locked, table)),
                Err(Unusable::Contents(why)) if locked.is_sole_user => {
                    if self == Self::Controls && !name.manual_clock {
                        warn(&format!("{path:?} {why}; its blocks and overrides are gone"));
                    }
                    fs::remove_file(&path).map_err(|cause| failed("remove", &path, cause))?;
                }
                Err(unusable) => return Err(locked.explain(unusable)),
            }
        }
        // A header has a rate's fields, which mean nothing here.
        let algorithm = Algorithm::FixedWindow;
        let period = Period::new(MILLISECOND, algorithm, None);
        let id = TableId { name: name.clone(), algorithm, period };
        let format = Format::current();
        let hash = hash_signature(seed);
        let timebase = Timebase::of(&clock);
        let entries = if self == Self::Controls { CONTROL_ENTRIES } else { TALLY_ENTRIES };
        LockedFile::publish(&path, folder_lock, |file| {
            let table = SideTable::in_file(file.clone(), &path, seed, clock, Some(entries));
            let header = FileHeader { format, id, seed, hash, timebase };
            table
                .and_then(|table| header.write(file).map(|()| table))
                .map_err(|cause| no_space(&path, cause))
        })
    }

    /// The files of this kind whose names have this prefix, each with its limiter's name. Files on
    /// a manual clock are left out.
    pub(super) fn find(
        self,
        folder: &Folder,
        prefix: &str,
        folder_lock: &FolderLock,
    ) -> Result<Vec<(LockedFile, LimiterName, SideTable)>, Error> {
        let mut found = Vec::new();
        for path in folder.files(prefix, self.suffix())? {
            let Some(locked) =
                LockedFile::open(&path, folder_lock)?.filter(|it| !it.is_on_manual_clock())
            else {
                continue;
            };
            match map(&locked, Clock::new(None)) {
                Ok((name, table)) => found.push((locked, name, table)),
                Err(unusable) => warn(&locked.explain(unusable).to_string()),
            }
        }
        Ok(found)
    }
}

fn map(locked: &LockedFile, clock: Clock) -> Result<(LimiterName, SideTable), Unusable> {
    let header = FileHeader::read(&locked.file).map_err(Unusable::Contents)?;
    let prefix = header.id.name.prefix();
    if !locked
        .path
        .file_name()
        .is_some_and(|it| it.as_encoded_bytes().starts_with(prefix.as_bytes()))
    {
        return Err("belongs to another limiter".into());
    }
    header.require_usable(&clock, locked.is_sole_user)?;
    if header.format != Format::current() {
        return Err("was laid out by a different build".into());
    }
    let unmapped = |cause| Unusable::System(failed("map", &locked.path, cause));
    let table = SideTable::in_file(locked.file.clone(), &locked.path, header.seed, clock, None);
    let table = table.map_err(unmapped)?;
    table.audit(locked.is_sole_user).map_err(unmapped)??;
    Ok((header.id.name, table))
}

/// Frees the space of the files that no process has, and that have no control in force and nothing
/// for `top`.
pub(super) fn remove_unused(folder: &Folder, folder_lock: &FolderLock) -> Result<(), Error> {
    let is_unused = |side, path: &Path| {
        let Ok(Some(locked @ LockedFile { is_sole_user: true, .. })) =
            LockedFile::open(path, folder_lock)
        else {
            return false;
        };
        let is_idle = |(_, table)| match side {
            SideFile::Controls => {
                Controls::shared(table, "", Vec::new()).in_force().next().is_none()
            }
            SideFile::Refusals => Tally::for_reading(table).highest(1, MINUTES_KEPT).is_empty(),
        };
        locked.is_on_manual_clock()
            || map(&locked, Clock::new(None)).map_or(side == SideFile::Refusals, is_idle)
    };
    for side in [SideFile::Controls, SideFile::Refusals] {
        for path in folder.files("", side.suffix())?.iter().filter(|path| is_unused(side, path)) {
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}
