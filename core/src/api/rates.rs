//! Other rates over a limiter's counts.

use std::sync::Arc;

use super::limiter::Limiter;
use crate::base::error::Error;
use crate::limit::parse::parse_rates;
use crate::limit::quota::Quota;
use crate::limit::rate::MAX_RATES;
use crate::local::rate_set::OwnRates;

impl Limiter {
    /// A limiter that shares this one's counts and options, and judges by another rate. It does no
    /// I/O and is cheap enough to call on each request.
    ///
    /// It may change limits, bursts and the billing day. Windows that you do not name keep their
    /// limit, and a window that the limiter lacks is an error. A key keeps what it has used, and
    /// its bucket drains at the rate last applied to it.
    ///
    /// ```
    /// let api = tidegate::Limiter::new("2/minute; 1000/month")?;
    /// assert!(api.check("acme", 2).allowed && !api.allow("acme"));
    /// assert_eq!(api.with_rate("5/minute")?.check("acme", 1).remaining, 2);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn with_rate(&self, rate: &str) -> Result<Self, Error> {
        let mut quotas = self.quotas("with_rate", rate)?;
        if let Some(own_rates) = &self.own_rates {
            for (table, quota) in quotas.iter_mut().enumerate() {
                *quota = quota.or(own_rates.get(table));
            }
        }
        Ok(Self {
            check_fns: self.shared().own_check_fns,
            first: self.first.clone(),
            as_built: self.as_built.clone(),
            own_rates: Some(Arc::new(OwnRates::new(quotas))),
        })
    }

    /// Changes this process's limits and bursts, and keeps what has been used. The windows must
    /// be those that the limiter was built with. On a limiter from [`with_rate`](Self::with_rate)
    /// it changes only that one and its clones.
    pub fn set_rate(&self, rate: &str) -> Result<(), Error> {
        let quotas = self.quotas("set_rate", rate)?;
        let given = quotas.iter().enumerate().filter_map(|(table, quota)| Some((table, (*quota)?)));
        if let Some(own_rates) = &self.own_rates {
            for (table, quota) in given {
                own_rates.set(table, quota);
            }
            return Ok(());
        }
        if given.clone().count() < self.tables().len() {
            return Err(self.other_window("set_rate", rate));
        }
        // A forked child drops its inherited claims when it joins the store, so it must join first.
        let _ = self.shared().store.require_open();
        for (table, quota) in given {
            self.tables()[table].set_quota(quota);
        }
        self.shared().store.rates_changed();
        Ok(())
    }

    /// Parses rates into a quota for each table that they name.
    fn quotas(&self, verb: &str, text: &str) -> Result<[Option<Quota>; MAX_RATES], Error> {
        let (built, mut quotas) = (&self.shared().settings.rates, [None; MAX_RATES]);
        for rate in parse_rates(text)? {
            let table = built.iter().position(|(built, _)| built.window == rate.window);
            let table = table.ok_or_else(|| self.other_window(verb, &rate.to_string()))?;
            self.shared().store.require_rate(built[table].0, rate)?;
            let quota = Quota::of(rate, built[table].1)?;
            quotas[table] = Some(quota);
        }
        Ok(quotas)
    }

    #[cold]
    fn other_window(&self, verb: &str, wanted: &str) -> Error {
        let (has, wanted) = (self.rate(), crate::base::text::quoted(wanted));
        Error::Invalid(format!(
            "{verb} cannot change a window: the limiter has `{has}`; build another for {wanted}"
        ))
    }
}
