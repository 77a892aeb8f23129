//! Whether unpad would run a node faster than the runtime does.
//!
//! The limits are where the two broke even on a Zen core. `benches/provider.py --sweep` shows what they let through.

use unpad::Result;
use unpad_model::error::refuse;

/// A layer of at most `FEW_UNITS` on at least `WIDE_INPUT` features is nearly all one thin product, which the runtime
/// does faster for a few sequences.
const FEW_UNITS: usize = 16;
const WIDE_INPUT: usize = 256;
/// The runtime's `RNN` has next to no cost for a call, and ours takes this many multiply-adds to make up for its own.
const LEAST_SIMPLE_CALL: usize = 50_000;
/// More steps than this make up for it too.
const FEW_STEPS: usize = 8;
/// With gates, one step makes up for it from this many units in all of its sequences.
const LEAST_GATED_STEP: usize = 64;

/// What is known of a node's calls when its session is made.
pub struct Work {
    pub gates: usize,
    pub inputs: usize,
    pub hidden: usize,
    pub steps: Option<usize>,
    pub batch: Option<usize>,
}

impl Work {
    /// An error is the reason to leave the node to the runtime.
    pub fn check_gain(&self) -> Result<()> {
        let Self { gates, inputs, hidden, steps, batch } = *self;
        if unpad::simd_level()? == "portable" {
            refuse!(Unsupported, "unpad has no vector code for this CPU, and would be slower.");
        }
        if hidden <= FEW_UNITS && inputs >= WIDE_INPUT {
            refuse!(Unsupported, "{hidden} units on {inputs} features would be no faster.");
        }
        let is_small = |(steps, batch): (usize, usize)| match gates {
            1 => steps <= FEW_STEPS && batch.saturating_mul(steps * (inputs + hidden) * hidden) < LEAST_SIMPLE_CALL,
            _ => steps == 1 && batch.saturating_mul(hidden) < LEAST_GATED_STEP,
        };
        if steps.zip(batch).is_some_and(is_small) {
            refuse!(Unsupported, "so few steps of so small a layer would be no faster.");
        }
        Ok(())
    }
}
