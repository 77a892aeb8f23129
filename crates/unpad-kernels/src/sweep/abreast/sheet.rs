//! Where a pass's arrays are, for one step of a block of sequences that run abreast.

use std::marker::PhantomData;
use std::ops::Range;

use unpad_model::lower::{Array, Columns, Pass};

use super::lanes::Turned;
use crate::Real;
use crate::rows::Area;

/// `[bundles, columns, lanes]`: all of a pass's arrays, side by side.
pub(super) struct Sheet<'r, T> {
    pass: &'r Pass,
    area: Area<T>,
    lanes: usize,
    /// The first column of each of `FIXED`, of a column of ones, and of the first input.
    starts: [usize; FIXED.len() + 2],
    _room: PhantomData<&'r mut [T]>,
}

/// The arrays that every pass has one of.
const FIXED: [Array; 6] = [Array::State, Array::Next, Array::Slots, Array::Temporaries, Array::Tape, Array::Constants];

fn width(pass: &Pass, array: Array) -> usize {
    match array {
        Array::State | Array::Next => pass.states.last().map_or(0, |state| state.end),
        Array::Slots => pass.slots,
        Array::Temporaries => pass.phases().map(|(_, phase)| phase.map.temporaries).max().unwrap_or(0),
        Array::Tape => pass.tape,
        Array::Constants => pass.constants,
        Array::Input(index) => pass.inputs[index],
        Array::Output(index) => pass.outputs[index],
        Array::Parameter(_) | Array::Given(_) => unreachable!("a sheet has no {array:?}"),
    }
}

/// The columns of a sheet for `pass`. An odd number spreads the bundles over the cache.
pub(super) fn columns(pass: &Pass) -> usize {
    let fixed = FIXED.iter().map(|&array| width(pass, array)).sum::<usize>();
    (fixed + 1 + pass.inputs.iter().chain(&pass.outputs).sum::<usize>()) | 1
}

impl<'r, T: Real> Sheet<'r, T> {
    /// In `room`, which has whole bundles of [`columns`], with the `constants` in every lane.
    pub fn new(pass: &'r Pass, constants: &[T], lanes: usize, room: &'r mut [T]) -> Self {
        let mut starts = [0; FIXED.len() + 2];
        for (index, width) in FIXED.iter().map(|&array| width(pass, array)).chain([1]).enumerate() {
            starts[index + 1] = starts[index] + width;
        }
        let stride = columns(pass) * lanes;
        for bundle in room.chunks_exact_mut(stride) {
            let columns = bundle.chunks_exact_mut(lanes).skip(starts[FIXED.len() - 1]);
            let values = constants[..pass.constants].iter().copied().chain([T::one()]);
            columns.zip(values).for_each(|(column, value)| column.fill(value));
        }
        let area = Area::strided(room.as_mut_ptr(), stride, [room.len() / stride, stride]);
        Self { pass, area, lanes, starts, _room: PhantomData }
    }

    #[inline(always)]
    fn at(&self, first: usize, width: usize) -> Turned<T> {
        Turned { bundles: self.area.part(0..1, first * self.lanes..(first + width) * self.lanes), width }
    }

    #[inline(always)]
    pub fn part(&self, columns: Columns) -> Turned<T> {
        debug_assert!(columns.range().end <= width(self.pass, columns.array), "outside the array");
        let [state, next, slots, temporaries, tape, constants, _, inputs] = self.starts;
        let start = match columns.array {
            Array::State => state,
            Array::Next => next,
            Array::Slots => slots,
            Array::Temporaries => temporaries,
            Array::Tape => tape,
            Array::Constants => constants,
            Array::Input(index) => inputs + self.pass.inputs[..index].iter().sum::<usize>(),
            Array::Output(index) => inputs + self.pass.inputs.iter().chain(&self.pass.outputs[..index]).sum::<usize>(),
            array => unreachable!("a sheet has no {array:?}"),
        };
        self.at(start + columns.start, columns.width)
    }

    #[inline(always)]
    pub fn whole(&self, array: Array) -> Turned<T> {
        self.part(Columns { array, start: 0, width: width(self.pass, array) })
    }

    pub fn ones(&self) -> Turned<T> {
        self.at(self.starts[FIXED.len()], 1)
    }

    /// Makes the next states the present ones.
    pub fn advance(&mut self) {
        self.starts.swap(0, 1);
    }

    /// Calls `work` with the sheet's and the caller's copy of each number of the `states` of the block's `sequence`-th.
    ///
    /// # Safety
    /// The sheet has that sequence. Each of the caller's rows is as long as its columns, and is this thread's.
    pub unsafe fn each_state(
        &self,
        sequence: usize,
        states: impl Iterator<Item = (Range<usize>, *mut T)>,
        work: impl Fn(&mut T, &mut T),
    ) {
        for (columns, theirs) in states {
            let ours = self.part(Columns { array: Array::State, start: columns.start, width: columns.len() });
            // SAFETY: the caller's promise, and the sheet is borrowed from a `&mut`.
            unsafe {
                let ours = ours.bundles.at(sequence / self.lanes).add(sequence % self.lanes);
                (0..columns.len()).for_each(|unit| work(&mut *ours.add(unit * self.lanes), &mut *theirs.add(unit)));
            }
        }
    }
}
