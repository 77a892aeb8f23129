//! A cell of the user's own in a saved file.

use unpad_model::Result;
use unpad_model::error::refuse;
use unpad_model::program::{Description, Op};

/// The columns that all values may have together, and the operands, beyond one for each number of the parameters.
const SPARE_COLUMNS: u64 = 1 << 22;

/// The weights that all products may have together, beyond [`USES`] for each number of the parameters.
const SPARE_WEIGHTS: u64 = 1 << 24;
const USES: u64 = 64;

/// The key of a parameter. Its index keeps it from being read as a weight of PyTorch's cells, whatever its name.
pub(super) fn key(index: usize, name: &str) -> String {
    format!("{index}:{name}")
}

fn total(counts: impl Iterator<Item = u64>) -> u64 {
    counts.fold(0, u64::saturating_add)
}

/// Refuses a program that would take far more memory to prepare and to run than its file has bytes.
///
/// It may be asked of any description. The file is known to hold the parameters that `program` declares.
pub(super) fn check_size(program: &Description) -> Result<()> {
    let numbers_in = |shape: &[usize]| shape.iter().fold(1u64, |count, &size| count.saturating_mul(size as u64));
    let numbers = total(program.parameters.iter().map(|parameter| numbers_in(&parameter.shape)));

    let ports = [&program.inputs, &program.given, &program.states, &program.outputs].into_iter().flatten();
    let values = program.nodes.iter().flat_map(|node| [node.width, node.operands.len()]);
    let columns = total(ports.map(|port| port.width).chain(values).map(|count| count as u64));
    let most_columns = numbers.saturating_add(SPARE_COLUMNS);
    if columns > most_columns {
        refuse!(Unsupported, "the program's values have {columns} columns in all, but a file may have {most_columns}.");
    }

    let blocks =
        program.nodes.iter().filter_map(|node| if let Op::Product(block) = &node.op { Some(block) } else { None });
    let weights = total(blocks.map(|block| numbers_in(&[block.depth(), block.width()])));
    let most_weights = numbers.saturating_mul(USES).saturating_add(SPARE_WEIGHTS);
    if weights > most_weights {
        refuse!(
            Unsupported,
            "the program's products have {weights} weights in all, but a file may have {most_weights}."
        );
    }
    Ok(())
}
