use fastrand::Rng;

use super::*;
use crate::base::error::Error;

/// Each route's value is its own text, unless it is marked exempt with a `!`.
fn map<'t>(routes: &[&'t str]) -> Result<RouteMap<&'t str>, Error> {
    RouteMap::new(routes.iter().map(|route| match route.strip_prefix('!') {
        Some(exempt) => (exempt, None),
        None => (*route, Some(*route)),
    }))
}

fn named(routed: Routed<&&str>) -> String {
    match routed {
        Routed::Listed(route) => route.to_string(),
        Routed::Unlisted => "unlisted".into(),
        Routed::Exempt => "exempt".into(),
        Routed::Several(all) => {
            Vec::from_iter(all.into_iter().map(|it| *it.unwrap_or(&"unlisted"))).join(" and ")
        }
    }
}

fn expect(routes: &RouteMap<&str>, cases: &[(&str, &str)]) {
    for (request, expected) in cases {
        let (method, path) = request.split_once(' ').unwrap();
        assert_eq!(named(routes.find(method.as_bytes(), path)), *expected, "{request:?}");
    }
}

#[test]
fn the_most_specific_route_applies_in_any_order() {
    let mut routes =
        ["/*", "/a/*", "/a/{id}", "/a/b*", "/a/b", "PUT, delete /a/{id}", "!/a/c", "POST /*"];
    for _ in 0..2 {
        let cases = [
            ("GET /", "/*"),
            ("POST /z", "POST /*"),
            ("POST /a", "/a/*"),
            ("GET /a/7/x", "/a/*"),
            ("BREW /a/7", "/a/{id}"),
            ("DELETE /a/7", "PUT, delete /a/{id}"),
            ("PUT /a/b", "/a/b"),
            ("GET /a/bb/x", "/a/b*"),
            ("PUT /a/c", "exempt"),
        ];
        expect(&map(&routes).unwrap(), &cases);
        routes.reverse();
    }
}

#[test]
fn no_spelling_slips_past_a_limit_or_into_an_exemption() {
    let routes = ["GET /login", "/list/", "!/health", "!/s/*", "/s/big", "!/u/{id}/pic", "/f/*"];
    let routes = map(&routes).unwrap();
    for request in ["HEAD /login", "get /login", "GET /login/", "GET //login", "GET /login\n"] {
        expect(&routes, &[(request, "GET /login")]);
    }
    for request in ["GET /health/", "GET /u/./pic", "GET /u//pic", "GET /%6Cogin"] {
        expect(&routes, &[(request, "unlisted")]);
    }
    expect(&routes, &[("GET /list", "/list/"), ("GET /s//big/", "/s/big")]);
    expect(&routes, &[("GET /f/..", "/f/* and unlisted"), ("GET /s/./a", "exempt")]);
    expect(&routes, &[("GET /s/../login", "GET /login and unlisted")]);
    let paths = Paths::new(["/u/{id}/pic", "/s/*"]).unwrap();
    assert!(paths.contains("/s/./a%2Fb") && !paths.contains("/u/./pic"));
}

#[test]
fn head_can_have_a_route_of_its_own() {
    let routes = map(&["GET /a", "HEAD /a", "/a"]).unwrap();
    expect(&routes, &[("HEAD /a", "HEAD /a"), ("GET /a", "GET /a"), ("PUT /a", "/a")]);
}

#[test]
fn a_file_under_a_broader_route_is_limited_however_it_is_spelled() {
    let routes = map(&["!/static/*", "/static/big/*", "/files/*", "/files/big/*"]).unwrap();
    assert_eq!(named(routes.find(b"GET", "/static/./big/v.mp4")), "/static/big/*");
    let one_file = map(&["!/static/*", "/static/big.iso"]).unwrap();
    for path in ["/static/big.iso/.", "/static/big.iso/%2e", "/static/big.iso%2F./"] {
        assert_eq!(named(one_file.find_encoded(b"GET", path)), "/static/big.iso", "{path}");
    }
    for path in ["/files/big%2Fv.mp4", "/files/%2e/big/v.mp4", "/files/.%2Fbig/v.mp4"] {
        assert_eq!(named(routes.find_encoded(b"GET", path)), "/files/big/* and /files/*", "{path}");
    }
    for path in [
        "/static/x/../big/a",
        "/static/x/%2e%2E/big/a",
        "/static/x%2f..%2fbig/a",
        "/static/x%2Fy/../big/a",
        "/static/x\\y/../big/a",
        "/static/x\\..%5Cbig/a",
        "/other/../static/big/a",
        "/static/../public/big/a",
        "/static/../../../../srv/public/big/a",
        "/static/big/../small",
    ] {
        let found = named(routes.find_encoded(b"GET", path));
        assert!(found.starts_with("/static/big/*"), "{path}: {found}");
    }
}

/// A server at `/m` for the folder `/srv/www`, which resolves a path on its disk.
fn file_served(path: &[&str]) -> Option<String> {
    let mut place = vec!["srv", "www"];
    for segment in path {
        match *segment {
            "" | "." => {}
            ".." => drop(place.pop()),
            name => place.push(name),
        }
    }
    Some(format!("/m/{}", place.strip_prefix(&["srv", "www"][..])?.join("/")))
}

#[test]
fn a_random_spelling_of_a_file_has_the_limit_of_its_plain_path() {
    let routes = map(&["!/m/*", "/m/a/*", "/m/a/b", "/m/{x}/a", "/m/b*", "!/m/a/a/*"]).unwrap();
    for mut random in seeds() {
        for _ in 0..10 {
            let path = pieces(&mut random, &["a", "b", "..", "..", ".", "", "srv", "www"], 8);
            // `/m/a/a/` is exempt by its own spelling, since that pattern names a folder.
            let Some(plain) = file_served(&path).filter(|_| path.last() != Some(&"")) else {
                continue;
            };
            let (limit, spelled) = (named(routes.find(b"GET", &plain)), path.join("/"));
            let encoded = spelled.replace('/', "%2f").replace('.', "%2E");
            for found in [
                routes.find(b"GET", &format!("/m/{spelled}")),
                routes.find_encoded(b"GET", &format!("/m/{encoded}")),
            ] {
                let found = named(found);
                let has_limit = found.split(" and ").any(|route| route == limit);
                assert!(limit == "exempt" || has_limit, "{spelled}: {found}, and not {limit}");
            }
        }
    }
}

#[test]
fn a_long_path_has_few_and_short_readings() {
    let path = ["/a".repeat(5000), "/..".repeat(10_000), "/b%2Fc\\".repeat(5000)].concat();
    let readings = readings::other_readings(&path, readings::Escapes::Kept, 4);
    assert!(readings.concat().len() < 10_000);
}

#[test]
fn an_encoded_path_is_decoded_once() {
    let routes = map(&["/login", "/café", "/a%20b", "/items/{id}", "/files/big", "!/s/*"]).unwrap();
    for (path, expected) in [
        ("/%6cogin%2F", "/login and unlisted"),
        ("/%256cogin", "unlisted"),
        ("/caf%C3%A9", "/café"),
        ("/a%20b", "/a%20b"),
        ("/items/a%2Fb", "/items/{id} and unlisted"),
        ("/items/%ff", "/items/{id}"),
        ("/files%2fbig", "/files/big and unlisted"),
        ("/%73/a", "unlisted"),
        ("/s/%2e%2e/login", "/login and unlisted"),
    ] {
        assert_eq!(named(routes.find_encoded(b"GET", path)), expected, "{path}");
    }
}

#[test]
fn other_methods_are_exempt_unless_a_route_names_them() {
    let mut routes = map(&["GET /search", "/items"]).unwrap();
    routes.set_methods(Methods::new(["post", "PUT|PATCH"]).unwrap());
    expect(&routes, &[("GET /search", "GET /search"), ("GET /items", "exempt")]);
    expect(&routes, &[("PATCH /items", "/items"), ("POST /", "unlisted"), ("BREW /", "exempt")]);
    assert!(Methods::new([""]).is_err() && Methods::new(["POTS"]).is_err());
}

#[test]
fn a_bad_or_conflicting_route_is_named() {
    let bad = ["", "login", "POST", "POST/login", "/login POST", "PSOT /a", ", /a", "/a?b", "/%7B"];
    let conflicting = ["/a/{other}", "/a/{id}/", "!/%61//{id}", "GET, PUT /b", "/c/{rest:path}"];
    for route in bad.into_iter().chain(conflicting) {
        let error = map(&["/a/{id}", "PUT /b", "/c/*", route]).unwrap_err().to_string();
        assert!(error.contains(&format!("`{}`", route.trim_start_matches('!'))), "{error}");
    }
    expect(&map(&["\u{feff} post \t/a\r\n"]).unwrap(), &[("POST /a", "\u{feff} post \t/a\r\n")]);
}

/// `TIDEGATE_FUZZ_ROUNDS` makes a longer run.
fn seeds() -> impl Iterator<Item = Rng> {
    let rounds = std::env::var("TIDEGATE_FUZZ_ROUNDS").map_or(1500, |text| text.parse().unwrap());
    (0..rounds).map(Rng::with_seed)
}

fn pieces<'p>(random: &mut Rng, from: &[&'p str], most: usize) -> Vec<&'p str> {
    (0..random.usize(..=most)).map(|_| from[random.usize(..from.len())]).collect()
}

/// How specific a match is, lowest first, by the rules as the manual gives them.
fn rank(route: &str, method: &str, path: &[&str]) -> Option<(Vec<u8>, u8)> {
    let (named, pattern) = route.trim_start_matches('!').split_once('/')?;
    let by_method = match (named.trim(), method) {
        ("", _) => 2,
        ("GET", "HEAD") => 1,
        (named, _) => (named == method).then_some(0)?,
    };
    let mut ranks = Vec::new();
    for (at, segment) in pattern.split_terminator('/').enumerate() {
        ranks.push(match (segment, path.get(at)) {
            // A limit matches with no slash before its wildcard, and an exemption does not.
            ("*", None) if route.starts_with('!') && at > 0 => return None,
            ("*", _) => 5,
            ("{x}", Some(_)) => 4,
            (_, Some(text)) if segment == *text => 0,
            (_, Some(text)) if text.starts_with(segment.strip_suffix('*')?) => {
                5 - segment.len() as u8
            }
            _ => return None,
        });
    }
    (pattern.ends_with('*') || ranks.len() == path.len()).then_some((ranks, by_method))
}

#[test]
fn random_routes_match_as_a_search_of_each_does() {
    for mut random in seeds() {
        let mut texts: Vec<String> = Vec::new();
        for _ in 0..random.usize(1..14) {
            let mut segments = pieces(&mut random, &["a", "ab", "b", "é", "è", "{x}", "{x}"], 3);
            segments.extend(pieces(&mut random, &["*", "*", "a*", "ab*"], 1));
            let method = pieces(&mut random, &["GET ", "HEAD ", "POST "], 1).concat();
            let route = format!("{method}/{}", segments.join("/"));
            if !texts.iter().any(|known| known.trim_start_matches('!') == route) {
                texts.push(if random.u8(..4) == 0 { format!("!{route}") } else { route });
            }
        }
        let texts = Vec::from_iter(texts.iter().map(String::as_str));
        let routes = map(&texts).unwrap();
        for _ in 0..20 {
            let path = pieces(&mut random, &["a", "ab", "abc", "b", "c", "é", "è"], 4);
            let method = ["GET", "HEAD", "POST"][random.usize(..3)];
            let best = texts.iter().filter_map(|it| Some((rank(it, method, &path)?, *it))).min();
            let expected = match best {
                Some((_, route)) if route.starts_with('!') => "exempt",
                Some((_, route)) => route,
                None => "unlisted",
            };
            let find = |path: String| named(routes.find_encoded(method.as_bytes(), &path));
            assert_eq!(
                find(format!("/{}", path.join("/"))),
                expected,
                "{texts:?} {method} {path:?}"
            );
            if !texts.iter().any(|it| it.starts_with('!')) {
                let odd = format!("//{}/", path.join("//").replace('a', "%61"));
                assert_eq!(find(odd), expected, "{texts:?} {method} {path:?}");
            }
        }
    }
}

#[test]
fn random_text_is_a_route_or_an_error_and_never_a_panic() {
    let parts = [
        "/", "/", "/", "/", "/", "/", "a", "é", "è", "{", "}", "{x}", "{x}", "{*r}", "{p:path}",
        "*", "%", "%2F", "%7b", "%0A", "%2A", "%ff", "..", ":", " ", "\n", "\0", "\\", "GET ",
        "\"",
    ];
    for mut random in seeds() {
        let mut text = |most| format!("/{}", pieces(&mut random, &parts, most).concat());
        let mut texts = Vec::new();
        for number in 0..12 {
            texts.push(format!("{}{}", ["", "!", "GET "][number % 3], text(4)));
            if map(&Vec::from_iter(texts.iter().map(String::as_str))).is_err() {
                texts.pop();
            }
        }
        let texts = Vec::from_iter(texts.iter().map(String::as_str));
        let routes = map(&texts).unwrap();
        for _ in 0..20 {
            let path = text(6);
            let found = [routes.find(b"GET", &path), routes.find_encoded(b"GET", &path[1..])];
            assert!(
                !readings::has_dot_dot(&path) || found[0] != Routed::Exempt,
                "{texts:?} {path:?}"
            );
        }
        for plain in texts.iter().filter(|it| it.starts_with('/') && !it.contains(['*', '{'])) {
            let found = routes.find_encoded(b"POST", plain.trim());
            assert_ne!(found, Routed::Unlisted, "{texts:?} {plain:?}");
        }
    }
}
