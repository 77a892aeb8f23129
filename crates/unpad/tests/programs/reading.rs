//! A description's meaning, one sequence and one number at a time. It shares nothing with lowering or the kernels.

use unpad::Function::*;
use unpad::ndarray::ArrayD;
use unpad_model::program::{Block, Description, Node, Op};

pub type Numbers = Vec<f64>;

fn function(function: unpad::Function, [a, b, c]: [f64; 3]) -> f64 {
    match function {
        Identity => a,
        Neg => -a,
        Abs => a.abs(),
        Sign => f64::from(a > 0.0) - f64::from(a < 0.0),
        Floor => a.floor(),
        Round => a.round_ties_even(),
        Sqrt => a.sqrt(),
        Exp => a.exp(),
        Expm1 => a.exp_m1(),
        Log => a.ln(),
        Log1p => a.ln_1p(),
        Sin => a.sin(),
        Cos => a.cos(),
        Erf => {
            let terms = (0..60).scan(a, |term, n| {
                let own = *term / f64::from(2 * n + 1);
                *term *= -a * a / f64::from(n + 1);
                Some(own)
            });
            terms.sum::<f64>() * std::f64::consts::FRAC_2_SQRT_PI
        }
        Sigmoid => 1.0 / (1.0 + (-a).exp()),
        Tanh => a.tanh(),
        Relu => a.max(0.0),
        Softplus => a.exp().ln_1p(),
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        Pow => a.powf(b),
        Max | AtLeast => a.max(b),
        Min | AtMost => a.min(b),
        Less => (a < b).into(),
        LessEqual => (a <= b).into(),
        Equal => (a == b).into(),
        MulAdd => a * b + c,
        Select => [b, c][usize::from(a == 0.0)],
        _ => panic!("{function:?} has no reading"),
    }
}

/// One step: advances `states`, and gives the outputs.
pub fn step(
    program: &Description,
    parameters: &[ArrayD<f64>],
    inputs: &[Numbers],
    given: &[Numbers],
    states: &mut Vec<Numbers>,
) -> Vec<Numbers> {
    let mut values: Vec<Numbers> = Vec::new();
    for Node { op, operands, width } in &program.nodes {
        let x = operands.first().map_or(&[][..], |&operand| &values[operand]);
        let group = |column: usize| x.chunks(x.len() / width).nth(column).unwrap().iter().copied();
        let column = |column: usize| match *op {
            Op::Input(index) => inputs[index][column],
            Op::Given(index) => given[index][column],
            Op::State(index) => states[index][column],
            Op::Vector(index) => parameters[index][[column]],
            Op::Constant(number) => number.get(),
            Op::Product(Block { parameter, ref rows, ref columns, transposed }) => {
                let weight = |term: usize| {
                    let [row, own] = if transposed { [column, term] } else { [term, column] };
                    parameters[parameter][[rows.start + row, columns.start + own]]
                };
                x.iter().enumerate().map(|(term, value)| value * weight(term)).sum()
            }
            Op::Apply(own) => function(own, [0, 1, 2].map(|at| operands.get(at).map_or(0.0, |&of| values[of][column]))),
            Op::Slice(start) => x[start + column],
            Op::Concat => *operands.iter().flat_map(|&part| &values[part]).nth(column).unwrap(),
            Op::Sum => group(column).sum(),
            Op::Largest => group(column).fold(f64::MIN, f64::max),
            Op::Spread => x[column / (width / x.len())],
            Op::Cumsum { groups, from_last } => {
                let (size, first) = (width / groups, column - column % (width / groups));
                if from_last { &x[column..first + size] } else { &x[first..=column] }.iter().sum()
            }
            Op::Gather(ref columns) => x[columns[column]],
            Op::Detach | Op::Custom => x[column],
            Op::Seed(_) => f64::NAN,
            _ => panic!("{op:?} is not written in a description"),
        };
        values.push((0..*width).map(column).collect());
    }
    *states = program.updates.iter().map(|&value| values[value].clone()).collect();
    program.results.iter().map(|&value| values[value].clone()).collect()
}
