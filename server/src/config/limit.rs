//! A `rate_limit` block.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use ahash::HashMap;
use tidegate::{Algorithm, Builder, Error, Limiter, Mode, OnOutage};

use super::block::{Block, Field, Place, flag, text};
use crate::{Result, units};

/// The keys that envoyproxy/ratelimit does not have.
pub const OWN_KEYS: [&str; 5] = ["rate", "algorithm", "mode", "on_outage", "time_zone"];

/// The options of a rule's limiter.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Limit {
    pub rate: String,
    algorithm: Option<Algorithm>,
    mode: Option<Mode>,
    on_outage: Option<OnOutage>,
    time_zone: Option<String>,
    windows: Vec<(Duration, Algorithm)>,
}

/// The limits that have been checked, by how they were written. Many rules have the same one.
pub type Checked = HashMap<Limit, Arc<Limit>>;

impl Limit {
    /// `None` is `unlimited`.
    pub fn parse(
        block: &Block,
        place: Place,
        calendar_month: bool,
        checked: &mut Checked,
    ) -> Result<Option<Arc<Self>>> {
        let unit = units::named(text(&block.unit));
        if flag(&block.unlimited) {
            let own = block.keys().map(|(key, _)| key).find(|key| OWN_KEYS.contains(key));
            return unit.map(|_| "unit").or(own).map_or(Ok(None), |key| {
                place.of(&block.unlimited).error(format!("an unlimited rule cannot have `{key}`"))
            });
        }
        let mut limit = Self {
            algorithm: choice(&block.algorithm, place)?,
            mode: choice(&block.mode, place)?,
            on_outage: choice(&block.on_outage, place)?,
            time_zone: block.time_zone.as_ref().map(|zone| zone.value.to_string()),
            ..Self::default()
        };
        let requests = block.requests_per_unit.as_ref().map_or(0, |it| it.value);
        limit.rate = match (&block.rate, unit) {
            (Some(_), _) if block.unit.is_some() || block.requests_per_unit.is_some() => {
                let problem = "give `rate`, or `unit` and `requests_per_unit`, but not both";
                return place.of(&block.rate).error(problem);
            }
            (Some(rate), _) => rate.value.to_string(),
            (None, Some(unit)) => {
                limit.algorithm.get_or_insert(Algorithm::FixedWindow);
                units::rate(requests, unit, calendar_month)
            }
            (None, None) if block.unit.is_none() => {
                return place.error("`rate_limit` needs a `unit`, a `rate` or `unlimited: true`");
            }
            (None, None) => {
                return place.of(&block.unit).error(format!(
                    "unknown unit `{}`; use second, minute, hour, day, week, month or year",
                    text(&block.unit)
                ));
            }
        };
        let checked = match unit {
            // A trial is slow, and the number of requests cannot make one fail.
            Some(unit) if !checked.contains_key(&limit) => {
                let one = Self { rate: units::rate(1, unit, calendar_month), ..limit.clone() };
                one.checked(checked).map(|one| {
                    let rate = one.rate.replacen('1', &requests.to_string(), 1);
                    let own = Arc::new(Self { rate, ..Self::clone(&one) });
                    checked.entry(limit).or_insert(own).clone()
                })
            }
            _ => limit.checked(checked),
        };
        checked.map(Some).or_else(|error| place.of(&block.rate).error(error))
    }

    fn checked(self, checked: &mut Checked) -> std::result::Result<Arc<Self>, Error> {
        if let Some(known) = checked.get(&self) {
            return Ok(known.clone());
        }
        let tried = Arc::new(self.tried()?);
        checked.insert(self, tried.clone());
        Ok(tried)
    }

    /// A fixed window, with no other option.
    pub fn fixed(rate: String) -> Option<Self> {
        Self { rate, algorithm: Some(Algorithm::FixedWindow), ..Self::default() }.tried().ok()
    }

    /// The library is the judge of its own options.
    fn tried(&self) -> std::result::Result<Self, Error> {
        let trial = self.builder().store("memory://").max_keys(1).build()?;
        let windows = trial.rates().iter().map(|(rate, by)| (rate.window(), *by)).collect();
        Ok(Self { rate: trial.rate(), windows, ..self.clone() })
    }

    pub fn is_fixed_window(&self) -> bool {
        matches!(self.windows[..], [(_, Algorithm::FixedWindow)])
    }

    pub fn is_eventual(&self) -> bool {
        self.mode.is_none_or(|mode| mode == Mode::Eventual)
    }

    pub fn builder(&self) -> Builder {
        let mut builder = Limiter::builder(&self.rate);
        builder = self.algorithm.into_iter().fold(builder, Builder::algorithm);
        builder = self.mode.into_iter().fold(builder, Builder::mode);
        builder = self.on_outage.into_iter().fold(builder, Builder::on_outage);
        self.time_zone.iter().fold(builder, Builder::time_zone)
    }

    /// Whether a limiter that was built for `old` becomes this limit by a change of rate alone.
    pub fn can_take_over(&self, old: &Self, is_remote: bool) -> bool {
        let syncs_alike = (self.mode, self.on_outage) == (old.mode, old.on_outage);
        (&self.windows, &self.time_zone) == (&old.windows, &old.time_zone)
            && (syncs_alike || !is_remote)
    }
}

fn choice<T: FromStr<Err = Error>>(field: &Field<Box<str>>, place: Place) -> Result<Option<T>> {
    let parsed = field.as_ref().map(|it| it.value.parse());
    parsed.transpose().or_else(|error| place.of(field).error(error))
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words: Vec<_> = self.windows.iter().map(|(_, by)| by.as_str()).collect();
        words.dedup();
        words.extend(self.mode.map(Mode::as_str));
        words.extend(self.time_zone.as_deref());
        write!(f, "{} ({})", self.rate, words.join(", "))
    }
}
