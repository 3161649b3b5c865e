//! An `InFlight` on `shm://`: one file for each name, with its table of permits.
//!
//! Each holder keeps a record lock on one byte of the file, whose offset is its number. The kernel
//! drops it however the process ends, and a forked child does not inherit it. Taking one needs no
//! right to open the file, which a child may have given up.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::folder::{self, Folder, acquired, failed};
use super::header::{LimiterName, hash_signature};
use crate::base::clock::{MILLISECOND, Micros, coarse_monotonic};
use crate::base::error::Error;
use crate::base::process::{PerProcess, random};
use crate::base::thread::lock;
use crate::limit::decision::Reason;
use crate::local::rate_table::MAX_KEYS;
use crate::local::shares::{LiveProcesses, PermitRequest, Shares};
use crate::store::permits::{
    Claim, PermitGrant, PermitHolder, PermitRefusal, PermitResult, PermitStore, Token,
};
use crate::store::settings::Settings;

const SUFFIX: &str = "tidegate-permits";
const MAGIC: u64 = u64::from_le_bytes(*b"tidegatp");
const VERSION: u64 = 1;

/// Holders' numbers are below this.
const OWNERS: u64 = 1 << 62;

/// After a refusal, the list of live holders is refreshed if it is this old.
const LIST_EVERY: Micros = 100 * MILLISECOND;

struct PermitFile {
    shares: Shares,
    file: SharedDescriptor,
}

struct ShmHolder {
    store: Arc<PermitFile>,
    file: SharedDescriptor,
    owner: u64,
    /// The list of live holders, and when it was made.
    living: Mutex<(Micros, Arc<LiveProcesses>)>,
}

/// Closing any descriptor of a file drops all the process's record locks on that file. So every
/// descriptor stays in [`OPEN`] until none for its file is in use.
struct SharedDescriptor {
    file: Option<Arc<File>>,
    path: PathBuf,
    identity: FileId,
}

type FileId = (u64, u64);
type Descriptor = (FileId, Arc<File>);

static OPEN: PerProcess<Mutex<Vec<Descriptor>>> = PerProcess::new();

fn identity(found: std::io::Result<fs::Metadata>) -> Option<FileId> {
    found.ok().map(|found| (found.dev(), found.ino()))
}

impl SharedDescriptor {
    /// The flag is true if this process did not have the file open.
    fn open(path: &Path) -> Result<(Self, bool), Error> {
        let mut open = lock(OPEN.get_or_init(Mutex::default));
        let wanted = identity(fs::symlink_metadata(path));
        let known = open.iter().find(|(_, file)| wanted.is_some_and(|it| has_id(file, it)));
        let (file, is_new) = match known {
            Some((_, file)) => (file.clone(), false),
            None => (Arc::new(folder::create(path)?), true),
        };
        let identity = identity(file.metadata()).unwrap_or_default();
        if is_new {
            open.push((identity, file.clone()));
        }
        Ok((Self { file: Some(file), path: path.into(), identity }, is_new))
    }

    fn file(&self) -> &Arc<File> {
        self.file.as_ref().expect("only drop takes it")
    }

    /// A handle for this process, which may be a forked child. It reopens the file if the
    /// descriptor has been closed, as daemons do.
    fn for_this_process(&self) -> Result<Self, Error> {
        if !has_id(self.file(), self.identity) {
            let (reopened, _) = Self::open(&self.path)?;
            if reopened.identity != self.identity {
                return Err(Error::Store(format!("{:?} was closed and then replaced", self.path)));
            }
            return Ok(reopened);
        }
        self.register();
        Ok(Self { file: self.file.clone(), path: self.path.clone(), identity: self.identity })
    }

    fn register(&self) {
        let mut open = lock(OPEN.get_or_init(Mutex::default));
        if !open.iter().any(|(_, file)| Arc::ptr_eq(file, self.file())) {
            open.push((self.identity, self.file().clone()));
        }
    }
}

fn has_id(file: &File, wanted: FileId) -> bool {
    identity(file.metadata()) == Some(wanted)
}

impl Drop for SharedDescriptor {
    fn drop(&mut self) {
        self.register();
        self.file = None;
        let mut open = lock(OPEN.get_or_init(Mutex::default));
        let is_used = |(identity, file): &Descriptor| {
            *identity == self.identity && Arc::strong_count(file) > 1
        };
        if !open.iter().any(is_used) {
            open.retain(|(identity, _)| *identity != self.identity);
        }
    }
}

/// Runs one of `fcntl`'s commands for record locks, and returns the record as it leaves it.
fn record_lock(
    file: &File,
    command: libc::c_int,
    kind: libc::c_int,
    bytes: std::ops::Range<u64>,
) -> std::io::Result<libc::flock> {
    // SAFETY: zeros are a valid `flock`.
    let mut record: libc::flock = unsafe { std::mem::zeroed() };
    (record.l_type, record.l_whence) = (kind as _, libc::SEEK_SET as _);
    (record.l_start, record.l_len) = (bytes.start as _, (bytes.end - bytes.start) as _);
    // SAFETY: these commands take a pointer to a `flock`, which outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut record) } {
        -1 => Err(std::io::Error::last_os_error()),
        _ => Ok(record),
    }
}

/// The numbers of the living holders, this process's too.
fn owners(file: &File) -> std::io::Result<Vec<u64>> {
    let (mut owners, mut unsearched) = (Vec::new(), Vec::from_iter(std::iter::once(0..OWNERS)));
    while let Some(bytes) = unsearched.pop() {
        let found = record_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK as _, bytes.clone())?;
        let owner = found.l_start as u64;
        if found.l_type != libc::F_UNLCK as libc::c_short {
            if found.l_len != 1 || !bytes.contains(&owner) {
                return Err(std::io::Error::other("another program has locked it"));
            }
            owners.push(owner);
            let sides = [bytes.start..owner, owner + 1..bytes.end];
            unsearched.extend(sides.into_iter().filter(|side| !side.is_empty()));
        }
    }
    Ok(owners)
}

fn header(seed: u64) -> Vec<u8> {
    let words = [MAGIC, VERSION, seed, hash_signature(seed), rustix::param::page_size() as u64];
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

/// The store, and the seed of its fingerprints. As for a rate's table, whoever has the file holds a
/// shared `flock` on it. A file that nobody has holds no permit, and is made anew.
pub(crate) fn open(settings: &Settings) -> Result<(Arc<dyn PermitStore>, u64), Error> {
    let folder = Folder::of(settings.store_url())?;
    folder.create()?;
    let text = settings.name.clone().unwrap_or_default();
    let prefix = LimiterName { text, dry_run: false, manual_clock: false }.prefix();
    let path = &folder.path().join(format!("{prefix}{SUFFIX}"));
    let _folder_lock = folder.lock(settings.timeout)?;
    let (descriptor, is_new) = SharedDescriptor::open(path)?;
    let file = descriptor.file();
    let is_sole_user = is_new && acquired(file.try_lock(), path)?;
    if !acquired(file.try_lock_shared(), path)? {
        return Err(Error::Store(format!("another program has locked {path:?}")));
    }
    let made = if is_sole_user { make(file, path, settings.max_keys) } else { attach(file, path) };
    made.map(|(shares, seed)| (Arc::new(PermitFile { shares, file: descriptor }) as _, seed))
}

fn make(file: &Arc<File>, path: &Path, max_keys: usize) -> Result<(Shares, u64), Error> {
    let seed = random()?;
    let make = || {
        file.set_len(0)?;
        // A key has a slot for its total, and one for each process that holds it.
        let shares = Shares::in_file(file.clone(), path, Some((2 * max_keys).min(MAX_KEYS)))?;
        file.write_all_at(&header(seed), 0).map(|()| (shares, seed))
    };
    make().map_err(|cause| failed("make a table in", path, cause))
}

fn attach(file: &Arc<File>, path: &Path) -> Result<(Shares, u64), Error> {
    let unusable = |why: &str| {
        Error::Store(format!(
            "{path:?} {why}; it starts clean once no process uses it, or choose another name"
        ))
    };
    let mut found = header(0);
    file.read_exact_at(&mut found, 0).map_err(|_| unusable("is cut short"))?;
    let seed = u64::from_le_bytes(found.as_chunks().0[2]);
    if found != header(seed) {
        return Err(unusable("is damaged, or was laid out by a different build"));
    }
    let shares = Shares::in_file(file.clone(), path, None);
    let shares = shares.map_err(|cause| failed("map", path, cause))?;
    shares.audit().map_err(unusable)?;
    Ok((shares, seed))
}

impl PermitStore for PermitFile {
    fn join(self: Arc<Self>) -> Result<Arc<dyn PermitHolder>, Error> {
        // Even, because the kernel would merge a process's locks on neighbouring bytes.
        let (file, owner) = (self.file.for_this_process()?, (random()? % OWNERS) & !1);
        let holder = ShmHolder { store: self, file, owner, living: Mutex::default() };
        holder.register_process().map_err(|cause| failed("lock", &holder.file.path, cause))?;
        holder.store.shares.sweep(&holder.living());
        Ok(Arc::new(holder))
    }
}

impl ShmHolder {
    fn set_lock(&self, kind: libc::c_int) -> std::io::Result<()> {
        record_lock(self.file.file(), libc::F_SETLK, kind, self.owner..self.owner + 1).map(drop)
    }

    fn register_process(&self) -> std::io::Result<()> {
        self.set_lock(libc::F_WRLCK as _)?;
        self.store.shares.note_join();
        Ok(())
    }

    /// The live holders. If they cannot be listed, it returns the previous list, which is safe: no
    /// permit is freed on the strength of an outdated list.
    fn living(&self) -> Arc<LiveProcesses> {
        let mut living = lock(&self.living);
        let now = coarse_monotonic();
        let joins = self.store.shares.joins();
        if (now >= living.0 + LIST_EVERY || joins != living.1.joins)
            && has_id(self.file.file(), self.file.identity)
        {
            match owners(self.file.file()) {
                Ok(owners) if owners.contains(&self.owner) => {
                    *living = (now, Arc::new(LiveProcesses { joins, owners }));
                }
                // Other code in this process closed the file, which dropped this holder's lock.
                Ok(_) => _ = self.register_process(),
                Err(_) => {}
            }
        }
        living.1.clone()
    }

    fn want(&self, fingerprint: u64) -> PermitRequest {
        PermitRequest { fingerprint, owner: self.owner, limit: 0, arrived: None }
    }
}

impl PermitHolder for ShmHolder {
    fn try_take(&self, claim: Claim) -> Option<PermitResult> {
        let shares = &self.store.shares;
        let arrived = claim.waited.map(|it| shares.now().wrapping_sub(it.as_millis() as u32));
        let limit = claim.limit.saturating_sub(claim.ahead);
        let want = PermitRequest { limit, arrived, ..self.want(claim.fingerprint) };
        let taken = shares.take_quickly(want).map_or_else(|| shares.take(want, &self.living()), Ok);
        if arrived.is_some() && claim.ahead == 0 {
            shares.set_place(PermitRequest { arrived: arrived.filter(|_| taken.is_err()), ..want });
        }
        Some(match taken {
            Ok((slots, held)) => Ok(PermitGrant { token: slots.map(|slot| slot as u64), held }),
            Err(nodes_ahead) => Err(PermitRefusal { reason: Reason::OverLimit, nodes_ahead }),
        })
    }

    fn give_back(&self, token: Token) {
        self.store.shares.give_back(token.map(|slot| slot as usize));
    }

    fn withdraw(&self, _key: &[u8], fingerprint: u64) {
        self.store.shares.set_place(self.want(fingerprint));
    }

    fn pauses(&self) -> [Duration; 2] {
        [1, 20].map(Duration::from_millis)
    }
}

impl Drop for ShmHolder {
    fn drop(&mut self) {
        let _ = self.set_lock(libc::F_UNLCK as _);
    }
}
