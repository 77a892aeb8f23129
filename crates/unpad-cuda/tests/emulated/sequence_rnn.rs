//! The bidirectional sequence RNN. To the oracle, an aux input is more columns of the input.

use fastrand::Rng;
use unpad::ndarray::{Array, Array3, Axis, concatenate, s};
use unpad::{Activation, Cell, ErrorKind, Layout, Stack, Weights};
use unpad_cuda::{Gpu, SequenceRnn, SequenceRnnWeights, Tensor};

use crate::emulator::{NO_SHARED_MEMORY, SMALL, gpu};
use crate::problem::{arranged, distance, run_oracle};
use crate::{all_forms, random, refused};

const INPUTS: usize = 5;
const AUX_INPUTS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Linking {
    Plain,
    Cross,
    Parallel,
}

fn check(gpu: &Gpu, rng: &mut Rng, layout: &Layout, linking: Linking, units: [usize; 2], merge: bool) {
    let upload = |array: unpad::ndarray::ArrayViewD<f64>| gpu.upload(&array.mapv(|value| value as f32)).unwrap();
    let both = random(rng, (layout.tokens(), INPUTS + AUX_INPUTS), |x| x);
    let [input, aux] = [s![.., ..INPUTS], s![.., INPUTS..]].map(|columns| both.slice(columns).to_owned());
    let [(fw, fw_state, fw_expected), (bw, bw_state, bw_expected)] = [0, 1].map(|side| {
        let (units, swapped) = (units[side], linking == Linking::Parallel && side == 1);
        let read = if linking == Linking::Cross {
            &both
        } else if swapped {
            &aux
        } else {
            &input
        };
        let [weight_ih, weight_hh] = [read.ncols(), units].map(|columns| random(rng, (units, columns), |x| x / 3.0));
        let (bias, mut h) = (random(rng, units, |x| x), random(rng, (1, layout.batch(), units), |x| x));
        let (main, aux) = weight_ih.view().split_at(Axis(1), INPUTS.min(read.ncols()));
        let on_gpu = SequenceRnnWeights {
            weights: upload(main.into_dyn()),
            recurrent_weights: upload(weight_hh.view().into_dyn()),
            bias: upload(bias.view().into_dyn()),
            aux_weights: (linking == Linking::Cross).then(|| upload(aux.into_dyn())),
        };
        let state = upload(h.index_axis(Axis(0), 0).into_dyn());
        let mut weights = Weights::new(Cell::simple(Activation::Tanh), weight_ih, weight_hh);
        (weights.bias_ih, weights.reverse) = (Some(bias.into()), side == 1);
        let no_c = &mut Array3::zeros((1, layout.batch(), 0));
        let output = run_oracle(&Stack::new(vec![weights]).unwrap(), read, layout, &mut h, no_c);
        (on_gpu, state, (arranged(&output, layout, 0.0), h.remove_axis(Axis(0)).into_dyn()))
    });

    let rnn = SequenceRnn::new(gpu, fw, bw, Activation::Tanh, linking == Linking::Parallel).unwrap();
    let [input, aux] = [input, aux].map(|rows| upload(arranged(&rows, layout, f64::NAN).view()));
    let aux = (linking != Linking::Plain).then_some(&aux);
    let found = rnn.run(gpu, &input, aux, layout, [Some(&fw_state), Some(&bw_state)], merge).unwrap();
    assert_eq!(found.bw_output.is_none(), merge);
    let mut pairs = vec![(found.fw_state, fw_expected.1), (found.bw_state, bw_expected.1)];
    let (fw, bw) = (fw_expected.0, bw_expected.0);
    match found.bw_output {
        Some(bw_output) => pairs.extend([(found.fw_output, fw), (bw_output, bw)]),
        None => pairs.push((found.fw_output, concatenate![Axis(fw.ndim() - 1), fw, bw])),
    }
    for (found, expected) in pairs {
        assert!(distance(&gpu.download::<f32>(&found).unwrap().mapv(f64::from), &expected) < 1e-5);
    }
}

#[test]
fn every_linking_width_and_form_matches_the_oracle_on_both_paths() {
    let mut rng = Rng::with_seed(1);
    for gpu in [SMALL.gpu(), NO_SHARED_MEMORY.gpu()] {
        for linking in [Linking::Plain, Linking::Cross, Linking::Parallel] {
            for layout in all_forms(&[3, 0, 5, 1], 1) {
                for (units, merge) in [([11, 11], true), ([11, 11], false), ([11, 4], true), ([4, 11], false)] {
                    check(&gpu, &mut rng, &layout, linking, units, merge);
                }
            }
        }
    }
}

#[test]
fn an_aux_input_and_its_weights_come_together() {
    let (gpu, layout) = (gpu(), Layout::concatenated(&[2]).unwrap());
    let zeros = |shape: &[usize]| gpu.upload(&Array::<f32, _>::zeros(shape)).unwrap();
    let side = |aux: bool| SequenceRnnWeights {
        weights: zeros(&[4, 5]),
        recurrent_weights: zeros(&[4, 4]),
        bias: zeros(&[4]),
        aux_weights: aux.then(|| zeros(&[4, 3])),
    };
    let run = |[fw, bw]: [bool; 2], parallel, aux: Option<Tensor>| {
        let rnn = SequenceRnn::new(&gpu, side(fw), side(bw), Activation::Relu, parallel)?;
        rnn.run(&gpu, &zeros(&[2, 5]), aux.as_ref(), &layout, [None; 2], false)
    };
    let aux = || Some(zeros(&[2, 3]));
    refused(run([true, false], false, aux()), ErrorKind::Argument, "both or neither");
    refused(run([true, true], true, aux()), ErrorKind::Argument, "takes no aux weights");
    refused(run([false, false], false, aux()), ErrorKind::Argument, "set `parallel_linking`");
    refused(run([true, true], false, None), ErrorKind::Argument, "aux_input is missing");
    refused(run([false, false], true, aux()), ErrorKind::Shape, "aux_input has shape [2, 3], but must be [2, 5]");
    let wrong = SequenceRnnWeights { recurrent_weights: zeros(&[4, 5]), ..side(false) };
    refused(
        SequenceRnn::new(&gpu, side(false), wrong, Activation::Relu, false),
        ErrorKind::Weights,
        "bw_recurrent_weights",
    );
}
