//! A program as text: its declarations, then one operation a line.

use std::fmt;

use super::{Block, Description, Function, Node, Op, Parameter, Port, Program, Value, description};

/// The declared name of what `node` reads, if it is a leaf.
fn declared<'p>(program: &'p Description, node: &Node) -> Option<&'p str> {
    Some(match node.op {
        Op::Input(index) => &program.inputs.get(index)?.name,
        Op::Given(index) => &program.given.get(index)?.name,
        Op::State(index) => &program.states.get(index)?.name,
        Op::Vector(index) => &program.parameters.get(index)?.name,
        _ => return None,
    })
}

fn name(program: &Description, value: Value) -> String {
    let node = &program.nodes[value];
    match node.op {
        Op::Constant(number) => number.into(),
        _ => declared(program, node).map_or_else(|| format!("v{value}"), str::to_owned),
    }
}

fn block(program: &Description, Block { parameter, rows, columns, transposed }: &Block) -> String {
    let Some(Parameter { name, shape }) = program.parameters.get(*parameter) else {
        return format!("parameter {parameter}");
    };
    let part =
        if shape[..] == [rows.len(), columns.len()] { String::new() } else { format!("[{rows:?}, {columns:?}]") };
    format!("{name}{part}{}", if *transposed { "ᵀ" } else { "" })
}

/// The right side of the line of `node`, whose operands are values of `program`.
pub(super) fn operation(program: &Description, node: &Node) -> String {
    let operands = Vec::from_iter(node.operands.iter().map(|&operand| name(program, operand)));
    let call = |callee: &dyn fmt::Debug| format!("{}({})", format!("{callee:?}").to_lowercase(), operands.join(", "));
    match (&node.op, &operands[..]) {
        (Op::Product(matrix), [left]) => format!("{left} · {}", block(program, matrix)),
        (Op::Slice(start), [whole]) => format!("{whole}[{start}..{}]", start.saturating_add(node.width)),
        (Op::Apply(Function::Add), [a, b]) => format!("{a} + {b}"),
        (Op::Apply(Function::Sub), [a, b]) => format!("{a} - {b}"),
        (Op::Apply(Function::Mul), [a, b]) => format!("{a} * {b}"),
        (Op::Apply(Function::Div), [a, b]) => format!("{a} / {b}"),
        (Op::Apply(function), _) => call(function),
        (op, _) => call(op),
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let program = description(self);
        for (kind, ports) in [("input", &program.inputs), ("given", &program.given), ("state", &program.states)] {
            for Port { name, width } in ports {
                writeln!(f, "{kind} {name} [{width}]")?;
            }
        }
        for Parameter { name, shape } in &program.parameters {
            writeln!(f, "parameter {name} {shape:?}")?;
        }
        for (value, node) in program.nodes.iter().enumerate() {
            if !node.operands.is_empty() || matches!(node.op, Op::Seed(_)) {
                writeln!(f, "  v{value} [{}] = {}", node.width, operation(program, node))?;
            }
        }
        for (kind, ports, values) in
            [("next", &program.states, &program.updates), ("output", &program.outputs, &program.results)]
        {
            for (port, &value) in ports.iter().zip(values) {
                writeln!(f, "{kind} {} = {}", port.name, name(program, value))?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
