//! Reading the store's one stream of notices, and telling when some were missed.

use super::budget::Budget;
use super::channel::Channel;
use super::messages::{Call, Notice, POSTS_PER_READ, Post, PostId};
use crate::base::clock::{Micros, SECOND};

/// After a burst of reads, steady news is taken in larger pieces.
const READS_PER_SECOND: f64 = 100.0;
const BURST: f64 = 128.0;
const FLEET_READS_PER_SECOND: u64 = 16_000;

#[derive(Default)]
pub(super) struct Listener {
    channel: Channel,
    reads: Budget,
    /// The last post that was read. A new node starts at the stream's end.
    position: Option<PostId>,
    /// The position when the last heartbeat was sent, and the stream's end in the last heartbeat's
    /// reply.
    position_at_beat: Option<PostId>,
    end: PostId,
}

impl Listener {
    pub(super) fn channel(&mut self) -> &mut Channel {
        &mut self.channel
    }

    /// Whether the listener will get whatever is posted from now on.
    pub(super) fn has_started(&self) -> bool {
        self.position.is_some()
    }

    pub(super) fn position(&self) -> Option<PostId> {
        self.position
    }

    /// Rewinds to this post, unless the listener has yet to come that far.
    pub(super) fn go_back_to(&mut self, position: PostId) {
        if self.position.is_none_or(|own| own > position) {
            (self.position, self.position_at_beat) = (Some(position), None);
            self.channel.abandon();
        }
    }

    pub(super) fn stop(&mut self) {
        (self.position, self.position_at_beat) = (None, None);
        self.channel.abandon();
    }

    pub(super) fn poll(&mut self, now: Micros) -> Option<(u64, Call)> {
        let after = self.position.filter(|_| self.channel.is_ready(now))?;
        Some((self.channel.send(now), Call::Read { after }))
    }

    pub(super) fn note_beat_sent(&mut self) {
        self.position_at_beat = self.position;
    }

    /// A stream that ends before a post that was read has been made afresh. Its ids start from the
    /// store's clock, which may be behind, so the read that is out might never see them.
    pub(super) fn note_end(&mut self, end: PostId) {
        let is_news = std::mem::replace(&mut self.end, end) != end;
        if is_news && self.position_at_beat > Some(end) {
            self.position = Some(PostId::default());
            self.channel.abandon();
        }
        self.position.get_or_insert(end);
    }

    /// Returns the other nodes' notices, and whether any before them were missed.
    pub(super) fn receive(
        &mut self,
        posts: Vec<Post>,
        nodes: u32,
        now: Micros,
    ) -> (Vec<Notice>, bool) {
        if (1..POSTS_PER_READ).contains(&posts.len()) {
            self.reads.earn(now, READS_PER_SECOND, BURST);
            self.reads.spend(1.0);
            let for_fleet = u64::from(nodes.saturating_sub(8)) * SECOND / FLEET_READS_PER_SECOND;
            self.channel.ready_at(now + for_fleet.max(self.reads.time_until(0.0) - 1));
        }
        let (mut notices, mut has_missed) = (Vec::new(), false);
        for post in posts {
            has_missed |= self.position.replace(post.id) != Some(post.follows);
            notices.extend(post.notices);
        }
        (notices, has_missed)
    }
}
