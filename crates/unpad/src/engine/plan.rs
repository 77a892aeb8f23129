//! How a layer's work is shared among threads, as users see it.

/// How one layer is shared among threads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    threads: usize,
    groups: usize,
    slices: usize,
    chunk: usize,
}

impl Plan {
    pub(super) fn of(plan: &unpad_kernels::Plan) -> Self {
        Self { threads: plan.threads(), groups: plan.groups(), slices: plan.slices(), chunk: plan.chunk() }
    }

    /// The threads that it uses.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The groups of sequences, which run independently.
    pub fn groups(&self) -> usize {
        self.groups
    }

    /// The parts that the units are cut into, which meet at every step.
    pub fn slices(&self) -> usize {
        self.slices
    }

    /// The most tokens that share one input product.
    pub fn chunk(&self) -> usize {
        self.chunk
    }
}
