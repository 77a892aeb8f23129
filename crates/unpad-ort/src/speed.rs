//! Whether unpad would run a node faster than the runtime does.
//!
//! The limits are where the two broke even on a Zen core. `benches/provider.py --sweep` shows what they let through.

use unpad::Result;
use unpad_model::error::refuse;

/// An `RNN` of fewer units fills too little of a vector.
const NARROWEST_SIMPLE: usize = 8;
/// The runtime's `RNN` has next to no cost for a call, and ours takes this many multiply-adds to make up for its own.
const LEAST_SIMPLE_STEP: usize = 50_000;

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
        if gates == 1 && hidden < NARROWEST_SIMPLE {
            refuse!(Unsupported, "an RNN of under {NARROWEST_SIMPLE} units would be no faster.");
        }
        let products = batch.map(|batch| batch.saturating_mul((inputs + hidden) * hidden));
        if gates == 1 && steps == Some(1) && products.is_some_and(|products| products < LEAST_SIMPLE_STEP) {
            refuse!(Unsupported, "one step of so small an RNN would be no faster.");
        }
        Ok(())
    }
}
