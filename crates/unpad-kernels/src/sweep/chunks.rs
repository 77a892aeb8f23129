//! Cuts a group's tokens into chunks, and a chunk into segments.

use std::ops::Range;

use crate::Schedule;

/// The most tokens in a chunk.
pub(super) const MAX_CHUNK: usize = 256;

/// Some of the sequences that are live at one step.
#[derive(Clone)]
pub(super) struct Segment {
    /// Counted in the direction's own order, so that every sequence starts at 0.
    pub step: usize,
    pub ranks: Range<usize>,
    /// The chunk's tokens before it.
    pub offset: usize,
}

/// The chunks of one group. A step is only cut if it has more rows than a chunk.
#[derive(Clone)]
pub(super) struct Chunks<'a> {
    schedule: &'a Schedule,
    group: Range<usize>,
    capacity: usize,
    descending: bool,
    /// The steps that are not finished.
    steps: Range<usize>,
    /// The first rank of the current step that is not taken.
    rank: usize,
}

/// Successive segments, whose tokens share one input product.
pub(super) struct Chunk<'a> {
    start: Chunks<'a>,
    pub tokens: usize,
}

impl<'a> Chunks<'a> {
    pub fn new(schedule: &'a Schedule, group: Range<usize>, capacity: usize, descending: bool) -> Self {
        assert!((1..=MAX_CHUNK).contains(&capacity));
        let steps = 0..if group.is_empty() { 0 } else { schedule.length(group.start) };
        Self { schedule, rank: group.start, group, capacity, descending, steps }
    }

    /// The next segment, if it fits into a chunk that has `offset` tokens.
    #[inline]
    fn segment(&mut self, offset: usize) -> Option<Segment> {
        let mut steps = self.steps.clone();
        let step = if self.descending { steps.next_back() } else { steps.next() }?;
        let live = self.schedule.step_rows(step).len().min(self.group.end);
        let left = live - self.rank;
        let rows = if left <= self.capacity { left } else { left.div_ceil(left.div_ceil(self.capacity)) };
        if offset + rows > self.capacity {
            return None;
        }
        let ranks = self.rank..self.rank + rows;
        if rows == left {
            (self.steps, self.rank) = (steps, self.group.start);
        } else {
            self.rank = ranks.end;
        }
        Some(Segment { step, ranks, offset })
    }
}

impl<'a> Iterator for Chunks<'a> {
    type Item = Chunk<'a>;

    fn next(&mut self) -> Option<Chunk<'a>> {
        let mut chunk = Chunk { start: self.clone(), tokens: 0 };
        while let Some(segment) = self.segment(chunk.tokens) {
            chunk.tokens += segment.ranks.len();
        }
        (chunk.tokens > 0).then_some(chunk)
    }
}

impl Chunk<'_> {
    pub fn segments(&self) -> impl Iterator<Item = Segment> {
        let (mut rest, mut offset) = (self.start.clone(), 0);
        std::iter::from_fn(move || rest.segment(offset).inspect(|segment| offset += segment.ranks.len()))
    }

    /// Sets each token's entry of `list` to `address` of its rank and step.
    #[inline]
    pub fn fill<T>(&self, list: &mut [T], address: impl Fn(usize, usize) -> T) {
        for Segment { step, ranks, offset } in self.segments() {
            for (entry, rank) in list[offset..].iter_mut().zip(ranks) {
                *entry = address(rank, step);
            }
        }
    }
}
