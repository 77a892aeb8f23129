//! Reads rows whose numbers lie far apart, as in the output of a convolution.
//!
//! Neighbouring tokens then share cache lines, so they are read together, a square at a time.

use ndarray::Axis;

use crate::{Place, Placed, PlacedMut, Schedule, team};

/// The tokens, and the numbers of each, in a square. It fits L1.
const SIDE: usize = 64;
/// The runs of `SIDE` neighbouring tokens that a thread takes at once.
const RUNS: usize = 4;
/// A guess at the elements that repay a thread.
const PART: usize = 1 << 15;

/// Calls `work` on equal pieces of the two arrays' rows of every token. Those of `from` may have any stride.
pub fn gather_rows<A: Send + Sync, B: Copy + Default + Sync>(
    schedule: &Schedule,
    to: PlacedMut<A>,
    from: Placed<B>,
    work: impl Fn(&mut [A], &[B]) + Sync,
) {
    let (width, strides) = (from.0.dim().2, from.0.strides());
    to.check(schedule, width);
    let is_along_time = match from.1 {
        Place::Padded => schedule.batch() == 1 || strides[0].abs() < strides[1].abs(),
        Place::Ragged => true,
        Place::Packed => false,
    };
    let (steps, ranks) = if is_along_time { (SIDE, RUNS) } else { (RUNS, SIDE) };
    let running = |time: usize| if time < schedule.steps() { schedule.step_rows(time).len() } else { 0 };
    let corners = (0..schedule.steps()).step_by(steps);
    let corners = corners.flat_map(|time| (0..running(time)).step_by(ranks).map(move |rank| (time, rank)));

    let threads = team::threads().min((schedule.tokens() * width).div_ceil(PART));
    team::for_each(corners, threads, |(first_time, first_rank)| {
        let mut square = [[B::default(); SIDE]; SIDE];
        for run in 0..RUNS {
            let tokens = (0..SIDE)
                .map(|at| {
                    if is_along_time {
                        (first_time + at, first_rank + run)
                    } else {
                        (first_time + run, first_rank + at)
                    }
                })
                .take_while(|&(time, rank)| rank < running(time));
            let (mut sources, mut targets, mut count) = ([std::ptr::null(); SIDE], [std::ptr::null_mut(); SIDE], 0);
            for (time, rank) in tokens {
                let [major, minor] = schedule.position(from.1, rank, time);
                sources[count] = from.0.index_axis_move(Axis(0), major).row(minor).as_ptr();
                targets[count] = to.row(schedule, rank, time);
                count += 1;
            }
            for first in (0..width).step_by(SIDE) {
                let len = SIDE.min(width - first);
                for column in 0..len {
                    let offset = (first + column) as isize * strides[2];
                    for (row, source) in square.iter_mut().zip(&sources[..count]) {
                        // SAFETY: `source` begins a row of `from`, which has this column at this offset.
                        row[column] = unsafe { source.offset(offset).read() };
                    }
                }
                for (row, target) in square.iter().zip(&targets[..count]) {
                    // SAFETY: `to` was checked to have this token's row, and each token is in one run of one corner.
                    work(unsafe { std::slice::from_raw_parts_mut(target.add(first), len) }, &row[..len]);
                }
            }
        }
    });
}
