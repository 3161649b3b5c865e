//! An operator's controls, and who is being refused.

use std::ffi::{c_char, c_void};
use std::time::{Duration, SystemTime};

use tidegate::Error;
use tidegate::admin::{Admin, Control, KeyOrDigest, Scope, Setting, TopKey, TopLimiter};

use crate::admin::{client, clients, tidegate_admin, with_client, with_name, with_scope};
use crate::arena::{Arena, free_answer};
use crate::arguments::{micros, required, text};
use crate::error::{Failure, guard};
use crate::http::tidegate_bytes;

/// Something that is imposed on a limiter or one of its keys for a time.
#[repr(C)]
pub struct tidegate_control {
    /// "rate", "at_most", "dry_run", "override", "exempt", "block" or "ban".
    pub kind: *const c_char,
    /// The key's digest, or NULL if it is on a network or the whole limiter.
    pub digest: *const c_char,
    /// The rate that it imposes, or NULL.
    pub rate: *const c_char,
    /// Whether it turns the dry run on.
    pub dry_run: bool,
    /// The Unix time at which it ends, by the store's clock.
    pub until_us: u64,
    /// The time to that, when it was read.
    pub left_us: u64,
    /// What it does and until when, in words.
    pub description: *const c_char,
}

/// Where a control is.
#[repr(C)]
pub struct tidegate_control_place {
    /// The limiter's name.
    pub name: *const c_char,
    /// Such as "198.51.100.0/24", or NULL if it is not on a network.
    pub network: *const c_char,
}

/// The controls that a call has set, lifted or found.
#[repr(C)]
pub struct tidegate_controls {
    pub count: usize,
    pub items: *const tidegate_control,
    /// One for each of `items`.
    pub places: *const tidegate_control_place,
}

/// One limiter's refusals.
#[repr(C)]
pub struct tidegate_top_limiter {
    pub name: *const c_char,
    /// Whether it was made as a dry run, and so only would have refused.
    pub dry_run: bool,
    pub refused: u64,
}

/// One key's refusals by one limiter.
#[repr(C)]
pub struct tidegate_top_key {
    /// The limiter's name.
    pub name: *const c_char,
    pub dry_run: bool,
    pub digest: *const c_char,
    /// NULL unless the limiter has reveal_keys. A client may have chosen these bytes.
    pub key: *const c_char,
    pub key_len: usize,
    /// In a flood this is an estimate.
    pub refused: u64,
}

/// The refusals of the last minute across the fleet, most first.
#[repr(C)]
pub struct tidegate_top {
    pub limiter_count: usize,
    pub limiters: *const tidegate_top_limiter,
    pub key_count: usize,
    pub keys: *const tidegate_top_key,
}

impl Arena {
    fn control(&mut self, control: &Control) -> tidegate_control {
        tidegate_control {
            kind: self.text(control.kind.as_str()),
            digest: self.text_or_null(control.digest.as_ref()),
            rate: self.text_or_null(control.rate.as_ref()),
            dry_run: control.dry_run == Some(true),
            until_us: control.until.duration_since(SystemTime::UNIX_EPOCH).map_or(0, micros),
            left_us: micros(control.left),
            description: self.text(control.to_string()),
        }
    }

    fn top_limiter(&mut self, top: &TopLimiter) -> tidegate_top_limiter {
        tidegate_top_limiter {
            name: self.text(&top.name),
            dry_run: top.dry_run,
            refused: top.refused,
        }
    }

    fn top_key(&mut self, top: &TopKey) -> tidegate_top_key {
        tidegate_top_key {
            name: self.text(&top.name),
            dry_run: top.dry_run,
            digest: self.text(&top.digest),
            key: self.text_or_null(top.key.as_ref()),
            key_len: top.key.as_ref().map_or(0, Vec::len),
            refused: top.refused,
        }
    }
}

pub(crate) fn hand_out(
    call: impl FnOnce() -> Result<Vec<Control>, Failure>,
) -> *mut tidegate_controls {
    let answer = guard(|| {
        let (controls, mut arena) = (call()?, Arena::default());
        let items = controls.iter().map(|control| arena.control(control)).collect();
        let place = |it: &Control| tidegate_control_place {
            name: arena.text(&it.name),
            network: arena.text_or_null(it.network.as_ref()),
        };
        let places = controls.iter().map(place).collect();
        let (items, places) = (arena.array(items), arena.array(places));
        let view = tidegate_controls { count: controls.len(), items, places };
        Ok(arena.hand_out(view))
    });
    answer.unwrap_or(std::ptr::null_mut())
}

/// `Admin::block_many` or `Admin::exempt_many`.
type AccessVerb = fn(&Admin, Scope, &[KeyOrDigest], Duration) -> Result<Vec<Control>, Error>;

/// # Safety
/// `name` is null or a string, and `keys` is as for [`clients`].
pub(crate) unsafe fn set_access(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
    keys: *const tidegate_bytes,
    count: usize,
    verb: AccessVerb,
    length_us: u64,
) -> *mut tidegate_controls {
    hand_out(|| {
        // SAFETY: by the caller's promise.
        let ((admin, scope), keys) = unsafe { (with_scope(admin, name)?, clients(keys, count)?) };
        Ok(verb(admin, scope, &keys, Duration::from_micros(length_us))?)
    })
}

/// Refuses a key, or a network such as "198.51.100.0/24", on every node for this long. If it is
/// blocked already, the later end stands. Returns the control, or NULL on failure.
///
/// Ownership: free the result with tidegate_controls_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_block(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
    key: *const c_void,
    key_len: usize,
    length_us: u64,
) -> *mut tidegate_controls {
    let key = tidegate_bytes { data: key.cast(), len: key_len };
    // SAFETY: the caller passes a string and a key.
    unsafe { set_access(admin, name, &key, 1, Admin::block_many, length_us) }
}

/// Admits a key or a network for this long whatever it has used, and goes on counting that. Returns
/// the control, or NULL on failure.
///
/// Ownership: free the result with tidegate_controls_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_exempt(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
    key: *const c_void,
    key_len: usize,
    length_us: u64,
) -> *mut tidegate_controls {
    let key = tidegate_bytes { data: key.cast(), len: key_len };
    // SAFETY: the caller passes a string and a key.
    unsafe { set_access(admin, name, &key, 1, Admin::exempt_many, length_us) }
}

/// Gives a key another rate for this long. A window that it leaves out is not affected. Returns the
/// control, or NULL on failure.
///
/// Ownership: free the result with tidegate_controls_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_override(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
    key: *const c_void,
    key_len: usize,
    rate: *const c_char,
    length_us: u64,
) -> *mut tidegate_controls {
    hand_out(|| {
        // SAFETY: the caller passes a string and a key.
        let (admin, name, client) = unsafe { with_client(admin, name, key, key_len) }?;
        // SAFETY: the caller passes a string.
        let rate = required("rate", unsafe { text("rate", rate) }?)?;
        Ok(vec![admin.override_rate(name, client, rate, Duration::from_micros(length_us))?])
    })
}

/// # Safety
/// `name` and `rate` are null or strings.
unsafe fn impose_rate<'a>(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
    rate: *const c_char,
    setting: fn(&'a str) -> Setting<'a>,
    length_us: u64,
) -> *mut tidegate_controls {
    hand_out(|| {
        // SAFETY: by the caller's promise.
        let (admin, scope) = unsafe { with_scope(admin, name) }?;
        // SAFETY: by the caller's promise.
        let rate = required("rate", unsafe { text("rate", rate) }?)?;
        Ok(admin.set(scope, setting(rate), Duration::from_micros(length_us))?)
    })
}

/// Replaces the rate in the code for this long. Returns the control, or NULL on failure.
///
/// Ownership: free the result with tidegate_controls_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_set_rate(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
    rate: *const c_char,
    length_us: u64,
) -> *mut tidegate_controls {
    // SAFETY: the caller passes two strings.
    unsafe { impose_rate(admin, name, rate, Setting::Rate, length_us) }
}

/// Lowers every rate to this one for this long, also those from tidegate_with_rate. Only an
/// override or an exemption passes it. Returns the control, or NULL on failure.
///
/// Ownership: free the result with tidegate_controls_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_set_at_most(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
    rate: *const c_char,
    length_us: u64,
) -> *mut tidegate_controls {
    // SAFETY: the caller passes two strings.
    unsafe { impose_rate(admin, name, rate, Setting::AtMost, length_us) }
}

/// Turns a limiter's dry run on or off for this long. Returns the control, or NULL on failure.
///
/// Ownership: free the result with tidegate_controls_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_set_dry_run(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
    dry_run: bool,
    length_us: u64,
) -> *mut tidegate_controls {
    hand_out(|| {
        // SAFETY: the caller passes a string.
        let (admin, scope) = unsafe { with_scope(admin, name) }?;
        Ok(admin.set(scope, Setting::DryRun(dry_run), Duration::from_micros(length_us))?)
    })
}

/// Lifts a limiter's own controls, and leaves its keys'. Returns them, or NULL on failure.
///
/// Ownership: free the result with tidegate_controls_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_unset(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
) -> *mut tidegate_controls {
    hand_out(|| {
        // SAFETY: the caller passes a string.
        let (admin, scope) = unsafe { with_scope(admin, name) }?;
        Ok(admin.unset_settings(scope)?)
    })
}

/// Lifts the block, exemption and override of a key or a network. Returns them, or NULL on failure.
///
/// Ownership: free the result with tidegate_controls_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_unset_key(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
    key: *const c_void,
    key_len: usize,
) -> *mut tidegate_controls {
    hand_out(|| {
        // SAFETY: the caller passes a string and a key.
        let ((admin, scope), client) = unsafe { (with_scope(admin, name)?, client(key, key_len)?) };
        Ok(admin.unset_many(scope, &[client])?)
    })
}

/// The controls in force on a limiter and its keys, or NULL on failure.
///
/// Ownership: free the result with tidegate_controls_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_controls(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
) -> *mut tidegate_controls {
    hand_out(|| {
        // SAFETY: the caller passes a string.
        let (admin, name) = unsafe { with_name(admin, name) }?;
        Ok(admin.controls(name)?)
    })
}

/// The controls that bear on one key: its own, its networks' and the limiter's. NULL on failure.
///
/// Ownership: free the result with tidegate_controls_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_controls_on(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
    key: *const c_void,
    key_len: usize,
) -> *mut tidegate_controls {
    hand_out(|| {
        // SAFETY: the caller passes a string and a key.
        let (admin, name, client) = unsafe { with_client(admin, name, key, key_len) }?;
        Ok(admin.controls_on(&admin.find(name)?, client)?)
    })
}

/// Frees a list of controls, and all that it points to. NULL is ignored.
///
/// Ownership: takes the result. Thread safety: no other thread may be reading it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_controls_free(controls: *mut tidegate_controls) {
    // SAFETY: the caller passes what one of the calls above returned.
    unsafe { free_answer(controls) }
}

/// Up to `count` of the most refused keys of the last minute, or NULL on failure. `name` may be
/// NULL, for every limiter.
///
/// Ownership: free the result with tidegate_top_free. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_admin_top(
    admin: Option<&tidegate_admin>,
    name: *const c_char,
    count: usize,
) -> *mut tidegate_top {
    let answer = guard(|| {
        // SAFETY: the caller passes a string.
        let name = unsafe { text("name", name) }?;
        let (top, mut arena) = (required("admin", admin)?.0.top(name, count)?, Arena::default());
        let limiters = top.limiters.iter().map(|it| arena.top_limiter(it)).collect();
        let keys = top.keys.iter().map(|it| arena.top_key(it)).collect();
        let view = tidegate_top {
            limiter_count: top.limiters.len(),
            limiters: arena.array(limiters),
            key_count: top.keys.len(),
            keys: arena.array(keys),
        };
        Ok(arena.hand_out(view))
    });
    answer.unwrap_or(std::ptr::null_mut())
}

/// Frees a result of tidegate_admin_top, and all that it points to. NULL is ignored.
///
/// Ownership: takes the result. Thread safety: no other thread may be reading it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_top_free(top: *mut tidegate_top) {
    // SAFETY: the caller passes what tidegate_admin_top returned.
    unsafe { free_answer(top) }
}
