//! One run of a kernel: its inputs, its outputs and the session's threads.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{null, null_mut};

use ndarray::{ArrayViewMut, Dim, Dimension, IntoDimension};
use ort_sys::{OrtKernelContext, OrtValue};
use unpad::Result;
use unpad_model::error::refuse;

use super::{Api, Tensor, fetch};

pub struct Call {
    api: Api,
    context: *mut OrtKernelContext,
    /// A bit for each output that has been lent.
    lent: Cell<u64>,
}

impl Call {
    /// # Safety
    /// `context` is the one that the runtime passed to a kernel, and the value is dropped before that returns.
    pub unsafe fn new(api: Api, context: *mut OrtKernelContext) -> Self {
        Self { api, context, lent: Cell::new(0) }
    }

    pub fn input(&self, index: usize) -> Result<Tensor<'_>> {
        // SAFETY: the context is alive, and the runtime checks the index.
        let value = unsafe { fetch!(self.api, KernelContext_GetInput(self.context, index) -> null::<OrtValue>()) }?;
        if value.is_null() {
            refuse!(Argument, "input {index} of the node has no value.");
        }
        // SAFETY: an input is on the provider's device, the CPU, and stays as it is during the call.
        unsafe { Tensor::new(self.api, value) }
    }

    /// Makes the float output `index`, whose elements are arbitrary. Each output is made once.
    pub fn output<const RANK: usize>(
        &self,
        index: usize,
        shape: [usize; RANK],
    ) -> Result<ArrayViewMut<'_, f32, Dim<[usize; RANK]>>>
    where
        [usize; RANK]: IntoDimension<Dim = Dim<[usize; RANK]>>,
        Dim<[usize; RANK]>: Dimension,
    {
        let lent = self.lent.replace(self.lent.get() | 1 << index);
        assert_eq!(lent & 1 << index, 0);
        let sizes = shape.map(|size| size as i64);
        // SAFETY: the context is alive, and `sizes` has `RANK` entries.
        let value = unsafe {
            fetch!(self.api, KernelContext_GetOutput(self.context, index, sizes.as_ptr(), RANK) -> null_mut::<OrtValue>())
        }?;
        if value.is_null() {
            refuse!(Argument, "output {index} of the node cannot be made.");
        }
        // SAFETY: the value is a tensor that the runtime has just made, or that the user bound to this output.
        let data = unsafe { fetch!(self.api, GetTensorMutableData(value) -> null_mut::<f32>()) }?;
        let elements = match shape.into_dimension().size_checked() {
            Some(0) => &mut [],
            Some(len) if !data.is_null() && data.is_aligned() => {
                // SAFETY: the tensor has this shape and the type of the node's weights, float. It is this kernel's
                // alone during the call, and `lent` shows that it is lent once. If the user has bound it to the
                // memory of an input, the kernel copies that input before it writes.
                unsafe { std::slice::from_raw_parts_mut(data, len) }
            }
            _ => refuse!(Unsupported, "the elements of output {index} are not aligned in memory."),
        };
        let Ok(view) = ArrayViewMut::from_shape(shape, elements) else {
            refuse!(OutOfMemory, "the size of an output of shape {shape:?} overflows.");
        };
        Ok(view)
    }

    pub fn threads(&self) -> impl unpad::Host + '_ {
        Threads(self)
    }
}

/// The session's pool of threads for work within an operator.
struct Threads<'a>(&'a Call);

// SAFETY: it only reads the call's two pointers, and the runtime's pool takes work from any thread.
unsafe impl Sync for Threads<'_> {}

type Work<'a> = &'a (dyn Fn(usize) + Sync);

/// # Safety
/// `work` points to a `Work` that outlives the call.
unsafe extern "C" fn take_part(work: *mut c_void, member: usize) {
    // SAFETY: the caller's promise.
    (unsafe { *work.cast::<Work>() })(member);
}

impl unpad::Host for Threads<'_> {
    fn run(&self, count: usize, mut work: Work) {
        const ONE_AT_A_TIME: usize = 0;
        let Call { api, context, .. } = *self.0;
        let parallel_for = api.functions().KernelContext_ParallelFor;
        // A pool that refuses has run nothing, and then unpad does the work on this thread.
        // SAFETY: the context is alive, and the function returns only when every call of `take_part` has.
        _ = unsafe { api.check(parallel_for(context, take_part, count, ONE_AT_A_TIME, (&raw mut work).cast())) };
    }
}
