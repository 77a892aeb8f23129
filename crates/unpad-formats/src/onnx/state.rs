//! What a model says about the state that its recurrent nodes start from.

use std::collections::HashSet;

use ndarray::{Array3, Axis, Ix3};
use unpad_model::Result;
use unpad_model::layers::InitialState;
use unpad_model::memory::filled;

use super::fold::Folder;
use super::graph::{Node, Origin};
use super::layer::Layer;

/// The inputs `initial_h` and `initial_c`.
const INPUTS: [usize; 2] = [5, 6];

/// Exporters repeat a state over a batch of unknown size. It must come out the same for these two sizes.
const TRIAL_SIZES: [i64; 2] = [2, 3];

/// The most values that are followed back from one state.
const MAX_STEPS: usize = 256;

/// Operators whose result is not zero where all of their inputs are.
const NOT_ZERO: [&str; 12] = [
    "Cos",
    "Cosh",
    "Exp",
    "EyeLike",
    "HardSigmoid",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Sigmoid",
    "Softmax",
    "Softplus",
];

/// One input of one node.
enum Part {
    Zero,
    /// It comes from the graph's inputs, so it is the caller's to give.
    Given,
    /// `[directions, rows, hidden]`, with one row if all sequences start alike.
    Stored(Array3<f64>),
    /// Stored values other than zero go into it, in a way that we cannot follow.
    Unknown,
}

/// The initial state of the stack of `nodes`, which are in order from the bottom.
pub(super) fn initial_state<'g>(nodes: &[(&Node<'g>, &Layer)], folder: &mut Folder<'g>) -> Result<InitialState<f64>> {
    let bottom = nodes[0].1;
    let directions = bottom.operator.directions.len();
    // For `h` and for an LSTM's `c`, a part for each node.
    let mut states = Vec::new();
    for &input in &INPUTS[..1 + usize::from(bottom.is_lstm())] {
        let part = |&(node, layer): &(&Node, &Layer)| {
            node.input(input).map_or(Ok(Part::Zero), |value| part(value, layer, folder))
        };
        states.push(nodes.iter().map(part).collect::<Result<Vec<_>>>()?);
    }

    let parts = || states.iter().flatten();
    let counts = || parts().filter_map(|part| if let Part::Stored(array) = part { Some(array.dim().1) } else { None });
    if parts().any(|part| matches!(part, Part::Unknown)) {
        return Ok(InitialState::Unknown);
    }
    let Some(rows) = counts().max() else { return Ok(InitialState::Zero) };
    if parts().any(|part| matches!(part, Part::Given)) || counts().any(|count| count != 1 && count != rows) {
        return Ok(InitialState::Unknown);
    }
    let mut arrays = Vec::new();
    for parts in &states {
        let shape = [nodes.len() * directions, rows, bottom.hidden];
        folder.data.budget.spend_on(&shape)?;
        let mut array = filled(shape, 0.0)?;
        for (mut block, part) in array.axis_chunks_iter_mut(Axis(0), directions).zip(parts) {
            if let Part::Stored(stored) = part {
                block.assign(stored);
            }
        }
        arrays.push(array);
    }
    Ok(InitialState::Stored(arrays))
}

fn part(value: usize, layer: &Layer, folder: &mut Folder) -> Result<Part> {
    let [Ok(first), Ok(second)] = TRIAL_SIZES.map(|size| folder.value_with_unknown_sizes(value, size)) else {
        return trace(value, folder);
    };
    folder.data.budget.spend(8 * (first.values.len() + second.values.len()) as u64)?;
    if first.values.iter().chain(&second.values).all(|&value| value == 0.0) {
        return Ok(Part::Zero);
    }
    let [first, second] = [first, second].map(|tensor| {
        let order = if layer.operator.batch_first { [1, 0, 2] } else { [0, 1, 2] };
        let array = tensor.values.into_dimensionality::<Ix3>().ok()?.permuted_axes(order);
        let (directions, rows, hidden) = array.dim();
        if (directions, hidden) != (layer.operator.directions.len(), layer.hidden) || rows == 0 {
            return None;
        }
        let is_repeated = array.axis_iter(Axis(1)).all(|row| row == array.index_axis(Axis(1), 0));
        Some(array.view().split_at(Axis(1), if is_repeated { 1 } else { rows }).0.to_owned())
    });
    // NaN, which stands for an unknown size, equals nothing.
    Ok(first.filter(|first| Some(first) == second.as_ref()).map_or(Part::Unknown, Part::Stored))
}

/// The values whose elements reach this `output` of `node`, and whether they do so as they are or in a sum.
fn sources<'n>(node: &'n Node, output: usize) -> (&'n [Option<usize>], bool) {
    let inputs = &node.inputs[..];
    match node.op() {
        "Shape" | "Size" | "ConstantOfShape" => (&[], true),
        "Add" | "Concat" | "Sub" => (inputs, true),
        "If" => (node.branches.get(output).map_or(&[], Vec::as_slice), true),
        "Where" => (inputs.get(1..).unwrap_or_default(), true),
        "Cast" | "CastLike" | "DequantizeLinear" | "Expand" | "Flatten" | "Gather" | "Identity" | "QuantizeLinear"
        | "Reshape" | "Slice" | "Split" | "Squeeze" | "Tile" | "Transpose" | "Unsqueeze" => {
            (inputs.get(..1).unwrap_or_default(), true)
        }
        _ => (inputs, false),
    }
}

/// Whether `value` is computed from the elements of an input of the graph.
fn reads_an_input(value: usize, folder: &mut Folder) -> Result<bool> {
    let (mut pending, mut seen) = (vec![value], HashSet::new());
    while let Some(value) = pending.pop() {
        match folder.graph.values[value].origin {
            Origin::Unknown => return Ok(true),
            Origin::Initializer(_) => {}
            Origin::Output(node, output) => {
                let inputs = sources(&folder.graph.nodes[node], output).0;
                folder.data.budget.spend(16 * inputs.len() as u64)?;
                pending.extend(inputs.iter().flatten().filter(|&&input| seen.insert(input)));
            }
        }
    }
    Ok(false)
}

/// Whether `node` adds a bias to a product.
fn is_linear_layer(node: &Node, folder: &Folder) -> bool {
    let is_product = |&input: &usize| folder.graph.maker(input).is_some_and(|(_, maker)| maker.op() == "MatMul");
    node.op() == "Add" && node.inputs.iter().flatten().any(is_product)
}

/// The inputs of a `Mul` that may be a stored state: they come from no input, and are more than one number.
fn stored_factors(node: &Node, folder: &mut Folder) -> Result<Vec<usize>> {
    let mut factors = Vec::new();
    for &input in node.inputs.iter().flatten().filter(|_| node.op() == "Mul") {
        if !reads_an_input(input, folder)? && !folder.value(input).is_ok_and(|factor| factor.values.len() == 1) {
            factors.push(input);
        }
    }
    Ok(factors)
}

/// Follows a `state` that cannot be computed back to what it is made of.
fn trace(state: usize, folder: &mut Folder) -> Result<Part> {
    let graph = folder.graph;
    let (mut pending, mut seen, mut found) = (vec![state], HashSet::new(), Part::Zero);
    for _ in 0..MAX_STEPS {
        let Some(value) = pending.pop() else { return Ok(found) };
        let stored = match (folder.value(value), graph.values[value].origin) {
            (Ok(tensor), _) => tensor,
            (Err(error), Origin::Initializer(_)) => return Err(error),
            (Err(_), Origin::Unknown) => {
                found = Part::Given;
                continue;
            }
            (Err(_), Origin::Output(node, output)) => {
                let maker = &graph.nodes[node];
                let (inputs, is_passed_on) = sources(maker, output);
                // What an encoder makes of the input has weights behind it, but is no stored state.
                if (!is_passed_on || is_linear_layer(maker, folder)) && reads_an_input(value, folder)? {
                    found = Part::Given;
                    pending.extend(stored_factors(maker, folder)?.into_iter().filter(|&factor| seen.insert(factor)));
                    continue;
                }
                if NOT_ZERO.contains(&maker.op()) {
                    return Ok(Part::Unknown);
                }
                pending.extend(inputs.iter().flatten().take(MAX_STEPS).filter(|&&input| seen.insert(input)));
                let fill = maker.attribute("value").filter(|_| maker.op() == "ConstantOfShape");
                let Some(fill) = fill.and_then(|fill| fill.tensor.as_deref()) else { continue };
                folder.data.read(fill)?
            }
        };
        folder.data.budget.spend(stored.values.len() as u64)?;
        if stored.values.iter().any(|&value| value != 0.0) {
            return Ok(Part::Unknown);
        }
    }
    Ok(Part::Unknown)
}
