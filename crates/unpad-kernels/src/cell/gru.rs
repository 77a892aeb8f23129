//! The GRU cell. It keeps r, the recurrent part of n, z and n for the backward pass.

use super::step::{At, each_vector};
use super::{BackwardStep, Stage, Step, Wire, Wiring};
use crate::Activation;
use crate::activation::Apply;
use crate::simd::Vector;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Gru(pub unpad_model::Gru);

impl Gru {
    const STANDARD: Self = Self(unpad_model::Gru {
        gate: Activation::Sigmoid,
        candidate: Activation::Tanh,
        clip: None,
        linear_before_reset: true,
    });

    pub(super) fn wiring(&self) -> Wiring {
        const RESET_AND_UPDATE: Wire = Wire { gates: 0..2, shift: 0 };
        let (kept, bypass) = ((*self == Self::STANDARD).then_some(4), true);
        if self.0.linear_before_reset {
            Wiring { slots: 4, first: &[RESET_AND_UPDATE, Wire { gates: 2..3, shift: 1 }], second: None, kept, bypass }
        } else {
            Wiring { slots: 3, first: &[RESET_AND_UPDATE], second: Some(2..3), kept, bypass }
        }
    }

    /// Two passes, because one chain of dependent activations would be longer than the CPU looks ahead.
    pub(super) unsafe fn forward<V: Vector>(&self, stage: Stage, step: &Step<V::T>) {
        // SAFETY: the promise made to `cell::forward`.
        unsafe {
            if *self == Self::STANDARD {
                each_vector!(V, step, |at| Self::STANDARD.reset(at));
                return each_vector!(V, step, |at| Self::STANDARD.update(at));
            }
            if stage == Stage::First {
                each_vector!(V, step, |at| self.reset(at));
            }
            if stage == Stage::Second || self.0.linear_before_reset {
                each_vector!(V, step, |at| self.update(at));
            }
        }
    }

    #[inline(always)]
    fn reset<V: Vector>(self, at: At<V>) {
        let r = self.0.gate.apply_clipped(at.slot(0), self.0.clip);
        if self.0.linear_before_reset {
            at.keep([r, at.slot(3)]);
            at.set_slot(2, r.mul_add(at.slot(3), at.slot(2)));
        } else {
            at.emit(r * at.previous());
        }
    }

    #[inline(always)]
    fn update<V: Vector>(self, at: At<V>) {
        let z = self.0.gate.apply_clipped(at.slot(1), self.0.clip);
        let n = self.0.candidate.apply_clipped(at.slot(2), self.0.clip);
        at.keep_in(2, z);
        at.keep_in(3, n);
        at.emit(z.mul_add(at.previous() - n, n));
    }

    pub(super) unsafe fn backward<V: Vector>(step: &BackwardStep<V::T>) {
        // SAFETY: the promise made to `cell::backward`.
        unsafe {
            each_vector!(V, step, |at| {
                let ([r, recurrent, z, n], dh, one) = (at.kept(), at.incoming(), V::one());
                let dn = dh * ((one - z) * (one - n * n));
                let dr = dn * (recurrent * r * (one - r));
                let dz = dh * ((at.previous() - n) * z * (one - z));
                at.set_gates([dr, dz, dn, dr, dz, dn * r]);
                at.set_bypass(dh * z);
            });
        }
    }
}
