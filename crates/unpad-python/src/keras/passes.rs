//! A program's two passes on flat lists of arrays, which is all that a framework's operation can take and give.

use numpy::ndarray::{ArrayBase, ArrayD, ArrayView2, ArrayViewD, ArrayViewMutD, Dimension, Ix3, IxDyn, RawData};
use serde::Deserialize;
use unpad::{Element, Layout, Real, Result, Scan, ScanInputs};
use unpad_model::memory::mapped;
use unpad_model::program::{Description, Program, description, from_description, lowered};
use unpad_model::refuse;

use super::masked;

/// The *operands* are the input, `[batch, time, width]`, then the given rows, the initial states and the parameters.
/// The *results* are the output, if the program has one, and the final states.
///
/// An array of shape `[0]` is absent. The mask, the forward pass's tape and any gradient may be.
#[derive(Clone, Copy)]
pub enum Pass {
    /// From the operands, to the tape and the results.
    Forward,
    /// From the operands, the tape and the results' gradients, to the operands' gradients.
    Backward,
}

/// A program of one input and at most one output, and the way in which a layer runs it.
pub struct Loop {
    program: Program,
    reverse: bool,
    /// A masked step gives the last real step's output, and not zeros.
    repeats_output: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    program: Description,
    reverse: bool,
    repeats_output: bool,
}

fn present<S: RawData>(array: ArrayBase<S, IxDyn>) -> Option<ArrayBase<S, IxDyn>> {
    (array.shape() != [0]).then_some(array)
}

fn ranked<S: RawData, D: Dimension>(name: &str, array: ArrayBase<S, IxDyn>) -> Result<ArrayBase<S, D>> {
    let (shape, rank) = (array.raw_dim(), D::NDIM.unwrap_or_default());
    let Ok(array) = array.into_dimensionality() else {
        refuse!(Shape, "{name} has shape {:?}, but must have rank {rank}.", shape.slice());
    };
    Ok(array)
}

fn check_shape(name: &str, shape: &[usize], expected: &[usize]) -> Result<()> {
    if shape != expected {
        refuse!(Shape, "{name} has shape {shape:?}, but must be {expected:?}.");
    }
    Ok(())
}

/// What the two passes make of the mask and the operands.
struct Call<'a, T> {
    scan: Scan<'a, T>,
    layout: Layout,
    /// The mask, if the output repeats by it.
    repeats: Option<ArrayView2<'a, bool>>,
    input: [ArrayViewD<'a, T>; 1],
    given: Vec<ArrayView2<'a, T>>,
    states: Vec<ArrayViewD<'a, T>>,
}

impl Loop {
    pub fn from_json(text: &[u8]) -> Result<Self> {
        let Written { program, reverse, repeats_output } = match serde_json::from_slice(text) {
            Ok(written) => written,
            Err(error) => refuse!(Argument, "the loop's description cannot be read: {error}."),
        };
        if program.inputs.len() != 1 || program.outputs.len() > 1 {
            refuse!(Argument, "a layer's program must have one input, and at most one output.");
        }
        Ok(Self { program: from_description(program)?, reverse, repeats_output })
    }

    /// The numbers that a tape needs for each step. Those of masked steps are left as they are, at its end.
    pub fn tape_stride(&self) -> usize {
        lowered(&self.program).tape
    }

    pub fn run<'a, T: Real + Element<Compute = T>>(
        &self,
        pass: Pass,
        mask: ArrayViewD<'a, bool>,
        mut sources: Vec<ArrayViewD<'a, T>>,
        targets: Vec<ArrayViewMutD<T>>,
    ) -> Result<()> {
        let Description { given, states, parameters, outputs, .. } = description(&self.program);
        let operands = 1 + given.len() + states.len() + parameters.len();
        let tape_and_results = 1 + outputs.len() + states.len();
        let expected = match pass {
            Pass::Forward => [operands, tape_and_results],
            Pass::Backward => [operands + tape_and_results, operands],
        };
        let counts = [sources.len(), targets.len()];
        if counts != expected {
            refuse!(Argument, "the pass has {counts:?} arrays to read and write, but needs {expected:?}.");
        }

        let rest = sources.split_off(operands);
        let scan = Scan::new(&self.program, &sources.split_off(operands - parameters.len()))?.reversed(self.reverse);
        let states = sources.split_off(1 + given.len());
        let given = sources.drain(1..).map(|rows| ranked("a dropout mask", rows)).collect::<Result<_>>()?;
        let input = sources.remove(0);
        let mask = present(mask).map(|mask| ranked("the mask", mask)).transpose()?;
        let layout = match mask {
            Some(mask) => Layout::masked(mask, true)?,
            None => Layout::of_padded::<i64>(input.shape(), true, None)?,
        };
        let (batch, time, _) = ranked::<_, Ix3>("the input", input.view())?.dim();
        mask.map_or(Ok(()), |mask| check_shape("the mask", mask.shape(), &[batch, time]))?;
        let call = Call { scan, layout, repeats: mask.filter(|_| self.repeats_output), input: [input], given, states };
        match pass {
            Pass::Forward => self.forward(&call, targets),
            Pass::Backward => self.backward(&call, rest, targets),
        }
    }

    fn forward<T: Real + Element<Compute = T>>(
        &self,
        call: &Call<T>,
        mut outputs: Vec<ArrayViewMutD<T>>,
    ) -> Result<()> {
        let finals = outputs.split_off(outputs.len() - call.states.len());
        let finals = finals.into_iter().zip(&call.states).map(|(mut last, initial)| {
            check_shape("an initial state", initial.shape(), last.shape())?;
            last.assign(initial);
            ranked("a state", last)
        });
        let mut states = finals.collect::<Result<Vec<_>>>()?;
        let used = call.scan.tape_len(&call.layout)?;
        let tape = present(outputs.remove(0)).map(|tape| tape.into_slice().and_then(|tape| tape.get_mut(..used)));
        if let Some(None) = tape {
            refuse!(Shape, "the tape must be contiguous, with at least {used} numbers.");
        }

        let inputs = ScanInputs::new(&call.layout, &call.input, &call.given);
        call.scan.forward(&inputs, &mut states, &mut outputs, tape.flatten())?;
        if let (Some(mask), Some(output)) = (call.repeats, outputs.pop()) {
            masked::repeat(mask, self.reverse, ranked("the output", output)?);
        }
        Ok(())
    }

    fn backward<T: Real + Element<Compute = T>>(
        &self,
        call: &Call<T>,
        mut incoming: Vec<ArrayViewD<T>>,
        mut targets: Vec<ArrayViewMutD<T>>,
    ) -> Result<()> {
        let used = call.scan.tape_len(&call.layout)?;
        let Some(tape) = incoming.remove(0).to_slice().and_then(|tape| tape.get(..used)) else {
            refuse!(Shape, "the tape must be contiguous, with at least {used} numbers.");
        };
        let of_finals = incoming.split_off(incoming.len() - call.states.len());
        let states = of_finals.into_iter().zip(&call.states).map(|(gradient, state)| match present(gradient) {
            Some(gradient) => mapped(ranked("a state's gradient", gradient)?, |value| value),
            None => mapped(ranked("a state", state.view())?, |_| T::zero()),
        });
        let mut states = states.collect::<Result<Vec<_>>>()?;
        let gathered = self.gathered(call, incoming.first().cloned().and_then(present))?;
        let of_outputs = incoming.iter().map(|own| gathered.as_ref().map(|all| all.view()).or(present(own.view())));

        let mut gradients = call.scan.gradients();
        let parameters = targets.split_off(1 + call.given.len() + call.states.len());
        let of_initials = Vec::from_iter(targets.drain(1 + call.given.len()..).map(present));
        let given = targets.drain(1..).map(|target| present(target).map(|rows| ranked("a gradient", rows)).transpose());
        gradients.given = given.collect::<Result<_>>()?;
        gradients.inputs = targets.into_iter().map(present).collect();
        gradients.parameters = parameters.into_iter().map(present).collect();
        gradients.states = of_initials.iter().any(Option::is_some);

        let inputs = ScanInputs::new(&call.layout, &call.input, &call.given);
        let mut views = Vec::from_iter(states.iter_mut().map(|state| state.view_mut()));
        call.scan.backward(&inputs, tape, &Vec::from_iter(of_outputs), &mut views, &mut gradients)?;
        for (target, gradient) in of_initials.into_iter().zip(&states) {
            let Some(mut target) = target else { continue };
            check_shape("a state's gradient", target.shape(), gradient.shape())?;
            target.assign(gradient);
        }
        Ok(())
    }

    /// The output's `gradient` as the engine needs it, if any of its rows is repeated.
    fn gathered<T: Real>(&self, call: &Call<T>, gradient: Option<ArrayViewD<T>>) -> Result<Option<ArrayD<T>>> {
        let has_repeats = |mask: &ArrayView2<bool>| masked::repeats(mask.view(), self.reverse).next().is_some();
        let Some((mask, gradient)) = call.repeats.filter(has_repeats).zip(gradient) else { return Ok(None) };
        let mut copy = mapped(ranked::<_, Ix3>("the output's gradient", gradient)?, |value| value)?;
        check_shape("the output's gradient", &copy.shape()[..2], mask.shape())?;
        masked::gather(mask, self.reverse, copy.view_mut());
        Ok(Some(copy.into_dyn()))
    }
}
