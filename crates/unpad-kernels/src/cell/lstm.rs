//! The LSTM cell. It keeps i, f, g, the old cell state and o for the backward pass.

use super::step::{At, each_vector};
use super::{BackwardStep, Step, Wire, Wiring};
use crate::Activation;
use crate::activation::Apply;
use crate::activation::tanh;
use crate::simd::Vector;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Lstm(pub unpad_model::Lstm);

impl Lstm {
    const STANDARD: Self = Self(unpad_model::Lstm {
        gate: Activation::Sigmoid,
        candidate: Activation::Tanh,
        output: Activation::Tanh,
        clip: None,
        input_forget: false,
    });

    pub(super) fn wiring(&self) -> Wiring {
        let kept = (*self == Self::STANDARD).then_some(5);
        Wiring { slots: 4, first: &[Wire { gates: 0..4, shift: 0 }], second: None, kept, bypass: false }
    }

    /// Two passes, because one chain of dependent activations would be longer than the CPU looks ahead.
    pub(super) unsafe fn forward<V: Vector>(&self, step: &Step<V::T>) {
        // SAFETY: the promise made to `cell::forward`.
        unsafe {
            if *self == Self::STANDARD && step.peepholes.is_none() {
                each_vector!(V, step, |at| Self::STANDARD.update_cell(at, None));
                each_vector!(V, step, |at| Self::STANDARD.update_output(at, None));
            } else {
                each_vector!(V, step, |at| {
                    self.update_cell(at, at.peepholes());
                    self.update_output(at, at.peepholes());
                });
            }
        }
    }

    #[inline(always)]
    fn update_cell<V: Vector>(self, at: At<V>, peepholes: Option<[V; 3]>) {
        let (mut i, mut f, before) = (at.slot(0), at.slot(1), at.cell());
        if let Some([to_i, to_f, _]) = peepholes {
            (i, f) = (to_i.mul_add(before, i), to_f.mul_add(before, f));
        }
        let i = self.0.gate.apply_clipped(i, self.0.clip);
        let f = if self.0.input_forget { V::one() - i } else { self.0.gate.apply_clipped(f, self.0.clip) };
        let g = self.0.candidate.apply_clipped(at.slot(2), self.0.clip);
        at.keep([i, f, g, before]);
        at.set_cell(f.mul_add(before, i * g));
    }

    #[inline(always)]
    fn update_output<V: Vector>(self, at: At<V>, peepholes: Option<[V; 3]>) {
        let (mut o, c) = (at.slot(3), at.cell());
        if let Some([_, _, to_o]) = peepholes {
            o = to_o.mul_add(c, o);
        }
        let o = self.0.gate.apply_clipped(o, self.0.clip);
        at.keep_in(4, o);
        at.emit(o * self.0.output.apply(c));
    }

    pub(super) unsafe fn backward<V: Vector>(step: &BackwardStep<V::T>) {
        // SAFETY: the promise made to `cell::backward`.
        unsafe {
            each_vector!(V, step, |at| {
                let ([i, f, g, before, o], dh, one) = (at.kept(), at.incoming(), V::one());
                let squashed = tanh(f.mul_add(before, i * g));
                let dc = (dh * o).mul_add(one - squashed * squashed, at.cell());
                at.set_cell(dc * f);
                at.set_output(o * squashed);
                let (di, df) = (dc * (g * i * (one - i)), dc * (before * f * (one - f)));
                at.set_gates([di, df, dc * (i * (one - g * g)), dh * (o * (one - o)) * squashed]);
            });
        }
    }
}
