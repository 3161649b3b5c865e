//! Processes that each make a segment of shared memory for the same purpose.

use std::sync::Arc;

use super::{explore, start};
use crate::store::redis::election::SegmentState;

#[test]
fn at_most_one_segment_goes_live() {
    for count in [2, 3] {
        explore(5 - count, move || {
            let states: Arc<[_]> = (0..count).map(|_| SegmentState::default()).collect();
            let compete = |own: usize| {
                let states = states.clone();
                start(move || {
                    states[own].become_candidate();
                    let rivals = (0..count).filter(|other| *other != own);
                    states[own].win_against(rivals.map(|other| &states[other]))
                })
            };
            let makers: Vec<_> = (0..count).map(compete).collect();
            let winners: Vec<_> = makers.into_iter().map(|maker| maker.join().unwrap()).collect();
            assert!(winners.iter().filter(|has_won| **has_won).count() <= 1);
            assert!(states.iter().map(SegmentState::is_live).eq(winners));
        });
    }
}
