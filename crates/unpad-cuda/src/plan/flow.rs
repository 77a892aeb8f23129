//! Cuts a map into loops over columns, within which values stay in registers.
//!
//! A value that a thread can compute alone is computed at whichever columns its readers need, so slices cost nothing.
//! An operation that reads other threads' columns begins a new *level*, and its operand goes through memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use unpad_model::lower::{Array, Columns, Instruction};
use unpad_model::program::{Function, Op};

use super::{contains, overlap};

/// A column of a value, in terms of a loop's column `c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Index {
    /// `c` plus this.
    Moving(usize),
    /// This one, whatever `c` is.
    Fixed(usize),
}

impl Index {
    fn plus(self, columns: usize) -> Self {
        match self {
            Self::Moving(offset) => Self::Moving(offset + columns),
            Self::Fixed(column) => Self::Fixed(column + columns),
        }
    }
}

/// One number of a row in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Access {
    pub array: Array,
    pub index: Index,
}

/// A number that a thread has: one of its loop's loads, or of its statements.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Register {
    Load(usize),
    Statement(usize),
}

/// What a thread computes.
#[derive(Debug)]
pub(crate) enum Statement {
    Constant(f32),
    Apply(Function, Vec<Register>),
    /// This column of a `Spread`, `Gather` or `Scatter`, whose operand is in memory.
    Pick(Instruction, Index),
}

/// What is done for each column `c` below `width`.
#[derive(Debug, Default)]
pub(crate) struct Loop {
    pub width: usize,
    pub loads: Vec<Access>,
    pub statements: Vec<Statement>,
    pub stores: Vec<(Access, Register)>,
}

/// Work that reads nothing of itself from memory, so that its threads need not meet.
#[derive(Debug, Default)]
pub(crate) struct Level {
    pub loops: Vec<Loop>,
    /// Each is a `Sum`, `Largest` or `Cumsum`, from memory to memory.
    pub folds: Vec<Instruction>,
}

/// A map, as levels.
#[derive(Debug)]
pub(crate) struct Flow {
    pub levels: Vec<Level>,
    /// The columns of `Temporaries` that pass from one level to another, in order and apart.
    locals: Vec<Range<usize>>,
}

/// An instruction, with what its operands are.
struct Node<'i> {
    instruction: &'i Instruction,
    write: Columns,
    /// For each operand, the node that the same thread computes it by. `None` is memory.
    inlined: Vec<Option<usize>>,
    level: usize,
    /// It is a constant or a copy of memory, so it is never worth passing from one level to the next.
    is_cheap: bool,
    is_live: bool,
    is_stored: bool,
}

fn is_fold(op: &Op) -> bool {
    matches!(op, Op::Sum | Op::Largest | Op::Cumsum { .. })
}

/// Whether one column of its result needs one known column of each operand.
fn is_direct(Instruction { op, reads, .. }: &Instruction) -> bool {
    matches!(op, Op::Constant(_) | Op::Apply(_)) || (*op == Op::Spread && reads[0].width == 1)
}

impl Node<'_> {
    /// For each operand: its node or memory, and the column there that the result's column `index` needs.
    fn needs<'n>(&'n self, index: Index, nodes: &'n [Node]) -> impl Iterator<Item = (Option<usize>, Access)> {
        let index = if self.instruction.op == Op::Spread { Index::Fixed(0) } else { index };
        self.instruction.reads.iter().zip(&self.inlined).map(move |(read, &source)| {
            let origin = source.map_or(0, |source| nodes[source].write.start);
            (source, Access { array: read.array, index: index.plus(read.start - origin) })
        })
    }
}

fn connect(instructions: &[Instruction]) -> Vec<Node<'_>> {
    let mut nodes: Vec<Node> = Vec::new();
    for instruction in instructions {
        let (mut level, mut inlined) = (0, Vec::new());
        for &read in &instruction.reads {
            let mut source = None;
            for (index, writer) in nodes.iter().enumerate().filter(|(_, writer)| overlap(writer.write, read)) {
                let is_own = is_direct(instruction) && !is_fold(&writer.instruction.op) && contains(writer.write, read);
                source = is_own.then_some(index);
                level = level.max(writer.level + usize::from(!is_own));
            }
            inlined.push(source);
        }
        for source in &mut inlined {
            source.take_if(|&mut source| nodes[source].level < level && !nodes[source].is_cheap);
        }
        let is_copy = matches!(instruction.op, Op::Constant(_) | Op::Spread | Op::Apply(Function::Identity));
        let is_cheap = is_copy && inlined.iter().flatten().all(|&source| nodes[source].is_cheap);
        let write = instruction.writes[0];
        nodes.push(Node { instruction, write, inlined, level, is_cheap, is_live: false, is_stored: false });
    }
    nodes
}

/// The loop that computes and stores `roots`, which have one level and one width.
fn compute(nodes: &[Node], roots: &[usize]) -> Loop {
    let mut needed = vec![BTreeSet::new(); nodes.len()];
    roots.iter().for_each(|&root| needed[root] = BTreeSet::from([Index::Moving(0)]));
    for (value, node) in nodes.iter().enumerate().rev() {
        for index in needed[value].clone() {
            for (source, access) in node.needs(index, nodes) {
                source.into_iter().for_each(|source| _ = needed[source].insert(access.index));
            }
        }
    }

    let mut result = Loop { width: nodes[roots[0]].write.width, ..Loop::default() };
    let mut registers: BTreeMap<(usize, Index), Register> = BTreeMap::new();
    for (value, node) in nodes.iter().enumerate() {
        for &index in &needed[value] {
            let operand = |(source, access): (Option<usize>, Access)| match source {
                Some(source) => registers[&(source, access.index)],
                None => result.load(access),
            };
            let direct = node.needs(index, nodes).filter(|_| is_direct(node.instruction));
            let operands = Vec::from_iter(direct.map(operand));
            let register = match (&node.instruction.op, &operands[..]) {
                (Op::Apply(Function::Identity) | Op::Spread, &[same]) => same,
                (Op::Constant(number), _) => result.state(Statement::Constant(number.get() as f32)),
                (Op::Apply(function), _) => result.state(Statement::Apply(*function, operands)),
                _ => result.state(Statement::Pick(node.instruction.clone(), index)),
            };
            registers.insert((value, index), register);
        }
    }
    for &root in roots {
        let Columns { array, start, .. } = nodes[root].write;
        result.stores.push((Access { array, index: Index::Moving(start) }, registers[&(root, Index::Moving(0))]));
    }
    result
}

impl Loop {
    fn load(&mut self, access: Access) -> Register {
        Register::Load(self.loads.iter().position(|&known| known == access).unwrap_or_else(|| {
            self.loads.push(access);
            self.loads.len() - 1
        }))
    }

    fn state(&mut self, statement: Statement) -> Register {
        self.statements.push(statement);
        Register::Statement(self.statements.len() - 1)
    }

    /// All that `access` is, over the whole loop.
    pub fn columns(&self, Access { array, index }: Access) -> Columns {
        match index {
            Index::Moving(start) => Columns { array, start, width: self.width },
            Index::Fixed(start) => Columns { array, start, width: 1 },
        }
    }

    /// The instructions of its statements that read memory themselves.
    pub fn picks(&self) -> impl Iterator<Item = &Instruction> {
        self.statements.iter().filter_map(|statement| match statement {
            Statement::Pick(instruction, _) => Some(instruction),
            _ => None,
        })
    }
}

impl Flow {
    /// What `instructions` take to write the columns that are `kept`. `None` if they write none.
    ///
    /// No column is written twice, or after it is read.
    pub fn new(instructions: &[Instruction], is_kept: impl Fn(Columns) -> bool) -> Option<Self> {
        let mut nodes = connect(instructions);
        for value in (0..nodes.len()).rev() {
            let (earlier, [node, ..]) = nodes.split_at_mut(value) else { unreachable!("it is one of them") };
            node.is_stored |= is_kept(node.write);
            if !node.is_live && !node.is_stored {
                continue;
            }
            for (&read, &source) in node.instruction.reads.iter().zip(&node.inlined) {
                match source {
                    Some(source) => earlier[source].is_live = true,
                    None => earlier.iter_mut().for_each(|writer| writer.is_stored |= overlap(writer.write, read)),
                }
            }
        }

        let mut levels: BTreeMap<usize, Level> = BTreeMap::new();
        let mut roots: BTreeMap<[usize; 2], Vec<usize>> = BTreeMap::new();
        let mut locals = Vec::new();
        for (value, node) in nodes.iter().enumerate().filter(|(_, node)| node.is_stored) {
            if is_fold(&node.instruction.op) {
                levels.entry(node.level).or_default().folds.push(node.instruction.clone());
            } else {
                roots.entry([node.level, node.write.width]).or_default().push(value);
            }
            locals.extend((node.write.array == Array::Temporaries).then(|| node.write.range()));
        }
        for ([level, _], roots) in roots {
            levels.entry(level).or_default().loops.push(compute(&nodes, &roots));
        }
        locals.sort_by_key(|range| range.start);
        (!levels.is_empty()).then(|| Self { levels: levels.into_values().collect(), locals })
    }

    pub fn loops(&self) -> impl Iterator<Item = &Loop> {
        self.levels.iter().flat_map(|level| &level.loops)
    }

    fn folds(&self) -> impl Iterator<Item = &Instruction> {
        self.levels.iter().flat_map(|level| &level.folds)
    }

    /// What it reads from memory.
    pub fn reads(&self) -> impl Iterator<Item = Columns> {
        let loads = self.loops().flat_map(|each| each.loads.iter().map(|&load| each.columns(load)));
        loads.chain(self.loops().flat_map(Loop::picks).chain(self.folds()).map(|instruction| instruction.reads[0]))
    }

    /// What it writes to memory.
    pub fn writes(&self) -> impl Iterator<Item = Columns> {
        let stores = self.loops().flat_map(|each| each.stores.iter().map(|&(store, _)| each.columns(store)));
        stores.chain(self.folds().map(|fold| fold.writes[0]))
    }

    /// Whether threads never meet, so that each can take one column of any row.
    pub fn is_flat(&self) -> bool {
        matches!(&self.levels[..], [only] if only.folds.is_empty())
    }

    /// The most columns that threads can share.
    pub fn width(&self) -> usize {
        let widths = self.loops().map(|each| each.width).chain(self.folds().map(|fold| fold.reads[0].width));
        widths.max().unwrap_or(0)
    }

    /// The numbers of local memory that a row takes.
    pub fn locals(&self) -> usize {
        self.locals.iter().map(Range::len).sum()
    }

    /// Where in local memory this column of `Temporaries` is. Neighbours stay neighbours.
    pub fn local(&self, column: usize) -> usize {
        self.locals.iter().map(|range| column.clamp(range.start, range.end) - range.start).sum()
    }
}
