//! Runs one claimed node on the runtime's tensors and threads.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use ndarray::{Array3, ArrayD, ArrayView3, ArrayViewMut4, Axis, CowArray, Dimension, Ix1, Ix3};
use ort_sys::{OrtKernelContext, OrtStatusPtr};
use unpad::{Batch, Context, Error, ErrorKind, Layout, Result, Rnn, State};
use unpad_model::error::{refuse, within};
use unpad_model::memory::mapped;

use crate::node::{self, INITIAL_C, INITIAL_H, LENGTHS, Recurrent, Role, X};
use crate::runtime::abi::{Exposed, KernelTable, VERSION};
use crate::runtime::{Api, Call, Node, Number, Value};
use crate::threads::Census;

/// A call of fewer multiply-adds never repays a second thread, so it does not ask how many there are.
const SHARED_FROM: usize = 100_000;

/// What the kernels of a session have in common.
pub struct Session {
    pub api: Api,
    /// Holds their scratch.
    pub context: Context<'static>,
    pub census: Census,
}

/// An input that is not a weight.
enum Operand<T> {
    Absent,
    /// The runtime passes no constants.
    Constant(Role, ArrayD<T>),
    /// Its position among the kernel's inputs, which is not that among the node's.
    Passed(Role, usize),
}

/// Where `value` stands among the inputs or outputs of the fused node. The runtime reorders and merges them, and
/// leaves out what nobody reads.
fn position(value: Option<&Value>, among: &[Option<Value>]) -> Result<Option<usize>> {
    let Some(name) = value.map(Value::name).transpose()? else { return Ok(None) };
    for (index, candidate) in among.iter().enumerate() {
        if candidate.as_ref().map(Value::name).transpose()?.as_ref() == Some(&name) {
            return Ok(Some(index));
        }
    }
    Ok(None)
}

impl<T: Number> Operand<T> {
    fn new(recurrent: &Recurrent, role: Role, passed: &[Option<Value>]) -> Result<Self> {
        let Some(value) = recurrent.input(role) else { return Ok(Self::Absent) };
        if let Some(index) = position(Some(value), passed)? {
            return Ok(Self::Passed(role, index));
        }
        let Some(constant) = value.constant()? else { refuse!(Argument, "the runtime does not pass {}.", role.1) };
        Ok(Self::Constant(role, mapped(constant.read(role.1)?.view(), |value| value)?))
    }

    fn get<'a, D: Dimension>(&'a self, call: &'a Call) -> Result<Option<CowArray<'a, T, D>>> {
        match self {
            Self::Absent => Ok(None),
            Self::Passed(role, index) => call.input(*index)?.read(role.1).map(Some),
            Self::Constant(role, array) => match array.view().into_dimensionality() {
                Ok(view) => Ok(Some(view.into())),
                Err(_) => refuse!(Shape, "{} has shape {:?}, which has the wrong rank.", role.1, array.shape()),
            },
        }
    }
}

pub struct Kernel {
    session: Arc<Session>,
    /// For errors. The runtime's own messages name the fused node.
    label: String,
    rnn: Rnn,
    /// Multiply-adds for each token.
    products: usize,
    x: Operand<f32>,
    lengths: Operand<i32>,
    initial_h: Operand<f32>,
    initial_c: Operand<f32>,
    /// The positions of the outputs that are read.
    y: Option<usize>,
    y_h: Option<usize>,
    y_c: Option<usize>,
    /// For each axis of the output `y`, which of `[time, directions, batch, hidden]` it is.
    y_axes: [usize; 4],
}

impl Kernel {
    /// `fused` replaces `recurrent`, and the `transpose` of its `Y` if there is one.
    pub fn new(session: Arc<Session>, recurrent: &Recurrent, transpose: Option<&Node>, fused: &Node) -> Result<Self> {
        let (passed, read) = (fused.inputs()?, fused.outputs()?);
        let output = |node: &Node, index: usize| position(node.outputs()?.get(index).and_then(Option::as_ref), &read);
        let rnn = recurrent.prepare()?;
        let matrices = rnn.stack().weights().iter().map(|weights| weights.weight_ih.len() + weights.weight_hh.len());
        Ok(Self {
            label: format!("{} {:?}", recurrent.op_type, recurrent.label()?),
            products: matrices.sum(),
            x: Operand::new(recurrent, X, &passed)?,
            lengths: Operand::new(recurrent, LENGTHS, &passed)?,
            initial_h: Operand::new(recurrent, INITIAL_H, &passed)?,
            initial_c: Operand::new(recurrent, INITIAL_C, &passed)?,
            y: output(transpose.unwrap_or(&recurrent.node), 0)?,
            y_h: output(&recurrent.node, 1)?,
            y_c: output(&recurrent.node, 2)?,
            y_axes: transpose.map(node::permutation).transpose()?.flatten().unwrap_or([0, 1, 2, 3]),
            session,
            rnn,
        })
    }

    pub fn expose(self) -> *mut KernelTable {
        Exposed::create(KernelTable { version: VERSION, create_state, compute, release_state }, self)
    }

    fn run(&self, call: &Call) -> Result<()> {
        // To the runtime's own kernels a bad input or length is an invalid argument, and a bad state a failure.
        let invalid = |error: Error| Error::new(ErrorKind::Argument, error.to_string());
        let x = self.input(call).map_err(invalid)?;
        let layout = self.layout(call, x.view()).map_err(invalid)?;
        let mut state = self.initial_state(call, layout.batch())?;
        let mut y = self.y.map(|index| self.output(call, index, &layout)).transpose()?;
        // The user may have bound `Y` to the memory of `X`, which must then be read before anything is written.
        let is_in_place = y.as_ref().is_some_and(|y| overlap((x.as_ptr(), x.len()), (y.as_ptr(), y.len())));
        let x = if is_in_place { mapped(x.view(), |value| value)?.into() } else { x };
        let mut by_direction = Vec::from_iter(y.iter_mut().flat_map(|y| y.outer_iter_mut()));

        let pool = call.threads();
        let is_small = layout.tokens().saturating_mul(self.products) < SHARED_FROM;
        let threads = if is_small { 1 } else { self.session.census.count(&pool) };
        let context = self.session.context.clone().with_threads(threads)?.with_host(&pool);
        context.run(|| self.rnn.run_by_direction(Batch::new(&x, &layout), &mut by_direction, &mut state))?;

        for (index, part) in [(self.y_h, Some(&state.h)), (self.y_c, state.c.as_ref())] {
            if let Some((index, part)) = index.zip(part) {
                deliver(call, index, part, &layout)?;
            }
        }
        Ok(())
    }

    /// `[time, batch, features]`
    fn input<'a>(&'a self, call: &'a Call) -> Result<CowArray<'a, f32, Ix3>> {
        let Some(x) = self.x.get::<Ix3>(call)? else { refuse!(Shape, "the node has no X.") };
        let features = self.rnn.stack().input_size();
        if x.dim().2 != features {
            refuse!(Shape, "X has shape {:?}, but W takes rows of {features}.", x.shape());
        }
        Ok(x)
    }

    fn layout(&self, call: &Call, x: ArrayView3<f32>) -> Result<Layout> {
        let (steps, batch, _) = x.dim();
        let Some(lengths) = self.lengths.get::<Ix1>(call)? else {
            return Layout::of_padded::<usize>(x.shape(), false, None);
        };
        if lengths.len() != batch {
            refuse!(Shape, "sequence_lens has shape {:?}, but X has {batch} sequences.", lengths.shape());
        }
        let layout = Layout::time_first(steps, lengths.as_slice().expect("a tensor is row-major"));
        layout.map_err(|error| within(LENGTHS.1, error))
    }

    fn initial_state(&self, call: &Call, batch: usize) -> Result<State<f32>> {
        let mut state = self.rnn.zero_state(batch)?;
        let parts = [(INITIAL_H, &self.initial_h, Some(&mut state.h)), (INITIAL_C, &self.initial_c, state.c.as_mut())];
        for (role, operand, part) in parts {
            let Some((given, part)) = operand.get::<Ix3>(call)?.zip(part) else { continue };
            if given.shape() != part.shape() {
                refuse!(Shape, "{} has shape {:?}, but must be {:?}.", role.1, given.shape(), part.shape());
            }
            part.assign(&given);
        }
        Ok(state)
    }

    /// Makes `Y` or its transpose, and views it as `[directions, time, batch, hidden]`.
    fn output<'a>(&self, call: &'a Call, index: usize, layout: &Layout) -> Result<ArrayViewMut4<'a, f32>> {
        let stack = self.rnn.stack();
        let sizes = [layout.steps(), stack.directions(), layout.batch(), stack.hidden_size()];
        let stored = call.output(index, self.y_axes.map(|axis| sizes[axis]))?;
        let place = |axis| self.y_axes.iter().position(|&stored| stored == axis).expect("it is a permutation");
        Ok(stored.permuted_axes([1, 0, 2, 3].map(place)))
    }
}

/// Whether two dense arrays, each given by its first element and its length, share memory.
fn overlap((a, a_len): (*const f32, usize), (b, b_len): (*const f32, usize)) -> bool {
    a < b.wrapping_add(b_len) && b < a.wrapping_add(a_len)
}

/// Gives the runtime a part of the final state, `[directions, batch, hidden]`. Its own is zero after no steps.
fn deliver(call: &Call, index: usize, part: &Array3<f32>, layout: &Layout) -> Result<()> {
    let mut output = call.output(index, <[usize; 3]>::from(part.dim()))?;
    output.assign(part);
    for (sequence, _) in layout.lengths().iter().enumerate().filter(|&(_, &length)| length == 0) {
        output.index_axis_mut(Axis(1), sequence).fill(0.0);
    }
    Ok(())
}

/// A kernel needs no state beside itself, so that any number of threads can run it.
///
/// # Safety
/// `state` can be written.
unsafe extern "system" fn create_state(_: *mut KernelTable, _: *mut c_void, state: *mut *mut c_void) -> OrtStatusPtr {
    // SAFETY: the caller's promise.
    unsafe { *state = null_mut() };
    OrtStatusPtr::default()
}

extern "system" fn release_state(_: *mut KernelTable, _: *mut c_void) {}

/// # Safety
/// `this` is a living kernel, and `context` is the runtime's for the length of the call.
unsafe extern "system" fn compute(
    this: *mut KernelTable,
    _: *mut c_void,
    context: *mut OrtKernelContext,
) -> OrtStatusPtr {
    const fn assert_shareable<T: Send + Sync>() {}
    const { assert_shareable::<Kernel>() };
    // SAFETY: the caller's promise.
    let kernel: &Kernel = unsafe { Exposed::object(this) };
    let api = kernel.session.api;
    // SAFETY: the caller's promise, and the call is dropped here.
    api.answer(|| kernel.run(&unsafe { Call::new(api, context) }).map_err(|error| within(&kernel.label, error)))
}
