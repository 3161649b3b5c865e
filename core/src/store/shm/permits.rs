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
use super::header::{Name, hash_mark};
use crate::base::clock::{MILLISECOND, Micros, coarse_monotonic};
use crate::base::error::Error;
use crate::base::process::{PerProcess, random};
use crate::base::thread::lock;
use crate::limit::decision::Reason;
use crate::local::rate_table::MAX_KEYS;
use crate::local::shares::{Living, Shares, Want};
use crate::store::permits::{
    Claim, PermitGrant, PermitHolder, PermitRefusal, PermitResult, PermitStore, Token,
};
use crate::store::settings::Settings;

const SUFFIX: &str = "tidegate-permits";
const MAGIC: u64 = u64::from_le_bytes(*b"tidegatp");
const VERSION: u64 = 1;

/// Holders' numbers are below this.
const OWNERS: u64 = 1 << 62;

/// A refusal lists the living again if its list is this old.
const LIST_EVERY: Micros = 100 * MILLISECOND;

struct PermitFile {
    shares: Shares,
    file: Kept,
}

struct ShmHolder {
    store: Arc<PermitFile>,
    file: Kept,
    owner: u64,
    /// With when it was made.
    living: Mutex<(Micros, Arc<Living>)>,
}

/// To close any descriptor of a file drops all of the process's record locks on it. So each is kept
/// in [`OPEN`] until none for its file is in use.
struct Kept {
    file: Option<Arc<File>>,
    path: PathBuf,
    identity: Identity,
}

type Identity = (u64, u64);
type Descriptor = (Identity, Arc<File>);

static OPEN: PerProcess<Mutex<Vec<Descriptor>>> = PerProcess::new();

fn identity(found: std::io::Result<fs::Metadata>) -> Option<Identity> {
    found.ok().map(|found| (found.dev(), found.ino()))
}

impl Kept {
    /// The flag is true if this process did not have the file open.
    fn open(path: &Path) -> Result<(Self, bool), Error> {
        let mut open = lock(OPEN.get_or_init(Mutex::default));
        let wanted = identity(fs::symlink_metadata(path));
        let known = open.iter().find(|(_, file)| wanted.is_some_and(|it| is(file, it)));
        let (file, is_new) = match known {
            Some((_, file)) => (file.clone(), false),
            None => (Arc::new(folder::create(path)?), true),
        };
        let identity = identity(file.metadata()).unwrap_or_default();
        open.extend(is_new.then(|| (identity, file.clone())));
        Ok((Self { file: Some(file), path: path.into(), identity }, is_new))
    }

    fn file(&self) -> &Arc<File> {
        self.file.as_ref().expect("only drop takes it")
    }

    /// For this process, which may be a child. A daemon may have closed the descriptor.
    fn again(&self) -> Result<Self, Error> {
        if !is(self.file(), self.identity) {
            let (again, _) = Self::open(&self.path)?;
            let why = || Error::Store(format!("{:?} was closed and then replaced", self.path));
            return (again.identity == self.identity).then_some(again).ok_or_else(why);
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

fn is(file: &File, wanted: Identity) -> bool {
    identity(file.metadata()) == Some(wanted)
}

impl Drop for Kept {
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
    (command, kind): (libc::c_int, libc::c_int),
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
        let found = record_lock(file, (libc::F_OFD_GETLK, libc::F_WRLCK as _), bytes.clone())?;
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
    let words = [MAGIC, VERSION, seed, hash_mark(seed), rustix::param::page_size() as u64];
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

/// The store, and the seed of its fingerprints. As for a rate's table, whoever has the file holds a
/// shared `flock` on it. A file that nobody has holds no permit, and is made anew.
pub(crate) fn open(settings: &Settings) -> Result<(Arc<dyn PermitStore>, u64), Error> {
    let folder = Folder::of(settings.url.as_deref().unwrap_or_default())?;
    folder.create()?;
    let text = settings.name.clone().unwrap_or_default();
    let prefix = Name { text, dry_run: false, manual_clock: false }.prefix();
    let path = &folder.path().join(format!("{prefix}{SUFFIX}"));
    let _turn = folder.lock(settings.timeout)?;
    let (kept, is_new) = Kept::open(path)?;
    let file = kept.file();
    let is_alone = is_new && acquired(file.try_lock(), path)?;
    if !acquired(file.try_lock_shared(), path)? {
        return Err(Error::Store(format!("another program has locked {path:?}")));
    }
    let made = if is_alone { make(file, path, settings.max_keys) } else { attach(file, path) };
    made.map(|(shares, seed)| (Arc::new(PermitFile { shares, file: kept }) as _, seed))
}

fn make(file: &Arc<File>, path: &Path, max_keys: usize) -> Result<(Shares, u64), Error> {
    let seed = random()?;
    let make = || {
        file.set_len(0)?;
        // A key has a slot for its total, and one for each process that holds it.
        let shares = Shares::in_file((file.clone(), path), Some((2 * max_keys).min(MAX_KEYS)))?;
        file.write_all_at(&header(seed), 0).map(|()| (shares, seed))
    };
    make().map_err(|cause| failed("make a table in", path, cause))
}

fn attach(file: &Arc<File>, path: &Path) -> Result<(Shares, u64), Error> {
    let unfit = |why: &str| {
        Error::Store(format!(
            "{path:?} {why}; it starts clean once no process uses it, or choose another name"
        ))
    };
    let mut found = header(0);
    file.read_exact_at(&mut found, 0).map_err(|_| unfit("is cut short"))?;
    let seed = u64::from_le_bytes(found.as_chunks().0[2]);
    if found != header(seed) {
        return Err(unfit("is damaged, or was laid out by a different build"));
    }
    let shares = Shares::in_file((file.clone(), path), None);
    let shares = shares.map_err(|cause| failed("map", path, cause))?;
    shares.audit().map_err(unfit)?;
    Ok((shares, seed))
}

impl PermitStore for PermitFile {
    fn join(self: Arc<Self>) -> Result<Arc<dyn PermitHolder>, Error> {
        // Even, because the kernel would merge a process's locks on neighbouring bytes.
        let (file, owner) = (self.file.again()?, (random()? % OWNERS) & !1);
        let holder = ShmHolder { store: self, file, owner, living: Mutex::default() };
        holder.enrol().map_err(|cause| failed("lock", &holder.file.path, cause))?;
        holder.store.shares.sweep(&holder.living());
        Ok(Arc::new(holder))
    }
}

impl ShmHolder {
    fn set_lock(&self, kind: libc::c_int) -> std::io::Result<()> {
        record_lock(self.file.file(), (libc::F_SETLK, kind), self.owner..self.owner + 1).map(drop)
    }

    fn enrol(&self) -> std::io::Result<()> {
        self.set_lock(libc::F_WRLCK as _).map(|()| self.store.shares.note_join())
    }

    /// If the living cannot be listed, the last list stands. One that is out of date frees nothing.
    fn living(&self) -> Arc<Living> {
        let (mut living, now, joins) =
            (lock(&self.living), coarse_monotonic(), self.store.shares.joins());
        if (now >= living.0 + LIST_EVERY || joins != living.1.joins)
            && is(self.file.file(), self.file.identity)
        {
            match owners(self.file.file()) {
                Ok(owners) if owners.contains(&self.owner) => {
                    *living = (now, Arc::new(Living { joins, owners }));
                }
                // Other code in this process opened the file and closed it.
                Ok(_) => _ = self.enrol(),
                Err(_) => {}
            }
        }
        living.1.clone()
    }

    fn want(&self, fingerprint: u64) -> Want {
        Want { fingerprint, owner: self.owner, limit: 0, arrived: None }
    }
}

impl PermitHolder for ShmHolder {
    fn try_take(&self, claim: Claim) -> Option<PermitResult> {
        let shares = &self.store.shares;
        let arrived = claim.waited.map(|it| shares.now().wrapping_sub(it.as_millis() as u32));
        let limit = claim.limit.saturating_sub(claim.ahead);
        let want = Want { limit, arrived, ..self.want(claim.fingerprint) };
        let taken = shares.take_quickly(want).map_or_else(|| shares.take(want, &self.living()), Ok);
        if arrived.is_some() && claim.ahead == 0 {
            shares.set_place(Want { arrived: arrived.filter(|_| taken.is_err()), ..want });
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
