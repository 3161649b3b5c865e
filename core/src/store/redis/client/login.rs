//! A user and a password, which may be in a file that something else keeps fresh.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use super::options::{Options, decode};

/// Far more than any token.
const LONGEST_FILE: u64 = 1 << 20;

/// Every field is empty when there is no login.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Login {
    pub user: Vec<u8>,
    password: Vec<u8>,
    password_file: Option<PathBuf>,
}

impl Login {
    /// From the text before a URL's `@`, and its options.
    pub fn parse(text: &str, options: &Options<'_>) -> Result<Self, String> {
        let password_file = options.file("password_file")?;
        let has_password = password_file.is_some() || options.get("password").is_some();
        if !text.is_empty() && !text.contains(':') && !has_password {
            return Err("the text before `@` could be a user or a password: \
                        write `:password@`, `user:password@` or `user:@`"
                .into());
        }
        let (user, password) = text.split_once(':').unwrap_or((text, ""));
        let either = |text: &str, name| match options.get(name) {
            Some(_) if !text.is_empty() => Err(format!("`{name}` is given twice, once before `@`")),
            option => Ok(option.map_or_else(|| decode(text), Vec::from)),
        };
        let (user, password) = (either(user, "username")?, either(password, "password")?);
        if password_file.is_some() && !password.is_empty() {
            return Err("give a password or `password_file`, not both".into());
        }
        let login = Self { user, password, password_file };
        login.password().map(|_| login)
    }

    pub fn of_sentinels(options: &Options<'_>) -> Self {
        let value = |name| options.get(name).unwrap_or_default().into();
        let (user, password) = (value("sentinel_user"), value("sentinel_password"));
        Self { user, password, password_file: None }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Reads the file each time. Errors do not name it, as a slip could have put the password there.
    pub fn password(&self) -> Result<Vec<u8>, String> {
        let Some(path) = &self.password_file else {
            return Ok(self.password.clone());
        };
        let mut password = Vec::new();
        File::open(path)
            .and_then(|file| file.take(LONGEST_FILE).read_to_end(&mut password))
            .map_err(|error| format!("cannot read `password_file`: {error}"))?;
        let password =
            password.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&password).trim_ascii();
        if password.is_empty() {
            Err("`password_file` is empty".into())
        } else {
            Ok(password.into())
        }
    }
}
