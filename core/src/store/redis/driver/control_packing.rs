//! Controls and reports of refusals, as `controls.lua` and the store have them.

use redis::Value;

use super::packing::{numbers, push_numbers};
use crate::base::digest::Digest;
use crate::base::text::quoted;
use crate::limit::control::{Cause, Control, EVERY_KEY, Effect, Order, prefix_subject};
use crate::limit::parse::parse_rates;
use crate::limit::rate::join;
use crate::local::tally::{MostRefused, Recent, RefusedKey};
use crate::store::redis::protocol::{ControlCall, ControlReport, Cursor};

/// The action and its age, and then a record, whose last two times the script fills in.
pub(super) fn pack_order(Order { action, control, age }: &Order) -> Vec<u8> {
    let mut packed = Vec::new();
    push_numbers(&mut packed, &[*action as u64, *age]);
    packed.push(control.effect.kind());
    packed.extend(control.subject.0.to_be_bytes());
    push_numbers(&mut packed, &[control.ends, 0, 0]);
    match &control.effect {
        Effect::Block(cause) => packed.push(*cause as u8),
        Effect::DryRun(is_on) => packed.push(u8::from(*is_on)),
        Effect::Prefix(prefix) => packed.extend(prefix),
        Effect::Rate(rates) => packed.extend(join(rates.clone()).bytes()),
    }
    packed
}

fn unpack_control(record: &[u8]) -> Result<Control, String> {
    let unpack = || {
        let ([kind, subject @ ..], rest) = record.split_first_chunk::<17>()?;
        let (times, detail) = rest.split_first_chunk::<24>()?;
        let (subject, ends) = (Digest(u128::from_be_bytes(*subject)), numbers(times).next()?);
        let effect = match (kind, detail, subject) {
            (1, [], _) if ends == 0 => Effect::Rate(Vec::new()),
            (1, text, _) => Effect::Rate(parse_rates(str::from_utf8(text).ok()?).ok()?.to_vec()),
            (2, [is_on @ 0..=1], EVERY_KEY) => Effect::DryRun(*is_on == 1),
            (0, [cause], Digest(1..)) => Effect::Block(*Cause::ALL.get(usize::from(*cause))?),
            (3, prefix, _) if prefix_subject(prefix) == subject => Effect::Prefix(prefix.into()),
            _ => return None,
        };
        (ends < 1 << 53).then_some(Control { subject, effect, ends })
    };
    let shown = || quoted(&record.escape_ascii().to_string());
    unpack().ok_or_else(|| format!("a damaged control in the store is ignored: {}", shown()))
}

pub(super) fn unpack_report(call: &ControlCall, reply: &Value) -> Option<ControlReport> {
    use Value::{Array, BulkString};
    let [BulkString(heading), outcomes, changes] = reply.as_sequence()? else { return None };
    let [era, number, has_more] = numbers(heading).collect::<Vec<_>>()[..] else { return None };
    let outcomes = outcomes.as_sequence().filter(|it| it.len() == call.orders.len())?;
    let outcome = |(order, outcome): (&Order, &Value)| match outcome {
        BulkString(none) if none.is_empty() => {
            Some(Ok(Control { ends: 0, ..order.control.clone() }))
        }
        BulkString(record) => Some(unpack_control(record)),
        Array(cause) => Some(Err(redis::from_redis_value_ref(cause.first()?).ok()?)),
        _ => None,
    };
    let change = |it: &Value| if let BulkString(it) = it { Some(unpack_control(it)) } else { None };
    Some(ControlReport {
        outcomes: call.orders.iter().zip(outcomes).map(outcome).collect::<Option<_>>()?,
        changes: changes.as_sequence()?.iter().map(change).collect::<Option<_>>()?,
        cursor: Cursor { era, number },
        has_more: has_more == 1,
    })
}

/// The total, and for each key its digest, its counts, and its text's length plus one, or zero.
pub(super) fn pack_refused(refused: &MostRefused) -> Vec<u8> {
    let mut packed = refused.total.0.to_be_bytes().to_vec();
    for RefusedKey { subject, recent, text } in &refused.keys {
        packed.extend([subject.0, recent.0].into_iter().flat_map(u128::to_be_bytes));
        packed.extend(text.as_ref().map_or(0, |text| text.len() as u16 + 1).to_be_bytes());
        packed.extend(text.iter().flatten());
    }
    packed
}

/// As far as it is whole.
pub(super) fn unpack_refused(mut packed: &[u8]) -> Option<MostRefused> {
    let word =
        |packed: &mut &[u8]| Some(u128::from_be_bytes(packed.split_off(..16)?.try_into().ok()?));
    let total = Recent(word(&mut packed)?);
    let keys = std::iter::from_fn(|| {
        let (subject, recent) = (Digest(word(&mut packed)?), Recent(word(&mut packed)?));
        let length = usize::from(u16::from_be_bytes(packed.split_off(..2)?.try_into().ok()?));
        let text = packed.split_off(..length.saturating_sub(1))?;
        let text = (length > 0 && Digest::of(text) == subject).then(|| text.to_vec());
        Some(RefusedKey { subject, recent, text })
    });
    Some(MostRefused { total, keys: keys.collect() })
}
