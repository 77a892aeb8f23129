//! One derivative rule for each operation. Where a function has a corner, the choice is PyTorch's.

use std::f64::consts::FRAC_2_SQRT_PI;

use crate::program::{Block, Body, Function, Op, Row};

/// The gradient of each operand of `y = op(operands)`, from the gradient `g` of `y`. A missing one is zero.
pub(super) fn gradients<'n>(op: &Op, operands: &[Row<'n>], y: Row<'n>, g: Row<'n>) -> Vec<Option<Row<'n>>> {
    let Some(&x) = operands.first() else { return Vec::new() };
    let only = |gradient| vec![Some(gradient)];
    match op {
        Op::Apply(function) => of_function(*function, operands, y, g),
        Op::Product(block) => vec![Some(g.times(Block { transposed: !block.transposed, ..block.clone() })), Some(g)],
        Op::Concat => {
            let mut end = 0;
            let own_columns = |part: &Row| {
                end += part.width();
                Some(g.slice(end - part.width()..end))
            };
            operands.iter().map(own_columns).collect()
        }
        Op::Sum => only(g.spread(x.width())),
        Op::Spread => only(g.sum(x.width())),
        Op::Largest => {
            let is_largest = x.with(Function::Equal, y.spread(x.width()));
            only(is_largest * (g / is_largest.sum(y.width())).spread(x.width()))
        }
        &Op::Cumsum { groups, from_last } => only(g.then(Op::Cumsum { groups, from_last: !from_last }, x.width())),
        Op::Gather(columns) => only(g.then(Op::Scatter(columns.clone()), x.width())),
        Op::Detach => Vec::new(),
        _ => unreachable!("{op:?} is differentiated with its surroundings"),
    }
}

fn of_function<'n>(function: Function, operands: &[Row<'n>], y: Row<'n>, g: Row<'n>) -> Vec<Option<Row<'n>>> {
    use Function::*;
    let [a, b] = [0, 1].map(|index| operands.get(index).copied().unwrap_or(y));
    let zero = g.like(0.0);
    let only_if = |condition: Row<'n>, gradient: Row<'n>| condition.select(gradient, zero);
    let unless = |condition: Row<'n>, gradient: Row<'n>| condition.select(zero, gradient);
    let shared = || a.with(Equal, b).select(g * 0.5, g);
    let each = match function {
        Sign | Floor | Round | Less | LessEqual | Equal => vec![],
        Identity => vec![g],
        Neg => vec![-g],
        Abs => vec![g * a.apply(Sign)],
        Sqrt => vec![g / (y + y)],
        Exp => vec![g * y],
        Expm1 => vec![g * (y + 1.0)],
        Log => vec![g / a],
        Log1p => vec![g / (a + 1.0)],
        Sin => vec![g * a.apply(Cos)],
        Cos => vec![-(g * a.apply(Sin))],
        Erf => vec![g * ((-(a * a)).apply(Exp) * FRAC_2_SQRT_PI)],
        Sigmoid => vec![g * (y * (1.0 - y))],
        Tanh => vec![g * (1.0 - y * y)],
        Relu => vec![unless(y.with(LessEqual, zero), g)],
        Softplus => vec![g * a.sigmoid()],
        Add => vec![g, g],
        Sub => vec![g, -g],
        Mul => vec![g * b, g * a],
        MulAdd => vec![g * b, g * a, g],
        Div => vec![g / b, -(g / b * y)],
        Pow => {
            let is_flat = a.with(Equal, zero) * zero.with(LessEqual, b);
            vec![only_if(b, g * (b * a.with(Pow, b - 1.0))), unless(is_flat, g * (y * a.apply(Log)))]
        }
        Max => vec![unless(a.with(Less, b), shared()), unless(b.with(Less, a), shared())],
        Min => vec![unless(b.with(Less, a), shared()), unless(a.with(Less, b), shared())],
        AtLeast => vec![only_if(b.with(LessEqual, a), g), only_if(a.with(Less, b), g)],
        AtMost => vec![only_if(a.with(LessEqual, b), g), only_if(b.with(Less, a), g)],
        Select => return vec![None, Some(only_if(a, g)), Some(unless(a, g))],
    };
    each.into_iter().map(Some).collect()
}

/// The gradient of each operand of `body`, from its `parts` and their gradients `g`.
///
/// Only its next states have gradients: the gates are results so that the tape can keep them.
pub(super) fn of_body<'n>(body: Body, operands: &[Row<'n>], parts: &[Row<'n>], g: &[Row<'n>]) -> Vec<Row<'n>> {
    let (gradient, reads) = match body {
        Body::Lstm => (Body::LstmGradient, [&parts[..4], &[operands[4]], &g[4..]].concat()),
        Body::Gru => (Body::GruGradient, [&parts[..3], &[operands[2], operands[4]], &g[3..]].concat()),
        Body::LstmGradient | Body::GruGradient => unreachable!("a derivative is not differentiated"),
    };
    operands[0].nodes.body(gradient, &reads)
}
