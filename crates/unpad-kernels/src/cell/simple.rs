//! The one-gate cell. It keeps its output for the backward pass.

use super::step::{At, each_vector};
use super::{BackwardStep, Step, Wire, Wiring};
use crate::Activation;
use crate::activation::Apply;
use crate::simd::Vector;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Simple(pub unpad_model::Simple);

impl Simple {
    const TANH: Self = Self(unpad_model::Simple { activation: Activation::Tanh, clip: None });
    const RELU: Self = Self(unpad_model::Simple { activation: Activation::Relu, clip: None });

    pub(super) fn wiring(&self) -> Wiring {
        let kept = [Self::TANH, Self::RELU].contains(self).then_some(1);
        Wiring { slots: 1, first: &[Wire { gates: 0..1, shift: 0 }], second: None, kept, bypass: false }
    }

    pub(super) unsafe fn forward<V: Vector>(&self, step: &Step<V::T>) {
        // SAFETY: the promise made to `cell::forward`.
        unsafe {
            match *self {
                cell if cell == Self::TANH => each_vector!(V, step, |at| Self::TANH.advance(at)),
                cell if cell == Self::RELU => each_vector!(V, step, |at| Self::RELU.advance(at)),
                cell => each_vector!(V, step, |at| cell.advance(at)),
            }
        }
    }

    #[inline(always)]
    fn advance<V: Vector>(self, at: At<V>) {
        let h = self.0.activation.apply_clipped(at.slot(0), self.0.clip);
        at.keep([h]);
        at.emit(h);
    }

    pub(super) unsafe fn backward<V: Vector>(&self, step: &BackwardStep<V::T>) {
        let is_relu = *self == Self::RELU;
        // SAFETY: the promise made to `cell::backward`.
        unsafe {
            each_vector!(V, step, |at| {
                let ([h], dh) = (at.kept(), at.incoming());
                at.set_gates([if is_relu { h.if_at_most(V::zero(), V::zero(), dh) } else { dh * (V::one() - h * h) }]);
            });
        }
    }
}
