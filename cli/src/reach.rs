//! Notes on whom a change reaches, wherever an operator could expect more of it than it does.

use std::collections::BTreeSet;
use std::net::IpAddr;

use tidegate::admin::{Admin, Control, ControlKind, Listing, Scope, Setting};
use tidegate::http::parse_address;

use crate::Result;
use crate::control::sentence;
use crate::output::{self, counted, printable};
use crate::target::Named;

/// Of more limiters than this, a note names only the first.
const NAMED: usize = 10;

/// For `block` and `exempt`.
pub fn of_access(admin: &Admin, scope: Scope, made: &[Control]) -> Result<Vec<String>> {
    let is_block = made.iter().any(|control| control.kind != ControlKind::Exempt);
    let networks: Vec<_> = made.iter().filter_map(|control| control.network.as_deref()).collect();
    let mut notes = Vec::new();
    if !networks.is_empty() {
        let other = if is_block { "exempt" } else { "blocked" };
        notes.push(format!(
            "A network reaches each key that is an address in it, unless that address or a narrower \
             network is {other}. It does not reach a client that is counted by another key, such as a user's."
        ));
    }
    if networks
        .iter()
        .filter_map(|it| network_of(it))
        .any(|(address, bits)| address.is_ipv6() && bits > 64)
    {
        notes.push("By default the HTTP integrations count IPv6 by /64, so a narrower network does not reach them.".into());
    }
    let mut keys = made.iter().filter_map(|control| control.key.as_deref());
    if let Some(key) = keys.find(|key| is_mistyped_address(key)) {
        notes.push(format!(
            "`{}` is no address, so it reaches only a key that is spelled so.",
            printable(key)
        ));
    }
    let limiters = limiters_of(admin, scope)?;
    if is_block {
        notes.extend(of_dry_runs(admin, &limiters)?);
    }
    notes.extend(of_scope(scope, limiters.len()));
    Ok(notes)
}

pub fn of_setting(
    admin: &Admin,
    scope: Scope,
    setting: Setting,
    made: &[Control],
) -> Result<Vec<String>> {
    let (reached, missed): (Vec<_>, Vec<_>) = limiters_of(admin, scope)?
        .into_iter()
        .partition(|it| made.iter().any(|made| made.name == it.name));
    let mut notes = Vec::from_iter(match setting {
        Setting::Rate(_) => Some(
            "It does not reach checks that bring their own rate, as with_rate does for a customer's \
             plan, or keys with an override or an exemption. To lower those plans too, use --at-most."
                .to_owned(),
        ),
        Setting::AtMost(_) => Some("It reaches every key that has no override or exemption, whatever its plan.".into()),
        _ => None,
    });
    if !matches!(setting, Setting::DryRun(_)) {
        notes.extend(of_dry_runs(admin, &reached)?);
    }
    if !missed.is_empty() {
        notes.push(format!("It does not reach {}, whose windows it does not fit.", names(&missed)));
    }
    notes.extend(of_scope(scope, reached.len()));
    Ok(notes)
}

/// For the commands that take a key and no network. An IPv6 /64 is one client's key.
pub fn of_one_key(named: &Named) -> Option<String> {
    let Named::Key(key) = named else { return None };
    network_of(str::from_utf8(key).ok()?)
        .filter(|(address, bits)| address.is_ipv4() || *bits != 64)?;
    Some(format!(
        "This reaches only a key that is spelled `{}`, and not the addresses in that network. `block` \
         and `exempt` take networks.",
        named.shown()
    ))
}

/// What still holds for a key whose own controls have been lifted.
pub fn of_networks_around(admin: &Admin, name: &str, named: &Named) -> Result<Vec<String>> {
    if !matches!(named, Named::Key(_)) {
        return Ok(Vec::new());
    }
    let controls = admin.controls_on(&admin.find(name)?, named.get())?;
    let around = controls.iter().filter(|control| control.network.is_some());
    Ok(around
        .map(|it| format!("{} is still in a network: {}", named.shown(), sentence(it)))
        .collect())
}

fn limiters_of(admin: &Admin, scope: Scope) -> Result<Vec<Listing>> {
    Ok(match scope {
        Scope::Named(name) => vec![admin.find(name)?],
        _ => admin.list()?,
    })
}

fn of_scope(scope: Scope, limiters: usize) -> Option<String> {
    let limiters = counted(limiters as u64, "limiter");
    matches!(scope, Scope::All)
        .then(|| format!("It reaches {limiters}, and none that is first built later."))
}

fn of_dry_runs(admin: &Admin, limiters: &[Listing]) -> Result<Option<String>> {
    let mut dry = Vec::new();
    for limiter in limiters {
        let set = admin.controls_on(limiter, "")?.iter().find_map(|control| control.dry_run);
        dry.extend(set.unwrap_or(limiter.dry_run).then(|| limiter.clone()));
    }
    Ok((!dry.is_empty())
        .then(|| format!("It refuses nobody in {}, while that is a dry run.", names(&dry))))
}

fn names(limiters: &[Listing]) -> String {
    let all: BTreeSet<_> =
        limiters.iter().map(|it| output::limiter(&it.name, it.dry_run)).collect();
    let more = (all.len() > NAMED).then(|| format!("and {} more", all.len() - NAMED));
    Vec::from_iter(all.into_iter().take(NAMED).chain(more)).join(", ")
}

fn network_of(text: &str) -> Option<(IpAddr, u8)> {
    let (address, bits) = text.trim().split_once('/')?;
    Some((address.parse().ok()?, bits.parse().ok()?))
}

/// Such as `192.0.2.256`, `192.0.2` or `192.000.002.001`.
fn is_mistyped_address(key: &[u8]) -> bool {
    let dots = key.iter().filter(|byte| **byte == b'.').count();
    dots >= 2
        && key.iter().all(|byte| b".0123456789".contains(byte))
        && parse_address(key).is_none()
}
