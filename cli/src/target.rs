//! The arguments that `status`, `reset` and `list` share.

use std::ffi::OsString;
use std::net::IpAddr;
use std::time::Duration;

use tidegate::admin::{Admin, Status};
use tidegate::http::ClientKey;

use crate::Result;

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

/// One key of one limiter.
#[derive(clap::Args)]
pub struct Target {
    /// The key as the application gives it, such as 192.0.2.1 or tenant-7
    #[arg(allow_negative_numbers = true)]
    key: OsString,
    /// The limiter's name; `tidegate list` shows them
    #[arg(long)]
    pub name: String,
    #[command(flatten)]
    pub store: Store,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Target {
    /// The keys that the argument can mean. An application may count an IPv6 address as it was
    /// written or in its usual form, and the HTTP integrations count its /64.
    pub fn keys(&self) -> Vec<Vec<u8>> {
        let mut keys = vec![self.key.as_encoded_bytes().to_vec()];
        let text = self.key.to_str().unwrap_or_default().trim();
        let bare = text.trim_start_matches('[').trim_end_matches("/64").trim_end_matches(']');
        if let Ok(address) = bare.parse::<IpAddr>() {
            keys.push(address.to_string().into());
            keys.push(ClientKey::of(Some(address)).as_str().into());
        }
        keys.dedup();
        keys
    }

    /// The first of [`Self::keys`] that has something in use, or else the last.
    pub fn find(&self, admin: &Admin) -> Result<(Vec<u8>, Vec<Status>)> {
        let mut found = Default::default();
        for key in self.keys() {
            let statuses = admin.status(&self.name, &key)?;
            let in_use = statuses.iter().any(|status| status.used > 0);
            found = (key, statuses);
            if in_use {
                break;
            }
        }
        Ok(found)
    }
}
