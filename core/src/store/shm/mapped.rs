//! One table's file in memory: making it, and deciding whether one that exists can be trusted.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use super::folder::failed;
use super::format1::{self, Format1Counts};
use super::header::{FileHeader, Format, TableId};
use crate::base::clock::Clock;
use crate::base::error::Error;
use crate::limit::quota::Quota;
use crate::local::rate_table::{RateTable, Spec};

/// Why a file cannot be used.
pub(super) enum Unusable {
    /// The contents are of no use. It completes the sentence "The file ...".
    Contents(String),
    /// A system call failed. The contents may be fine.
    System(Error),
}

impl From<&str> for Unusable {
    fn from(why: &str) -> Self {
        Self::Contents(why.into())
    }
}

pub(super) enum Opened {
    Current(MappedTable),
    Format1(Format1File),
}

/// What was read from a file of format 1.
pub(super) struct Format1File {
    pub header: FileHeader,
    pub max_keys: usize,
    pub counts: Format1Counts,
}

pub(super) struct MappedTable {
    pub header: FileHeader,
    /// Its clock is aligned to the file's origin.
    pub table: Arc<RateTable>,
}

fn spec(header: &FileHeader, quota: Quota, clock: Clock) -> Spec {
    let TableId { algorithm, period, .. } = header.id.clone();
    Spec { algorithm, period, quota, clock, seed: header.seed }
}

pub(super) fn no_space(path: &Path, cause: std::io::Error) -> Error {
    Error::Store(format!(
        "cannot make a table in {:?}: {cause}; give shm:// a tmpfs with more space (in Docker, \
         --shm-size)",
        path.parent().unwrap_or(path),
    ))
}

impl MappedTable {
    /// Makes an empty file an empty table.
    pub(super) fn create(
        file: &Arc<File>,
        path: &Path,
        mut header: FileHeader,
        quota: Quota,
        max_keys: usize,
        clock: Clock,
    ) -> Result<Self, Error> {
        clock.align(0, header.timebase.origin);
        let table =
            RateTable::in_file(file.clone(), path, spec(&header, quota, clock), Some(max_keys));
        let table = table.map_err(|cause| no_space(path, cause))?;
        table.announce();
        header.format = Format::current();
        header.write(file).map_err(|cause| no_space(path, cause))?;
        Ok(Self { header, table: Arc::new(table) })
    }

    /// Makes an empty file a table with the counts of a format 1 file.
    pub(super) fn convert(file: &Arc<File>, path: &Path, old: &Format1File) -> Result<Self, Error> {
        let (quota, room) = (old.counts.quota, old.counts.room(old.max_keys));
        let new = Self::create(file, path, old.header.clone(), quota, room, Clock::new(None))?;
        if !old.counts.copy_to(&new.table) {
            return Err(no_space(path, std::io::ErrorKind::StorageFull.into()));
        }
        new.table.set_max_keys(old.max_keys);
        Ok(new)
    }

    /// Copies the counts of a format 1 file into a table in this process's own memory.
    pub(super) fn copy(
        Format1File { header, max_keys, counts }: Format1File,
    ) -> Result<Self, Error> {
        let clock = Clock::new(None);
        clock.align(0, header.timebase.origin);
        let spec = spec(&header, counts.quota, clock);
        let table = RateTable::private(spec, counts.room(max_keys), None)?.hashing_as_files_do();
        table.announce();
        if !counts.copy_to(&table) {
            return Err(Error::Store("too little memory to read an older version's table".into()));
        }
        Ok(Self { header, table: Arc::new(table) })
    }

    /// Opens a table and validates all but its keys, which [`Self::audit`] does. The table gets the
    /// quota that was announced last.
    pub(super) fn open(
        file: &Arc<File>,
        path: &Path,
        clock: Clock,
        is_sole_user: bool,
    ) -> Result<Opened, Unusable> {
        let header = FileHeader::read(file).map_err(Unusable::Contents)?;
        if path.file_name() != Some(header.id.file_name().as_ref()) {
            return Err("holds the counts of another limiter".into());
        }
        header.require_usable(&clock, is_sole_user)?;
        if let Format::Version1 { max_keys } = header.format {
            let counts = format1::read(file, &header, max_keys, &clock)?;
            return Ok(Opened::Format1(Format1File {
                header,
                max_keys: max_keys as usize,
                counts,
            }));
        }
        if header.format != Format::current() {
            return Err("was laid out by a different build".into());
        }
        let table =
            RateTable::in_file(file.clone(), path, spec(&header, Quota::default(), clock), None);
        let table = table.map_err(|cause| Unusable::System(failed("map", path, cause)))?;
        table.audit_extent()?;
        table.go_by(table.announced());
        Ok(Opened::Current(Self { header, table: Arc::new(table) }))
    }

    pub(super) fn audit(&self, path: &Path, is_sole_user: bool) -> Result<(), Unusable> {
        // A lack of address space must not be taken for damage.
        self.table.map_whole().map_err(|cause| Unusable::System(failed("map", path, cause)))?;
        Ok(self.table.audit(is_sole_user)?)
    }
}

/// Whether a table of this many keys may not fit beside a file, and would fit without it.
pub(super) fn fits_only_in_place_of(file: &File, keys: usize) -> bool {
    let (Ok(space), Ok(old)) = (rustix::fs::fstatvfs(file), file.metadata()) else { return false };
    let (free, keys) = (space.f_bavail.saturating_mul(space.f_frsize), keys as u64);
    // At worst: slots and indexes, one step of slots taken ahead, and the smallest parts' pages.
    let needed = 70 * keys + (40 * keys).min(1 << 16) + 12 * rustix::param::page_size() as u64;
    // Past its first page of slots, a table leaves the last of a file system's space to others.
    let margin = (space.f_blocks.saturating_mul(space.f_frsize) / 5).min(1 << 20);
    let needed = needed + if keys > 100 { margin } else { 0 };
    // A file system with no limit reports no blocks.
    space.f_blocks != 0 && (free..=free.saturating_add(old.blocks() * 512)).contains(&needed)
}
