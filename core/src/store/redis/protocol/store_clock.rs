//! Following the store's clock.

use super::channel::Channel;
use super::messages::{Call, LEAST_STEP};
use crate::base::clock::{Clock, Micros};
use crate::base::digest::TAGS;

pub(super) struct StoreClock {
    channel: Channel,
    /// The Unix time less the node's. It is this machine's until the store has answered.
    offset: Micros,
    /// How far the store's clock has stepped back, and when it will have made that up.
    stepped_back: Micros,
    made_up_at: Micros,
}

impl StoreClock {
    pub(super) fn new(now: Micros, unix: Micros) -> Self {
        let offset = unix.wrapping_sub(now);
        Self { channel: Channel::default(), offset, stepped_back: 0, made_up_at: 0 }
    }

    pub(super) fn channel(&mut self) -> &mut Channel {
        &mut self.channel
    }

    /// The store's time, once it has told it.
    pub(super) fn time(&self, now: Micros) -> Option<Micros> {
        self.channel.has_answered().then(|| now.wrapping_add(self.offset))
    }

    /// The channel of the first `TIME` call, until that is answered. It is then the only call by
    /// which to judge the store's health.
    pub(super) fn first_contact(&self) -> Option<&Channel> {
        Some(&self.channel).filter(|channel| !channel.has_answered())
    }

    pub(super) fn poll(&mut self, now: Micros) -> Option<(u64, Call)> {
        // Each retry moves 27 tags on, which soon leaves the tags of a primary that is down.
        let tag = self.channel.failures() as usize * 27 % TAGS;
        if !self.channel.is_ready(now) {
            return None;
        }
        Some((self.channel.send(now), Call::Time { tag }))
    }

    /// The store read its clock between `sent_at` and `now`. An offset that fits that is kept, so
    /// that a slow reply does not shake the windows. Returns whether limiters must be aligned.
    pub(super) fn receive(
        &mut self,
        store_now: Micros,
        sent_at: Micros,
        now: Micros,
        is_first: bool,
    ) -> bool {
        let before = (self.offset, self.stepped_back);
        if store_now.wrapping_sub(sent_at.wrapping_add(self.offset)) > now - sent_at {
            self.offset = store_now.wrapping_sub(sent_at.midpoint(now));
        }
        let back = if is_first { 0 } else { before.0.wrapping_sub(self.offset) as i64 };
        if back.unsigned_abs() > LEAST_STEP.max(now - sent_at) {
            self.stepped_back = self.stepped_back.saturating_add_signed(back);
            self.made_up_at = now + self.stepped_back;
        } else if now >= self.made_up_at {
            self.stepped_back = 0;
        }
        is_first || before != (self.offset, self.stepped_back)
    }

    /// The limiter's clock must give the same readings as the node's.
    pub(super) fn align(&self, clock: &Clock) {
        if self.channel.has_answered() {
            clock.align(0, self.offset);
            clock.set_stepped_back(self.stepped_back);
        }
    }
}
