//! The system calls by which a host's processes share memory. Each error says why they cannot.

use std::io::Error;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use crate::base::clock::{SECOND, wall};
use crate::base::platform::is_linux;

/// From Linux's `ipc.h` and `shm.h`.
const IPC_INFO: i32 = 3;
const SHM_STAT: i32 = 13;
const SHM_NORESERVE: i32 = 0o10000;

/// The top half of a new segment's key. Marking it for removal takes its key away.
const KEY_TAG: libc::key_t = 0x7467;

/// Other programs need segments too, and Linux has 4,096 unless it is told otherwise.
const MOST_SEGMENTS: usize = 2048;

fn failure(call: &str) -> String {
    format!("{call} failed: {}", Error::last_os_error())
}

/// What two processes must have in common to share a table: then one URL means one server, and each
/// can use the other's pid and clock.
pub(super) fn environment() -> Result<String, String> {
    if !is_linux() {
        return Err("only Linux can share".into());
    }
    if rustix::process::getrlimit(rustix::process::Resource::As).current.is_some() {
        return Err("its address space is limited (ulimit -v)".into());
    }
    // Nearly all of a segment is never touched, but this setting would have it all reserved.
    if std::fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.starts_with(b"2")) {
        return Err("vm.overcommit_memory is 2".into());
    }
    let namespace = |kind| match std::fs::metadata(format!("/proc/self/ns/{kind}")) {
        Ok(found) => Ok(found.ino()),
        // Kernels before 5.6 have one clock for all.
        Err(_) if kind == "time" => Ok(0),
        Err(cause) => Err(format!("cannot read /proc/self/ns/{kind}: {cause}")),
    };
    let namespaces = ["net", "mnt", "pid", "user", "time", "ipc"].map(namespace);
    let namespaces = namespaces.into_iter().collect::<Result<Vec<_>, _>>()?;
    let (user, build) = (rustix::process::geteuid().as_raw(), env!("TIDEGATE_SOURCE_HASH"));
    Ok(format!("{user} {build} {} {namespaces:?}", usize::BITS))
}

pub(super) fn real_user() -> u32 {
    rustix::process::getuid().as_raw()
}

/// The ids of this user's segments of one size. It also removes any whose maker died before marking
/// it.
pub(super) fn own_segments(size: usize) -> Result<Vec<i32>, String> {
    // SAFETY: it is plain numbers, and larger than what `IPC_INFO` writes.
    let mut about: libc::shmid_ds = unsafe { std::mem::zeroed() };
    // SAFETY: as above.
    let last = unsafe { libc::shmctl(0, IPC_INFO, &raw mut about) };
    if last < 0 {
        return Err(failure("shmctl"));
    }
    let (user, mut found, mut own) = (rustix::process::geteuid().as_raw(), Vec::new(), 0);
    for index in 0..=last {
        // SAFETY: it writes one `shmid_ds`.
        let id = unsafe { libc::shmctl(index, SHM_STAT, &raw mut about) };
        let access = &about.shm_perm;
        if id < 0 || (access.cuid, access.uid, access.mode & 0o777) != (user, user, 0o600) {
            continue;
        }
        own += 1;
        let is_old = about.shm_ctime as u64 + 60 < wall() / SECOND;
        if key_of(&about) >> 16 == KEY_TAG
            && about.shm_nattch == 0
            && about.shm_atime == 0
            && is_old
        {
            remove_when_detached(id);
        } else if about.shm_segsz == size {
            found.push(id);
        }
    }
    match found.is_empty() && own >= MOST_SEGMENTS {
        true => Err(format!("its user has {MOST_SEGMENTS} segments of shared memory already")),
        false => Ok(found),
    }
}

fn key_of(about: &libc::shmid_ds) -> libc::key_t {
    // SAFETY: on Linux the key comes first. C libraries differ in what they call it.
    unsafe { std::ptr::from_ref(&about.shm_perm).cast::<libc::key_t>().read() }
}

fn remove_when_detached(id: i32) -> bool {
    // SAFETY: this command takes no pointer.
    unsafe { libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut()) == 0 }
}

/// A segment in this process's memory.
pub(super) struct Attached {
    pub id: i32,
    start: NonNull<u8>,
}

// SAFETY: it only hands out an address.
unsafe impl Send for Attached {}
// SAFETY: as above.
unsafe impl Sync for Attached {}

impl Attached {
    pub(super) fn fresh(size: usize, random: u64) -> Result<Self, String> {
        let flags = libc::IPC_CREAT | libc::IPC_EXCL | SHM_NORESERVE | 0o600;
        let key =
            |tried: u16| KEY_TAG << 16 | libc::key_t::from((random as u16).wrapping_add(tried));
        // SAFETY: it takes no pointer.
        let mut ids = (0..16).map(|tried| unsafe { libc::shmget(key(tried), size, flags) });
        let id = ids.find(|id| *id >= 0).ok_or_else(|| failure("shmget"))?;
        let attached = Self::existing(id);
        if !remove_when_detached(id) {
            return Err(failure("shmctl"));
        }
        attached?.ok_or_else(|| failure("shmat"))
    }

    /// `None` if the segment no longer exists.
    pub(super) fn existing(id: i32) -> Result<Option<Self>, String> {
        // SAFETY: the kernel picks an address that nothing uses.
        let start = unsafe { libc::shmat(id, std::ptr::null(), 0) };
        match NonNull::new(start.cast()).filter(|_| start as isize != -1) {
            Some(start) => Ok(Some(Self { id, start })),
            None => match Error::last_os_error().raw_os_error() {
                Some(libc::EINVAL | libc::EIDRM) => Ok(None),
                _ => Err(failure("shmat")),
            },
        }
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// Puts private zeroes in the segment's place, for good. A thread that is still at work there
    /// finds that as it would damage, and to other processes it has died.
    pub(super) fn give_up_access(&self, size: usize) {
        use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        let (start, access) = (self.start.as_ptr().cast(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the addresses are this segment's and stay mapped. They are used only through
        // atomics, for which any contents are valid.
        let _ = unsafe { mmap_anonymous(start, size, access, flags) };
        self.keep_out_of_dumps(size);
    }

    /// A core dump would give memory to every page that no key has touched.
    pub(super) fn keep_out_of_dumps(&self, size: usize) {
        #[cfg(target_os = "linux")]
        // SAFETY: this advice changes no contents.
        unsafe {
            libc::madvise(self.start.as_ptr().cast(), size, libc::MADV_DONTDUMP);
        }
        let _ = size;
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        // SAFETY: whatever points into it keeps this alive.
        unsafe { libc::shmdt(self.start.as_ptr().cast()) };
    }
}

pub(super) fn has_ended(pid: u32) -> bool {
    let pid = rustix::process::Pid::from_raw(pid as i32 & i32::MAX);
    pid.is_none_or(|pid| rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::SRCH))
}

/// Returns when the word is woken or is not `seen`, and at the latest after `time`.
pub(super) fn futex_wait(word: &AtomicU32, seen: u32, time: Duration) {
    #[cfg(target_os = "linux")]
    {
        use rustix::thread::futex;
        let _ = futex::wait(word, futex::Flags::empty(), seen, time.try_into().ok().as_ref());
    }
    let _ = (word, seen, time);
}

pub(super) fn futex_wake(word: &AtomicU32) {
    #[cfg(target_os = "linux")]
    let _ =
        rustix::thread::futex::wake(word, rustix::thread::futex::Flags::empty(), i32::MAX as u32);
    let _ = word;
}
