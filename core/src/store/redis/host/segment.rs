//! Shared memory that one user's processes find by its purpose, and that is freed when the last of
//! them exits.
//!
//! It is System V shared memory, marked for removal as soon as it is attached. Linux still lists
//! such a segment and lets its owner attach it, so it needs no file, no descriptor and no process
//! to hand it over. A segment that another user made is never looked at.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use super::system::{self, Attached};
use crate::base::digest::Digest;
use crate::base::process::random;
use crate::base::region::Region;
use crate::store::redis::election::SegmentState;

const HEADER_BYTES: usize = 4096;
const ROUNDS: u64 = 50;

#[repr(C)]
struct Header {
    state: SegmentState,
    purpose: [AtomicU64; 2],
    /// Both are random.
    seed: AtomicU64,
    id: AtomicU64,
}

/// What a segment is for.
pub(super) struct SegmentSpec {
    /// Other users can see 16 bits of this text's hash, in the segment's size.
    pub public: String,
    pub secret: String,
    pub bytes: usize,
}

pub(super) struct Segment {
    memory: Attached,
    size: usize,
    pub seed: u64,
    pub id: u64,
}

fn header_of(memory: &Attached) -> &Header {
    // SAFETY: it is aligned and larger than a header, which is atomics alone.
    unsafe { memory.start().cast().as_ref() }
}

impl Segment {
    /// Finds or makes the segment, and returns what `lay_out` finds or sets up in it. An error is
    /// the reason why this process cannot share.
    pub(super) fn open<T>(
        SegmentSpec { public, secret, bytes }: &SegmentSpec,
        lay_out: impl Fn(&Arc<Self>, &Arc<Region>) -> Result<T, String>,
    ) -> Result<T, String> {
        // The purpose varies the size, so that a search attaches hardly any segment but the right
        // one.
        let size = HEADER_BYTES + bytes + usize::from(Digest::of(public.as_bytes()).0 as u16);
        let purpose = Digest::of(format!("{public}\n{secret}").as_bytes()).0;
        let purpose = [purpose as u64, (purpose >> 64) as u64];
        let others = || -> Result<Vec<Attached>, String> {
            let is_for_this = |it: &Attached| {
                header_of(it).purpose.each_ref().map(|it| it.load(SeqCst)) == purpose
            };
            let attached = system::own_segments(size)?.into_iter().map(Attached::existing);
            let attached = attached.filter_map(Result::transpose).collect::<Result<Vec<_>, _>>()?;
            Ok(attached.into_iter().filter(is_for_this).collect())
        };
        let enter = |memory: Attached| {
            memory.keep_out_of_dumps(size);
            let (header, start) = (header_of(&memory), memory.start());
            let (seed, id) = (header.seed.load(SeqCst), header.id.load(SeqCst));
            let segment = Arc::new(Self { memory, size, seed, id });
            // SAFETY: these bytes follow the header, and stay attached while the segment lives.
            let region =
                unsafe { Region::new(NonNull::add(start, HEADER_BYTES), *bytes, segment.clone()) };
            lay_out(&segment, &region).map(|contents| (segment, contents))
        };
        let random = || random().map_err(|cause| cause.to_string());
        for round in 0..ROUNDS {
            let is_live = |it: &Attached| header_of(it).state.is_live();
            if let Some(live) = others()?.into_iter().find(is_live) {
                return Ok(enter(live)?.1);
            }
            let memory = Attached::fresh(size, random()?)?;
            header_of(&memory).seed.store(random()?, SeqCst);
            header_of(&memory).id.store(random()?, SeqCst);
            let (segment, contents) = enter(memory)?;
            let header = header_of(&segment.memory);
            header.purpose.iter().zip(purpose).for_each(|(word, value)| word.store(value, SeqCst));
            header.state.become_candidate();
            let (own, rivals): (Vec<_>, Vec<_>) =
                others()?.into_iter().partition(|it| it.id == segment.memory.id);
            if own.is_empty() {
                return Err("this system does not list shared memory as Linux does".into());
            }
            if header.state.win_against(rivals.iter().map(|rival| &header_of(rival).state)) {
                return Ok(contents);
            }
            std::thread::sleep(Duration::from_micros(random()? % (200 * (round + 1))));
        }
        Err("the host's processes could not agree on their shared memory".into())
    }

    pub(super) fn give_up_access(&self) {
        self.memory.give_up_access(self.size);
    }

    pub(super) fn state(&self) -> &SegmentState {
        &header_of(&self.memory).state
    }
}
