//! One row times bf16 weights as they lie, with AVX512-BF16: a step of one sequence in a wide cell.
//!
//! The time goes into transposing the weights, so this does it in fewer shuffles than `in_place` can: the loads do
//! one stage of four, and the last stage also swaps the halves of each pair.

use std::arch::x86_64::*;
use std::mem::transmute;

use half::bf16;

use super::blocks::runs_of_lines;
use super::pack::Lookahead;
use super::{DEPTH, Elements, Product, Right, Unpacked, lanes, stride_of};
use crate::rows::Rows;
use crate::simd::opaque;

const LANES: usize = lanes::<f32>();
/// The terms that are transposed at once: half a register of each row.
const TERMS: usize = 16;

/// The matrix of `product`, if [`multiply`] takes it.
pub(super) fn matrix_of(product: &Product<f32>) -> Option<Rows<bf16>> {
    let Right::Unpacked(Unpacked { elements: Elements::Bf16(rows), columns, transposed: true }) = product.right else {
        return None;
    };
    let is_whole = product.depth.is_multiple_of(TERMS) && product.lines.end * LANES <= columns.min(product.columns);
    (product.rows == 1 && is_whole).then_some(rows)
}

/// Computes `product`, whose left operand holds pairs.
///
/// # Safety
/// It is valid, `matrix` is its [`matrix_of`], and this CPU has AVX512-BF16.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512bf16")]
pub(super) unsafe fn multiply(product: &Product<f32>, matrix: Rows<bf16>) {
    for (lines, next_line) in runs_of_lines(product, 1) {
        let rows = matrix.down(lines.start * LANES);
        let mut lookahead = Lookahead::new(matrix.down(next_line * LANES), product.depth);
        for from in (0..product.depth).step_by(2 * DEPTH) {
            // Two blocks of the sum go side by side, so that one need not wait for each addition of its own.
            let mut sums = [_mm512_setzero_ps(); 2];
            for first in (from..product.depth.min(from + DEPTH)).step_by(TERMS) {
                unrolled!(block in [0 1] below 2 => {
                    let term = first + block * DEPTH;
                    if term < product.depth {
                        lookahead.fetch(LANES * TERMS * size_of::<bf16>());
                        // SAFETY: the line is whole, and both operands have `TERMS` terms from this one on.
                        sums[block] =
                            unsafe { add_terms(sums[block], product.left.at(0).add(term / 2), rows.right(term)) };
                    }
                });
            }
            for (term, sum) in (from..product.depth).step_by(DEPTH).zip(sums) {
                // SAFETY: `start` and `out` have this row, and the whole line.
                unsafe {
                    let start = product.start_at(term).map(|start| start.at(0).add(lines.start * LANES));
                    let sum = start.map_or(sum, |start| _mm512_add_ps(_mm512_loadu_ps(start), sum));
                    _mm512_storeu_ps(product.out.at(0).add(lines.start * LANES), sum);
                }
            }
        }
    }
}

/// The halves of pairs that the last stage takes from its two registers, for each half of the terms.
const LAST_STAGE: [[u16; 2 * LANES]; 2] = {
    let (mut order, mut index) = ([[0; 2 * LANES]; 2], 0);
    while index < 4 * LANES {
        let (half, row, is_upper) = (index / (2 * LANES), index / 2 % LANES, index % 2 == 1);
        let register = row / 4 % 2;
        let lane = row / 8 * 8 + half * 4 + row % 4;
        // Memory has the first term of a pair in the lower half, and the instruction starts with the upper one.
        order[half][index % (2 * LANES)] = (2 * (register * LANES + lane) + !is_upper as usize) as u16;
        index += 1;
    }
    order
};

/// Adds to each lane of `sum` the terms in `pairs`, times those in its row of `corner`.
///
/// # Safety
/// `corner` is strided, `[LANES, TERMS]` of it are readable, and so are `TERMS / 2` pairs.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512bf16")]
unsafe fn add_terms(mut sum: __m512, pairs: *const f32, corner: Rows<bf16>) -> __m512 {
    let stride = stride_of(corner);
    // SAFETY: it has a first row.
    let mut next = unsafe { corner.at(0) }.cast_const();
    // Each register has a row, and beside it the one that comes eight later.
    let mut rows = [[_mm512_setzero_ps(); 4]; 2];
    for row in 0..8 {
        // SAFETY: both are rows of the corner, whose terms fill half a register.
        let (low, high) = unsafe { (_mm256_loadu_ps(next.cast()), _mm256_loadu_ps(next.add(8 * stride).cast())) };
        rows[row / 4][row % 4] = _mm512_insertf32x8::<1>(_mm512_castps256_ps512(low), high);
        next = opaque(next.wrapping_add(stride));
    }
    let columns = [transpose_fours(rows[0]), transpose_fours(rows[1])];
    unrolled!(pair in lanes below TERMS / 2 => {
        // SAFETY: any 64 bytes are a register, and this is one of the readable pairs.
        sum = unsafe {
            let order = transmute::<[u16; 2 * LANES], __m512i>(LAST_STAGE[pair / 4 % 2]);
            let weights = _mm512_permutex2var_epi16(columns[0][pair % 4], order, columns[1][pair % 4]);
            let terms = transmute::<__m512, __m512bh>(_mm512_set1_ps(*pairs.add(pair)));
            _mm512_dpbf16_ps(sum, terms, transmute::<__m512i, __m512bh>(weights))
        };
    });
    sum
}

/// Transposes the four squares of pairs that lie side by side in these registers.
#[inline]
#[target_feature(enable = "avx512f")]
fn transpose_fours([a, b, c, d]: [__m512; 4]) -> [__m512i; 4] {
    let low = (_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d));
    let high = (_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d));
    [
        _mm512_castps_si512(_mm512_shuffle_ps::<0x44>(low.0, low.1)),
        _mm512_castps_si512(_mm512_shuffle_ps::<0xee>(low.0, low.1)),
        _mm512_castps_si512(_mm512_shuffle_ps::<0x44>(high.0, high.1)),
        _mm512_castps_si512(_mm512_shuffle_ps::<0xee>(high.0, high.1)),
    ]
}
