//! The core's HTTP behaviour: a request's route and key, and the response to a decision.

use std::ffi::{c_char, c_int, c_void};
use std::mem::{MaybeUninit, offset_of};
use std::net::IpAddr;
use std::ptr::NonNull;

use tidegate::http::{
    self, ClientKey, Header, HeaderStyle, Ipv6Prefix, RequestKey, RouteMap, Routed, TrustedProxies,
};

use crate::arguments::{array, inline_text, list, required, text};
use crate::decision::tidegate_decision;
use crate::error::{Failure, free, guard, status, tidegate_status};
use crate::limiter::{core, tidegate_limiter};

/// The proxies whose X-Forwarded-For is believed.
#[derive(Default)]
pub struct tidegate_proxies(TrustedProxies, Ipv6Prefix);

/// Takes addresses, networks such as 10.0.0.0/8, "loopback", "private", and "unix" for peers on a
/// Unix socket, parted by commas or white space. Returns NULL for a bad entry.
///
/// Ownership: copies the list. Free the result with tidegate_proxies_free.
/// Thread safety: any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_proxies_new(
    list: *const c_char,
) -> Option<Box<tidegate_proxies>> {
    let made = guard(|| {
        // SAFETY: the caller passes a string.
        let list = required("list", unsafe { text("list", list) }?)?;
        Ok(Box::new(tidegate_proxies(list.parse()?, Ipv6Prefix::default())))
    });
    made.ok()
}

/// Sets how many leading bits of an IPv6 address name one client in the keys that are made with
/// this list: from 1 to 128. The default is 64.
///
/// Ownership: borrows the list. Thread safety: no other call may be using this handle.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_proxies_set_ipv6_prefix(
    proxies: Option<&mut tidegate_proxies>,
    bits: u32,
) -> tidegate_status {
    status(|| {
        required("proxies", proxies)?.1 = Ipv6Prefix::new(bits.into())?;
        Ok(())
    })
}

/// Frees the list. NULL is ignored.
///
/// Ownership: takes the list. Thread safety: no other call may be using this handle.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_proxies_free(proxies: Option<Box<tidegate_proxies>>) {
    free(proxies);
}

/// Bytes that need no NUL.
#[repr(C)]
pub struct tidegate_bytes {
    pub data: *const c_char,
    pub len: usize,
}

/// The key that a client is counted under: "192.0.2.1", "2001:db8::/64", or "unknown" for a peer
/// with no address.
#[repr(C)]
pub struct tidegate_client_key {
    /// The length of `text`, without its NUL.
    pub len: usize,
    pub text: [c_char; 48],
}

const _: () = assert!(ClientKey::MAX_LEN < 48);

/// The default key of a request: the first address that is not a trusted proxy, starting at the
/// peer and reading X-Forwarded-For from the right. An IPv6 address stands for its network.
///
/// `proxies` may be NULL to trust none. `peer` is the struct sockaddr from accept().
/// `forwarded_for` is the value of every X-Forwarded-For line, in the order received, and may be
/// NULL if `lines` is 0.
///
/// Ownership: borrows its arguments. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_http_client_key(
    proxies: Option<&tidegate_proxies>,
    peer: *const c_void,
    peer_len: usize,
    forwarded_for: *const tidegate_bytes,
    lines: usize,
    key: Option<&mut MaybeUninit<tidegate_client_key>>,
) -> tidegate_status {
    // SAFETY: the caller passes `peer_len` bytes and `lines` values.
    status(|| unsafe {
        let peer = address_of(array("peer", peer.cast(), peer_len)?)?;
        client_key(proxies, peer, forwarded_for, lines, key)
    })
}

/// tidegate_http_client_key for a peer given as text, with or without a port. Text that is no
/// address, such as a path, stands for a peer on a Unix socket.
///
/// Ownership: borrows its arguments. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_http_client_key_from_text(
    proxies: Option<&tidegate_proxies>,
    peer: *const c_char,
    peer_len: usize,
    forwarded_for: *const tidegate_bytes,
    lines: usize,
    key: Option<&mut MaybeUninit<tidegate_client_key>>,
) -> tidegate_status {
    // SAFETY: the caller passes `peer_len` bytes and `lines` values.
    status(|| unsafe {
        let peer = http::parse_address(array("peer", peer.cast(), peer_len)?);
        client_key(proxies, peer, forwarded_for, lines, key)
    })
}

fn address_of(sockaddr: &[u8]) -> Result<Option<IpAddr>, Failure> {
    fn field<const N: usize>(sockaddr: &[u8], offset: usize) -> Result<[u8; N], Failure> {
        sockaddr.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or_else(|| {
            Failure::invalid(format!("peer_len is {}, too short for its address", sockaddr.len()))
        })
    }
    let family = field(sockaddr, offset_of!(libc::sockaddr, sa_family))?;
    Ok(match c_int::from(libc::sa_family_t::from_ne_bytes(family)) {
        libc::AF_INET => {
            Some(field::<4>(sockaddr, offset_of!(libc::sockaddr_in, sin_addr))?.into())
        }
        libc::AF_INET6 => {
            Some(field::<16>(sockaddr, offset_of!(libc::sockaddr_in6, sin6_addr))?.into())
        }
        libc::AF_UNIX => None,
        family => {
            return Err(Failure::invalid(format!(
                "peer has address family {family}; pass a struct sockaddr of AF_INET, AF_INET6 \
                 or AF_UNIX"
            )));
        }
    })
}

/// # Safety
/// `forwarded_for` is null or points to `lines` values, each null or valid for its length.
unsafe fn client_key(
    proxies: Option<&tidegate_proxies>,
    peer: Option<IpAddr>,
    forwarded_for: *const tidegate_bytes,
    lines: usize,
    key: Option<&mut MaybeUninit<tidegate_client_key>>,
) -> Result<(), Failure> {
    let key = required("key", key)?;
    // SAFETY: by the caller's promise.
    let lines = unsafe { list("forwarded_for", forwarded_for, lines) }?;
    // SAFETY: by the caller's promise.
    let value = |line: &tidegate_bytes| unsafe {
        array::<u8>("a line of forwarded_for", line.data.cast(), line.len)
    };
    lines.iter().try_for_each(|line| value(line).map(drop))?;
    let none = tidegate_proxies::default();
    let tidegate_proxies(proxies, prefix) = proxies.unwrap_or(&none);
    let client =
        ClientKey::with_prefix(proxies.client(peer, lines.iter().flat_map(value)), *prefix);
    key.write(tidegate_client_key {
        len: client.as_str().len(),
        text: inline_text(client.as_str()),
    });
    Ok(())
}

/// How much longer a preflight's key is than the key that it is made from.
pub const TIDEGATE_PREFLIGHT_EXTRA: usize = 11;

const _: () = assert!(http::PREFLIGHT_PREFIX.len() == TIDEGATE_PREFLIGHT_EXTRA);

/// The key to check for a CORS preflight, so that it does not spend the allowance of `key`. A
/// preflight is an OPTIONS request with Origin and Access-Control-Request-Method.
///
/// It writes key_len + TIDEGATE_PREFLIGHT_EXTRA bytes and no NUL, and fails if `size` is less.
/// `preflight_key` may overlap `key`.
///
/// Ownership: borrows its arguments. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_http_preflight_key(
    key: *const c_void,
    key_len: usize,
    preflight_key: *mut c_void,
    size: usize,
    len: Option<&mut MaybeUninit<usize>>,
) -> tidegate_status {
    status(|| {
        // SAFETY: the caller passes `key_len` bytes.
        let key = RequestKey::Chosen(unsafe { array("key", key.cast(), key_len) }?.to_vec());
        let (output, len) =
            (required("preflight_key", NonNull::new(preflight_key))?, required("len", len)?);
        let key = key.for_preflight();
        let needed = key.as_bytes().len();
        if size < needed {
            return Err(Failure::invalid(format!("size is {size}, and the key needs {needed}")));
        }
        // SAFETY: the caller passes `size` writable bytes, and the source is a copy.
        unsafe { output.cast::<u8>().as_ptr().copy_from(key.as_bytes().as_ptr(), needed) };
        len.write(needed);
        Ok(())
    })
}

/// Finds which of some routes applies to a request.
pub struct tidegate_routes(RouteMap<usize>);

/// One route, for tidegate_routes_new.
#[repr(C)]
pub struct tidegate_route {
    /// A path that may follow methods, such as "POST /login" or "/items/{id}". A star at the end is
    /// the rest of the path.
    pub pattern: *const c_char,
    /// Whether its requests are not to be checked.
    pub is_exempt: bool,
}

/// From tidegate_routes_find: no route matches, so the default limit applies.
pub const TIDEGATE_ROUTE_UNLISTED: isize = -1;
/// From tidegate_routes_find: the request is not to be checked.
pub const TIDEGATE_ROUTE_EXEMPT: isize = -2;

/// Returns NULL for a bad pattern, or for two that match the same requests.
///
/// Ownership: copies the routes. Free the result with tidegate_routes_free.
/// Thread safety: any thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_routes_new(
    routes: *const tidegate_route,
    count: usize,
) -> Option<Box<tidegate_routes>> {
    let made = guard(|| {
        let mut places = Vec::new();
        // SAFETY: the caller passes `count` routes.
        for (place, route) in unsafe { list("routes", routes, count) }?.iter().enumerate() {
            // SAFETY: each has a string.
            let pattern = required("pattern", unsafe { text("pattern", route.pattern) }?)?;
            places.push((pattern, (!route.is_exempt).then_some(place)));
        }
        Ok(Box::new(tidegate_routes(RouteMap::new(places)?)))
    });
    made.ok()
}

/// Frees the routes. NULL is ignored.
///
/// Ownership: takes the routes. Thread safety: no other call may be using this handle.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_routes_free(routes: Option<Box<tidegate_routes>>) {
    free(routes);
}

/// Writes to `places` the limits that a request must pass, most specific first, and sets `count`.
/// Each is the index of a route, or TIDEGATE_ROUTE_UNLISTED. An exempt request has none, and a path
/// that can be read in several ways, as "/files/a/../b" can, may have several.
///
/// It fails if there are more than `capacity`. One more than the number of routes is always enough.
/// `path` has no query. `is_decoded` says whether the server has already decoded its
/// percent-escapes.
///
/// Ownership: borrows its arguments. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_routes_find_all(
    routes: Option<&tidegate_routes>,
    method: *const c_char,
    method_len: usize,
    path: *const c_char,
    path_len: usize,
    is_decoded: bool,
    places: *mut isize,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> tidegate_status {
    status(|| {
        let (places, count) =
            (required("places", NonNull::new(places))?, required("count", count)?);
        // SAFETY: the caller passes `method_len` and `path_len` bytes.
        let routed = unsafe { route(routes, (method, method_len), (path, path_len), is_decoded) }?;
        let limits: &[Option<&usize>] = match &routed {
            Routed::Listed(place) => &[Some(place)],
            Routed::Unlisted => &[None],
            Routed::Exempt => &[],
            Routed::Several(limits) => limits,
        };
        if limits.len() > capacity {
            let needed = limits.len();
            return Err(Failure::invalid(format!("capacity is {capacity}, and it needs {needed}")));
        }
        for (at, limit) in limits.iter().enumerate() {
            // SAFETY: the caller passes room for `capacity` places.
            unsafe { places.add(at).write(place_of(*limit)) };
        }
        count.write(limits.len());
        Ok(())
    })
}

/// Sets `place` to the first limit of tidegate_routes_find_all, or to TIDEGATE_ROUTE_EXEMPT. That is
/// the only limit of a path that has no dot segment, backslash or escaped slash.
///
/// Ownership: borrows its arguments. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_routes_find(
    routes: Option<&tidegate_routes>,
    method: *const c_char,
    method_len: usize,
    path: *const c_char,
    path_len: usize,
    is_decoded: bool,
    place: Option<&mut MaybeUninit<isize>>,
) -> tidegate_status {
    status(|| {
        let place = required("place", place)?;
        // SAFETY: the caller passes `method_len` and `path_len` bytes.
        let routed = unsafe { route(routes, (method, method_len), (path, path_len), is_decoded) }?;
        place.write(match routed {
            Routed::Listed(place) => place.cast_signed(),
            Routed::Unlisted => TIDEGATE_ROUTE_UNLISTED,
            Routed::Exempt => TIDEGATE_ROUTE_EXEMPT,
            Routed::Several(limits) => place_of(limits[0]),
        });
        Ok(())
    })
}

fn place_of(limit: Option<&usize>) -> isize {
    limit.map_or(TIDEGATE_ROUTE_UNLISTED, |place| place.cast_signed())
}

/// # Safety
/// The method and the path are each null or valid for their length.
unsafe fn route(
    routes: Option<&tidegate_routes>,
    (method, method_len): (*const c_char, usize),
    (path, path_len): (*const c_char, usize),
    is_decoded: bool,
) -> Result<Routed<&usize>, Failure> {
    let routes = &required("routes", routes)?.0;
    // SAFETY: by the caller's promise.
    let (method, path) = unsafe {
        (array("method", method.cast(), method_len)?, array("path", path.cast(), path_len)?)
    };
    let find = if is_decoded { RouteMap::find } else { RouteMap::find_encoded };
    Ok(find(routes, method, &String::from_utf8_lossy(path)))
}

/// Which headers describe the limit: one of TIDEGATE_HEADERS_*. A refusal has Retry-After in each.
pub type tidegate_header_style = u32;
/// X-RateLimit-Limit, -Remaining and -Reset, the last in whole seconds from now.
pub const TIDEGATE_HEADERS_X_RATELIMIT: tidegate_header_style = 0;
/// RateLimit and RateLimit-Policy, from draft 10 of the IETF's RateLimit header fields.
pub const TIDEGATE_HEADERS_IETF_DRAFT_10: tidegate_header_style = 1;
/// No description.
pub const TIDEGATE_HEADERS_NONE: tidegate_header_style = 2;

/// One header of a response.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tidegate_header {
    /// Static text.
    pub name: *const c_char,
    /// Printable ASCII.
    pub value: [c_char; 672],
}

const _: () = assert!(HeaderStyle::MAX_VALUE_LEN < 672);

/// What to send for a decision.
#[repr(C)]
pub struct tidegate_response {
    /// 200 for an admission, 503 for a refusal because the store is down, and otherwise 429.
    pub status: c_int,
    /// The body of a refusal, which names the limit, or "".
    pub message: [c_char; 128],
    /// How many of `headers` are set. An admission has headers too.
    pub header_count: usize,
    pub headers: [tidegate_header; 4],
}

/// The status, message and headers for a decision of this limiter.
///
/// Ownership: borrows its arguments. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_http_response(
    limiter: Option<&tidegate_limiter>,
    decision: Option<&tidegate_decision>,
    style: tidegate_header_style,
    response: Option<&mut MaybeUninit<tidegate_response>>,
) -> tidegate_status {
    status(|| {
        let (limiter, decision) = (core(limiter)?, required("decision", decision)?.to_core()?);
        let style = style_of(style)?;
        let response = required("response", response)?.write(tidegate_response {
            status: http::status(&decision).into(),
            message: inline_text(&http::message_for(limiter, &decision)),
            header_count: 0,
            headers: [tidegate_header { name: std::ptr::null(), value: [0; 672] }; 4],
        });
        style.write(limiter, &decision, |header, value| {
            response.headers[response.header_count] =
                tidegate_header { name: name_of(header), value: inline_text(value) };
            response.header_count += 1;
        });
        Ok(())
    })
}

fn style_of(style: tidegate_header_style) -> Result<HeaderStyle, Failure> {
    match style {
        TIDEGATE_HEADERS_X_RATELIMIT => Ok(HeaderStyle::XRateLimit),
        TIDEGATE_HEADERS_IETF_DRAFT_10 => Ok(HeaderStyle::IetfDraft10),
        TIDEGATE_HEADERS_NONE => Ok(HeaderStyle::None),
        _ => Err(Failure::invalid(format!("unknown style {style}; use a TIDEGATE_HEADERS_*"))),
    }
}

fn name_of(header: Header) -> *const c_char {
    /// The core's names, each padded with NULs.
    static NAMES: [[u8; 32]; Header::ALL.len()] = {
        let (mut names, mut number) = ([[0; 32]; Header::ALL.len()], 0);
        while number < names.len() {
            let name = Header::ALL[number].name().as_bytes();
            names[number].split_at_mut(name.len()).0.copy_from_slice(name);
            number += 1;
        }
        names
    };
    NAMES[header as usize].as_ptr().cast()
}
