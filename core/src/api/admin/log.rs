//! The record of what operators have changed.

use std::ffi::CStr;
use std::time::{Duration, SystemTime};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::naming::Scope;
use super::store::Admin;
use crate::base::error::Error;
use crate::base::text::trim;

/// What would end a field or a line.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

/// One change by an operator. Anyone who can write to the store may have chosen its texts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogEntry {
    /// When it was made, by the store's clock.
    pub time: SystemTime,
    /// The account that made it. Under `sudo`, the account that ran `sudo`.
    pub user: String,
    /// Where it was made.
    pub host: String,
    /// The limiter's name, or `None` if it was on all of them.
    pub name: Option<String>,
    /// Such as `block 198.51.100.0/24 until 2027-01-03T06:00:00Z`. A key that is no address is named
    /// by its digest.
    pub change: String,
    /// As given to [`Admin::because`].
    pub reason: Option<String>,
}

impl LogEntry {
    fn parse(line: &str) -> Option<Self> {
        let mut fields =
            line.split(' ').map(|it| percent_decode_str(it).decode_utf8_lossy().into_owned());
        let time = SystemTime::UNIX_EPOCH
            .checked_add(Duration::from_micros(fields.next()?.parse().ok()?))?;
        let (user, host, name) = (fields.next()?, fields.next()?, fields.next()?);
        let (change, reason) = (fields.next()?, fields.next()?);
        let if_any = |text: String| (!text.is_empty()).then_some(text);
        Some(Self { time, user, host, name: if_any(name), change, reason: if_any(reason) })
    }
}

impl Admin {
    /// The last 1,000 changes by operators, oldest first. A call for many keys is one change.
    pub fn log(&self) -> Result<Vec<LogEntry>, Error> {
        Ok(self.inspector()?.log()?.iter().filter_map(|line| LogEntry::parse(line)).collect())
    }

    /// Logs a change that has been made.
    pub(super) fn write_log(&self, scope: Scope, change: &str) -> Result<(), Error> {
        let append = || {
            let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
            let name = if let Scope::Named(name) = scope { trim(name) } else { "" };
            let time = self.inspector()?.now()?.to_string();
            let fields = [&time, &user(), &host, name, change, &self.reason];
            let fields = fields.map(|field| utf8_percent_encode(field, ESCAPED).to_string());
            self.inspector()?.append_to_log(&fields.join(" "))
        };
        append()
            .map_err(|cause| Error::Store(format!("the change was made, but not logged: {cause}")))
    }
}

fn user() -> String {
    let id = rustix::process::getuid().as_raw();
    let of_account = || {
        let (mut entry, mut found) = (std::mem::MaybeUninit::uninit(), std::ptr::null_mut());
        let mut texts = [0; 4096];
        // SAFETY: every pointer is to a live buffer of the size given. If the account is found, its
        // name is a string in `texts`.
        unsafe {
            libc::getpwuid_r(id, entry.as_mut_ptr(), texts.as_mut_ptr(), texts.len(), &mut found);
            found.as_ref().map(|entry| CStr::from_ptr(entry.pw_name).to_string_lossy().into_owned())
        }
    };
    let of_sudo = std::env::var("SUDO_USER").ok().filter(|name| !name.is_empty());
    of_sudo.or_else(of_account).unwrap_or_else(|| id.to_string())
}
