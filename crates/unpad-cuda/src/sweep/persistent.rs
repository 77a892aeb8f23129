//! Fits the persistent kernel to a layer and a device, and launches it. `persistent.cu` defines the terms.
//!
//! The constants here come from counting registers and cycles, not from measurement.

use std::sync::Arc;

use unpad::Result;
use unpad_model::layout::{Placement, Schedule};

use super::{Head, Recurrence, Run, Sweep};
use crate::DType;
use crate::driver::{Limits, lock};
use crate::kernel::{Address, Grid, Module, Shared, THREADS, shared_struct};
use crate::plan::{Plan, source};

/// The weights that a thread keeps in registers. It has 255, and a tile needs most of the rest.
const HELD_WEIGHTS: usize = 128;
/// The weights that a thread has at most, which bounds the unrolled code.
const MOST_WEIGHTS: usize = 320;
/// In `u64`s: each team's counter has a cache line to itself.
const COUNTER_STRIDE: usize = 16;
const SLOT_BYTES: usize = 16;

/// A processor's f32 multiply-adds in one cycle.
const LANES_PER_PROCESSOR: f64 = 128.0;
/// The shares of that rate which this kernel and cuBLAS reach. On 16 bits, cuBLAS has the tensor cores.
const OWN_SHARE: f64 = 0.5;
const CUBLAS_SHARES: [f64; 2] = [0.7, 4.0];
/// The cycles between two launches, and those that a step of this kernel waits in a block and in a team.
const LAUNCH_CYCLES: f64 = 7000.0;
const WAIT_CYCLES: [f64; 2] = [600.0, 3000.0];

shared_struct! {
    /// What the kernel gets, before the `Walk` of each direction.
    struct Teams {
        /// A multiple of the tile's height, and at most `THREADS`.
        capacity: i64 = "i64",
        /// `[directions, teams, COUNTER_STRIDE]`, zeroed. Only teams of several blocks have these two.
        counters: Address = "u64*",
        /// `[directions, teams, 2, capacity, width]`, zeroed.
        exchange: Address = "f32*",
    }
}

/// How a direction's recurrent weights are spread over threads. The batch has no part in it, so it never recompiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    gates: usize,
    hidden: usize,
    states: usize,
    vectors: usize,
    lanes: usize,
    units: usize,
}

impl Geometry {
    /// The best that holds `directions` copies of the weights at once, if any does.
    pub fn choose(recurrence: &Recurrence, directions: usize, limits: Limits) -> Option<Self> {
        let &Recurrence { gates, hidden, states, vectors, .. } = recurrence;
        // A thread should use each value of h that it loads for about four weights.
        let units = 4 / gates;
        [1, 2, 4, 8, 16, 32]
            .map(|lanes| Self { gates, hidden, states, vectors, lanes, units })
            .into_iter()
            .filter(|one| one.weights() <= MOST_WEIGHTS)
            .filter(|one| one.shared_bytes(one.tile()) <= limits.shared_bytes_each(one.blocks_per_processor()))
            .filter(|one| one.slices() == 1 || limits.cooperative && one.slices() * directions <= limits.processors)
            // A meeting of blocks costs more than a lone block's whole step. A team is best with all its weights in
            // registers, and then as small as can be.
            .min_by_key(|one| match one.slices() {
                1 => (0, one.weights(), one.lanes),
                slices => (1, one.weights().max(HELD_WEIGHTS), slices),
            })
    }

    /// How many teams each direction gets, and how many sequences each of them runs at a time.
    fn deal(self, batch: usize, directions: usize, limits: Limits) -> (usize, usize) {
        let (tile, per_processor) = (self.tile(), self.blocks_per_processor());
        let teams = (limits.processors * per_processor / (self.slices() * directions)).clamp(1, batch);
        let mut capacity = batch.div_ceil(teams).next_multiple_of(tile).min(THREADS);
        while capacity > tile && self.shared_bytes(capacity) > limits.shared_bytes_each(per_processor) {
            capacity -= tile;
        }
        (teams, capacity)
    }

    /// Whether it should beat the general path on this batch. It saves launches, but cuBLAS multiplies faster.
    fn pays(self, schedule: &Schedule, directions: usize, dtype: DType, limits: Limits) -> bool {
        let (teams, capacity) = self.deal(schedule.batch(), directions, limits);
        let (steps, tokens) = (schedule.steps() as f64, schedule.tokens() as f64);
        let sharing = (teams * self.slices() * directions).div_ceil(limits.processors) as f64;
        let token_cycles = (self.weights() * THREADS) as f64 * sharing / (LANES_PER_PROCESSOR * OWN_SHARE);
        let turns = schedule.batch().div_ceil(teams * capacity) as f64;
        let waits = steps * turns * WAIT_CYCLES[usize::from(self.slices() > 1)];
        let own = (tokens / teams as f64).max(steps) * token_cycles + waits;

        let rate = limits.processors as f64 * LANES_PER_PROCESSOR * CUBLAS_SHARES[usize::from(dtype != DType::F32)];
        let products = tokens * (self.gates * self.hidden * self.hidden) as f64 / rate;
        own <= directions as f64 * (2.0 * (steps + 1.0) * LAUNCH_CYCLES + products)
    }

    fn slice(self) -> usize {
        THREADS / self.lanes * self.units
    }

    fn slices(self) -> usize {
        self.hidden.div_ceil(self.slice())
    }

    fn chunks(self) -> usize {
        self.hidden.div_ceil(4 * self.lanes)
    }

    fn width(self) -> usize {
        4 * self.lanes * self.chunks()
    }

    /// The weights of one thread in one chunk.
    fn chunk_weights(self) -> usize {
        4 * self.gates * self.units
    }

    /// Of one thread.
    fn weights(self) -> usize {
        self.chunks() * self.chunk_weights()
    }

    fn held(self) -> usize {
        self.chunks().min(HELD_WEIGHTS / self.chunk_weights())
    }

    /// Two small blocks on a processor hide each other's waits. They get half the registers each.
    fn blocks_per_processor(self) -> usize {
        if self.slices() == 1 && self.weights() <= HELD_WEIGHTS / 2 { 2 } else { 1 }
    }

    /// The most sequences that share one pass over the weights.
    fn tile(self) -> usize {
        if self.blocks_per_processor() == 2 || self.lanes < 4 * self.units { 4 } else { 8 }
    }

    /// The size of `Shared` in the kernel.
    fn shared_bytes(self, capacity: usize) -> usize {
        let weights = (self.chunks() - self.held()) * self.chunk_weights() * THREADS;
        let buffers = if self.slices() == 1 { 2 } else { 1 };
        let states = capacity * (buffers * self.width() + (self.states - 1) * self.slice());
        (weights + states + self.vectors * self.slice()) * size_of::<f32>() + capacity * SLOT_BYTES
    }

    /// The kernel for `plan`, which has this `recurrence`.
    pub fn module(self, plan: &Plan, recurrence: &Recurrence) -> Arc<Module> {
        let mut known = lock(&plan.persistent);
        if let Some((_, module)) = known.iter().find(|(geometry, _)| *geometry == self) {
            return module.clone();
        }
        let module = source::preamble(plan)
            .define("HIDDEN", self.hidden)
            .define("GATES", self.gates)
            .define("RECURRENT", recurrence.recurrent)
            .define("MATRIX", recurrence.parameter)
            .define("MATRIX_OFFSET", recurrence.offset)
            .define("MATRIX_STRIDE", recurrence.stride)
            .define("FETCHED", recurrence.fetched.max(1))
            .define("VECTORS", self.vectors)
            .define("LANES", self.lanes)
            .define("UNITS", self.units)
            .define("CHUNKS", self.chunks())
            .define("HELD", self.held())
            .define("SLICES", self.slices())
            .define("TILE", self.tile())
            .define("BLOCKS_PER_PROCESSOR", self.blocks_per_processor())
            .define("COUNTER_STRIDE", COUNTER_STRIDE)
            .with(&[Teams::DECLARATION, include_str!("../../kernels/persistent.cu"), &recurrence.cell])
            .finish(&["persistent"], size_of::<Teams>() + 2 * (size_of::<Head>() + 8 * plan.table.len));
        known.push((self, Arc::new(module)));
        known[known.len() - 1].1.clone()
    }
}

/// Runs all that follows the stage `Before`, for one sweep or for two of one plan. Returns false, having written
/// nothing, if they do not fit or are better off on the general path.
///
/// # Safety
/// As for [`Run::sweep`], with the scratch in place and the stage `Before` queued.
pub(super) unsafe fn run(run: &Run, sweeps: &[Sweep]) -> Result<bool> {
    let (gpu, limits, schedule) = (run.gpu, run.gpu.limits(), run.layout.schedule());
    let (plan, directions) = (sweeps[0].plan, sweeps.len());
    let Some(recurrence) = plan.recurrence.as_ref().filter(|_| run.marks.is_none() && schedule.batch() > 0) else {
        return Ok(false);
    };
    let geometry = Geometry::choose(recurrence, directions, limits);
    let Some(geometry) = geometry.filter(|one| one.pays(schedule, directions, plan.dtype, limits)) else {
        return Ok(false);
    };

    let (slices, (teams, capacity)) = (geometry.slices(), geometry.deal(schedule.batch(), directions, limits));
    let mut arguments = Teams { capacity: capacity as i64, ..Teams::default() };
    let scratch;
    if slices > 1 {
        let per_team = [COUNTER_STRIDE * size_of::<u64>(), 2 * capacity * geometry.width() * size_of::<f32>()];
        let sizes = per_team.map(|bytes| bytes * teams * directions);
        (scratch, [arguments.counters, arguments.exchange]) = gpu.scratch(sizes)?;
        // SAFETY: the range is the tensor.
        unsafe { gpu.zero(scratch.address(), scratch.bytes()) }?;
    }
    let (first, last) = (&sweeps[0], &sweeps[directions - 1]);
    let words = [arguments.words(), first.head.words(), &first.arrays, last.head.words(), &last.arrays].concat();
    let shared_bytes = geometry.shared_bytes(capacity);
    let grid = Grid { blocks: [teams * slices, directions], shared_bytes, cooperative: slices > 1 };
    let function = gpu.functions(&geometry.module(plan, recurrence))?[0];
    // SAFETY: the caller vouches for the sweeps, and the rest was sized above.
    let is_launched = unsafe { gpu.launch(function, grid, &words) }?;
    gpu.count(|paths| match (is_launched, slices) {
        (true, 1) => paths.block += directions as u64,
        (true, _) => paths.team += directions as u64,
        // Two directions are tried again one by one.
        (false, _) => paths.refused += u64::from(directions == 1),
    });
    Ok(is_launched)
}
