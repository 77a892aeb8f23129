//! Rewrites that leave every value what it was, but for the order of a sum.

use super::graph::{Graph, Visit};
use super::{LINE, Stage};
use crate::program::{Block, FastPath, Function, Nodes, Op, Row, Value};

/// Puts a hand-written body in place of the operations that it computes.
pub(super) fn take_fast_path(graph: &Graph, FastPath { body, operands, results }: &FastPath) -> Graph {
    let nodes = Nodes::default();
    graph.rewrite(&nodes, |visit| {
        let part = results.iter().position(|&result| result == visit.value)?;
        Some(nodes.body(*body, &Vec::from_iter(operands.iter().map(|&operand| visit.row(operand))))[part])
    })
}

/// Drops what only says how to differentiate.
pub(super) fn drop_gradient_marks(graph: &Graph) -> Graph {
    graph.rewrite(&Nodes::default(), |visit| {
        matches!(visit.node.op, Op::Detach | Op::Custom).then(|| visit.row(visit.node.operands[0]))
    })
}

/// Leaves no slice of a slice, of a join or of a constant, and no join within a join.
pub(super) fn resolve_columns(graph: &Graph) -> Graph {
    let nodes = Nodes::default();
    graph.rewrite(&nodes, |visit| match (&visit.node.op, &visit.operands()[..]) {
        (Op::Slice(start), &[whole]) => Some(slice(whole, *start, visit.node.width)),
        (Op::Concat, parts) => {
            let flat =
                parts.iter().flat_map(|&part| if part.op() == Op::Concat { part.operands() } else { vec![part] });
            Some(nodes.concat(&Vec::from_iter(flat)))
        }
        (Op::Spread, &[groups]) => match groups.op() {
            constant @ Op::Constant(_) => Some(nodes.push(constant, &[], visit.node.width)),
            _ => Some(groups.spread(visit.node.width)),
        },
        (Op::Apply(Function::Identity), &[operand]) => Some(operand),
        _ => None,
    })
}

/// `whole` is resolved already, so this recurses twice at most.
fn slice(whole: Row, start: usize, width: usize) -> Row {
    match whole.op() {
        Op::Constant(number) => whole.nodes.constant(number.get(), width),
        Op::Slice(first) => slice(whole.operands()[0], first + start, width),
        Op::Concat => {
            let mut first = 0;
            let pieces = whole.operands().into_iter().filter_map(|part| {
                let overlap = start.max(first) - first..(start + width).saturating_sub(first).min(part.width());
                first += part.width();
                (!overlap.is_empty()).then(|| slice(part, overlap.start, overlap.len()))
            });
            whole.nodes.concat(&Vec::from_iter(pieces))
        }
        _ => whole.slice(start..start + width),
    }
}

/// Turns a product of `[x, h]` into one of `x` and one of `h`, so that the first can be hoisted.
pub(super) fn split_products(graph: &Graph) -> Graph {
    let (nodes, earliest) = (Nodes::default(), graph.earliest());
    graph.rewrite(&nodes, |visit| {
        let Op::Product(block) = &visit.node.op else { return None };
        let left = Some(&graph.nodes[visit.node.operands[0]]).filter(|left| left.op == Op::Concat)?;
        let mut first = 0;
        let products = left.operands.chunk_by(|&a, &b| earliest[a] == earliest[b]).map(|run| {
            let piece = nodes.concat(&Vec::from_iter(run.iter().map(|&part| visit.row(part))));
            first += piece.width();
            piece.times(block.for_terms(first - piece.width()..first))
        });
        products.reduce(|sum, product| sum + product)
    })
}

/// Lets each product of a sum start from the terms before it, and merges a multiplication into the addition after it.
///
/// A sum with a product is put in order of stage, so that all of it that needs no state is hoisted.
pub(super) fn fuse_sums(graph: &Graph) -> Graph {
    let sums = Sums { graph, uses: graph.uses(), earliest: graph.earliest() };
    let mut is_inner = vec![false; graph.nodes.len()];
    for (value, node) in graph.nodes.iter().enumerate() {
        if node.op == Op::Apply(Function::Add) && sums.uses[value] > 0 {
            node.operands.iter().for_each(|&term| is_inner[term] = sums.is_only(term, Function::Add));
        }
    }
    graph.rewrite(&Nodes::default(), |visit| {
        let (Op::Apply(Function::Add), &[a, b]) = (&visit.node.op, &visit.node.operands[..]) else { return None };
        let terms = if is_inner[visit.value] { Vec::new() } else { sums.terms([a, b]) };
        if terms.iter().any(|&term| sums.only_product(term).is_some()) {
            return sums.chain(visit, terms);
        }
        let stage = sums.earliest[visit.value];
        let (sum, term) = if sums.merges(a, stage) { (b, a) } else { (a, b) };
        Some(sums.add(visit, visit.row(sum), term, stage))
    })
}

struct Sums<'g> {
    graph: &'g Graph,
    uses: Vec<usize>,
    earliest: Vec<Stage>,
}

impl Sums<'_> {
    /// Whether `value` is a `function` that nothing else reads.
    fn is_only(&self, value: Value, function: Function) -> bool {
        self.uses[value] == 1 && self.graph.nodes[value].op == Op::Apply(function)
    }

    /// The block of `value`, if it is a product from zero that nothing else reads.
    fn only_product(&self, value: Value) -> Option<&Block> {
        let node = &self.graph.nodes[value];
        match &node.op {
            Op::Product(block) if self.uses[value] == 1 && node.operands.len() == 1 => Some(block),
            _ => None,
        }
    }

    /// Whether `term` is a multiplication that can be done by an addition at `stage`, without being done more often.
    fn merges(&self, term: Value, stage: Stage) -> bool {
        self.is_only(term, Function::Mul) && self.earliest[term] == stage
    }

    /// The terms of `a + b`, from the left.
    fn terms(&self, [a, b]: [Value; 2]) -> Vec<Value> {
        let (mut terms, mut pending) = (Vec::new(), vec![b, a]);
        while let Some(term) = pending.pop() {
            if self.is_only(term, Function::Add) {
                pending.extend(self.graph.nodes[term].operands.iter().rev());
            } else {
                terms.push(term);
            }
        }
        terms
    }

    fn add<'n>(&self, visit: &Visit<'_, 'n>, sum: Row<'n>, term: Value, stage: Stage) -> Row<'n> {
        if !self.merges(term, stage) {
            return sum + visit.row(term);
        }
        let factors = &self.graph.nodes[term].operands;
        sum.nodes.apply(Function::MulAdd, &[visit.row(factors[0]), visit.row(factors[1]), sum])
    }

    fn chain<'n>(&self, visit: &Visit<'_, 'n>, mut terms: Vec<Value>) -> Option<Row<'n>> {
        // After the first stage's own, a stage's products come first: they then wait for no map.
        let first_stage = terms.iter().map(|&term| self.earliest[term]).min()?;
        terms.sort_by_key(|&term| {
            let stage = self.earliest[term];
            (stage, self.only_product(term).is_some() == (stage == first_stage))
        });
        let mut sum = visit.row(terms[0]);
        for pair in terms.windows(2) {
            let (before, term) = (pair[0], pair[1]);
            // A product reads its start in whole lines, which only rows that the engine lays out are padded to.
            let is_padded = sum.width().is_multiple_of(LINE)
                || self.earliest[before] == Stage::Once
                || matches!(sum.op(), Op::Product(_) | Op::Apply(_));
            sum = match self.only_product(term).filter(|_| is_padded) {
                Some(block) => {
                    let left = visit.row(self.graph.nodes[term].operands[0]);
                    sum.nodes.push(Op::Product(block.clone()), &[left, sum], sum.width())
                }
                None => self.add(visit, sum, term, self.earliest[term]),
            };
        }
        Some(sum)
    }
}
