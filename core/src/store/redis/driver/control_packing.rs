//! Controls and reports for `top`, as `controls.lua` and the store have them.

use redis::Value;

use super::packing::{numbers, push_numbers};
use crate::base::digest::Digest;
use crate::base::network::Network;
use crate::base::text::quoted;
use crate::limit::control::{
    Cause, Control, EVERY_KEY, Effect, LONGEST_CONTROL, Order, prefix_subject,
};
use crate::limit::parse::parse_rates;
use crate::limit::rate::join;
use crate::local::tally::{ADDRESS_BYTES, Count, Series, pack_address, unpack_address};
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
        Effect::Rate(rates) | Effect::AtMost(rates) => packed.extend(join(rates.clone()).bytes()),
        Effect::Network { is_exempt, .. } => packed.push(u8::from(*is_exempt)),
        Effect::Bans { count, length } => push_numbers(&mut packed, &[(*count).into(), *length]),
        Effect::Exempt | Effect::Sample(_) => {}
    }
    packed
}

fn unpack_control(record: &[u8]) -> Result<Control, String> {
    let unpack = || {
        let ([kind, subject @ ..], rest) = record.split_first_chunk::<17>()?;
        let (times, detail) = rest.split_first_chunk::<24>()?;
        let (subject, ends) = (Digest(u128::from_be_bytes(*subject)), numbers(times).next()?);
        let rates = || match detail {
            [] if ends == 0 => Some(Vec::new()),
            text => Some(parse_rates(str::from_utf8(text).ok()?).ok()?.to_vec()),
        };
        let effect = match (kind, detail, subject) {
            (1, ..) => Effect::Rate(rates()?),
            (2, [is_on @ 0..=1], EVERY_KEY) => Effect::DryRun(*is_on == 1),
            (0, [cause], Digest(1..)) => Effect::Block(*Cause::ALL.get(usize::from(*cause))?),
            (3, prefix, _) if prefix_subject(prefix) == subject => Effect::Prefix(prefix.into()),
            _ => match (Effect::of_kind(*kind)?, detail, subject) {
                (effect @ Effect::Exempt, [], Digest(1..))
                | (effect @ Effect::Sample(_), [], EVERY_KEY) => effect,
                (Effect::AtMost(_), _, EVERY_KEY) => Effect::AtMost(rates()?),
                (Effect::Bans { .. }, _, Digest(1..)) => {
                    let [count, length] = Vec::from_iter(numbers(detail))[..] else { return None };
                    Effect::Bans {
                        count: count.try_into().ok()?,
                        length: length.min(LONGEST_CONTROL),
                    }
                }
                (Effect::Network { bits, .. }, [is_exempt @ 0..=1], Digest(address))
                    if Network::new(address, bits).address == address =>
                {
                    Effect::Network { bits, is_exempt: *is_exempt == 1 }
                }
                _ => return None,
            },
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

/// For each count: its series, its subject, its slices, its address or zeros, its text's length
/// plus one or zero, and the text.
pub(super) fn pack_counts<'c>(counts: impl Iterator<Item = &'c Count>) -> Vec<u8> {
    let mut packed = Vec::new();
    for Count { series, subject, slices, text, address, .. } in counts {
        packed.push(series.code());
        packed.extend(subject.0.to_be_bytes());
        packed.extend(slices.iter().flat_map(|slice| (*slice as u32).to_be_bytes()));
        packed.extend(address.map(pack_address).unwrap_or_default());
        packed.extend(text.as_ref().map_or(0, |text| text.len() as u16 + 1).to_be_bytes());
        packed.extend(text.iter().flatten());
    }
    packed
}

/// Stops at the first count that is cut short.
pub(super) fn unpack_counts(mut packed: &[u8], minute: u64) -> Vec<Count> {
    fn take<const N: usize>(packed: &mut &[u8]) -> Option<[u8; N]> {
        packed.split_off(..N)?.try_into().ok()
    }
    let count = || {
        let series = Series::of_code(*packed.split_off_first()?);
        let subject = Digest(u128::from_be_bytes(take(&mut packed)?));
        let mut slice = || take(&mut packed).map(u32::from_be_bytes).map(u64::from);
        let slices = [slice()?, slice()?, slice()?];
        let address = unpack_address(&take::<ADDRESS_BYTES>(&mut packed)?);
        let length = usize::from(u16::from_be_bytes(take(&mut packed)?));
        let text = packed.split_off(..length.saturating_sub(1))?;
        let text = (length > 0 && Digest::of(text) == subject).then(|| text.to_vec());
        Some(Count { minute, series, subject, slices, text, address })
    };
    std::iter::from_fn(count).collect()
}
