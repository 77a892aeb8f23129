//! The loop over a stack's layers.

use ndarray::{ArrayViewMut, Axis, Dimension};
use unpad_kernels::{Context, Direction, Input, Mode, Part, Placed, PlacedMut, Tape};
use unpad_model::Plain;
use unpad_model::layout::Placement;

use super::staging::{Source, Staged, Target, packed_rows, packed_rows_mut, row_stride};
use super::state::StateMut;
use crate::{Batch, Element, Layout, Real, Result, Stack};

impl<W: Plain> Stack<'_, W> {
    /// `[layers * directions]`, borrowing the matrices. `T` is what `W` computes in.
    pub(super) fn borrowed<T: Real>(&self, mode: Mode, rounds: bool) -> Result<Vec<Direction<'_, T>>> {
        super::simd_level()?;
        let direction = |index| {
            let parameters = self.layers.parameters(index).map(|(_, array)| array.to_slice().expect("row-major"));
            let (program, reverse) = (self.layers.program(index)?, self.layers.is_reverse(index));
            let parameters = Vec::from_iter(parameters);
            let bind = |context: &Context| Direction::borrowed(context, program, mode, reverse, &parameters);
            Ok(Context::with_current(bind)?.rounding(rounds))
        };
        (0..self.layers.count()).map(direction).collect()
    }
}

/// The numbers that a token takes in each section of a layer's tape: one section for each direction, and then one
/// for the layer's output, unless it is the last. A stack's tape is these sections, layer after layer.
pub(super) fn tape_sections<T>(layer: &[Direction<T>], width: usize, is_last: bool) -> [usize; 3] {
    let own = |side: usize| layer.get(side).map_or(0, |direction| direction.pass().tape);
    [own(0), own(1), if is_last { 0 } else { row_stride::<T>(layer.len() * width) }]
}

/// One forward pass of a stack.
pub(super) struct Run<'a, T> {
    /// `[layers * per_layer]`
    pub directions: &'a [Direction<'a, T>],
    pub per_layer: usize,
    pub state: StateMut<'a, T>,
    /// If the directions record.
    pub tape: Option<&'a mut [T]>,
}

/// Runs a layer's one or two directions.
pub(super) fn run_layer<'a, T: Real>(
    layout: &Layout,
    resets: Option<Placed<bool>>,
    mut parts: impl Iterator<Item = Part<'a, T>>,
) -> Result<()> {
    let first = parts.next().expect("a layer has a direction");
    Ok(Context::with_current(|context| match parts.next() {
        Some(second) => unpad_kernels::sweep(context, layout.schedule(), &mut [first, second], resets),
        None => unpad_kernels::sweep(context, layout.schedule(), &mut [first], resets),
    })?)
}

/// The columns of a layer's output that belong to its first direction, of `width`, and to the second.
pub(super) fn halves<T>(PlacedMut(rows, place): PlacedMut<T>, width: usize) -> [Option<PlacedMut<T>>; 2] {
    <[_; 2]>::from(rows.split_at(Axis(2), width)).map(|half| Some(PlacedMut(half, place)))
}

impl<T: Real> Run<'_, T> {
    pub fn batch<E, D>(self, batch: &Batch<E, D>, inputs: usize, output: ArrayViewMut<E, D>) -> Result<()>
    where
        E: Element<Compute = T>,
        D: Dimension,
    {
        let input = Source::new("the input", batch.values.view(), batch.layout, inputs)?;
        self.fill(batch.layout, [Input::Rows(input.placed()); 2], batch.resets()?, output)
    }

    /// The width of one direction's output.
    fn width(&self) -> usize {
        self.directions[0].pass().outputs[0]
    }

    /// `inputs` is what each direction of the first layer reads.
    pub fn fill<E: Element<Compute = T>, D: Dimension>(
        self,
        layout: &Layout,
        inputs: [Input<T>; 2],
        resets: Option<Placed<bool>>,
        mut output: ArrayViewMut<E, D>,
    ) -> Result<()> {
        let width = self.width();
        let mut target = Target::new("the output", output.view_mut(), layout, self.per_layer * width)?;
        self.layers(layout, inputs, resets, halves(target.placed_mut(), width))?;
        target.finish();
        Ok(())
    }

    /// `outputs` has an array for each direction, or none.
    pub fn by_direction<E, D>(
        self,
        batch: &Batch<E, D>,
        inputs: usize,
        outputs: &mut [ArrayViewMut<E, D>],
    ) -> Result<()>
    where
        E: Element<Compute = T>,
        D: Dimension,
    {
        let (layout, width) = (batch.layout, self.width());
        let input = Source::new("the input", batch.values.view(), layout, inputs)?;
        let inputs = [Input::Rows(input.placed()); 2];
        if outputs.is_empty() {
            let mut unread = Staged::new(layout, self.per_layer * width)?;
            return self.layers(layout, inputs, batch.resets()?, halves(unread.placed_mut(), width));
        }
        let mut targets = [None, None];
        for (target, output) in targets.iter_mut().zip(outputs) {
            *target = Some(Target::new("a direction's output", output.view_mut(), layout, width)?);
        }
        let rows = targets.each_mut().map(|target| target.as_mut().map(Target::placed_mut));
        self.layers(layout, inputs, batch.resets()?, rows)?;
        targets.into_iter().flatten().for_each(Target::finish);
        Ok(())
    }

    /// `last_outputs` is where each direction of the last layer writes.
    fn layers(
        mut self,
        layout: &Layout,
        inputs: [Input<T>; 2],
        resets: Option<Placed<bool>>,
        mut last_outputs: [Option<PlacedMut<T>>; 2],
    ) -> Result<()> {
        let (per_layer, width, tokens) = (self.per_layer, self.width(), layout.tokens());
        // The output of the layer below is in scratch, or else on the tape.
        let mut staged_below: Option<Staged<T>> = None;
        let mut taped_below: Option<&[T]> = None;
        for (layer, directions) in self.directions.chunks(per_layer).enumerate() {
            let is_last = (layer + 1) * per_layer == self.directions.len();
            let sections = tape_sections(directions, width, is_last);
            let [first_tape, second_tape, mut taped] =
                sections.map(|numbers| self.tape.as_mut().and_then(|tape| tape.split_off_mut(..tokens * numbers)));
            let mut staged =
                (!is_last && taped.is_none()).then(|| Staged::new(layout, per_layer * width)).transpose()?;

            let below = taped_below.map(|values| packed_rows(values, tokens, per_layer * width));
            let below = below.or(staged_below.as_ref().map(Staged::placed));
            let inputs = below.map_or(inputs, |rows| [Input::Rows(rows); 2]);
            let mut outputs = match (&mut staged, &mut taped) {
                (Some(staged), _) => halves(staged.placed_mut(), width),
                (_, Some(taped)) if !is_last => halves(packed_rows_mut(taped, tokens, per_layer * width), width),
                _ => last_outputs.each_mut().map(|rows| rows.as_mut().map(|rows| PlacedMut(rows.0.view_mut(), rows.1))),
            };
            let mut states = self.state.of_layer(layer * per_layer);
            let arrays = inputs.chunks(1).zip(outputs.chunks_mut(1)).zip(&mut states).zip([first_tape, second_tape]);
            let parts = directions.iter().zip(arrays).map(|(direction, (((inputs, outputs), states), tape))| Part {
                direction,
                inputs,
                given: &[],
                outputs,
                states: states.as_slice(),
                tape: tape.map_or(Tape::None, Tape::Blank),
                gradients: None,
            });
            run_layer(layout, resets, parts)?;

            staged_below = staged;
            taped_below = taped.map(|values| &*values);
        }
        Ok(())
    }
}
