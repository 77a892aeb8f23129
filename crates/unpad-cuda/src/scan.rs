//! Any program over a batch, and its gradients.

use std::sync::Arc;

use unpad::{Layout, Result};
use unpad_model::Program;
use unpad_model::layout::{Place, Placement};
use unpad_model::lower::Serves;
use unpad_model::program::{Description, Port, description};
use unpad_model::shapes::{check_count, check_parameters, check_sequence_rows};

use crate::plan::{Plan, Plans, Purpose, Types};
use crate::sweep::{Packed, Run, Sums, Sweep};
use crate::tensor::{address, element};
use crate::{DType, Gpu, Tensor};

/// A [`Program`] with its parameters, which it borrows. It runs the program over every sequence of a batch.
///
/// Every list of tensors is in the order of the program's declarations. Parameters, inputs, given rows and outputs
/// have the scan's type, as have the gradients of inputs and outputs. States, the tape and all other gradients are f32.
#[derive(Clone, Debug)]
pub struct Scan<'a> {
    plans: Arc<Plans>,
    parameters: &'a [&'a Tensor],
    types: Types,
    reverse: bool,
}

/// What a [`Scan`] reads.
#[derive(Clone, Copy, Debug)]
pub struct ScanInputs<'a> {
    layout: &'a Layout,
    inputs: &'a [&'a Tensor],
    given: &'a [&'a Tensor],
    resets: Option<&'a Tensor>,
}

impl<'a> ScanInputs<'a> {
    /// Each of `inputs` is arranged as `layout` says, or is `[tokens, width]` in packed order beside a padded layout.
    /// Each of `given` is `[batch, width]`.
    pub fn new(layout: &'a Layout, inputs: &'a [&'a Tensor], given: &'a [&'a Tensor]) -> Self {
        Self { layout, inputs, given, resets: None }
    }

    /// `resets` has a `bool` for each row of the layout, and marks the steps that begin an episode.
    ///
    /// The states are zeroed where they cross the start of a marked step, in either direction, and no gradient crosses.
    pub fn with_resets(self, resets: Option<&'a Tensor>) -> Self {
        Self { resets, ..self }
    }
}

/// What [`Scan::forward`] returns.
#[derive(Debug)]
#[non_exhaustive]
pub struct ScanOutput {
    /// Arranged as the layout says, with zeros for padding.
    pub outputs: Vec<Tensor>,
    /// The final states, each `[batch, width]`.
    pub states: Vec<Tensor>,
    /// What [`Scan::backward`] needs, if it was asked for: a row for each token.
    pub tape: Option<Tensor>,
}

/// Something for each array that can have a gradient.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScanGradients<T> {
    /// Arranged as the layout says, with zeros for padding.
    pub inputs: Vec<T>,
    /// Each `[batch, width]`.
    pub given: Vec<T>,
    /// Each in its parameter's shape.
    pub parameters: Vec<T>,
}

impl<'a> Scan<'a> {
    /// `parameters` have the shapes that `program` declares. `dtype` is f32, f16 or bf16.
    ///
    /// Those of rank 1 may also all be f32, whatever `dtype` is.
    pub fn new(program: &Program, parameters: &'a [&'a Tensor], dtype: DType) -> Result<Self> {
        element(dtype)?;
        check_parameters(program, parameters.iter().map(|tensor| tensor.shape()))?;
        let has_wide_vectors =
            parameters.iter().any(|tensor| tensor.shape().len() == 1 && tensor.dtype() == DType::F32);
        let types = Types { dtype, vectors: if has_wide_vectors { DType::F32 } else { dtype } };
        Ok(Self { plans: Plans::of(program)?, parameters, types, reverse: false })
    }

    /// With `reverse`, it runs from each sequence's last step to its first.
    pub fn reversed(self, reverse: bool) -> Self {
        Self { reverse, ..self }
    }

    /// Runs from `states`, each `[batch, width]`, where `None` is zero. With `record`, it also fills a tape.
    pub fn forward(
        &self,
        gpu: &Gpu,
        inputs: &ScanInputs,
        states: &[Option<&Tensor>],
        record: bool,
    ) -> Result<ScanOutput> {
        let layout = inputs.layout;
        self.check(gpu, inputs, "the state ", states)?;
        let plan = self.plans.get(if record { Purpose::Record } else { Purpose::Run }, self.types)?;
        let run = Run::new(gpu, layout, inputs.resets)?;
        let packed = self.packed(gpu, &run, "", inputs.inputs.iter().copied().map(Some), &self.description().inputs)?;
        let outputs = self.description().outputs.iter().map(|port| run.output(port.width, self.types.dtype));
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        let tape = record.then(|| gpu.allocate(&[layout.tokens(), self.plans.tape_width()], DType::F32)).transpose()?;

        let mut sweep = Sweep::new(&plan, self.reverse, false);
        let states = self.bind(gpu, &mut sweep, &plan, inputs, states)?;
        sweep.inputs(packed.iter().map(Packed::tensor)).tape(tape.as_ref());
        outputs.iter().enumerate().for_each(|(index, output)| _ = sweep.output(index, output, 0));
        // SAFETY: all that is read has been checked against the program, and all that is written is new.
        unsafe { run.sweep(&mut [sweep], None) }?;
        let outputs = outputs.into_iter().map(|output| run.unpack(output)).collect::<Result<_>>()?;
        Ok(ScanOutput { outputs, states, tape })
    }

    /// A choice of gradients for [`Scan::backward`], in which all are wanted or none is.
    pub fn wanted(&self, all: bool) -> ScanGradients<bool> {
        let Description { inputs, given, parameters, .. } = self.description();
        let [inputs, given, parameters] = [inputs.len(), given.len(), parameters.len()].map(|count| vec![all; count]);
        ScanGradients { inputs, given, parameters }
    }

    /// The gradients that are `wanted`, and those of the initial states, from those of the outputs and of the final
    /// states, where `None` is zero.
    ///
    /// The parameters and the `inputs` must be those that `tape` was recorded with. Equal calls give equal bits.
    pub fn backward(
        &self,
        gpu: &Gpu,
        inputs: &ScanInputs,
        tape: &Tensor,
        from_outputs: &[Option<&Tensor>],
        from_states: &[Option<&Tensor>],
        wanted: &ScanGradients<bool>,
    ) -> Result<(ScanGradients<Option<Tensor>>, Vec<Tensor>)> {
        const OF: &str = "the gradient of ";
        let (program, layout) = (self.description(), inputs.layout);
        self.check(gpu, inputs, OF, from_states)?;
        gpu.expect("the tape", tape, DType::F32, &[layout.tokens(), self.plans.tape_width()])?;
        check_count("gradients of the outputs", from_outputs.len(), program.outputs.len())?;
        check_count("gradients of the inputs", wanted.inputs.len(), program.inputs.len())?;
        check_count("gradients of the given", wanted.given.len(), program.given.len())?;
        check_count("gradients of the parameters", wanted.parameters.len(), program.parameters.len())?;
        let indices = |flags: &[bool]| Vec::from_iter((0..flags.len()).filter(|&index| flags[index])).into_iter();
        let serves = (indices(&wanted.inputs).map(Serves::Output))
            .chain(indices(&wanted.given).map(Serves::Given))
            .chain(indices(&wanted.parameters).map(Serves::Parameter));
        let plan = self.plans.get(Purpose::Derivative(serves.collect()), self.types)?;

        let run = Run::new(gpu, layout, inputs.resets)?;
        let mut packed = self.packed(gpu, &run, "", inputs.inputs.iter().copied().map(Some), &program.inputs)?;
        packed.extend(self.packed(gpu, &run, OF, from_outputs.iter().copied(), &program.outputs)?);
        let of_inputs = chosen(&wanted.inputs, |index| run.output(program.inputs[index].width, self.types.dtype))?;
        let given = chosen(&wanted.given, |index| gpu.zeros(inputs.given[index].shape(), DType::F32))?;
        let parameters = chosen(&wanted.parameters, |index| gpu.zeros(self.parameters[index].shape(), DType::F32))?;

        let mut sweep = Sweep::new(&plan, self.reverse, true);
        let states = self.bind(gpu, &mut sweep, &plan, inputs, from_states)?;
        sweep.inputs(packed.iter().map(Packed::tensor)).tape(Some(tape));
        for (index, gradient) in of_inputs.iter().enumerate() {
            gradient.iter().for_each(|gradient| _ = sweep.output(index, gradient, 0));
        }
        let addresses = |sums: &[Option<Tensor>]| sums.iter().map(|sum| address(sum.as_ref())).collect();
        let sums = Sums { parameters: addresses(&parameters), given: addresses(&given) };
        // SAFETY: all that is read has been checked against the program. All that is written is new, and the plan
        // writes no gradient that is not wanted.
        unsafe { run.sweep(&mut [sweep], Some(&sums)) }?;
        let inputs = of_inputs.into_iter().map(|gradient| gradient.map(|packed| run.unpack(packed)).transpose());
        Ok((ScanGradients { inputs: inputs.collect::<Result<_>>()?, given, parameters }, states))
    }

    fn description(&self) -> &Description {
        description(&self.plans.program)
    }

    /// Checks all but the arrays with a row for each token. A state's name follows `prefix`.
    fn check(&self, gpu: &Gpu, inputs: &ScanInputs, prefix: &str, states: &[Option<&Tensor>]) -> Result<()> {
        let (program, batch) = (self.description(), inputs.layout.batch());
        check_count("inputs", inputs.inputs.len(), program.inputs.len())?;
        check_count("given", inputs.given.len(), program.given.len())?;
        check_count("states", states.len(), program.states.len())?;
        for (tensor, parameter) in self.parameters.iter().zip(&program.parameters) {
            let dtype = if parameter.shape.len() == 1 { self.types.vectors } else { self.types.dtype };
            gpu.expect_type(&parameter.name, tensor, dtype)?;
        }
        for (tensor, port) in inputs.given.iter().zip(&program.given) {
            check_sequence_rows("", tensor.shape(), port, batch)?;
            gpu.expect_type(&port.name, tensor, self.types.dtype)?;
        }
        for (tensor, port) in states.iter().zip(&program.states).filter_map(|(tensor, port)| tensor.zip(Some(port))) {
            check_sequence_rows(prefix, tensor.shape(), port, batch)?;
            gpu.expect_type(format_args!("{prefix}{}", port.name), tensor, DType::F32)?;
        }
        Ok(())
    }

    /// Checks `tensors` against `ports`, whose names follow `prefix`, and packs them. `None` is zero.
    fn packed<'t>(
        &self,
        gpu: &Gpu,
        run: &Run,
        prefix: &str,
        tensors: impl Iterator<Item = Option<&'t Tensor>>,
        ports: &[Port],
    ) -> Result<Vec<Packed<'t>>> {
        let packed = |(tensor, port): (Option<&'t Tensor>, &Port)| {
            let (name, shape) = (format!("{prefix}{}", port.name), [run.layout.tokens(), port.width]);
            match tensor {
                None => gpu.zeros(&shape, self.types.dtype).map(Packed::Copy),
                Some(tensor) if run.layout.place() == Place::Padded && tensor.shape() == shape => {
                    gpu.expect_type(name, tensor, self.types.dtype).map(|()| Packed::Same(tensor))
                }
                Some(tensor) => run.pack(&name, tensor, self.types.dtype, port.width),
            }
        };
        tensors.zip(ports).map(packed).collect()
    }

    /// Gives `sweep` the parameters, the given rows and the states, and returns those that it will end with.
    fn bind(
        &self,
        gpu: &Gpu,
        sweep: &mut Sweep,
        plan: &Plan,
        inputs: &ScanInputs,
        states: &[Option<&Tensor>],
    ) -> Result<Vec<Tensor>> {
        sweep.parameters(self.parameters.iter().copied()).given(inputs.given.iter().copied());
        let last = |(index, &initial): (usize, &Option<&Tensor>)| {
            let last = gpu.allocate(&[inputs.layout.batch(), plan.states[index].len()], DType::F32)?;
            sweep.state(index, address(initial), last.address());
            Ok(last)
        };
        states.iter().enumerate().map(last).collect()
    }
}

/// What `make` gives for each index whose flag is set.
fn chosen(flags: &[bool], make: impl Fn(usize) -> Result<Tensor>) -> Result<Vec<Option<Tensor>>> {
    flags.iter().enumerate().map(|(index, &is_wanted)| is_wanted.then(|| make(index)).transpose()).collect()
}
