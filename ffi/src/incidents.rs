//! Acting on many clients at once, the operators' log, and rankings of keys and networks.

use std::ffi::c_char;
use std::ptr::{null, null_mut};
use std::time::{Duration, SystemTime};

use tidegate::admin::{Admin, LogEntry, Top, TopOptions};

use crate::admin::{clients, tidegate_admin, with_scope};
use crate::arena::{Arena, free_answer};
use crate::arguments::{micros, required, text};
use crate::controls::{hand_out, set_access, tidegate_controls};
use crate::error::guard;
use crate::http::tidegate_bytes;

/// One change by an operator. Anyone who can write to the store may have chosen its texts.
#[repr(C)]
pub struct tidegate_change {
    /// The Unix time at which it was made, by the store's clock.
    pub time_us: u64,
    pub user: *const c_char,
    pub host: *const c_char,
    /// The limiter's name, or NULL if it was on all of them.
    pub name: *const c_char,
    /// Such as "block 198.51.100.0/24 until 2027-01-03T06:00:00Z".
    pub change: *const c_char,
    /// NULL if none was given.
    pub reason: *const c_char,
}

/// The last 1,000 changes by operators, oldest first.
#[repr(C)]
pub struct tidegate_changes {
    pub count: usize,
    pub items: *const tidegate_change,
}

/// What tidegate_admin_rank is to show. A field left at 0 or NULL has its default.
#[repr(C)]
pub struct tidegate_rank_options {
    /// Only the limiter of this name.
    pub name: *const c_char,
    /// How many keys or networks. The default is 10.
    pub count: usize,
    /// How far back to look, up to an hour. The default is a minute.
    pub since_us: u64,
    /// Counts networks in place of keys: IPv4 by this many bits, and IPv6 by twice as many, up to 48.
    pub group: u8,
    /// Counts admissions in place of refusals.
    pub admitted: bool,
    /// Gives each key's address, if it is IPv4, or the /48 of an IPv6 one.
    pub addresses: bool,
}

/// The count of a limiter, or of a key or a network in it. In a flood it is an estimate.
#[repr(C)]
pub struct tidegate_ranked {
    /// The limiter's name.
    pub name: *const c_char,
    /// Whether that was made as a dry run.
    pub dry_run: bool,
    pub count: u64,
    /// NULL unless it is a key.
    pub digest: *const c_char,
    /// NULL unless the limiter has reveal_keys. A client may have chosen these bytes.
    pub key: *const c_char,
    pub key_len: usize,
    /// A group's network, or a key's address if that was asked for. Otherwise NULL.
    pub network: *const c_char,
}

/// The refusals or the admissions of a span of time across the fleet, most first.
#[repr(C)]
pub struct tidegate_ranking {
    pub limiter_count: usize,
    pub limiters: *const tidegate_ranked,
    /// The keys or the networks.
    pub count: usize,
    pub items: *const tidegate_ranked,
    /// How long nodes have been sampling what was asked for. It is 0 if this call asked them to
    /// begin, or if it needs no sampling.
    pub sampled_for_us: u64,
}

impl Arena {
    fn change(&mut self, entry: &LogEntry) -> tidegate_change {
        tidegate_change {
            time_us: entry.time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, micros),
            user: self.text(&entry.user),
            host: self.text(&entry.host),
            name: self.text_or_null(entry.name.as_ref()),
            change: self.text(&entry.change),
            reason: self.text_or_null(entry.reason.as_ref()),
        }
    }

    fn ranked(&mut self, name: &str, dry_run: bool, count: u64) -> tidegate_ranked {
        let (digest, key, network) = (null(), null(), null());
        tidegate_ranked { name: self.text(name), dry_run, count, digest, key, key_len: 0, network }
    }

    fn ranking(&mut self, top: &Top) -> tidegate_ranking {
        let limiters = top
            .limiters
            .iter()
            .map(|it| self.ranked(&it.name, it.dry_run, it.refused + it.admitted));
        let (limiters, mut items) = (limiters.collect(), Vec::new());
        for key in &top.keys {
            items.push(tidegate_ranked {
                digest: self.text(&key.digest),
                key: self.text_or_null(key.key.as_ref()),
                key_len: key.key.as_ref().map_or(0, Vec::len),
                network: self.text_or_null(key.address.as_ref()),
                ..self.ranked(&key.name, key.dry_run, key.refused + key.admitted)
            });
        }
        for group in &top.networks {
            let ranked = self.ranked(&group.name, group.dry_run, group.refused + group.admitted);
            items.push(tidegate_ranked { network: self.text(&group.network), ..ranked });
        }
        tidegate_ranking {
            limiter_count: top.limiters.len(),
            limiters: self.array(limiters),
            count: items.len(),
            items: self.array(items),
            sampled_for_us: top.sampled_for.map_or(0, micros),
        }
    }
}

/// A view over the same connection, whose changes have this reason in the log. NULL on failure.
///
/// Ownership: copies the reason. Free the result with tidegate_admin_free, before or after `admin`.
/// Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_because(
    admin: Option<&tidegate_admin>,
    reason: *const c_char,
) -> Option<Box<tidegate_admin>> {
    let made = guard(|| {
        // SAFETY: the caller passes a string.
        let reason = required("reason", unsafe { text("reason", reason) }?)?;
        Ok(Box::new(tidegate_admin(required("admin", admin)?.0.because(reason)?)))
    });
    made.ok()
}

/// tidegate_admin_block for each of `count` keys or networks. If one is malformed, nothing changes.
///
/// Ownership: free the result with tidegate_controls_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_block_many(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
    keys: *const tidegate_bytes,
    count: usize,
    length_us: u64,
) -> *mut tidegate_controls {
    // SAFETY: the caller passes a string and `count` keys.
    unsafe { set_access(admin, name, keys, count, Admin::block_many, length_us) }
}

/// tidegate_admin_exempt for each of `count` keys or networks. If one is malformed, nothing changes.
///
/// Ownership: free the result with tidegate_controls_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_exempt_many(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
    keys: *const tidegate_bytes,
    count: usize,
    length_us: u64,
) -> *mut tidegate_controls {
    // SAFETY: the caller passes a string and `count` keys.
    unsafe { set_access(admin, name, keys, count, Admin::exempt_many, length_us) }
}

/// tidegate_admin_unset_key for each of `count` keys or networks.
///
/// Ownership: free the result with tidegate_controls_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_unset_many(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
    keys: *const tidegate_bytes,
    count: usize,
) -> *mut tidegate_controls {
    hand_out(|| {
        // SAFETY: the caller passes a string and `count` keys.
        let ((admin, scope), keys) = unsafe { (with_scope(admin, name)?, clients(keys, count)?) };
        Ok(admin.unset_many(scope, &keys)?)
    })
}

/// The operators' log, or NULL on failure.
///
/// Ownership: free the result with tidegate_changes_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_admin_log(admin: Option<&tidegate_admin>) -> *mut tidegate_changes {
    let answer = guard(|| {
        let (entries, mut arena) = (required("admin", admin)?.0.log()?, Arena::default());
        let items = entries.iter().map(|entry| arena.change(entry)).collect();
        let view = tidegate_changes { count: entries.len(), items: arena.array(items) };
        Ok(arena.hand_out(view))
    });
    answer.unwrap_or(null_mut())
}

/// Frees a result of tidegate_admin_log, and all that it points to. NULL is ignored.
///
/// Ownership: takes the result. Thread safety: no other thread may be reading it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_changes_free(changes: *mut tidegate_changes) {
    // SAFETY: the caller passes what tidegate_admin_log returned.
    unsafe { free_answer(changes) }
}

/// tidegate_admin_top with options, or NULL on failure. Admissions, networks and addresses are
/// counted only from when a call first asks for them, for an hour, so that call finds none yet.
///
/// Ownership: free the result with tidegate_ranking_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_rank(
    admin: Option<&tidegate_admin>,
    options: Option<&tidegate_rank_options>,
) -> *mut tidegate_ranking {
    let answer = guard(|| {
        let (given, mut asked) = (required("options", options)?, TopOptions::default());
        // SAFETY: the caller passes a string.
        asked.name = unsafe { text("name", given.name) }?.map(String::from);
        (asked.admitted, asked.addresses) = (given.admitted, given.addresses);
        asked.group = Some(given.group).filter(|bits| *bits != 0);
        if given.count != 0 {
            asked.count = given.count;
        }
        if given.since_us != 0 {
            asked.since = Duration::from_micros(given.since_us);
        }
        let mut arena = Arena::default();
        let view = arena.ranking(&required("admin", admin)?.0.top_with(&asked)?);
        Ok(arena.hand_out(view))
    });
    answer.unwrap_or(null_mut())
}

/// Frees a result of tidegate_admin_rank, and all that it points to. NULL is ignored.
///
/// Ownership: takes the result. Thread safety: no other thread may be reading it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_ranking_free(ranking: *mut tidegate_ranking) {
    // SAFETY: the caller passes what tidegate_admin_rank returned.
    unsafe { free_answer(ranking) }
}
