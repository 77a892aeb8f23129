//! Writes a plan's flows as CUDA. `maps.cuh` has the words that it uses.

use unpad_model::lower::{Array, Columns, Instruction, Stage};
use unpad_model::program::Op;

use super::flow::{Register, Statement};
use super::{Access, Flow, Index, Loop, Plan};
use crate::kernel::{Module, PLAIN_SHARED_BYTES, Shared, Source, THREADS, WARP};
use crate::rows::Batch;
use crate::sweep::Head;
use crate::tensor::element;

/// The kernels of `states.cuh`, which come first in every plan's module.
pub(crate) const STATE_KERNELS: [&str; 3] = ["load_states", "store_states", "sum_sequences"];
pub(crate) const LOAD_STATES: usize = 0;
pub(crate) const STORE_STATES: usize = 1;
pub(crate) const SUM_SEQUENCES: usize = 2;

/// Appends a formatted line to a `String`.
macro_rules! put {
    ($text:expr, $($line:tt)+) => {{
        $text.push_str(&format!($($line)+));
        $text.push('\n');
    }};
}
pub(crate) use put;

/// How the rows of a flow that is not flat are dealt out.
#[derive(Clone, Copy)]
pub(crate) struct Crew {
    /// The threads that share a row: a warp or a block.
    pub threads: usize,
    /// The local memory of a block's rows.
    pub bytes: usize,
}

impl Crew {
    pub fn of(flow: &Flow) -> Self {
        let threads = if flow.width() <= 2 * WARP { WARP } else { THREADS };
        Self { threads, bytes: THREADS / threads * flow.locals() * size_of::<f32>() }
    }

    /// Whether its local memory is too large to be shared memory, and is global.
    pub fn spills(self) -> bool {
        self.bytes > PLAIN_SHARED_BYTES
    }
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}

/// What the kernels of `plan` begin with, up to `maps.cuh`.
pub(crate) fn preamble(plan: &Plan) -> Source {
    // An array cannot be empty, so each list has one more.
    let starts = plan.states.iter().map(|state| state.start).chain([0]);
    let widths = plan.states.iter().map(|state| state.len()).chain([0]);
    Source::new(element(plan.dtype).expect("the plan has checked it"))
        .define("VECTOR", if plan.vectors == plan.dtype { "T" } else { "f32" })
        .define("ARRAYS", plan.table.len)
        .define("INITIAL_STATES", plan.table.initial_states)
        .define("FINAL_STATES", plan.table.final_states)
        .define("STATES", plan.states.len())
        .define("STATE_STARTS", list(starts))
        .define("STATE_WIDTHS", list(widths))
        .define("STATES_WIDTH", plan.states_width())
        .define("SLOTS_WIDTH", plan.slots_width)
        .with(&[Batch::DECLARATION, Head::DECLARATION])
        .with(&[include_str!("../../kernels/functions.cuh"), include_str!("../../kernels/maps.cuh")])
}

pub(super) fn module(plan: &Plan) -> Module {
    let mut entries = Vec::from_iter(STATE_KERNELS.map(str::to_owned));
    let (mut tables, mut kernels) = (Vec::new(), String::new());
    for (stage, flow) in plan.phases.iter().filter_map(|phase| Some((phase.stage, phase.flow.as_ref()?))) {
        let name = format!("{stage:?}_{}", entries.len() - STATE_KERNELS.len()).to_lowercase();
        let mut writer = Writer { plan, flow, tables };
        kernels += &writer.kernel(&name, stage);
        tables = writer.tables;
        entries.push(name);
    }
    let table = |(index, values)| format!("TABLE(table_{index}) {{{}}};\n", list(values));
    let tables = String::from_iter(tables.into_iter().enumerate().map(table));
    preamble(plan)
        .with(&[include_str!("../../kernels/states.cuh"), &tables, &kernels])
        .finish(&Vec::from_iter(entries.iter().map(String::as_str)), size_of::<Head>() + 8 * plan.table.len)
}

fn column(index: Index) -> String {
    match index {
        Index::Moving(0) => "c".to_owned(),
        Index::Moving(offset) => format!("c + {offset}"),
        Index::Fixed(column) => column.to_string(),
    }
}

pub(crate) fn register(register: Register) -> String {
    match register {
        Register::Load(index) => format!("l{index}"),
        Register::Statement(index) => format!("v{index}"),
    }
}

/// Writes code for one flow. It names the `Walk` `a`, the `Token` `t`, the column `c` and local memory `local`.
pub(crate) struct Writer<'p> {
    pub plan: &'p Plan,
    pub flow: &'p Flow,
    /// The lists of columns that the code names, as `table_0` and so on.
    pub tables: Vec<Vec<usize>>,
}

impl Writer<'_> {
    fn address(&self, Access { array, index }: Access) -> String {
        let Plan { table, inputs, given, .. } = self.plan;
        let row = match array {
            Array::Parameter(parameter) => format!("array<VECTOR>(a, {parameter})"),
            Array::Input(input) => format!("array<T>(a, {}) + t.index * {}", table.inputs + input, inputs[input]),
            Array::Given(own) => format!("array<T>(a, {}) + t.sequence * {}", table.given + own, given[own]),
            Array::Output(output) => format!("output_row(a, t, {})", table.outputs + 2 * output),
            Array::Tape => format!("a.tape + t.index * {}", self.plan.tape_width),
            Array::State => "a.state + t.rank * STATES_WIDTH".to_owned(),
            Array::Slots => "a.slots + t.index * SLOTS_WIDTH".to_owned(),
            Array::Temporaries => {
                let local = match index {
                    Index::Moving(start) => Index::Moving(self.flow.local(start)),
                    Index::Fixed(start) => Index::Fixed(self.flow.local(start)),
                };
                return format!("local + {}", column(local));
            }
            Array::Next | Array::Constants => unreachable!("the one is only carried to, and the other is rewritten"),
        };
        format!("{row} + {}", column(index))
    }

    fn start(&self, Columns { array, start, .. }: Columns) -> String {
        self.address(Access { array, index: Index::Fixed(start) })
    }

    /// An expression.
    pub fn load(&self, access: Access) -> String {
        format!("load({})", self.address(access))
    }

    /// A statement.
    pub fn store(&self, access: Access, value: &str) -> String {
        match access.array {
            Array::Next => format!("carry(a, t, {}, {value});", column(access.index)),
            _ => format!("store({}, {value});", self.address(access)),
        }
    }

    fn table(&mut self, values: Vec<usize>) -> String {
        let index = self.tables.iter().position(|known| *known == values).unwrap_or_else(|| {
            self.tables.push(values);
            self.tables.len() - 1
        });
        format!("table_{index}")
    }

    fn pick(&mut self, Instruction { op, reads, writes, .. }: &Instruction, index: Index) -> String {
        let (from, column) = (self.start(reads[0]), column(index));
        match op {
            Op::Spread => format!("load({from} + ({column}) / {})", writes[0].width / reads[0].width),
            Op::Gather(columns) => format!("load({from} + {}[{column}])", self.table(columns.to_vec())),
            Op::Scatter(columns) => {
                let mut sources = Vec::from_iter(0..columns.len());
                sources.sort_by_key(|&source| columns[source]);
                let first = |target| sources.partition_point(|&source| columns[source] < target);
                let firsts = self.table((0..=writes[0].width).map(first).collect());
                format!("sum_listed({from}, {}, {firsts} + {column})", self.table(sources))
            }
            _ => unreachable!("{op:?} is no pick"),
        }
    }

    /// The statements of `each`, after its loads as `load` writes them. Its stores are the caller's.
    pub fn statements(&mut self, each: &Loop, mut load: impl FnMut(&Self, Access) -> String) -> String {
        let mut text = String::new();
        for (index, &access) in each.loads.iter().enumerate() {
            put!(text, "const f32 l{index} = {};", load(self, access));
        }
        for (index, statement) in each.statements.iter().enumerate() {
            let value = match statement {
                Statement::Constant(value) => format!("__uint_as_float({:#x}u) /* {value:?} */", value.to_bits()),
                Statement::Apply(function, operands) => {
                    format!("{function:?}({})", list(operands.iter().map(|&operand| register(operand))))
                }
                Statement::Pick(instruction, index) => self.pick(instruction, *index),
            };
            put!(text, "const f32 v{index} = {value};");
        }
        text
    }

    fn body(&mut self, each: &Loop) -> String {
        let mut text = self.statements(each, Self::load);
        each.stores.iter().for_each(|&(access, value)| put!(text, "{}", self.store(access, &register(value))));
        text
    }

    fn fold(&self, Instruction { op, reads, writes, .. }: &Instruction, threads: usize) -> String {
        let (function, groups) = match *op {
            Op::Sum => ("fold<Summing", writes[0].width),
            Op::Largest => ("fold<Comparing", writes[0].width),
            Op::Cumsum { groups, from_last: true } => ("running_sums<true", groups),
            Op::Cumsum { groups, from_last: false } => ("running_sums<false", groups),
            _ => unreachable!("{op:?} is no fold"),
        };
        let (from, to) = (self.start(reads[0]), self.start(writes[0]));
        format!("{function}, {threads}, {groups}, {}>({from}, {to});", reads[0].width / groups)
    }

    fn kernel(&mut self, name: &str, stage: Stage) -> String {
        let flow = self.flow;
        let reads_given = flow.reads().any(|read| matches!(read.array, Array::Given(_)));
        let token = format!("const Token t = token_at<{}, {reads_given}>(a, row);", stage == Stage::Step);
        let mut text = format!("KERNEL({name}, 1) {{\n");
        if flow.is_flat() {
            let width = flow.width();
            put!(
                text,
                "FOR_EACH(item, a.rows * {width}) {{\nconst i64 row = item / {width}, c = item % {width};\n{token}"
            );
            for each in flow.loops() {
                put!(text, "if (c < {}) {{\n{}}}", each.width, self.body(each));
            }
            return text + "}\n}\n";
        }

        let crew @ Crew { threads, .. } = Crew::of(flow);
        if flow.locals() > 0 {
            put!(text, "f32* const local = local_memory<{threads}, {}, {}>(a);", flow.locals(), crew.spills());
        }
        put!(text, "FOR_EACH_ROW(row, {threads}) {{\n{token}");
        for level in &flow.levels {
            for each in &level.loops {
                put!(text, "FOR_EACH_COLUMN(c, {threads}, {}) {{\n{}}}", each.width, self.body(each));
            }
            level.folds.iter().for_each(|fold| put!(text, "{}", self.fold(fold, threads)));
            // After the last level too, since the next row takes the same local memory.
            put!(text, "{}();", if threads == WARP { "__syncwarp" } else { "__syncthreads" });
        }
        text + "}\n}\n"
    }
}
