//! Finds out which work threads can share by columns, and where they need not meet.

use std::ops::Range;

use super::{Instruction, LINE, Map, Pass, Phase, Product, Reduction};
use crate::program::{Block, Op};

pub(super) fn decide(pass: &mut Pass) {
    for phase in [&mut pass.before, &mut pass.step, &mut pass.after].into_iter().flatten() {
        phase.map.units = units(&phase.map);
        phase.is_chained = is_chained(&phase.products);
        if let Some(units) = phase.map.units.filter(|&units| is_joined(phase, units)) {
            phase.is_joined = true;
            phase.products.iter_mut().for_each(|product| product.units = units);
        }
    }
    pass.is_tiled = (0..pass.parameters.len()).map(|parameter| is_tiled(pass, parameter)).collect();
    // Hoisted products are cut as the step's are, so that a thread finds its columns in its own cache.
    let Some(units) = pass.step.iter().find(|phase| phase.is_joined).and_then(|phase| phase.map.units) else { return };
    for phase in pass.before.iter_mut().filter(|phase| !phase.is_joined) {
        phase.products.iter_mut().filter(|product| has_runs(product, units)).for_each(|product| product.units = units);
    }
}

fn is_chained(products: &[Product]) -> bool {
    (0..products.len()).any(|index| products[..index].iter().any(|earlier| Some(earlier.out) == products[index].start))
}

fn is_tiled(pass: &Pass, parameter: usize) -> bool {
    let blocks = Vec::from_iter(pass.reductions.iter().filter_map(|reduction| match reduction {
        Reduction::Outer { block, .. } if block.parameter == parameter => Some(block),
        _ => None,
    }));
    let meet = |a: &Range<usize>, b: &Range<usize>| a.start < b.end && b.start < a.end;
    let overlap = |a: &Block, b: &Block| meet(&a.rows, &b.rows) && meet(&a.columns, &b.columns);
    let are_apart = (0..blocks.len()).all(|index| !blocks[..index].iter().any(|other| overlap(other, blocks[index])));
    let [rows, columns] = pass.parameters[parameter];
    are_apart && blocks.iter().map(|block| block.rows.len() * block.columns.len()).sum::<usize>() == rows * columns
}

fn is_columnwise(Instruction { op, reads, .. }: &Instruction) -> bool {
    matches!(op, Op::Constant(_) | Op::Apply(_) | Op::Body(_)) || (*op == Op::Spread && reads[0].width == 1)
}

fn units(map: &Map) -> Option<usize> {
    let width = map.instructions.first()?.writes[0].width;
    map.instructions.iter().all(|each| is_columnwise(each) && each.writes[0].width == width).then_some(width)
}

/// Whether the result of `product` is runs of `units` columns, each of which begins a line.
fn has_runs(product: &Product, units: usize) -> bool {
    product.out.width == units || (units.is_multiple_of(LINE) && product.out.width.is_multiple_of(units))
}

/// Whether the map reads each product's result in whole runs of `units` only.
fn is_joined(phase: &Phase, units: usize) -> bool {
    phase.products.iter().all(|product @ Product { out, .. }| {
        let reads = phase.map.instructions.iter().flat_map(|instruction| &instruction.reads);
        let mut own = reads.filter(|read| read.array == out.array && out.range().contains(&read.start));
        has_runs(product, units)
            && own.all(|read| read.width == units && (read.start - out.start).is_multiple_of(units))
    })
}
