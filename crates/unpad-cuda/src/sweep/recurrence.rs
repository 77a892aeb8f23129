//! Recognises a step that the persistent kernel can run, and writes its cell from the step's own map.

use unpad_model::lower::{Array, Product, Stage};

use crate::plan::source::{Writer, put, register};
use crate::plan::{Access, Index, Plan};

/// The most gates, and the most numbers of a token and of the parameters that a unit reads: each takes registers.
const MOST_GATES: usize = 4;
const MOST_FETCHED: usize = 6;
const MOST_VECTORS: usize = 16;

/// A step in which one state meets one matrix, and then each unit goes on alone.
#[derive(Debug)]
pub(crate) struct Recurrence {
    /// The width of every state.
    pub hidden: usize,
    /// The matrix has `gates * hidden` rows, and `hidden` columns.
    pub gates: usize,
    pub states: usize,
    /// The state that is multiplied.
    pub recurrent: usize,
    /// The parameter that has the matrix, the matrix's first element there, and the elements from row to row.
    pub parameter: usize,
    pub offset: usize,
    pub stride: usize,
    /// How many numbers a unit reads of its token, and of the parameters.
    pub fetched: usize,
    pub vectors: usize,
    /// `fetch`, `fetch_vectors` and `advance`, as `persistent.cu` describes them.
    pub cell: String,
}

/// The products of `plan`'s step in order of rows, if together they are one state times one matrix's transpose.
fn as_one_product(products: &[Product], hidden: usize) -> Option<Vec<&Product>> {
    let mut products = Vec::from_iter(products);
    products.sort_by_key(|product| product.block.rows.start);
    let first = *products.first()?;
    let is_alike = |Product { left, block, out, .. }: &&Product| {
        let is_same_matrix = block.parameter == first.block.parameter && block.columns == first.block.columns;
        let is_alone = products.iter().filter(|other| other.out == *out).count() == 1;
        *left == first.left && is_same_matrix && block.transposed && out.width % hidden == 0 && is_alone
    };
    let are_adjacent = products.windows(2).all(|pair| pair[0].block.rows.end == pair[1].block.rows.start);
    let is_state = first.left.array == Array::State && first.left.width == hidden;
    (is_state && are_adjacent && products.iter().all(is_alike)).then_some(products)
}

impl Recurrence {
    pub fn of(plan: &Plan) -> Option<Self> {
        let [step] = Vec::from_iter(plan.phases.iter().filter(|phase| phase.stage != Stage::Before))[..] else {
            return None;
        };
        let flow = step.flow.as_ref().filter(|flow| flow.is_flat() && step.stage == Stage::Step)?;
        let [map] = &flow.levels[0].loops[..] else { return None };
        let is_plain = map.picks().next().is_none() && plan.reductions.is_empty();
        let hidden = map.width;
        if !is_plain || plan.states.iter().any(|state| state.len() != hidden) {
            return None;
        }
        let products = as_one_product(&step.products, hidden)?;
        let (block, stride) = (&products[0].block, plan.parameters[products[0].block.parameter]);
        let gates = products.iter().map(|product| product.out.width / hidden).sum();
        let state_at = |index| plan.states.iter().position(|state| index == Index::Moving(state.start));

        let (mut fetched, mut vectors, mut fits) = (Vec::new(), Vec::new(), true);
        let mut fetch = |access: String| {
            fetched.push(access);
            format!("x[{}]", fetched.len() - 1)
        };
        let mut writer = Writer { plan, flow, tables: Vec::new() };
        let mut advance = writer.statements(map, |writer, access| {
            let read = map.columns(access);
            let is_made_by = |product: &&&Product| crate::plan::overlap(product.out, read);
            let value = match (access.array, products.iter().find(is_made_by)) {
                (Array::State, _) => state_at(access.index).map(|state| format!("states[{state}]")),
                (Array::Parameter(_), _) => {
                    vectors.push(writer.load(access));
                    Some(format!("vectors[{} * SLICE]", vectors.len() - 1))
                }
                (_, Some(product)) => {
                    let rows = product.block.rows.start - block.rows.start + read.start - product.out.start;
                    let start = product.start.map_or(String::new(), |_| fetch(writer.load(access)) + " + ");
                    (read.width == hidden && rows % hidden == 0).then(|| format!("{start}sums[{}]", rows / hidden))
                }
                (_, None) => Some(fetch(writer.load(access))),
            };
            fits &= value.is_some();
            value.unwrap_or_default()
        });
        for &(access @ Access { array, index }, value) in &map.stores {
            match array {
                Array::Next => put!(advance, "states[{}] = {};", state_at(index)?, register(value)),
                Array::Output(_) => put!(advance, "{}", writer.store(access, &register(value))),
                _ => return None,
            }
        }
        let is_small = gates <= MOST_GATES && fetched.len() <= MOST_FETCHED && vectors.len() <= MOST_VECTORS;
        // The kernel counts the matrix's elements in 32 bits, and takes the arrays of two directions.
        let is_small = is_small && i32::try_from(gates * hidden * stride).is_ok() && plan.table.len < 200;
        if !fits || !is_small {
            return None;
        }

        let mut cell = "FETCH {\n".to_owned();
        fetched.iter().enumerate().for_each(|(index, load)| put!(cell, "x[{index}] = {load};"));
        cell += "}\nFETCH_VECTORS {\n";
        vectors.iter().enumerate().for_each(|(index, load)| put!(cell, "vectors[{index} * SLICE] = {load};"));
        put!(cell, "}}\nADVANCE {{\n{advance}}}");
        Some(Self {
            hidden,
            gates,
            states: plan.states.len(),
            recurrent: state_at(Index::Moving(products[0].left.start))?,
            parameter: block.parameter,
            offset: block.rows.start * stride + block.columns.start,
            stride,
            fetched: fetched.len(),
            vectors: vectors.len(),
            cell,
        })
    }
}
