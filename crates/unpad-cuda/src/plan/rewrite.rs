//! Fits a pass to cuBLAS, which reads two dense matrices of one type and only adds to what its result holds.
//!
//! The result is wasteful by design: each map begins with the whole stage `Once`, and copies are made freely.
//! `flow` keeps values in registers, and drops what nothing reads.

use unpad_model::lower::{Array, Columns, Instruction, LINE, Map, Pass, Product, Reduction, Serves, Stage};
use unpad_model::program::{Function, Op};

use super::{contains, overlap};

/// A phase whose instructions write no column twice, and name no `Constants`.
pub(super) struct Draft {
    pub stage: Stage,
    pub products: Vec<Product>,
    pub instructions: Vec<Instruction>,
}

struct Rewriter<'p> {
    pass: &'p Pass,
    /// Products take their operands in 16 bits.
    rounds: bool,
    operands: Array,
    /// The columns that are taken, of each array that grows here.
    operands_width: usize,
    slots_width: usize,
    temporaries_width: usize,
    /// The first of the columns of `Slots` that stand in for `Next`. The step's last map carries them over.
    next: usize,
    /// Results of products, each with the start that it still lacks. Whoever reads the one adds the other.
    addends: Vec<(Columns, Columns)>,
    /// Values, each with its copy among the operands.
    staged: Vec<(Columns, Columns)>,
    drafts: Vec<Draft>,
}

/// The phases of `pass`, and those of its reductions that are wanted. `operands` names an array that it does not use.
pub(super) fn rewrite(
    pass: &Pass,
    operands: Array,
    rounds: bool,
    is_wanted: &dyn Fn(Serves) -> bool,
) -> (Vec<Draft>, Vec<Reduction>) {
    let mut rewriter = Rewriter {
        pass,
        rounds,
        operands,
        operands_width: 0,
        slots_width: pass.slots,
        // The constants are the first temporaries.
        temporaries_width: pass.constants,
        next: 0,
        addends: Vec::new(),
        staged: Vec::new(),
        drafts: Vec::new(),
    };
    rewriter.next = rewriter.fresh(Array::Slots, pass.states.last().map_or(0, |last| last.end)).start;
    for (stage, phases) in [(Stage::Before, &pass.before), (Stage::Step, &pass.step), (Stage::After, &pass.after)] {
        for phase in phases {
            let lefts = Vec::from_iter(phase.products.iter().map(|product| rewriter.operand(product.left, stage)));
            rewriter.begin(stage);
            phase.products.iter().zip(lefts).for_each(|(product, left)| rewriter.multiply(product, left));
            rewriter.map(&phase.map);
        }
        if stage == Stage::Step {
            for state in &pass.states {
                let next = Columns { array: Array::Next, start: state.start, width: state.len() };
                rewriter.copy(rewriter.home(next), next, stage);
            }
        }
    }
    let wanted = pass.reductions.iter().filter(|reduction| is_wanted(reduction.serves()));
    let reductions = wanted.map(|reduction| rewriter.reduce(reduction)).collect();
    (rewriter.drafts, reductions)
}

impl Rewriter<'_> {
    fn fresh(&mut self, array: Array, width: usize) -> Columns {
        let used = match array {
            Array::Slots => &mut self.slots_width,
            Array::Temporaries => &mut self.temporaries_width,
            _ => &mut self.operands_width,
        };
        let start = *used;
        *used += width.next_multiple_of(LINE);
        Columns { array, start, width }
    }

    /// Where the pass's `columns` are here.
    fn home(&self, columns: Columns) -> Columns {
        match columns.array {
            Array::Constants => Columns { array: Array::Temporaries, ..columns },
            Array::Next => Columns { array: Array::Slots, start: self.next + columns.start, ..columns },
            _ => columns,
        }
    }

    fn begin(&mut self, stage: Stage) {
        self.drafts.push(Draft { stage, products: Vec::new(), instructions: Vec::new() });
        self.map(&self.pass.once);
    }

    fn draft(&mut self) -> &mut Draft {
        self.drafts.last_mut().expect("a phase has begun")
    }

    fn instruct(&mut self, op: Op, reads: &[Columns], write: Columns) {
        let reads = reads.iter().map(|&read| self.completed(read)).collect();
        self.draft().instructions.push(Instruction { op, reads, writes: vec![write], serves: Serves::Several });
    }

    /// Where the latest map has the value of `columns`, with the start that it may lack.
    fn completed(&mut self, columns: Columns) -> Columns {
        let Some(&(out, start)) = self.addends.iter().find(|&&(out, _)| contains(out, columns)) else { return columns };
        let addend =
            self.completed(Columns { start: start.start + columns.start - out.start, width: columns.width, ..start });
        let sum = self.fresh(Array::Temporaries, columns.width);
        let (op, serves) = (Op::Apply(Function::Add), Serves::Several);
        self.draft().instructions.push(Instruction { op, reads: vec![columns, addend], writes: vec![sum], serves });
        sum
    }

    /// Copies in the latest map, or in a new one if that is of an earlier stage.
    fn copy(&mut self, from: Columns, to: Columns, stage: Stage) {
        if self.drafts.last().is_none_or(|last| last.stage != stage) {
            self.begin(stage);
        }
        self.instruct(Op::Apply(Function::Identity), &[from], to);
    }

    fn map(&mut self, map: &Map) {
        // The pass's temporaries, each with the columns of its latest value.
        let mut renamed: Vec<(Columns, Columns)> = Vec::new();
        for Instruction { op, reads, writes, .. } in &map.instructions {
            let read = |&read: &Columns| match renamed.iter().rfind(|&&(old, _)| contains(old, read)) {
                Some((old, new)) => Columns { start: new.start + read.start - old.start, ..read },
                None => self.home(read),
            };
            let reads = Vec::from_iter(reads.iter().map(read));
            let &[mut write] = &writes[..] else { unreachable!("a program from a description has no bodies") };
            if write.array == Array::Temporaries {
                renamed.push((write, self.fresh(Array::Temporaries, write.width)));
                write = renamed[renamed.len() - 1].1;
            }
            self.instruct(op.clone(), &reads, self.home(write));
        }
    }

    fn is_complete(&self, columns: Columns) -> bool {
        !self.addends.iter().any(|&(out, _)| overlap(out, columns))
    }

    /// Where a product that begins the next phase of `stage` can read `columns`.
    fn operand(&mut self, columns: Columns, stage: Stage) -> Columns {
        let columns = self.home(columns);
        match columns.array {
            // `carry` keeps a rounded copy of the states.
            Array::Input(_) | Array::State => return columns,
            Array::Slots | Array::Tape if !self.rounds && self.is_complete(columns) => return columns,
            _ => {}
        }
        if let Some(&(_, copy)) = self.staged.iter().find(|&&(value, _)| value == columns) {
            return copy;
        }
        let copy = self.fresh(self.operands, columns.width);
        self.copy(columns, copy, stage);
        self.staged.push((columns, copy));
        copy
    }

    fn multiply(&mut self, product: &Product, left: Columns) {
        let stage = self.draft().stage;
        let (wanted, start) = (self.home(product.out), product.start.map(|start| self.home(start)));
        let out = if wanted.array == Array::Slots { wanted } else { self.fresh(Array::Slots, wanted.width) };
        let accumulates = start == Some(out);
        if let Some(mut start) = start.filter(|_| !accumulates) {
            // The state has moved on by the time that a later stage reads the result.
            if start.array == Array::State {
                let copy = self.fresh(Array::Slots, start.width);
                self.copy(start, copy, stage);
                start = copy;
            }
            self.addends.push((out, start));
        }
        if out != wanted {
            self.copy(out, wanted, stage);
        }
        self.draft().products.push(Product { left, start: accumulates.then_some(out), out, ..product.clone() });
    }

    fn reduce(&mut self, reduction: &Reduction) -> Reduction {
        let mut reduction = reduction.clone();
        match &mut reduction {
            Reduction::Outer { left, right, .. } => {
                *left = self.operand(*left, Stage::After);
                *right = self.operand(*right, Stage::After);
            }
            Reduction::Total { of, .. } | Reduction::Subtotal { of, .. } => {
                if of.array != Array::Slots || !self.is_complete(*of) {
                    let copy = self.fresh(Array::Slots, of.width);
                    self.copy(self.home(*of), copy, Stage::After);
                    *of = copy;
                }
            }
        }
        reduction
    }
}
