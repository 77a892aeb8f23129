//! The fast paths: the columnwise part of a standard LSTM and GRU, with its intermediate values in registers.
//!
//! A standard RNN's is one instruction as it is. [`Body`] lists each one's operands and results in order.

use unpad_model::program::Body;

use super::Operands;
use super::columnwise::columnwise;
use crate::activation::{sigmoid, tanh};
use crate::simd::Vector;

/// The first half of an LSTM: three gates, and the next `c`.
#[inline(always)]
pub(crate) fn cell<V: Vector>([i, f, g, c]: [V; 4]) -> [V; 4] {
    let [i, f, g] = [sigmoid(i), sigmoid(f), tanh(g)];
    [i, f, g, f.mul_add(c, i * g)]
}

/// Its second half: the output gate, and the next `h`.
#[inline(always)]
pub(crate) fn expose<V: Vector>([o, c]: [V; 2]) -> [V; 2] {
    let o = sigmoid(o);
    [o, o * tanh(c)]
}

/// The first half of a GRU: the reset gate, and the candidate's input.
#[inline(always)]
pub(crate) fn reset<V: Vector>([r, recurrent_n, input_n]: [V; 3]) -> [V; 2] {
    let r = sigmoid(r);
    [r, r.mul_add(recurrent_n, input_n)]
}

/// Its second half: the update gate, the candidate, and the next `h`.
#[inline(always)]
pub(crate) fn update<V: Vector>([z, n, h]: [V; 3]) -> [V; 3] {
    let [z, n] = [sigmoid(z), tanh(n)];
    [z, n, z.mul_add(h - n, n)]
}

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

/// Two passes, because one chain of dependent activations would be longer than the CPU looks ahead.
///
/// # Safety
/// That of [`run`], for [`Body::Lstm`].
unsafe fn lstm<V: Vector>(operands: &Operands<V::T>) {
    let [i, f, g, o, c, ..] = operands.reads;
    // SAFETY: the caller's promise. The second pass reads the cell state that the first wrote.
    unsafe {
        match operands.writes[..operands.results] {
            [kept_i, kept_f, kept_g, kept_o, next_c, next_h] => {
                columnwise!(operands, [i, f, g, c] -> [kept_i, kept_f, kept_g, next_c], None, |sums| cell(sums));
                columnwise!(operands, [o, next_c] -> [kept_o, next_h], operands.echo, |sums| expose(sums));
            }
            [next_c, next_h] => {
                columnwise!(operands, [i, f, g, c] -> [next_c], None, |sums| [cell(sums)[3]]);
                columnwise!(operands, [o, next_c] -> [next_h], operands.echo, |sums| [expose(sums)[1]]);
            }
            _ => unreachable!("an LSTM writes all of its gates or none"),
        }
    }
}

/// # Safety
/// That of [`run`], for [`Body::LstmGradient`].
unsafe fn lstm_gradient<V: Vector>(operands: &Operands<V::T>) {
    let (reads, [di, df, dg, d_o, dc, ..]) = (operands.reads, operands.writes);
    // SAFETY: the caller's promise.
    unsafe {
        columnwise!(operands, reads -> [di, df, dg, d_o, dc], operands.echo, |[i, f, g, o, c, later_dc, dh]| {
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

/// Two passes, as for the LSTM. Between them the candidate's input waits in the place of the next state.
///
/// # Safety
/// That of [`run`], for [`Body::Gru`].
unsafe fn gru<V: Vector>(operands: &Operands<V::T>) {
    let [r, z, recurrent_n, input_n, h, ..] = operands.reads;
    // SAFETY: the caller's promise. The second pass reads each vector of `next_h` before it overwrites it.
    unsafe {
        match operands.writes[..operands.results] {
            [kept_r, kept_z, kept_n, next_h] => {
                columnwise!(operands, [r, recurrent_n, input_n] -> [kept_r, next_h], None, |sums| reset(sums));
                columnwise!(operands, [z, next_h, h] -> [kept_z, kept_n, next_h], operands.echo, |sums| update(sums));
            }
            [next_h] => {
                columnwise!(operands, [r, recurrent_n, input_n] -> [next_h], None, |sums| [reset(sums)[1]]);
                columnwise!(operands, [z, next_h, h] -> [next_h], operands.echo, |sums| [update(sums)[2]]);
            }
            _ => unreachable!("a GRU writes all of its gates or none"),
        }
    }
}

/// # Safety
/// That of [`run`], for [`Body::GruGradient`].
unsafe fn gru_gradient<V: Vector>(operands: &Operands<V::T>) {
    let ([reads @ .., _], [writes @ .., _, _]) = (operands.reads, operands.writes);
    // SAFETY: the caller's promise.
    unsafe {
        columnwise!(operands, reads -> writes, operands.echo, |[r, z, n, recurrent_n, h, dh]| {
            let one = V::one();
            let dn = dh * ((one - z) * (one - n * n));
            let dr = dn * (recurrent_n * r * (one - r));
            let dz = dh * ((h - n) * z * (one - z));
            [dr, dz, dn * r, dn, dh * z]
        });
    }
}
