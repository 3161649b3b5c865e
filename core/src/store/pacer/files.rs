//! A pacer on `shm://`: one file for each key, which holds its schedule and is locked for a turn.
//!
//! A file's modification time is set to when it stops mattering, and later pacers remove it then.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use rapidhash::v3::rapidhash_v3;

use super::turn::{Replica, Turn};
use crate::base::digest::Digest;
use crate::base::error::Error;
use crate::base::future::sleep;
use crate::limit::schedule::entry::Admission;
use crate::store::settings::Settings;
use crate::store::shm::folder::{self, Folder};

const SUFFIX: &str = ".tidegate-pacer-1";

pub(crate) struct PacerFiles {
    folder: Folder,
    name: Digest,
}

/// Unlocks the file when it is dropped. Closing is not enough, since a child forked meanwhile has a
/// copy of the descriptor.
struct Locked(File);

impl Drop for Locked {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// `None` if another process has the file, or has just removed it.
fn try_lock(path: &Path) -> Result<Option<Locked>, Error> {
    let file = folder::create(path)?;
    if !folder::acquired(file.try_lock(), path)? {
        return Ok(None);
    }
    let locked = Locked(file);
    let is_linked = locked.0.metadata().is_ok_and(|found| found.nlink() > 0);
    Ok(is_linked.then_some(locked))
}

impl PacerFiles {
    pub(super) fn open(settings: &Settings) -> Result<Self, Error> {
        let folder = Folder::of(settings.store_url())?;
        folder.create()?;
        let has_lapsed = |path: &Path| {
            fs::metadata(path).and_then(|it| it.modified()).is_ok_and(|it| it < SystemTime::now())
        };
        for path in folder.files("", SUFFIX)?.iter().filter(|path| has_lapsed(path)) {
            if let Ok(Some(_locked)) = try_lock(path)
                && has_lapsed(path)
            {
                let _ = fs::remove_file(path);
            }
        }
        let name = Digest::of(settings.name.as_deref().unwrap_or_default().as_bytes());
        Ok(Self { folder, name })
    }

    pub(super) async fn take_turn(
        &self,
        replica: &mut Replica,
        turn: Turn<'_>,
    ) -> Result<Vec<(u64, Admission)>, String> {
        let path =
            self.folder.path().join(format!("{:032x}-{:032x}{SUFFIX}", self.name.0, turn.key.0));
        loop {
            match try_lock(&path).map_err(|cause| cause.to_string())? {
                Some(Locked(ref file)) => {
                    let applied = apply(file, replica, &turn);
                    return applied.map_err(|cause| format!("cannot update {path:?}: {cause}"));
                }
                None if Instant::now() >= turn.deadline => {
                    return Err(format!("another process holds {path:?}; it may be stopped"));
                }
                None => sleep(Duration::from_micros(200)).await,
            }
        }
    }
}

/// Applies the turn's entry to the schedule in the file. The file holds a hash and then the
/// schedule. If the hash is wrong, the schedule starts empty.
fn apply(mut file: &File, replica: &mut Replica, turn: &Turn) -> io::Result<Vec<(u64, Admission)>> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let stored = postcard::from_bytes::<(u64, &[u8])>(&bytes).ok();
    let intact = stored.filter(|(hash, body)| *hash == rapidhash_v3(body));
    replica.schedule =
        intact.and_then(|(_, body)| postcard::from_bytes(body).ok()).unwrap_or_default();

    let (kept_until, now) = (file.metadata()?.modified()?, SystemTime::now());
    let reading = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros();
    let admissions = replica.schedule.apply(turn.entry, reading as f64);

    let body = postcard::to_allocvec(&replica.schedule).map_err(io::Error::other)?;
    let bytes = postcard::to_allocvec(&(rapidhash_v3(&body), &body)).map_err(io::Error::other)?;
    file.write_all_at(&bytes, 0)?;
    file.set_modified(kept_until.max(now + Duration::from_micros(turn.keep_for as u64)))?;
    Ok(admissions)
}
