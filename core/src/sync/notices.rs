//! The notices that a node has yet to post, paced so that the whole fleet's stay within a cap.

use std::collections::VecDeque;

use super::budget::Budget;
use super::protocol::Notice;
use crate::clock::{Micros, SECOND};

const MAX_WAITING: usize = 4096;
const MAX_PER_POST: usize = 64;

/// Every node reads every notice, so a large fleet may post fewer.
fn fleet_notices_per_second(nodes: f64) -> f64 {
    (400_000.0 / nodes).min(4_000.0)
}

/// The pause after a read that brought notices. It holds a fleet to 16,000 reads a second.
pub(crate) fn listening_pause(nodes: u32) -> Micros {
    u64::from(nodes.saturating_sub(8)) * SECOND / 16_000
}

pub(super) struct Notices {
    waiting: VecDeque<Notice>,
    budget: Budget,
}

impl Notices {
    pub(super) fn new(now: Micros) -> Self {
        Self { waiting: VecDeque::new(), budget: Budget::new(now) }
    }

    pub(super) fn earn(&mut self, now: Micros, nodes: u32) {
        let per_second = fleet_notices_per_second(nodes.into()) / f64::from(nodes);
        self.budget.earn(now, per_second, (per_second / 2.0).max(8.0));
    }

    /// Notices keep their order, so a reset is never overtaken by what it undid.
    pub(super) fn push(&mut self, notice: Notice) {
        if self.waiting.len() >= MAX_WAITING {
            self.waiting.pop_front();
        }
        self.waiting.push_back(notice);
    }

    /// Posts a notice only if it delays none that matters more.
    pub(super) fn offer(&mut self, notice: Notice) {
        if self.budget.has_plenty() && self.waiting.len() < MAX_PER_POST {
            self.push(notice);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// The notices to post now, if any.
    pub(super) fn pop(&mut self) -> Option<Vec<Notice>> {
        let mut post = Vec::new();
        while post.len() < MAX_PER_POST && self.budget.has_any() && !self.waiting.is_empty() {
            self.budget.spend(1.0);
            post.extend(self.waiting.pop_front());
        }
        (!post.is_empty()).then_some(post)
    }
}
