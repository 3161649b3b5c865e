//! The options of a Redis URL, under our names and redis-py's. Errors never quote a value.

use std::path::PathBuf;

use percent_encoding::percent_decode_str;

const OURS: [&str; 7] = [
    "db",
    "password_file",
    "ca_file",
    "cert_file",
    "key_file",
    "sentinel_user",
    "sentinel_password",
];
/// redis-py's options. As in redis-py, `+` in a value is a space, and an empty value is ignored.
const REDIS_PY: [&str; 12] = [
    "username",
    "password",
    "ssl_ca_certs",
    "ssl_ca_data",
    "ssl_ca_path",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_cert_reqs",
    "ssl_check_hostname",
    "ssl_min_version",
    "ssl_validate_ocsp",
    "ssl_validate_ocsp_stapled",
];
/// Options that tune only redis-py's own connections and decoding.
const IGNORED: [&str; 17] = [
    "client_name",
    "decode_responses",
    "encoding",
    "encoding_errors",
    "health_check_interval",
    "legacy_responses",
    "lib_name",
    "lib_version",
    "max_connections",
    "protocol",
    "retry_on_error",
    "retry_on_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "socket_read_size",
    "socket_timeout",
    "timeout",
];
/// Options that are refused, with the reason. Ignoring them would give less security than the URL
/// asks for, or fail obscurely.
const UNSUPPORTED: [(&str, &str); 5] = [
    ("ssl_password", "give an unencrypted key"),
    ("ssl_ciphers", "only forward-secret AEAD ciphers are ever offered"),
    ("ssl_include_verify_flags", "the flags are OpenSSL's"),
    ("ssl_exclude_verify_flags", "the flags are OpenSSL's"),
    ("ssl_ocsp_expected_cert", "OCSP is not checked"),
];

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct TlsOptions {
    /// With none of these three, the system's authorities are trusted.
    pub ca_file: Option<PathBuf>,
    pub ca_folder: Option<PathBuf>,
    pub ca_text: Option<Vec<u8>>,
    /// The client's certificate and key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub checks_certificate: bool,
    pub checks_name: bool,
    pub needs_tls13: bool,
}

/// Names, and their decoded values.
pub(super) struct Options<'a>(Vec<(&'a str, Vec<u8>)>);

impl<'a> Options<'a> {
    pub fn parse(query: &'a str, is_sentinel: bool, is_tls: bool) -> Result<Self, String> {
        let mut options = Self(Vec::new());
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair
                .split_once('=')
                .ok_or("an option must have the form name=value; write `&` in a value as %26")?;
            let value = match name {
                _ if IGNORED.contains(&name) => continue,
                _ if OURS.contains(&name) => decode(value),
                _ if !REDIS_PY.contains(&name) => return Err(options.explain_unknown(name)),
                _ if value.is_empty() => continue,
                _ => decode(&value.replace('+', " ")),
            };
            let is_for_tls = matches!(name, "ca_file" | "cert_file" | "key_file");
            if (is_for_tls || name.starts_with("ssl_")) && !is_tls {
                return Err(format!("`{name}` needs TLS: start the URL with `rediss`"));
            }
            if name.starts_with("sentinel_") && !is_sentinel {
                return Err(format!("`{name}` needs redis+sentinel://"));
            }
            if options.get(name).is_some() {
                return Err(format!("`{name}` is given twice"));
            }
            options.0.push((name, value));
        }
        Ok(options)
    }

    fn explain_unknown(&self, name: &str) -> String {
        if let Some((name, reason)) = UNSUPPORTED.iter().find(|(known, _)| *known == name) {
            return format!("`{name}` is not supported: {reason}");
        }
        // The name may be the rest of that password.
        if let Some((secret, _)) = self.0.iter().rfind(|(name, _)| name.ends_with("password")) {
            return format!("unknown option after `{secret}`; write `&` in it as %26");
        }
        let (name, known) = (name.escape_debug(), OURS.join(", "));
        format!("unknown option `{name}`; the options are {known}, and those of redis-py")
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.0.iter().find(|option| option.0 == name).map(|option| &option.1[..])
    }

    /// Absolute, because the files are read again after the process may have changed directory.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>, String> {
        let absolute = |path: &[u8]| {
            std::path::absolute(text(path.into())?).map_err(|error| format!("`{name}`: {error}"))
        };
        self.get(name).map(absolute).transpose()
    }

    fn file_by_either(&self, ours: &str, theirs: &str) -> Result<Option<PathBuf>, String> {
        match (self.file(ours)?, self.file(theirs)?) {
            (Some(_), Some(_)) => Err(format!("`{ours}` is given twice, once as `{theirs}`")),
            (first, second) => Ok(first.or(second)),
        }
    }

    /// Whether the option is one of `yes` or one of `no`, in any case. Anything else is an error,
    /// so that a slip turns no check off.
    fn choice(&self, name: &str, yes: &[&str], no: &[&str]) -> Result<Option<bool>, String> {
        let Some(value) = self.get(name) else { return Ok(None) };
        let is_in =
            |words: &[&str]| words.iter().any(|it| value.eq_ignore_ascii_case(it.as_bytes()));
        if is_in(yes) || is_in(no) {
            return Ok(Some(is_in(yes)));
        }
        Err(format!("`{name}` must be {} or {}", yes[0], no[0]))
    }

    fn flag(&self, name: &str) -> Result<Option<bool>, String> {
        self.choice(name, &["true", "t", "yes", "y", "1"], &["false", "f", "no", "n", "0"])
    }

    pub fn tls(&self) -> Result<TlsOptions, String> {
        if !cfg!(feature = "tls") {
            return Err("TLS needs the `tls` feature, which this build lacks".into());
        }
        for name in ["ssl_validate_ocsp", "ssl_validate_ocsp_stapled"] {
            if self.flag(name)? == Some(true) {
                return Err(format!("`{name}` is not supported: OCSP is not checked"));
            }
        }
        let certificate = self.file_by_either("cert_file", "ssl_certfile")?;
        // Python looks for the key in the certificate's file.
        let key = self.file_by_either("key_file", "ssl_keyfile")?.or(self.file("ssl_certfile")?);
        if certificate.is_some() != key.is_some() {
            return Err("`cert_file` and `key_file` must be given together".into());
        }
        // A server always has a certificate, so to a client `optional` is `required`.
        let required = ["required", "optional", "cert_required", "cert_optional"];
        Ok(TlsOptions {
            ca_file: self.file_by_either("ca_file", "ssl_ca_certs")?,
            ca_folder: self.file("ssl_ca_path")?,
            ca_text: self.get("ssl_ca_data").map(Vec::from),
            identity: certificate.zip(key),
            checks_certificate: self
                .choice("ssl_cert_reqs", &required, &["none", "cert_none"])?
                .unwrap_or(true),
            checks_name: self.flag("ssl_check_hostname")?.unwrap_or(true),
            // The numbers of Python's `ssl.TLSVersion`.
            needs_tls13: self
                .choice("ssl_min_version", &["772", "-1"], &["771", "770", "769", "768", "-2"])?
                .unwrap_or(false),
        })
    }
}

pub(super) fn decode(text: &str) -> Vec<u8> {
    percent_decode_str(text).collect()
}

pub(super) fn text(bytes: Vec<u8>) -> Result<String, String> {
    String::from_utf8(bytes).map_err(|_| "a path or a name is not UTF-8".into())
}
