//! Any program over a batch, with all of its inputs, states and outputs, and its gradients.

use ndarray::{ArrayView2, ArrayViewD, ArrayViewMut2, ArrayViewMutD, CowArray, Ix2, IxDyn};
use unpad_kernels::{Context, Direction, Input, Mode, Part, Tape, View, ViewMut};
use unpad_model::layers::checked_parameters;
use unpad_model::program::{Port, description, lowered};
use unpad_model::shapes::{check_count, check_sequence_rows};

use super::backward::sum_for;
use super::layers::run_layer;
use super::staging::{Source, Target};
use crate::error::refuse;
use crate::memory::{out_of_memory, row_major};
use crate::{Element, Layout, Precision, Program, Real, Result};

/// A [`Program`] with its parameters, which it borrows. It runs the program over every sequence of a batch.
///
/// The parameters may be `f16` or `bf16`, and are then read as they are. All other arrays are in the type that `W`
/// computes in.
///
/// Every list of arrays is in the order of the program's declarations. On one CPU, a sequence's results have the same
/// bits whatever its batch and the number of threads.
#[derive(Clone, Debug)]
pub struct Scan<'a, W> {
    program: Program,
    /// All row-major.
    parameters: Vec<CowArray<'a, W, IxDyn>>,
    reverse: bool,
    /// Products round both operands to bf16.
    rounds: bool,
}

/// What a [`Scan`] reads.
#[derive(Clone, Copy, Debug)]
pub struct ScanInputs<'a, T> {
    layout: &'a Layout,
    inputs: &'a [View<'a, T, IxDyn>],
    given: &'a [View<'a, T, Ix2>],
}

impl<'a, T> ScanInputs<'a, T> {
    /// Each of `inputs` is arranged as `layout` says, or is `[tokens, width]` in packed order beside a padded layout.
    /// Each of `given` is `[batch, width]`. All may have any strides.
    pub fn new(layout: &'a Layout, inputs: &'a [View<'a, T, IxDyn>], given: &'a [View<'a, T, Ix2>]) -> Self {
        Self { layout, inputs, given }
    }
}

/// Where [`Scan::backward`] puts gradients. A `None` is not computed, and the others are overwritten.
#[derive(Debug)]
#[non_exhaustive]
pub struct ScanGradients<'a, T> {
    /// One for each input, arranged as the layout says. Padding is zero.
    pub inputs: Vec<Option<ViewMut<'a, T, IxDyn>>>,
    /// One for each given: `[batch, width]`, with contiguous rows.
    pub given: Vec<Option<ViewMut<'a, T, Ix2>>>,
    /// One for each parameter, row-major.
    pub parameters: Vec<Option<ViewMut<'a, T, IxDyn>>>,
    /// Whether those of the initial states are wanted.
    pub states: bool,
}

/// The same array, if it is a contiguous row of `port` for each sequence.
fn writable_rows<'v, T>(
    name: &str,
    array: &'v mut ArrayViewMut2<T>,
    port: &Port,
    layout: &Layout,
) -> Result<ArrayViewMut2<'v, T>> {
    check_sequence_rows(name, array.shape(), port, layout.batch())?;
    if !array.is_empty() && port.width > 1 && array.strides()[1] != 1 {
        refuse!(Shape, "{name}{} has strides {:?}, but its rows must be contiguous.", port.name, array.strides());
    }
    Ok(array.view_mut())
}

/// One call's arrays that are read, in the form that the kernels take.
struct Reads<'a, T> {
    /// `None` is zeros.
    inputs: Vec<Option<Source<'a, T>>>,
    given: Vec<CowArray<'a, T, Ix2>>,
}

impl<'a, T: Real + Element<Compute = T>, W: Element<Compute = T>> Scan<'a, W> {
    /// `parameters` have the shapes that `program` declares, and any strides.
    pub fn new(program: &Program, parameters: &[ArrayViewD<'a, W>]) -> Result<Self> {
        let parameters = checked_parameters(program, parameters.iter().map(|array| array.clone().into()).collect())?;
        Ok(Self { program: program.clone(), parameters, reverse: false, rounds: false })
    }

    /// With `reverse`, it runs from each sequence's last step to its first.
    pub fn reversed(self, reverse: bool) -> Self {
        Self { reverse, ..self }
    }

    /// With its products, forward and backward, in [`Precision::Full`] or [`Precision::FastBf16`].
    pub fn with_precision(self, precision: Precision) -> Result<Self> {
        Ok(Self { rounds: super::in_place::rounds::<T>(precision)?, ..self })
    }

    /// The numbers in a tape for a batch of this `layout`: a fixed count for each token.
    pub fn tape_len(&self, layout: &Layout) -> Result<usize> {
        layout.tokens().checked_mul(lowered(&self.program).tape).ok_or_else(|| out_of_memory(usize::MAX))
    }

    /// Overwrites `outputs`, which are arranged as the layout says, and advances `states` in place. Each of those is
    /// `[batch, width]`, with contiguous rows. The outputs' padding is zero.
    ///
    /// A `tape`, of [`Scan::tape_len`] numbers, receives what [`Scan::backward`] needs. Refused arguments change nothing.
    pub fn forward(
        &self,
        inputs: &ScanInputs<T>,
        states: &mut [ArrayViewMut2<T>],
        outputs: &mut [ArrayViewMutD<T>],
        tape: Option<&mut [T]>,
    ) -> Result<()> {
        let (ports, layout) = (&description(&self.program).outputs, inputs.layout);
        let reads = self.reads(inputs)?;
        check_count("outputs", outputs.len(), ports.len())?;
        let targets = outputs
            .iter_mut()
            .zip(ports)
            .map(|(array, port)| Target::new(&port.name, array.view_mut(), layout, port.width).map(Some));
        self.sweep(layout, reads, targets.collect::<Result<_>>()?, states, tape.map_or(Tape::None, Tape::Blank), None)
    }

    /// Overwrites `gradients`, from those of the outputs, where `None` is zero, and of the final `states`. Those are
    /// replaced by the gradients of the initial states, or by arbitrary numbers if these are not wanted.
    ///
    /// The parameters and the `inputs` must be those that `tape` was recorded with. Equal calls on an equal number of
    /// threads give equal bits.
    pub fn backward(
        &self,
        inputs: &ScanInputs<T>,
        tape: &[T],
        from_outputs: &[Option<ArrayViewD<T>>],
        states: &mut [ArrayViewMut2<T>],
        gradients: &mut ScanGradients<T>,
    ) -> Result<()> {
        let (program, layout) = (description(&self.program), inputs.layout);
        let mut reads = self.reads(inputs)?;
        check_count("gradients of the outputs", from_outputs.len(), program.outputs.len())?;
        check_count("gradients of the inputs", gradients.inputs.len(), program.inputs.len())?;
        check_count("gradients of the given", gradients.given.len(), program.given.len())?;
        check_count("gradients of the parameters", gradients.parameters.len(), program.parameters.len())?;
        const OF: &str = "the gradient of ";

        for (array, Port { name, width }) in from_outputs.iter().zip(&program.outputs) {
            let source = array.as_ref().map(|array| Source::new(&format!("{OF}{name}"), array.view(), layout, *width));
            reads.inputs.push(source.transpose()?);
        }
        let targets = gradients.inputs.iter_mut().zip(&program.inputs).map(|(array, Port { name, width })| {
            array
                .as_mut()
                .map(|array| Target::new(&format!("{OF}{name}"), array.view_mut(), layout, *width))
                .transpose()
        });
        let given = gradients.given.iter_mut().zip(&program.given);
        let given =
            given.map(|(array, port)| array.as_mut().map(|array| writable_rows(OF, array, port, layout)).transpose());
        let parameters = gradients.parameters.iter_mut().zip(&program.parameters);
        let parameters = parameters.map(|(sum, parameter)| sum_for(sum, &parameter.shape, || parameter.name.clone()));
        let sums = unpad_kernels::Gradients {
            parameters: parameters.collect::<Result<_>>()?,
            given: given.collect::<Result<_>>()?,
            wants_states: gradients.states,
        };
        self.sweep(layout, reads, targets.collect::<Result<_>>()?, states, Tape::Recorded(tape), Some(sums))
    }

    fn reads<'r>(&self, ScanInputs { layout, inputs, given }: &ScanInputs<'r, T>) -> Result<Reads<'r, T>> {
        let program = description(&self.program);
        check_count("inputs", inputs.len(), program.inputs.len())?;
        check_count("given", given.len(), program.given.len())?;
        let inputs = inputs.iter().zip(&program.inputs);
        let inputs =
            inputs.map(|(array, port)| Source::new_or_packed(&port.name, array.view(), layout, port.width).map(Some));
        let given = given.iter().zip(&program.given).map(|(array, port): (&ArrayView2<T>, _)| {
            check_sequence_rows("", array.shape(), port, layout.batch())?;
            if array.strides()[1] == 1 { Ok(array.view().into()) } else { row_major(array.view().into()) }
        });
        Ok(Reads { inputs: inputs.collect::<Result<_>>()?, given: given.collect::<Result<_>>()? })
    }

    fn sweep(
        &self,
        layout: &Layout,
        reads: Reads<T>,
        mut targets: Vec<Option<Target<T>>>,
        states: &mut [ArrayViewMut2<T>],
        tape: Tape<T>,
        gradients: Option<unpad_kernels::Gradients<T>>,
    ) -> Result<()> {
        super::simd_level()?;
        let ports = &description(&self.program).states;
        check_count("states", states.len(), ports.len())?;
        let states = states.iter_mut().zip(ports).map(|(array, port)| writable_rows("the state ", array, port, layout));
        let mut states = states.collect::<Result<Vec<_>>>()?;
        let (mode, len) = match &tape {
            Tape::None => (Mode::Run, None),
            Tape::Blank(values) => (Mode::Record, Some(values.len())),
            Tape::Recorded(values) => (Mode::Derivative, Some(values.len())),
        };
        len.map_or(Ok(()), |len| super::train::check_tape_len(len, self.tape_len(layout)?))?;

        let parameters = Vec::from_iter(self.parameters.iter().map(|array| array.as_slice().expect("row-major")));
        let bind =
            |context: &Context| Direction::borrowed(context, self.program.clone(), mode, self.reverse, &parameters);
        let direction = &Context::with_current(bind)?.rounding(self.rounds);
        let inputs =
            reads.inputs.iter().map(|source| source.as_ref().map_or(Input::Zeros, |rows| Input::Rows(rows.placed())));
        let inputs = &Vec::from_iter(inputs);
        let given = &Vec::from_iter(reads.given.iter().map(|array| array.view()));
        let outputs = &mut Vec::from_iter(targets.iter_mut().map(|target| target.as_mut().map(Target::placed_mut)));
        let part = Part { direction, inputs, given, outputs, states: &mut states, tape, gradients };
        run_layer(layout, None, std::iter::once(part))?;
        targets.into_iter().flatten().for_each(Target::finish);
        Ok(())
    }

    /// Gradients of which none is wanted yet, with an entry for each of the program's arrays.
    pub fn gradients<'g>(&self) -> ScanGradients<'g, T> {
        fn nones<A>(count: usize) -> Vec<Option<A>> {
            std::iter::repeat_with(|| None).take(count).collect()
        }
        let program = description(&self.program);
        ScanGradients {
            inputs: nones(program.inputs.len()),
            given: nones(program.given.len()),
            parameters: nones(program.parameters.len()),
            states: false,
        }
    }
}
