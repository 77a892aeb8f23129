//! Decides how a layer's work is shared among threads, from sizes, caches and cores.
//!
//! Each way to split is given a time in cycles by a small model, and the quickest is taken. The constants are
//! round figures from Skylake and Zen cores. They only steer the split: no result depends on them.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use unpad_model::Function;
use unpad_model::lower::{Instruction, Product, Reduction, Stage};
use unpad_model::program::{Body, Op};

use super::abreast::Abreast;
use super::alone::Alone;
use super::chunks::MAX_CHUNK;
use crate::kernels::Kernels;
use crate::product::lanes;
use crate::{Context, Direction, Real, Schedule};

const MAX_GROUPS: usize = 64;
const SHORT_CHUNK: usize = 48;
/// What the slots of a long chunk may take, if half of the weights is less.
const SLOT_BYTES: f64 = (2 << 20) as f64;
/// The rows that a spare group must keep, over at least so many steps, for its tiles to stay full. Guesses.
const MIN_SPARE_ROWS: usize = 30;
const MIN_SPARE_STEPS: usize = 16;
/// To wake other threads and wait for the last.
const DISPATCH_CYCLES: f64 = 12_000.0;
/// For slices to meet once.
const BARRIER_CYCLES: f64 = 1200.0;
/// For one line of the state to reach another core.
const EXCHANGE_CYCLES: f64 = 20.0;
/// To set a step up, and for its chain of latencies.
const STEP_CYCLES: f64 = 250.0;
/// Multiply-adds that cost as much as one column's activation, and as any other instruction on it.
const ACTIVATION_PRODUCTS: usize = 20;
const INSTRUCTION_PRODUCTS: usize = 3;
const L2_BYTES_PER_CYCLE: f64 = 64.0;
const L3_BYTES_PER_CYCLE: f64 = 16.0;

/// The bytes of one core's L2 cache that weights can count on.
fn cache_bytes() -> f64 {
    static L2: AtomicUsize = AtomicUsize::new(0);
    if L2.load(Relaxed) == 0 {
        #[cfg(target_arch = "x86_64")]
        let kibibytes = std::arch::x86_64::__cpuid(0x8000_0006).ecx as usize >> 16;
        #[cfg(not(target_arch = "x86_64"))]
        let kibibytes = 1024;
        L2.store(kibibytes.max(256) << 10, Relaxed);
    }
    0.8 * L2.load(Relaxed) as f64
}

/// The two ways to run a narrow cell. Neither has slices, or takes a folded input.
#[derive(Clone, Copy)]
pub(super) enum Narrow {
    Alone(Alone),
    Abreast(Abreast),
}

impl Narrow {
    #[inline]
    pub fn of<T: Real>(direction: &Direction<T>, schedule: &Schedule) -> Option<Self> {
        let abreast = Abreast::of(direction, schedule).map(Self::Abreast);
        abreast.or_else(|| Alone::of(direction, schedule).map(Self::Alone))
    }

    /// The numbers of scratch that a task needs.
    pub fn room(self) -> usize {
        match self {
            Self::Alone(alone) => alone.room(),
            Self::Abreast(abreast) => abreast.room(),
        }
    }
}

/// How one layer is shared among threads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    threads: usize,
    groups: usize,
    slices: usize,
    chunk: usize,
    /// What the layer would take on one thread. It is 0 in a plan for one thread.
    cycles: u64,
    /// Group `i` is the ranks `bounds[i]..bounds[i + 1]`. None is without tokens, and together they are all ranks.
    bounds: [usize; MAX_GROUPS + 1],
}

/// The multiply-adds that cost as much as `instruction` on one row.
fn products_like(instruction: &Instruction) -> usize {
    use Function::{Erf, Exp, Expm1, Log, Log1p, Sigmoid, Softplus, Tanh};
    let each_column = match instruction.op {
        Op::Body(Body::Lstm) => 4 * ACTIVATION_PRODUCTS,
        Op::Body(_) => 3 * ACTIVATION_PRODUCTS,
        Op::Apply(Sigmoid | Tanh | Exp | Expm1 | Log | Log1p | Softplus | Erf) => ACTIVATION_PRODUCTS,
        _ => INSTRUCTION_PRODUCTS,
    };
    each_column * instruction.reads.iter().chain(&instruction.writes).map(|columns| columns.width).max().unwrap_or(0)
}

/// What one direction costs.
#[derive(Default)]
struct Load {
    /// Cycles of arithmetic for each token.
    arithmetic: f64,
    /// Cycles to set a step up.
    setup: f64,
    /// Bytes of weights read at every step.
    each_step: f64,
    /// Bytes of weights, and of their gradients, touched once a chunk.
    each_chunk: f64,
    /// Bytes that each group handles once, in a copy of its own.
    each_group: f64,
    /// Bytes of slots for each token.
    slots: f64,
    /// Meetings of the slices in a step.
    barriers: f64,
    /// Lines that the slices exchange for each token.
    exchanged: f64,
    /// The lines of units there are to slice.
    lines: usize,
}

/// The cycles of a task that has one slice: so many a token, a step and once.
#[derive(Clone, Copy)]
struct Rates {
    token: f64,
    step: f64,
    once: f64,
    /// The weights stay in the cache.
    is_resident: bool,
    /// The most tokens in a chunk.
    chunk: usize,
}

impl Load {
    fn of<T: Real>(direction: &Direction<T>, is_folded: bool) -> Self {
        let pass = direction.pass();
        let lines = |width: usize| width.div_ceil(lanes::<T>());
        let mut load = Self { setup: STEP_CYCLES, slots: (pass.slots * size_of::<T>()) as f64, ..Self::default() };
        for (stage, phase) in pass.phases().filter(|&(stage, _)| !is_folded || stage != Stage::Before) {
            load.arithmetic += phase.map.instructions.iter().map(products_like).sum::<usize>() as f64;
            for product in &phase.products {
                let matrix = &direction.matrices[product.index];
                load.arithmetic += matrix.products(direction.rounds) as f64;
                load.each_group += if matrix.is_plain() { matrix.bytes(direction.rounds) as f64 } else { 0.0 };
                *(if stage == Stage::Step { &mut load.each_step } else { &mut load.each_chunk }) +=
                    matrix.bytes(direction.rounds) as f64;
            }
            if stage == Stage::Step {
                let widest = |width: fn(&Product) -> usize| phase.products.iter().map(width).max().map_or(0, lines);
                load.lines = load.lines.max(widest(|product| product.units));
                load.barriers += if phase.is_one_piece() { 1.0 } else { 2.0 };
                load.exchanged += widest(|product| product.left.width) as f64;
                load.exchanged +=
                    if phase.is_one_piece() { 0.0 } else { widest(|product| product.out.width) as f64 / 2.0 };
            }
        }
        for reduction in &pass.reductions {
            let Reduction::Outer { left, right, .. } = reduction else { continue };
            let numbers = (left.width * right.width) as f64;
            load.arithmetic += numbers;
            load.each_chunk += numbers * size_of::<T>() as f64;
            load.each_group += 2.0 * numbers * size_of::<T>() as f64;
        }
        load.arithmetic /= Kernels::<T>::current().peak as f64;
        load.lines = load.lines.max(1);
        load
    }

    fn rates(&self, slices: usize) -> Rates {
        let part = self.lines.div_ceil(slices) as f64 / self.lines as f64;
        let (each_step, each_chunk, cache) = (part * self.each_step, part * self.each_chunk, cache_bytes());
        let is_resident = each_step + each_chunk <= cache;
        let reading =
            |bytes: f64| bytes.min(cache) / L2_BYTES_PER_CYCLE + (bytes - cache).max(0.0) / L3_BYTES_PER_CYCLE;
        let meeting = if slices > 1 { 1.0 } else { 0.0 };
        // Weights that stay in the cache need no hoisting, and a short chunk keeps the gates there too.
        let long_chunk = ((self.each_step + self.each_chunk) / 2.0).max(SLOT_BYTES) / self.slots;
        let chunk = if is_resident { SHORT_CHUNK } else { (long_chunk as usize).clamp(SHORT_CHUNK, MAX_CHUNK) };
        Rates {
            chunk,
            token: part * self.arithmetic + meeting * self.exchanged * EXCHANGE_CYCLES,
            step: self.setup + reading(each_step) + meeting * self.barriers * BARRIER_CYCLES,
            once: reading(each_chunk) + part * self.each_group / L3_BYTES_PER_CYCLE,
            is_resident,
        }
    }
}

impl Plan {
    /// For `directions` directions like `direction`, whose input is folded or not.
    pub fn new<T: Real>(
        context: &Context,
        schedule: &Schedule,
        direction: &Direction<T>,
        directions: usize,
        is_folded: bool,
    ) -> Self {
        let narrow = |cycles: usize| Load { arithmetic: cycles as f64, lines: 1, ..Load::default() };
        let load = match Narrow::of(direction, schedule).filter(|_| !is_folded) {
            Some(Narrow::Alone(alone)) => narrow(alone.cycles::<T>()),
            Some(Narrow::Abreast(abreast)) => Load { setup: STEP_CYCLES, ..narrow(abreast.cycles()) },
            None => Load::of(direction, is_folded),
        };
        Self::best(schedule, &load, directions, context.threads())
    }

    fn best(schedule: &Schedule, load: &Load, directions: usize, threads: usize) -> Self {
        let rates = load.rates(1);
        let (mut best, alone) = Self::split(schedule, rates, 1, 1);
        let mut least = directions as f64 * alone;
        if threads == 1 || least < 2.0 * DISPATCH_CYCLES {
            return best;
        }
        let cycles = least as u64;
        // A slice of fewer than two lines would leave its tiles too narrow.
        for slices in
            (1..=threads.min(load.lines / 2).max(1)).filter(|slices| threads / slices > threads / (slices + 1))
        {
            let crews = threads / slices;
            for groups in [(crews / directions).max(1), crews] {
                let (plan, longest) = Self::split(schedule, load.rates(slices), groups.min(MAX_GROUPS), slices);
                let tasks = directions * plan.groups;
                let time = tasks.div_ceil(crews) as f64 * longest + DISPATCH_CYCLES;
                if time < least {
                    (best, least) = (Self { threads: tasks.min(crews) * slices, cycles, ..plan }, time);
                }
            }
        }
        // Cores seldom run at one speed. With spare groups, where they cost nothing, the faster ones take more.
        let rows = schedule.tokens() / (schedule.steps().max(MIN_SPARE_STEPS) * best.groups);
        let spare = (rows / MIN_SPARE_ROWS).min(4).min(MAX_GROUPS / best.groups);
        if best.threads > 1 && best.slices == 1 && rates.is_resident && spare > 1 {
            return Self { threads: best.threads, cycles, ..Self::split(schedule, rates, best.groups * spare, 1).0 };
        }
        best
    }

    /// Cuts the ranks into at most `groups` runs of about equal time, and gives the longest time.
    ///
    /// Sequences of like length stay together, so that only the first group has a long tail of few rows.
    fn split(schedule: &Schedule, rates: Rates, groups: usize, slices: usize) -> (Self, f64) {
        let chunk = rates.chunk.min(schedule.tokens()).max(1);
        let mut plan = Self { threads: 1, groups: 0, slices, chunk, cycles: 0, bounds: [0; MAX_GROUPS + 1] };
        let length = |rank| if rank < schedule.batch() { schedule.length(rank) } else { 0 };
        let time = |first, tokens: f64| rates.once + rates.step * length(first) as f64 + rates.token * tokens;
        let (mut rank, mut left, mut longest) = (0, schedule.tokens(), 0.0f64);
        while plan.groups == 0 || left > 0 {
            let (first, others) = (rank, groups - 1 - plan.groups);
            let mut tokens = if others == 0 { std::mem::take(&mut left) } else { 0 };
            while left > 0 {
                let half = length(rank) as f64 / 2.0;
                if tokens > 0 && time(first, tokens as f64 + half) > time(rank, (left as f64 - half) / others as f64) {
                    break;
                }
                (tokens, left, rank) = (tokens + length(rank), left - length(rank), rank + 1);
            }
            longest = longest.max(time(first, tokens as f64));
            plan.groups += 1;
            plan.bounds[plan.groups] = if left == 0 { schedule.batch() } else { rank };
        }
        (plan, longest)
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

    pub(super) fn cycles(&self) -> u64 {
        self.cycles
    }

    pub(super) fn group(&self, index: usize) -> Range<usize> {
        self.bounds[index]..self.bounds[index + 1]
    }
}
