//! A stack's weights read where they lie, in any element type, and multiplied exactly or in bf16.

use ndarray::{ArrayViewMut, Dimension};
use unpad_kernels::Mode;
use unpad_model::layers::Layers;
use unpad_model::program::lowered;

use super::layers::Run;
use super::staging::row_stride;
use super::train::check_tape_len;
use crate::error::refuse;
use crate::memory::out_of_memory;
use crate::{Batch, Element, Layout, Precision, Real, Result, Stack, State, Weights};

/// A [`Stack`] that runs and trains with no lasting copy of its weights, which may be `f16` or `bf16`.
///
/// States, the tape and all gradients are in the type that `W` computes in.
///
/// ```
/// use unpad::half::bf16;
/// use unpad::ndarray::{Array2, array};
/// use unpad::{Batch, Cell, Layout, Precision, Stack, Weights};
///
/// let ones = Array2::from_elem((4, 1), bf16::ONE);
/// let stack = Stack::of_elements(vec![Weights::of_elements(Cell::lstm(), &ones, &ones)])?;
/// let layer = stack.in_place().with_precision(Precision::FastBf16)?;
/// let (x, layout) = (array![[1.0f32]], Layout::concatenated(&[1])?);
/// let (mut y, mut state) = (array![[0.0]], layer.zero_state(1)?);
/// layer.run_into(Batch::new(&x, &layout), y.view_mut(), &mut state)?;
/// assert!((y[[0, 0]] - 0.3696).abs() < 1e-4);
/// # Ok::<(), unpad::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct InPlace<'s, 'a, W> {
    pub(super) stack: &'s Stack<'a, W>,
    /// Products round both operands to bf16.
    pub(super) rounds: bool,
}

/// Whether products in `T` with borrowed weights round their operands, in this `precision`.
pub(super) fn rounds<T>(precision: Precision) -> Result<bool> {
    match precision {
        Precision::Full => Ok(false),
        Precision::FastBf16 if size_of::<T>() == size_of::<f32>() => Ok(true),
        Precision::FastBf16 => refuse!(Unsupported, "products in bf16 are summed in f32, but the weights are f64."),
        _ => refuse!(
            Unsupported,
            "the precision is {}, which needs prepared weights. Borrowed ones take full or fast-bf16.",
            precision.name()
        ),
    }
}

impl<'a, W: Element> Stack<'a, W> {
    /// As [`Stack::new`], from weights that may be `f16` or `bf16`. Those only run [in place](Stack::in_place).
    pub fn of_elements(weights: Vec<Weights<'a, W>>) -> Result<Self> {
        Ok(Self { layers: Layers::new(weights)? })
    }

    /// Its weights as they lie, in [`Precision::Full`]: 16-bit ones give the bits of their values in `f32`.
    pub fn in_place(&self) -> InPlace<'_, 'a, W> {
        InPlace { stack: self, rounds: false }
    }
}

impl<T: Real + Element<Compute = T>, W: Element<Compute = T>> InPlace<'_, '_, W> {
    /// With its products in [`Precision::Full`] or [`Precision::FastBf16`], with the bits of a prepared stack.
    pub fn with_precision(self, precision: Precision) -> Result<Self> {
        Ok(Self { rounds: rounds::<T>(precision)?, ..self })
    }

    /// As [`Stack::output_size`].
    pub fn output_size(&self) -> usize {
        self.stack.layers.output_size()
    }

    /// As [`Stack::zero_state`].
    pub fn zero_state(&self, batch: usize) -> Result<State<T>> {
        State::zeros(self.stack, batch, false)
    }

    /// As [`Stack::run_into`].
    pub fn run_into<E: Element<Compute = T>, D: Dimension>(
        &self,
        batch: Batch<E, D>,
        output: ArrayViewMut<E, D>,
        state: &mut State<T>,
    ) -> Result<()> {
        self.forward(&batch, output, state, None)
    }

    /// As [`Stack::record_onto`].
    pub fn record_onto<E: Element<Compute = T>, D: Dimension>(
        &self,
        batch: Batch<E, D>,
        output: ArrayViewMut<E, D>,
        state: &mut State<T>,
        tape: &mut [T],
    ) -> Result<()> {
        self.check_tape(tape, batch.layout)?;
        self.forward(&batch, output, state, Some(tape))
    }

    /// As [`Stack::tape_len`].
    pub fn tape_len(&self, layout: &Layout) -> Result<usize> {
        let layers = &self.stack.layers;
        let mut each_token = (layers.layers() - 1) * row_stride::<T>(layers.output_size());
        for index in 0..layers.count() {
            each_token += lowered(&layers.program(index)?).tape;
        }
        layout.tokens().checked_mul(each_token).ok_or_else(|| out_of_memory(usize::MAX))
    }

    pub(super) fn check_tape(&self, tape: &[T], layout: &Layout) -> Result<()> {
        check_tape_len(tape.len(), self.tape_len(layout)?)
    }

    fn forward<E: Element<Compute = T>, D: Dimension>(
        &self,
        batch: &Batch<E, D>,
        output: ArrayViewMut<E, D>,
        state: &mut State<T>,
        tape: Option<&mut [T]>,
    ) -> Result<()> {
        let layers = &self.stack.layers;
        let directions = &self.stack.borrowed(if tape.is_some() { Mode::Record } else { Mode::Run }, self.rounds)?;
        let state = state.checked(self.stack, batch.layout.batch(), false)?;
        Run { directions, per_layer: layers.directions(), state, tape }.batch(batch, layers.input_size(), output)
    }
}
