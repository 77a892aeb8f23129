//! Any program, forward and backward, against the CPU's engine in f64.

use fastrand::Rng;
use unpad::half::{bf16, f16};
use unpad::ndarray::{Array, Array2, ArrayD, Axis, Ix2, s};
use unpad::{Cell, Element, ErrorKind, Form, Gru, Layout, Program, ProgramBuilder};
use unpad_cuda::{DType, Gpu, Scan, ScanInputs, Tensor, Value};
use unpad_model::program::{Port, Signature, description};

use crate::emulator::{self, NO_SHARED_MEMORY, gpu, launches};
use crate::problem::{arranged, distance, narrow, widen};
use crate::{all_forms, programs, random, refused};

/// A program and all that a call and its derivative read. Every value is exact in the type that it was made for.
#[derive(Clone)]
struct Case {
    program: Program,
    layout: Layout,
    reverse: bool,
    parameters: Vec<ArrayD<f64>>,
    /// With NaN for padding, as is `from_outputs`.
    inputs: Vec<ArrayD<f64>>,
    given: Vec<Array2<f64>>,
    states: Vec<Array2<f64>>,
    from_outputs: Vec<ArrayD<f64>>,
    from_states: Vec<Array2<f64>>,
}

/// The outputs and the final states, then the gradients of the parameters, the inputs, the given and the states.
type Answer = Vec<ArrayD<f64>>;

fn dynamic(arrays: Vec<Array2<f64>>) -> Answer {
    arrays.into_iter().map(Array2::into_dyn).collect()
}

impl Case {
    fn new<T: Element>(program: &Program, layout: &Layout, reverse: bool, rng: &mut Rng) -> Self {
        let (described, rounded) = (description(program), |value| widen(narrow::<T>(value)));
        let mut rows =
            |ports: &[Port], count| Vec::from_iter(ports.iter().map(|port| random(rng, (count, port.width), rounded)));
        let [given, states, from_states] =
            [&described.given, &described.states, &described.states].map(|ports| rows(ports, layout.batch()));
        let [inputs, from_outputs] = [&described.inputs, &described.outputs].map(|ports| {
            Vec::from_iter(rows(ports, layout.tokens()).iter().map(|rows| arranged(rows, layout, f64::NAN)))
        });
        let parameter = |shape: &[usize]| {
            let scale = if let [rows, columns] = *shape { (rows.max(columns) as f64).sqrt() } else { 1.0 };
            random(rng, shape, |value| rounded(value / scale))
        };
        let parameters = described.parameters.iter().map(|each| &each.shape[..]).map(parameter).collect();
        Self {
            program: program.clone(),
            layout: layout.clone(),
            reverse,
            parameters,
            inputs,
            given,
            states,
            from_outputs,
            from_states,
        }
    }

    fn on_cpu(&self) -> Answer {
        let zeros = |arrays: &[ArrayD<f64>]| Vec::from_iter(arrays.iter().map(|array| ArrayD::zeros(array.shape())));
        let [parameters, inputs, from_outputs] = [&self.parameters, &self.inputs, &self.from_outputs]
            .map(|arrays| Vec::from_iter(arrays.iter().map(|array| array.view())));
        let given = Vec::from_iter(self.given.iter().map(|array| array.view()));
        let scan = unpad::Scan::new(&self.program, &parameters).unwrap().reversed(self.reverse);
        let reads = unpad::ScanInputs::new(&self.layout, &inputs, &given);

        let (mut outputs, mut states) = (zeros(&self.from_outputs), self.states.clone());
        let mut tape = vec![0.0; scan.tape_len(&self.layout).unwrap()];
        let mut views = Vec::from_iter(states.iter_mut().map(|array| array.view_mut()));
        scan.forward(
            &reads,
            &mut views,
            &mut Vec::from_iter(outputs.iter_mut().map(|array| array.view_mut())),
            Some(&mut tape),
        )
        .unwrap();

        let (mut of_parameters, mut of_inputs) = (zeros(&self.parameters), zeros(&self.inputs));
        let (mut of_given, mut of_states) = (self.given.clone(), self.from_states.clone());
        let mut gradients = scan.gradients();
        gradients.parameters = of_parameters.iter_mut().map(|array| Some(array.view_mut())).collect();
        gradients.inputs = of_inputs.iter_mut().map(|array| Some(array.view_mut())).collect();
        gradients.given = of_given.iter_mut().map(|array| Some(array.view_mut())).collect();
        gradients.states = true;
        let (incoming, mut views) = (
            Vec::from_iter(from_outputs.into_iter().map(Some)),
            Vec::from_iter(of_states.iter_mut().map(|array| array.view_mut())),
        );
        scan.backward(&reads, &tape, &incoming, &mut views, &mut gradients).unwrap();
        drop(gradients);
        [outputs, dynamic(states), of_parameters, of_inputs, dynamic(of_given), dynamic(of_states)].concat()
    }

    /// Only every `stride`-th gradient of the parameters, the inputs and the given is asked for. The others are empty.
    fn on_gpu<T: Element + Value>(&self, gpu: &Gpu, resets: Option<&Tensor>, stride: usize) -> Answer {
        let own = |arrays: &[ArrayD<f64>]| {
            Vec::from_iter(arrays.iter().map(|array| gpu.upload(&array.mapv(narrow::<T>)).unwrap()))
        };
        let wide = |arrays: &[Array2<f64>]| {
            Vec::from_iter(arrays.iter().map(|array| gpu.upload(&array.mapv(narrow::<f32>)).unwrap()))
        };
        let tensors = [own(&self.parameters), own(&self.inputs), own(&dynamic(self.given.clone()))];
        let [parameters, inputs, given] = tensors.each_ref().map(Vec::from_iter);
        let optional = [wide(&self.states), own(&self.from_outputs), wide(&self.from_states)];
        let [states, from_outputs, from_states] =
            optional.each_ref().map(|tensors| Vec::from_iter(tensors.iter().map(Some)));
        let scan = Scan::new(&self.program, &parameters, T::DTYPE).unwrap().reversed(self.reverse);
        let reads = ScanInputs::new(&self.layout, &inputs, &given).with_resets(resets);

        let result = scan.forward(gpu, &reads, &states, true).unwrap();
        let mut wanted = scan.wanted(false);
        let flags = wanted.parameters.iter_mut().chain(&mut wanted.inputs).chain(&mut wanted.given);
        flags.step_by(stride).for_each(|flag| *flag = true);
        let (gradients, of_states) =
            scan.backward(gpu, &reads, &result.tape.unwrap(), &from_outputs, &from_states, &wanted).unwrap();
        let download = |tensor: Option<Tensor>| match tensor {
            None => ArrayD::zeros(vec![0]),
            Some(tensor) if tensor.dtype() == DType::F32 => gpu.download::<f32>(&tensor).unwrap().mapv(widen),
            Some(tensor) => gpu.download::<T>(&tensor).unwrap().mapv(widen),
        };
        let values = result.outputs.into_iter().chain(result.states).map(Some);
        let chosen = gradients.parameters.into_iter().chain(gradients.inputs).chain(gradients.given);
        values.chain(chosen).chain(of_states.into_iter().map(Some)).map(download).collect()
    }

    /// `tolerance` is of each array's largest magnitude, or of 1.
    #[track_caller]
    fn compare(&self, found: &Answer, expected: &Answer, tolerance: f64) {
        assert_eq!(found.len(), expected.len());
        for (index, (found, expected)) in
            found.iter().zip(expected).enumerate().filter(|(_, (found, _))| found.shape() != [0])
        {
            let (error, scale) = (distance(found, expected), expected.fold(1f64, |most, value| most.max(value.abs())));
            assert!(
                error <= tolerance * scale,
                "array {index} is off by {error} of {scale}\n{:?}\n{}",
                self.layout,
                self.program
            );
        }
    }

    #[track_caller]
    fn check<T: Element + Value>(&self, gpu: &Gpu, tolerance: f64) {
        self.compare(&self.on_gpu::<T>(gpu, None, 1), &self.on_cpu(), tolerance);
    }
}

/// Every form of some lengths, and a mask.
fn layouts(rng: &mut Rng) -> Vec<Layout> {
    let mask = Layout::masked(&random(rng, (4, 5), |x| x > -0.2), rng.bool()).unwrap();
    all_forms(&[3, 0, 4, 1, 3], 1).into_iter().chain([mask]).collect()
}

#[test]
fn random_programs_agree_with_the_cpu_in_values_and_gradients() {
    let count =
        std::env::var("UNPAD_CUDA_PROGRAMS").map_or(3 * programs::COVERING_SEEDS, |count| count.parse().unwrap());
    for seed in 0..count {
        let (program, mut rng) = (programs::random(seed), Rng::with_seed(seed));
        emulator::seed(seed);
        let layouts = layouts(&mut rng);
        for (layout, reverse) in layouts.iter().cycle().skip(seed as usize).zip([false, true]) {
            Case::new::<f32>(&program, layout, reverse, &mut rng).check::<f32>(&gpu(), 1e-4);
        }
    }
}

#[test]
fn a_gradient_is_the_same_on_every_run_and_whichever_others_are_wanted() {
    for seed in [1, 2] {
        let mut rng = Rng::with_seed(seed);
        let case = Case::new::<f32>(&programs::random(seed), &layouts(&mut rng)[0], false, &mut rng);
        let first = case.on_gpu::<f32>(&gpu(), None, 1);
        for stride in [1, 3] {
            emulator::seed(seed + stride as u64);
            case.compare(&case.on_gpu::<f32>(&gpu(), None, stride), &first, 0.0);
        }
    }
}

/// Two dependent products, one of them with a given row, and a layer norm.
fn normed_cell(hidden: usize, expanded: usize) -> Program {
    let builder = ProgramBuilder::new();
    let (x, mask, h) = (builder.input("x", 5), builder.given("mask", hidden), builder.state("h", hidden));
    let [ih, hh, down] = [("ih", 2 * expanded, 5), ("hh", 2 * expanded, hidden), ("down", hidden, expanded)]
        .map(|(name, rows, columns)| builder.matrix(name, rows, columns));
    let sums = (x.linear(&ih) + (h * mask).linear(&hh)).layer_norm(1e-5) * builder.vector("gain", 2 * expanded);
    let [gate, candidate] = sums.chunks();
    let next = ((gate.sigmoid() * candidate.tanh()).linear(&down) + h).tanh();
    builder.update(h, next);
    builder.output("y", next);
    builder.finish().unwrap()
}

fn built_in(cell: Cell, hidden: usize) -> Signature {
    Signature { biases: [true; 2], ..Signature::new(cell, 5, hidden) }
}

#[test]
fn sixteen_bit_programs_are_within_a_few_roundings() {
    let mut rng = Rng::with_seed(5);
    let projected = Signature { projection: Some(6), peepholes: true, ..built_in(Cell::lstm(), 11) }.program().unwrap();
    let reset_first = built_in(Cell::Gru(Gru { linear_before_reset: false, ..Gru::default() }), 11).program().unwrap();
    let layouts = layouts(&mut rng);
    Case::new::<f16>(&normed_cell(7, 12), &layouts[0], true, &mut rng)
        .check::<f16>(&gpu(), 8.0 * f64::from(f16::EPSILON));
    Case::new::<f16>(&projected, &layouts[4], false, &mut rng).check::<f16>(&gpu(), 4.0 * f64::from(f16::EPSILON));
    Case::new::<bf16>(&reset_first, &layouts[2], true, &mut rng).check::<bf16>(&gpu(), 4.0 * f64::from(bf16::EPSILON));
}

#[test]
fn a_row_too_wide_for_shared_memory_spills() {
    let (mut rng, layout) = (Rng::with_seed(6), Layout::concatenated(&[2; 9]).unwrap());
    Case::new::<f32>(&normed_cell(3, 4000), &layout, false, &mut rng).check::<f32>(&gpu(), 1e-4);
    // Fewer blocks than rows, so each takes several in turn.
    assert!(launches("step").iter().any(|launch| launch.blocks == [8, 1]));
}

#[test]
fn batches_without_steps_or_sequences_keep_their_states() {
    for layout in [&[0, 0][..], &[]].into_iter().flat_map(|lengths| all_forms(lengths, 1)) {
        Case::new::<f32>(&programs::random(0), &layout, false, &mut Rng::with_seed(7)).check::<f32>(&gpu(), 0.0);
    }
}

#[test]
fn a_step_is_one_product_and_one_kernel_and_the_rest_is_hoisted() {
    let (steps, program) = (6, built_in(Cell::lstm(), 11).program().unwrap());
    let layout = Layout::concatenated(&[steps, 2]).unwrap().to_form(Form::Packed).unwrap();
    launches("");
    Case::new::<f32>(&program, &layout, false, &mut Rng::with_seed(8)).check::<f32>(&gpu(), 1e-5);
    let all = launches("");
    let count = |part: &str| all.iter().filter(|launch| launch.name.contains(part)).count();
    // Beside the steps' own: that of the input, that of its gradient, and one for each of the four parameters.
    assert_eq!(count("cublas"), 2 * steps + 6, "{all:?}");
    // A step of the derivative ends with its product, whose result one more kernel carries over.
    assert_eq!(count("step"), 3 * steps, "{all:?}");
}

#[test]
fn a_reset_cuts_a_sequence_in_two() {
    let (gpu, mut rng) = (gpu(), Rng::with_seed(9));
    let program = built_in(Cell::lstm(), 11).program().unwrap();
    let (whole, pieces) = (Layout::concatenated(&[5, 3]).unwrap(), Layout::concatenated(&[2, 3, 3]).unwrap());
    let resets = gpu.upload(&[false, false, true, false, false, true, false, false]).unwrap();
    for reverse in [false, true] {
        let case = Case::new::<f32>(&program, &whole, reverse, &mut rng);
        // For each piece, the sequence whose initial state it has and whose final one it gives. Row 2 is zeros.
        let (firsts, lasts) = if reverse { ([2, 0, 1], [0, 2, 1]) } else { ([0, 2, 2], [2, 0, 1]) };
        let select = |array: &Array2<f64>, rows: &[usize]| {
            let mut padded = array.clone();
            padded.push_row(Array::zeros(array.ncols()).view()).unwrap();
            padded.select(Axis(0), rows)
        };
        let cut = Case {
            layout: pieces.clone(),
            states: case.states.iter().map(|state| select(state, &firsts)).collect(),
            from_states: case.from_states.iter().map(|state| select(state, &lasts)).collect(),
            ..case.clone()
        };
        let mut expected = cut.on_cpu();
        for (index, sources) in [(1, lasts), (2, lasts), (8, firsts), (9, firsts)] {
            let rows = [0, 1].map(|sequence| sources.iter().position(|&source| source == sequence).unwrap_or(3));
            expected[index] = select(&expected[index].clone().into_dimensionality::<Ix2>().unwrap(), &rows).into_dyn();
        }
        case.compare(&case.on_gpu::<f32>(&gpu, Some(&resets), 1), &expected, 1e-5);
    }
}

#[test]
fn a_cell_of_ones_own_runs_in_one_launch_if_it_has_the_shape() {
    let builder = ProgramBuilder::new();
    let (u, scale, memory, h) =
        (builder.input("u", 22), builder.given("scale", 11), builder.state("c", 11), builder.state("h", 11));
    let [gate, candidate] = (u + h.linear(&builder.matrix("hh", 22, 11))).chunks();
    let next = memory * gate.sigmoid() + candidate.tanh() * scale;
    builder.update(memory, next);
    builder.update(h, next.tanh());
    builder.output("y", next);
    let case =
        Case::new::<f32>(&builder.finish().unwrap(), &all_forms(&[3, 0, 5], 1)[1], true, &mut Rng::with_seed(10));
    let expected = case.on_cpu();
    for (gpu, kernel) in [(gpu(), "persistent"), (NO_SHARED_MEMORY.gpu(), "step")] {
        let upload = |array: ArrayD<f64>| gpu.upload(&array.mapv(narrow::<f32>)).unwrap();
        let all =
            [case.parameters.clone(), case.inputs.clone(), dynamic(case.given.clone()), dynamic(case.states.clone())];
        let [hh, u, scale, memory, h] = &Vec::from_iter(all.concat().into_iter().map(upload))[..] else { panic!() };
        let (parameters, inputs, given) = ([hh], [u], [scale]);
        let scan = Scan::new(&case.program, &parameters, DType::F32).unwrap().reversed(true);
        let result = scan
            .forward(&gpu, &ScanInputs::new(&case.layout, &inputs, &given), &[Some(memory), Some(h)], false)
            .unwrap();
        let found =
            result.outputs.iter().chain(&result.states).map(|tensor| gpu.download::<f32>(tensor).unwrap().mapv(widen));
        case.compare(&found.collect(), &expected[..3].to_vec(), 1e-5);
        assert!(!launches(kernel).is_empty() && expected[0].slice(s![1, .., ..]).iter().all(|&value| value == 0.0));
    }
}

#[test]
fn arrays_that_do_not_fit_the_program_are_refused() {
    let (gpu, layout) = (gpu(), Layout::concatenated(&[1, 2]).unwrap());
    let program = Signature::new(Cell::gru(), 4, 2).program().unwrap();
    let zeros = |shape: &[usize]| gpu.upload(&Array::<f32, _>::zeros(shape)).unwrap();
    let (ih, hh, x) = (zeros(&[6, 4]), zeros(&[6, 2]), zeros(&[3, 4]));
    let (parameters, inputs) = ([&ih, &hh], [&x]);
    refused(Scan::new(&program, &[&ih, &ih], DType::F32), ErrorKind::Weights, "weight_hh has shape [6, 4]");
    refused(Scan::new(&program, &parameters, DType::F64), ErrorKind::Unsupported, "float64");
    let (scan, reads) = (Scan::new(&program, &parameters, DType::F32).unwrap(), ScanInputs::new(&layout, &inputs, &[]));
    refused(
        Scan::new(&program, &parameters, DType::F16).unwrap().forward(&gpu, &reads, &[None], false),
        ErrorKind::Argument,
        "weight_ih is float32",
    );
    refused(
        scan.forward(&gpu, &ScanInputs::new(&layout, &[&hh], &[]), &[None], false),
        ErrorKind::Shape,
        "x has shape [6, 2]",
    );
    refused(scan.forward(&gpu, &reads, &[], false), ErrorKind::Argument, "0 arrays for the states");
    refused(scan.forward(&gpu, &reads, &[Some(&x)], false), ErrorKind::Shape, "the state h has shape [3, 4]");
    refused(scan.forward(&gpu, &reads.with_resets(Some(&x)), &[None], false), ErrorKind::Argument, "must be bool");
    refused(
        scan.backward(&gpu, &reads, &x, &[None], &[None], &scan.wanted(true)),
        ErrorKind::Shape,
        "the tape has shape",
    );
}
