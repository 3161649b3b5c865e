//! Looking into a shared store without knowing its limiters' rates.

use std::ffi::{CStr, c_char, c_void};
use std::time::Duration;

use tidegate::admin::{Admin, KeyOrDigest, Listing, Node, Scope, Status};
use tidegate::{Algorithm, Rate};

use crate::arena::{Arena, free_answer};
use crate::arguments::{array, list, micros, required, text};
use crate::error::{Failure, free, guard, status, tidegate_status};
use crate::http::tidegate_bytes;
use crate::reports::tidegate_rate;

/// A view of a Redis or shm:// store, for support and operations. It does not count as a node.
/// One made before fork() works in the child. In a call that takes a key, a `key_len` of
/// TIDEGATE_DIGEST means that `key` is a digest from tidegate_admin_top or tidegate_admin_controls.
/// In one that blocks, exempts, sets or unsets, the name TIDEGATE_ALL_LIMITERS means every limiter.
pub struct tidegate_admin(pub(crate) Admin);

/// One live node of a limiter.
#[repr(C)]
pub struct tidegate_node {
    pub host: *const c_char,
    pub pid: u32,
    pub rate_count: usize,
    /// The rates that this node applies.
    pub rates: *const tidegate_rate,
}

/// A limiter that a store knows of.
#[repr(C)]
pub struct tidegate_listing {
    pub name: *const c_char,
    /// Whether these are the separate counts of a dry run.
    pub dry_run: bool,
    pub rate_count: usize,
    /// Each rate in use, with the limit that a node announced last.
    pub rates: *const tidegate_rate,
    pub node_count: usize,
    pub nodes: *const tidegate_node,
}

/// A store's limiters, by name.
#[repr(C)]
pub struct tidegate_listings {
    pub count: usize,
    pub items: *const tidegate_listing,
}

/// What one key has used of one rate.
#[repr(C)]
pub struct tidegate_usage {
    pub rate: tidegate_rate,
    /// The cost in use, which can be over the limit.
    pub used: u64,
    /// The cost that could be admitted now.
    pub remaining: u64,
    /// How long until a cost of 1 is admitted.
    pub retry_after_us: u64,
    /// How long until nothing is in use.
    pub reset_after_us: u64,
}

/// What one key has used of each of a limiter's rates, shortest window first.
#[repr(C)]
pub struct tidegate_usages {
    pub count: usize,
    pub items: *const tidegate_usage,
    /// The time left of the key's block or ban, or 0.
    pub blocked_for_us: u64,
}

impl Arena {
    fn rates(&mut self, rates: &[(Rate, Algorithm)]) -> *const tidegate_rate {
        self.array(rates.iter().copied().map(tidegate_rate::from).collect())
    }

    fn node(&mut self, node: &Node) -> tidegate_node {
        tidegate_node {
            host: self.text(&node.host),
            pid: node.pid,
            rate_count: node.rates.len(),
            rates: self.rates(&node.rates),
        }
    }

    fn listing(&mut self, listing: &Listing) -> tidegate_listing {
        let nodes = listing.nodes.iter().map(|node| self.node(node)).collect();
        tidegate_listing {
            name: self.text(&listing.name),
            dry_run: listing.dry_run,
            rate_count: listing.rates.len(),
            rates: self.rates(&listing.rates),
            node_count: listing.nodes.len(),
            nodes: self.array(nodes),
        }
    }
}

/// The arguments that most calls share.
///
/// # Safety
/// `name` is null or a string. `key` is null, or `key_len` bytes, or for TIDEGATE_DIGEST a string.
pub(crate) unsafe fn with_client<'a>(
    admin: Option<&'a tidegate_admin>,
    name: *const c_char,
    key: *const c_void,
    key_len: usize,
) -> Result<(&'a Admin, &'a str, KeyOrDigest<'a>), Failure> {
    // SAFETY: by the caller's promise.
    let ((admin, name), client) = unsafe { (with_name(admin, name)?, client(key, key_len)?) };
    Ok((admin, name, client))
}

/// # Safety
/// `key` is null, or `key_len` bytes, or for TIDEGATE_DIGEST a string.
pub(crate) unsafe fn client<'a>(
    key: *const c_void,
    key_len: usize,
) -> Result<KeyOrDigest<'a>, Failure> {
    const DIGEST: usize = usize::MAX / 2 + 1;
    // SAFETY: by the caller's promise.
    unsafe {
        Ok(match key_len {
            DIGEST => KeyOrDigest::Digest(required("key", text("key", key.cast())?)?),
            _ => KeyOrDigest::Key(array("key", key.cast(), key_len)?),
        })
    }
}

/// # Safety
/// `keys` is null or points to `count` keys, each as for [`client`].
pub(crate) unsafe fn clients<'a>(
    keys: *const tidegate_bytes,
    count: usize,
) -> Result<Vec<KeyOrDigest<'a>>, Failure> {
    // SAFETY: by the caller's promise.
    unsafe {
        list("keys", keys, count)?.iter().map(|key| client(key.data.cast(), key.len)).collect()
    }
}

/// # Safety
/// `name` is null or a string.
pub(crate) unsafe fn with_scope(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
) -> Result<(&Admin, Scope<'_>), Failure> {
    // It is not UTF-8, so no limiter has it.
    const ALL_LIMITERS: &CStr = c"\xff";
    // SAFETY: by the caller's promise.
    unsafe {
        if !name.is_null() && CStr::from_ptr(name) == ALL_LIMITERS {
            return Ok((&required("admin", admin)?.0, Scope::All));
        }
        with_name(admin, name).map(|(admin, name)| (admin, Scope::Named(name)))
    }
}

/// # Safety
/// `name` is null or a string.
pub(crate) unsafe fn with_name(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
) -> Result<(&Admin, &str), Failure> {
    // SAFETY: by the caller's promise.
    Ok((&required("admin", admin)?.0, required("name", unsafe { text("name", name) }?)?))
}

pub(crate) fn usages(statuses: &[Status]) -> *mut tidegate_usages {
    let mut arena = Arena::default();
    let items = arena.array(statuses.iter().map(usage).collect());
    let blocked_for_us = statuses.first().map_or(0, |status| micros(status.blocked_for));
    arena.hand_out(tidegate_usages { count: statuses.len(), items, blocked_for_us })
}

fn usage(status: &Status) -> tidegate_usage {
    tidegate_usage {
        rate: (status.rate, status.algorithm).into(),
        used: status.used,
        remaining: status.remaining,
        retry_after_us: micros(status.retry_after),
        reset_after_us: micros(status.reset_after),
    }
}

/// Makes a view of a store. `timeout_us` bounds each wait on it. Returns NULL for a bad URL, or a
/// store that keeps its counts inside its nodes. Redis is first contacted by a later call.
///
/// Ownership: copies the URL. Free the result with tidegate_admin_free. Thread safety: any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_new(
    store: *const c_char,
    timeout_us: u64,
) -> Option<Box<tidegate_admin>> {
    let made = guard(|| {
        // SAFETY: the caller passes a string.
        let store = required("store", unsafe { text("store", store) }?)?;
        Ok(Box::new(tidegate_admin(Admin::open(store, Duration::from_micros(timeout_us))?)))
    });
    made.ok()
}

/// Frees the view. NULL is ignored.
///
/// Ownership: takes the view. Thread safety: no other call may be using this handle.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_admin_free(admin: Option<Box<tidegate_admin>>) {
    free(admin);
}

/// The store's limiters and their live nodes, or NULL on failure.
///
/// Ownership: free the result with tidegate_listings_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_admin_list(admin: Option<&tidegate_admin>) -> *mut tidegate_listings {
    let listed = guard(|| {
        let (listings, mut arena) = (required("admin", admin)?.0.list()?, Arena::default());
        let items = listings.iter().map(|listing| arena.listing(listing)).collect();
        let view = tidegate_listings { count: listings.len(), items: arena.array(items) };
        Ok(arena.hand_out(view))
    });
    listed.unwrap_or(std::ptr::null_mut())
}

/// Frees a result of tidegate_admin_list, and all that it points to. NULL is ignored.
///
/// Ownership: takes the result. Thread safety: no other thread may be reading it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_listings_free(listings: *mut tidegate_listings) {
    // SAFETY: the caller passes what tidegate_admin_list returned.
    unsafe { free_answer(listings) }
}

/// What a key has used of the limiter with this name, or NULL on failure. An unknown name fails.
///
/// Ownership: free the result with tidegate_usages_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_status(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
    key: *const c_void,
    key_len: usize,
) -> *mut tidegate_usages {
    let read = guard(|| {
        // SAFETY: the caller passes a string and a key.
        let (admin, name, client) = unsafe { with_client(admin, name, key, key_len) }?;
        Ok(usages(&admin.status(name, client)?))
    });
    read.unwrap_or(std::ptr::null_mut())
}

/// Frees a result of tidegate_usage_of or tidegate_admin_status. NULL is ignored.
///
/// Ownership: takes the result. Thread safety: no other thread may be reading it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_usages_free(usages: *mut tidegate_usages) {
    // SAFETY: the caller passes what one of those returned.
    unsafe { free_answer(usages) }
}

/// Forgets what a key has used of the limiter with this name and lifts its block, on every node.
///
/// Ownership: borrows its arguments. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_reset(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
    key: *const c_void,
    key_len: usize,
) -> tidegate_status {
    status(|| {
        // SAFETY: the caller passes a string and a key.
        let (admin, name, client) = unsafe { with_client(admin, name, key, key_len) }?;
        Ok(admin.reset(name, client)?)
    })
}
