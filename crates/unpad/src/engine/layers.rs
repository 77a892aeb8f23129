//! The loop over a stack's layers.

use ndarray::{ArrayViewMut, Axis, Dimension};
use unpad_kernels::{Context, Direction, Forward, Input, Placed, PlacedMut};
use unpad_model::layout::Placement;

use super::staging::{Source, Staged, Target};
use super::state::StateMut;
use crate::{Batch, Element, Layout, Real, Result, Stack, Weights};

fn direction<'w, T: Real>(weights: &'w Weights<T>) -> Result<Direction<'w, T>> {
    Ok(Direction::borrowed(unpad_kernels::Source {
        cell: weights.cell,
        reverse: weights.reverse,
        weight_ih: weights.weight_ih.view(),
        weight_aux: None,
        weight_hh: weights.weight_hh.view(),
        weight_hr: weights.weight_hr.as_ref().map(|array| array.view()),
        bias_ih: weights.bias_ih.as_ref().map(|array| array.view()),
        bias_hh: weights.bias_hh.as_ref().map(|array| array.view()),
        peepholes: weights.peepholes.as_ref().map(|array| array.view()),
    })?)
}

impl<T: Real> Stack<'_, T> {
    /// `[layers * directions]`, borrowing the matrices.
    pub(super) fn borrowed(&self) -> Result<Vec<Direction<'_, T>>> {
        super::simd_level()?;
        self.weights().iter().map(direction).collect()
    }
}

/// What a forward pass leaves for a backward pass.
#[derive(Debug)]
pub(super) struct Recording<T> {
    /// `[layers * directions]`
    pub tapes: Vec<unpad_kernels::Tape<T>>,
    /// `[layers - 1]`: the input of each layer but the first.
    pub inputs: Vec<Staged<T>>,
}

/// One forward pass of a stack.
pub(super) struct Run<'a, T> {
    /// `[layers * per_layer]`
    pub directions: &'a [Direction<'a, T>],
    pub per_layer: usize,
    pub state: StateMut<'a, T>,
    pub recording: Option<&'a mut Recording<T>>,
}

/// Runs a layer's one or two directions.
pub(super) fn run_layer<'a, T: Real>(
    layout: &Layout,
    resets: Option<Placed<bool>>,
    mut passes: impl Iterator<Item = Forward<'a, T>>,
) -> Result<()> {
    let first = passes.next().expect("a layer has a direction");
    Ok(Context::with_current(|context| match passes.next() {
        Some(second) => unpad_kernels::forward(context, layout.schedule(), &mut [first, second], resets),
        None => unpad_kernels::forward(context, layout.schedule(), &mut [first], resets),
    })?)
}

/// The columns of a layer's output that belong to its first direction, of `width`, and to the second.
pub(super) fn halves<T>(PlacedMut(rows, place): PlacedMut<T>, width: usize) -> [PlacedMut<T>; 2] {
    <[_; 2]>::from(rows.split_at(Axis(2), width)).map(|half| PlacedMut(half, place))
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

    /// `inputs` is what each direction of the first layer reads.
    pub fn fill<E: Element<Compute = T>, D: Dimension>(
        self,
        layout: &Layout,
        inputs: [Input<T>; 2],
        resets: Option<Placed<bool>>,
        mut output: ArrayViewMut<E, D>,
    ) -> Result<()> {
        let mut target =
            Target::new("the output", output.view_mut(), layout, self.per_layer * self.directions[0].width())?;
        self.layers(layout, inputs, resets, target.placed_mut())?;
        target.finish();
        Ok(())
    }

    fn layers(
        mut self,
        layout: &Layout,
        inputs: [Input<T>; 2],
        resets: Option<Placed<bool>>,
        mut output: PlacedMut<T>,
    ) -> Result<()> {
        let (per_layer, width) = (self.per_layer, self.directions[0].width());
        let mut below: Option<Staged<T>> = None;
        for (layer, directions) in self.directions.chunks(per_layer).enumerate() {
            let first = layer * per_layer;
            let is_last = first + per_layer == self.directions.len();
            let mut above = (!is_last).then(|| Staged::new(layout, per_layer * width)).transpose()?;
            if let Some(recording) = &mut self.recording {
                for direction in directions {
                    recording.tapes.push(unpad_kernels::Tape::new(direction, layout.schedule())?);
                }
            }

            let inputs = below.as_ref().map_or(inputs, |below| [Input::Rows(below.placed()); 2]);
            let rows = above.as_mut().map_or(PlacedMut(output.0.view_mut(), output.1), Staged::placed_mut);
            let mut tapes = self.recording.iter_mut().flat_map(|recording| &mut recording.tapes[first..]);
            let parts = directions.iter().zip(inputs).zip(halves(rows, width)).zip(self.state.directions(first));
            let passes = parts.map(|(((direction, input), output), (h, c))| Forward {
                direction,
                input,
                aux: None,
                output,
                h,
                c,
                tape: tapes.next(),
            });
            run_layer(layout, resets, passes)?;

            let finished = std::mem::replace(&mut below, above);
            if let Some(recording) = &mut self.recording {
                recording.inputs.extend(finished);
            }
        }
        Ok(())
    }
}
