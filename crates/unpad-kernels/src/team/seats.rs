//! Hands each seat of a call to exactly one of the threads that turn up.

use std::sync::atomic::Ordering::Relaxed;

use super::sync::{AtomicBool, AtomicUsize};

/// Seat `i` is member `i`'s home, which it tries first, so that successive calls find their data in the same core's
/// cache. The seats beyond the members are spare.
pub(super) struct Seats<'a> {
    /// `[members]`: whether each home is taken.
    homes: &'a [AtomicBool],
    next_spare: AtomicUsize,
    count: usize,
}

impl<'a> Seats<'a> {
    /// `homes` are all false, and at most `count`.
    pub fn new(homes: &'a [AtomicBool], count: usize) -> Self {
        Self { homes, next_spare: AtomicUsize::new(homes.len()), count }
    }

    /// The seats that fall to `member`, each claimed as it is asked for. When it ends, every seat has been claimed.
    pub fn claims(&self, member: usize) -> impl Iterator<Item = usize> {
        let claim_home = |seat: &usize| !self.homes[*seat].swap(true, Relaxed);
        let own = Some(member).into_iter().filter(claim_home);
        let spare = std::iter::repeat_with(|| self.next_spare.fetch_add(1, Relaxed));
        let spare = spare.take_while(|&seat| seat < self.count);
        let others = (member + 1..self.homes.len()).chain(0..member).filter(claim_home);
        own.chain(spare).chain(others)
    }
}
