//! When one client's requests came, in a byte or two for each.

use std::collections::BTreeMap;

/// Seconds since the Unix epoch.
pub type Second = u64;

#[derive(Default)]
pub struct Arrivals {
    last: Second,
    /// The step from each time to the next, in 7-bit groups, with the sign in the lowest bit.
    steps: Vec<u8>,
}

const MORE: u8 = 0x80;

impl Arrivals {
    pub fn push(&mut self, second: Second) {
        let mut step = second.abs_diff(self.last) << 1 | u64::from(second < self.last);
        while step >= MORE.into() {
            self.steps.push(step as u8 | MORE);
            step >>= 7;
        }
        self.steps.push(step as u8);
        self.last = second;
    }

    pub fn len(&self) -> u64 {
        self.steps.iter().filter(|byte| **byte < MORE).count() as u64
    }

    /// The number of requests in each second that had any.
    pub fn in_order(&self) -> BTreeMap<Second, u64> {
        let (mut requests, mut second) = (BTreeMap::new(), 0);
        for groups in self.steps.split_inclusive(|byte| *byte < MORE) {
            let step = groups.iter().rfold(0, |step, byte| step << 7 | u64::from(byte & !MORE));
            second = if step & 1 == 0 { second + (step >> 1) } else { second - (step >> 1) };
            *requests.entry(second).or_default() += 1;
        }
        requests
    }
}
