//! The arguments that the commands for a live store share.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::net::IpAddr;
use std::time::Duration;

use serde_json::Value;
use tidegate::admin::{Admin, Control, KeyOrDigest, Listing, Scope, Status};
use tidegate::http::ClientKey;

use crate::Result;
use crate::output::printable;
use crate::pasted::{addresses_in, read_list};

/// Far longer than a limiter's own, since a person is waiting and not a request.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Store {
    /// The store, such as redis://127.0.0.1 or shm://
    #[arg(long, value_name = "URL", env = "TIDEGATE_STORE", hide_env_values = true)]
    store: String,
}

impl Store {
    pub fn open(&self) -> Result<Admin> {
        Ok(Admin::open(&self.store, TIMEOUT)?)
    }
}

/// To the library `M` is a month, and to the rest of this program a minute.
pub fn length(text: &str) -> std::result::Result<Duration, humantime::DurationError> {
    humantime::parse_duration(&text.trim().to_lowercase())
}

/// What every command that changes something takes.
#[derive(clap::Args)]
pub struct Change {
    /// Why, for `tidegate log`. The store keeps it as it is written
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    reason: String,
    #[command(flatten)]
    store: Store,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Change {
    pub fn admin(&self) -> Result<Admin> {
        Ok(self.store.open()?.because(&self.reason)?)
    }
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Limiters {
    /// The limiter's name; `tidegate list` shows them
    #[arg(long)]
    name: Option<String>,
    /// Every limiter that the store has now
    #[arg(long)]
    all: bool,
}

impl Limiters {
    pub fn scope(&self) -> Scope<'_> {
        self.name.as_deref().map_or(Scope::All, Scope::Named)
    }
}

/// Any number of clients.
#[derive(clap::Args)]
pub struct Clients {
    /// Keys, addresses or networks, such as tenant-7, 192.0.2.1 or 198.51.100.0/24; - reads a list from
    /// standard input
    #[arg(value_name = "KEY", allow_negative_numbers = true)]
    keys: Vec<OsString>,
    /// A key's digest, as `top` or `list` shows it; may be repeated
    #[arg(long)]
    digest: Vec<String>,
}

impl Clients {
    /// The readings of each. `None` if the arguments name nobody and no list.
    pub fn given(&self) -> Result<Option<Vec<Named>>> {
        let mut keys = Vec::new();
        for key in &self.keys {
            let addresses = key
                .to_str()
                .and_then(addresses_in)
                .filter(|_| key.as_encoded_bytes().contains(&b','));
            match addresses {
                _ if key == "-" => keys.extend(read_list()?),
                Some(addresses) => keys.extend(addresses.into_iter().map(Vec::from)),
                None => keys.push(key.as_encoded_bytes().into()),
            }
        }
        let digests = self.digest.iter().cloned().map(Named::Digest);
        Ok((!self.keys.is_empty() || !self.digest.is_empty()).then(|| distinct(&keys, digests)))
    }

    /// With no arguments, those on standard input.
    pub fn required(&self) -> Result<Vec<Named>> {
        let readings = match self.given()? {
            None if !io::stdin().is_terminal() => distinct(&read_list()?, []),
            given => given.unwrap_or_default(),
        };
        let hint = "give keys, networks or --digest, or a list on standard input";
        if readings.is_empty() { Err(hint.into()) } else { Ok(readings) }
    }
}

fn distinct(keys: &[Vec<u8>], digests: impl IntoIterator<Item = Named>) -> Vec<Named> {
    let (all, mut seen) =
        (keys.iter().flat_map(|key| readings_of(key)).chain(digests), HashSet::new());
    all.filter(|named| seen.insert(named.clone())).collect()
}

/// What a key can mean. An application may count an IPv6 address as it was written or in its usual
/// form, and the HTTP integrations count its /64.
fn readings_of(key: &[u8]) -> Vec<Named> {
    let text = str::from_utf8(key).unwrap_or_default().trim();
    let client = |address| ClientKey::of(Some(address)).as_str().into();
    let mut keys = match text.strip_suffix("/64").map(str::parse) {
        Some(Ok(address @ IpAddr::V6(_))) => vec![client(address)],
        _ => match text.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
            Ok(address) => vec![key.into(), address.to_string().into(), client(address)],
            Err(_) => vec![key.into()],
        },
    };
    keys.dedup();
    keys.into_iter().map(Named::Key).collect()
}

/// One client.
#[derive(clap::Args)]
#[group(id = "client", required = true, multiple = false)]
pub struct Client {
    /// The key as the application gives it, such as 192.0.2.1 or tenant-7
    #[arg(allow_negative_numbers = true)]
    key: Option<OsString>,
    /// The key's digest, as `top` or `list` shows it
    #[arg(long)]
    digest: Option<String>,
}

/// One reading of a [`Client`].
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Named {
    Key(Vec<u8>),
    Digest(String),
}

impl Named {
    pub fn get(&self) -> KeyOrDigest<'_> {
        match self {
            Self::Key(key) => KeyOrDigest::Key(key),
            Self::Digest(digest) => KeyOrDigest::Digest(digest),
        }
    }

    pub fn shown(&self) -> String {
        match self {
            Self::Key(key) => printable(key),
            Self::Digest(digest) => format!("Key {}", printable(digest.trim().as_bytes())),
        }
    }

    /// Null for a digest.
    pub fn json(&self) -> Value {
        if let Self::Key(key) = self { String::from_utf8_lossy(key).into() } else { Value::Null }
    }
}

/// What one limiter has on a client.
pub struct Standing {
    pub named: Named,
    pub statuses: Vec<Status>,
    /// The key's own, and then the limiter's.
    pub controls: Vec<Control>,
}

impl Standing {
    fn has_its_own(&self) -> bool {
        self.statuses.iter().any(|status| status.used > 0)
            || self.controls.iter().any(|control| control.digest.is_some())
    }

    pub fn is_known(&self) -> bool {
        self.has_its_own() || self.controls.iter().any(|control| control.network.is_some())
    }
}

impl Client {
    pub fn readings(&self) -> Vec<Named> {
        match &self.key {
            Some(key) => readings_of(key.as_encoded_bytes()),
            None => self.digest.iter().cloned().map(Named::Digest).collect(),
        }
    }

    /// Of the first of [`Self::readings`] that the limiter knows, or else the last.
    pub fn standing(&self, admin: &Admin, limiter: &Listing) -> Result<Standing> {
        let mut found = None;
        for named in self.readings() {
            let statuses = admin.status_in(limiter, named.get())?;
            let controls = admin.controls_on(limiter, named.get())?;
            if found.insert(Standing { named, statuses, controls }).has_its_own() {
                break;
            }
        }
        Ok(found.ok_or("give a key or --digest")?)
    }
}
