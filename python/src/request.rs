//! What a limit reads from an ASGI scope or a WSGI environ.

use std::borrow::Cow;
use std::net::IpAddr;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString, PyTuple};
use tidegate::Key as _;
use tidegate::http::{self, ClientKey, Ipv6Prefix, RequestKey, TrustedProxies};

use crate::arguments::{Key, count};
use crate::error::exception;
use crate::http::{bytes_of, is_named, pair};

/// Reads the requests of one protocol, behind some proxies.
#[pyclass(frozen, module = "tidegate._tidegate")]
pub(crate) struct Reader {
    pub(crate) is_asgi: bool,
    proxies: TrustedProxies,
    ipv6_prefix: Ipv6Prefix,
    /// What an ASGI application puts in place of the scope's `root_path`.
    root_path: Option<String>,
}

#[pymethods]
impl Reader {
    #[new]
    #[pyo3(signature = (is_asgi, trusted_proxies, ipv6_prefix, root_path = None))]
    fn new(
        is_asgi: bool,
        trusted_proxies: Vec<String>,
        ipv6_prefix: &Bound<'_, PyAny>,
        root_path: Option<String>,
    ) -> PyResult<Self> {
        let proxies = TrustedProxies::new(trusted_proxies).map_err(exception)?;
        let ipv6_prefix = Ipv6Prefix::new(count("ipv6_prefix", ipv6_prefix)?).map_err(exception)?;
        Ok(Self { is_asgi, proxies, ipv6_prefix, root_path })
    }

    /// The default key of a request.
    #[pyo3(signature = (request, /))]
    fn client_key(&self, request: &Bound<'_, PyDict>) -> PyResult<String> {
        Ok(self.client(request)?.as_str().into())
    }

    /// The path as the application's routes spell it.
    #[pyo3(signature = (request, /))]
    fn path(&self, request: &Bound<'_, PyDict>) -> PyResult<String> {
        self.with_path(request, str::to_owned)
    }

    /// The key for a CORS preflight from the holder of `key`.
    #[staticmethod]
    fn preflight_key<'py>(key: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
        let own = Key::of(key)?.with_bytes(RequestKey::new);
        Ok(PyBytes::new(key.py(), own.for_preflight().as_bytes()))
    }
}

impl Reader {
    /// A WebSocket's scope has none, and its handshake is a `GET`.
    #[inline]
    pub(crate) fn method<'py>(&self, request: &Bound<'py, PyDict>) -> PyResult<Bound<'py, PyAny>> {
        let py = request.py();
        let name = if self.is_asgi { intern!(py, "method") } else { intern!(py, "REQUEST_METHOD") };
        Ok(request.get_item(name)?.unwrap_or_else(|| intern!(py, "GET").clone().into_any()))
    }

    #[inline]
    pub(crate) fn with_path<R>(
        &self,
        request: &Bound<'_, PyDict>,
        with: impl FnOnce(&str) -> R,
    ) -> PyResult<R> {
        let py = request.py();
        let name = if self.is_asgi { intern!(py, "path") } else { intern!(py, "PATH_INFO") };
        let given = request.get_item(name)?;
        let mut path = text_of(&given);
        let mut start = 0;
        if self.is_asgi {
            let root = request.get_item(intern!(py, "root_path"))?;
            let root = self.root_path.as_deref().map_or_else(|| text_of(&root), Cow::from);
            if path.strip_prefix(&*root).is_some_and(|it| it.is_empty() || it.starts_with('/')) {
                start = root.len();
            }
        } else if !path.is_ascii() {
            // WSGI gives the path's bytes as Latin-1.
            let bytes = Vec::from_iter(path.chars().map(|it| u8::try_from(it).unwrap_or(b'?')));
            path = String::from_utf8_lossy(&bytes).into_owned().into();
        }
        Ok(with(if start == path.len() { "/" } else { &path[start..] }))
    }

    /// What a request is counted against: `chosen`, or the client if that is nothing.
    #[inline]
    pub(crate) fn key(
        &self,
        request: &Bound<'_, PyDict>,
        method: &[u8],
        chosen: Option<RequestKey>,
    ) -> PyResult<RequestKey> {
        let key = chosen.map_or_else(|| self.client(request).map(RequestKey::Client), Ok)?;
        let is_preflight = method == b"OPTIONS" && self.asks_for_cors(request)?;
        Ok(if is_preflight { key.for_preflight() } else { key })
    }

    fn asks_for_cors(&self, request: &Bound<'_, PyDict>) -> PyResult<bool> {
        if self.is_asgi {
            let has = |name| header_lines(request, name).map(|lines| !lines.is_empty());
            return Ok(has("origin")? && has("access-control-request-method")?);
        }
        Ok(request.contains("HTTP_ORIGIN")?
            && request.contains("HTTP_ACCESS_CONTROL_REQUEST_METHOD")?)
    }

    fn client(&self, request: &Bound<'_, PyDict>) -> PyResult<ClientKey> {
        let client = if self.is_asgi { self.of_scope(request) } else { self.of_environ(request) };
        Ok(ClientKey::with_prefix(client?, self.ipv6_prefix))
    }

    fn of_scope<'py>(&self, scope: &Bound<'py, PyDict>) -> PyResult<Option<IpAddr>> {
        let py = scope.py();
        let client = scope.get_item(intern!(py, "client"))?.filter(|client| !client.is_none());
        let host = |client: Bound<'py, PyAny>| match client.cast_exact::<PyTuple>() {
            Ok(tuple) => tuple.get_item(0),
            Err(_) => client.get_item(0),
        };
        let peer = address(client.map(host).transpose()?);
        let mut lines = Vec::new();
        if self.proxies.reads_header_from(peer) {
            lines = header_lines(scope, "x-forwarded-for")?;
        }
        Ok(self.proxies.client(peer, lines.iter().map(bytes_of)))
    }

    fn of_environ(&self, environ: &Bound<'_, PyDict>) -> PyResult<Option<IpAddr>> {
        let py = environ.py();
        let peer = address(environ.get_item(intern!(py, "REMOTE_ADDR"))?);
        let line = environ.get_item(intern!(py, "HTTP_X_FORWARDED_FOR"))?;
        Ok(self.proxies.client(peer, line.iter().map(bytes_of)))
    }
}

#[inline]
fn text_of<'a>(given: &'a Option<Bound<'_, PyAny>>) -> Cow<'a, str> {
    let Some(given) = given else { return "".into() };
    match given.cast_exact::<PyString>().or_else(|_| given.cast()) {
        Ok(text) => text.to_str().map_or_else(|_| text.to_string_lossy(), Cow::from),
        Err(_) => "".into(),
    }
}

fn header_lines<'py>(scope: &Bound<'py, PyDict>, wanted: &str) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let mut lines = Vec::new();
    if let Some(headers) = scope.get_item(intern!(scope.py(), "headers"))? {
        for line in headers.try_iter()? {
            let (name, value) = pair(&line?)?;
            if is_named(&name, wanted) {
                lines.push(value);
            }
        }
    }
    Ok(lines)
}

fn address(host: Option<Bound<'_, PyAny>>) -> Option<IpAddr> {
    http::parse_address(bytes_of(&host?))
}

/// Path patterns, for `path in paths`.
#[pyclass(frozen, module = "tidegate._tidegate")]
pub(crate) struct Paths(pub(crate) http::Paths);

#[pymethods]
impl Paths {
    #[new]
    fn new(patterns: Vec<String>) -> PyResult<Self> {
        http::Paths::new(patterns).map(Self).map_err(exception)
    }

    fn __contains__(&self, path: &Bound<'_, PyAny>) -> bool {
        str::from_utf8(bytes_of(path)).is_ok_and(|path| self.0.contains(path))
    }
}
