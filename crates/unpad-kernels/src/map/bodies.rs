//! The fast paths: the columnwise part of a standard LSTM and GRU, with its intermediate values in registers.
//!
//! A standard RNN's is one instruction as it is. [`Body`] lists each one's operands and results in order.

use unpad_model::program::Body;

use super::Operands;
use super::columnwise::columnwise;
use crate::activation::{sigmoid, tanh};
use crate::simd::Vector;

/// # Safety
/// `operands` has the reads and writes of `body`, all of its rows and width. The writes are this thread's alone.
pub(super) unsafe fn run<V: Vector>(body: Body, operands: &Operands<V::T>) {
    // SAFETY: each callee asks what this function does, for its own body.
    unsafe {
        match body {
            Body::Lstm => lstm::<V>(operands),
            Body::LstmGradient => lstm_gradient::<V>(operands),
            Body::Gru => gru::<V>(operands),
            Body::GruGradient => gru_gradient::<V>(operands),
        }
    }
}

/// The same operands, with write `result` readable as read `read`.
fn rereading<T: Copy>(operands: &Operands<T>, result: usize, read: usize) -> Operands<T> {
    let mut reads = operands.reads;
    reads[read] = operands.writes[result];
    Operands { reads, ..*operands }
}

/// Two passes, because one chain of dependent activations would be longer than the CPU looks ahead.
///
/// # Safety
/// That of [`run`], for [`Body::Lstm`].
unsafe fn lstm<V: Vector>(operands: &Operands<V::T>) {
    // SAFETY: the caller's promise. The second pass reads the `c'` that the first wrote.
    unsafe {
        columnwise!(operands, [0, 1, 2, 4] -> [0, 1, 2, 4], |[i, f, g, c]| {
            let [i, f, g] = [sigmoid(i), sigmoid(f), tanh(g)];
            [i, f, g, f.mul_add(c, i * g)]
        });
        columnwise!(&rereading(operands, 4, 4), [3, 4] -> [3, 5], |[o, next_c]| {
            let o = sigmoid(o);
            [o, o * tanh(next_c)]
        });
    }
}

/// # Safety
/// That of [`run`], for [`Body::LstmGradient`].
unsafe fn lstm_gradient<V: Vector>(operands: &Operands<V::T>) {
    // SAFETY: the caller's promise.
    unsafe {
        columnwise!(operands, [0, 1, 2, 3, 4, 5, 6] -> [0, 1, 2, 3, 4], |[i, f, g, o, c, later_dc, dh]| {
            let one = V::one();
            let squashed = tanh(f.mul_add(c, i * g));
            let dc = (dh * o).mul_add(one - squashed * squashed, later_dc);
            let di = dc * (g * i * (one - i));
            let df = dc * (c * f * (one - f));
            let dg = dc * (i * (one - g * g));
            [di, df, dg, dh * (o * (one - o)) * squashed, dc * f]
        });
    }
}

/// Two passes, as for the LSTM.
///
/// # Safety
/// That of [`run`], for [`Body::Gru`].
unsafe fn gru<V: Vector>(operands: &Operands<V::T>) {
    // SAFETY: the caller's promise. The candidate's input waits in the place of the candidate, and each vector of it
    // is read before it is overwritten.
    unsafe {
        columnwise!(operands, [0, 2, 3] -> [0, 2], |[r, recurrent_n, input_n]| {
            let r = sigmoid(r);
            [r, r.mul_add(recurrent_n, input_n)]
        });
        columnwise!(&rereading(operands, 2, 2), [1, 2, 4] -> [1, 2, 3], |[z, n, h]| {
            let [z, n] = [sigmoid(z), tanh(n)];
            [z, n, z.mul_add(h - n, n)]
        });
    }
}

/// # Safety
/// That of [`run`], for [`Body::GruGradient`].
unsafe fn gru_gradient<V: Vector>(operands: &Operands<V::T>) {
    // SAFETY: the caller's promise.
    unsafe {
        columnwise!(operands, [0, 1, 2, 3, 4, 5] -> [0, 1, 2, 3, 4], |[r, z, n, recurrent_n, h, dh]| {
            let one = V::one();
            let dn = dh * ((one - z) * (one - n * n));
            let dr = dn * (recurrent_n * r * (one - r));
            let dz = dh * ((h - n) * z * (one - z));
            [dr, dz, dn * r, dn, dh * z]
        });
    }
}
