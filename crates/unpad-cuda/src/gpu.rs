//! A device, a stream and a source of memory.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::sys::CUstreamCaptureStatus;
use unpad::Result;
use unpad::ndarray::{Array, ArrayD, AsArray, Dimension};
use unpad_model::{memory, refuse};

use crate::driver::{Device, Driver, Limits, Product, lock};
use crate::kernel::{Address, Function, Grid, Module, THREADS};
use crate::tensor::byte_count;
use crate::{DType, Tensor, Value};

type Allocator = dyn Fn(&[usize], DType) -> Result<Tensor> + Send + Sync;

/// Where work runs: a device and one of its streams. Clones are cheap, and share the compiled kernels.
///
/// Calls check their arguments, queue their work and return. [`download`](Self::download) waits for it.
#[derive(Clone)]
pub struct Gpu {
    device: &'static Device,
    stream: usize,
    allocator: Option<Arc<Allocator>>,
    scratch_allocator: Option<Arc<Allocator>>,
}

/// How often a time loop has taken each path. Each direction of each layer counts once, and so does a derivative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Paths {
    /// In one launch, with the recurrent weights in one block.
    pub block: u64,
    /// In one launch, with the recurrent weights in a team of blocks.
    pub team: u64,
    /// Step by step.
    pub steps: u64,
    /// Those of `steps` that were meant for a team, whose cooperative launch the driver refused.
    pub refused: u64,
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu").field("device", &self.device.ordinal).field("stream", &self.stream).finish()
    }
}

/// Memory from the device's pool. It goes back in stream order, so after the work that uses it.
struct Allocation {
    device: &'static Device,
    stream: usize,
    address: Address,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address came from the pool and is freed once. A failure leaves nothing to be done.
        let _ = self.device.call(|driver| unsafe { (driver.cuMemFreeAsync)(self.address, self.stream as _) });
    }
}

impl Gpu {
    /// The device with this ordinal, in its primary context and on its default stream.
    ///
    /// Without a driver, a device or NVRTC, this is an error of kind [`Device`](unpad::ErrorKind::Device).
    pub fn new(device: usize) -> Result<Self> {
        Ok(Self { device: Device::get(device)?, stream: 0, allocator: None, scratch_allocator: None })
    }

    /// The same, on another stream.
    ///
    /// # Safety
    /// `stream` is a `CUstream` of the device's primary context, which outlives the result and the tensors it makes.
    /// It is not `CU_STREAM_PER_THREAD`, which names several.
    /// A tensor that is used on several streams needs events between them, also before it is dropped.
    pub unsafe fn with_stream(self, stream: usize) -> Self {
        Self { stream, ..self }
    }

    /// The same, with results and scratch from `allocate`, which gets a shape and a type.
    ///
    /// # Safety
    /// Each tensor that it returns overlaps no other. Scratch is dropped as soon as its work is queued, so
    /// the memory of a dropped tensor may only be reused by later work on the same stream.
    pub unsafe fn with_allocator(
        self,
        allocate: impl Fn(&[usize], DType) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self { allocator: Some(Arc::new(allocate)), ..self }
    }

    /// The same, with scratch from an `allocate` of its own. No caller sees those tensors, so they may be cheaper to make.
    ///
    /// # Safety
    /// As for [`with_allocator`](Self::with_allocator).
    pub unsafe fn with_scratch_allocator(
        self,
        allocate: impl Fn(&[usize], DType) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        Self { scratch_allocator: Some(Arc::new(allocate)), ..self }
    }

    /// How the time loops on this device have run, in the whole process.
    pub fn paths(&self) -> Paths {
        *lock(&self.device.paths)
    }

    /// A copy of `array` on the device.
    pub fn upload<'a, T: Value + 'a, D: Dimension>(&self, array: impl AsArray<'a, T, D>) -> Result<Tensor> {
        self.upload_owned(memory::mapped(array.into(), |value| value)?)
    }

    /// Waits for the stream, and returns a copy of `tensor`, whose type must be `T`.
    pub fn download<T: Value>(&self, tensor: &Tensor) -> Result<ArrayD<T>> {
        self.expect_type("the tensor", tensor, T::DTYPE)?;
        self.refuse_capture()?;
        let mut array = memory::filled(tensor.shape(), T::default())?;
        if let Some(values) = array.as_slice_mut().filter(|values| !values.is_empty()) {
            let (to, from) = (values.as_mut_ptr().cast(), tensor.address());
            // SAFETY: both hold the same count of `T`, and the copy is over when the stream is idle.
            let work =
                |driver: &Driver| unsafe { (driver.cuMemcpyDtoHAsync_v2)(to, from, tensor.bytes(), self.stream as _) };
            self.device.call(work)?;
            self.synchronize()?;
        }
        Ok(array)
    }

    /// Waits for all that is queued on the stream, and reports its failure.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream outlives `self`.
        self.device.call(|driver| unsafe { (driver.cuStreamSynchronize)(self.stream as _) })
    }

    pub(crate) fn limits(&self) -> Limits {
        self.device.limits
    }

    pub(crate) fn count(&self, path: impl FnOnce(&mut Paths)) {
        path(&mut lock(&self.device.paths));
    }

    /// The entry points of `module`, in its order.
    pub(crate) fn functions(&self, module: &Module) -> Result<Arc<[Function]>> {
        self.device.functions(module)
    }

    /// Checks that the tensor called `name` is on this device.
    pub(crate) fn expect_here(&self, name: impl fmt::Display, tensor: &Tensor) -> Result<()> {
        let (found, here) = (tensor.device(), self.device.ordinal);
        if found != here {
            refuse!(Argument, "{name} is on device {found}, but the call runs on device {here}.");
        }
        Ok(())
    }

    /// Checks that it is also of `dtype`.
    pub(crate) fn expect_type(&self, name: impl fmt::Display, tensor: &Tensor, dtype: DType) -> Result<()> {
        self.expect_here(&name, tensor)?;
        if tensor.dtype() != dtype {
            refuse!(Argument, "{name} is {}, but must be {dtype}.", tensor.dtype());
        }
        Ok(())
    }

    /// Checks that it is also of `shape`.
    pub(crate) fn expect(&self, name: &str, tensor: &Tensor, dtype: DType, shape: &[usize]) -> Result<()> {
        self.expect_type(name, tensor, dtype)?;
        if tensor.shape() != shape {
            refuse!(Shape, "{name} has shape {:?}, but must be {shape:?}.", tensor.shape());
        }
        Ok(())
    }

    /// A graph would replay our copies from host memory that is long gone.
    fn refuse_capture(&self) -> Result<()> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream outlives `self`.
        self.device.call(|driver| unsafe { (driver.cuStreamIsCapturing)(self.stream as _, &mut status) })?;
        if status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            refuse!(Unsupported, "the stream is capturing a CUDA graph, which unpad does not serve.");
        }
        Ok(())
    }

    /// A tensor that nothing has written yet.
    pub(crate) fn allocate(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        self.allocate_from(self.allocator.as_deref(), shape, dtype)
    }

    /// The same, for one that does not outlive the call.
    pub(crate) fn temporary(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        self.allocate_from(self.scratch_allocator.as_deref().or(self.allocator.as_deref()), shape, dtype)
    }

    fn allocate_from(&self, allocator: Option<&Allocator>, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let bytes = byte_count(shape, dtype.size())?;
        if let Some(allocate) = allocator {
            let tensor = allocate(shape, dtype)?;
            self.expect("the allocator's tensor", &tensor, dtype, shape)?;
            return Ok(tensor);
        }
        let (pool, stream, mut address) = (self.device.pool()? as _, self.stream as _, 0);
        // SAFETY: the stream outlives the tensor.
        let work =
            |driver: &Driver| unsafe { (driver.cuMemAllocFromPoolAsync)(&mut address, bytes.max(1), pool, stream) };
        self.device.call(work)?;
        let owner = Allocation { device: self.device, stream: self.stream, address };
        // SAFETY: the owner keeps that many bytes.
        unsafe { Tensor::from_raw(self.device.ordinal, address, dtype, shape.to_vec(), owner) }
    }

    /// One allocation, and in it an address aligned to 256 for each of these sizes in bytes.
    pub(crate) fn scratch<const N: usize>(&self, sizes: [usize; N]) -> Result<(Tensor, [Address; N])> {
        const ALIGNMENT: usize = 256;
        let sizes = sizes.map(|bytes| bytes.next_multiple_of(ALIGNMENT));
        let tensor = self.temporary(&[sizes.into_iter().fold(ALIGNMENT, usize::saturating_add)], DType::U8)?;
        let mut next = tensor.address().next_multiple_of(ALIGNMENT as u64);
        let addresses = sizes.map(|bytes| {
            next += bytes as u64;
            next - bytes as u64
        });
        Ok((tensor, addresses))
    }

    /// Uploads a row-major array without waiting for the stream.
    pub(crate) fn upload_owned<T: Value, D: Dimension>(&self, array: Array<T, D>) -> Result<Tensor> {
        self.upload_into(Self::allocate, array)
    }

    /// The same, into the tensor that `allocate` gives: [`allocate`](Self::allocate) or [`temporary`](Self::temporary).
    pub(crate) fn upload_into<T: Value, D: Dimension>(
        &self,
        allocate: fn(&Self, &[usize], DType) -> Result<Tensor>,
        array: Array<T, D>,
    ) -> Result<Tensor> {
        self.refuse_capture()?;
        let (tensor, values) = (allocate(self, array.shape(), T::DTYPE)?, array.as_slice().expect("row-major"));
        if !values.is_empty() {
            let (to, from) = (tensor.address(), values.as_ptr().cast());
            // SAFETY: the sizes agree. A caller's memory might be pinned, and so be read later; ours is pageable,
            // which the driver has staged when it returns.
            let work =
                |driver: &Driver| unsafe { (driver.cuMemcpyHtoDAsync_v2)(to, from, tensor.bytes(), self.stream as _) };
            self.device.call(work)?;
        }
        Ok(tensor)
    }

    /// A tensor of zeros.
    pub(crate) fn zeros(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let tensor = self.allocate(shape, dtype)?;
        // SAFETY: the range is the tensor.
        unsafe { self.zero(tensor.address(), tensor.bytes()) }?;
        Ok(tensor)
    }

    /// A temporary `[len]` of f32 ones. `len` is not 0.
    pub(crate) fn ones(&self, len: usize) -> Result<Tensor> {
        let (tensor, stream) = (self.temporary(&[len], DType::F32)?, self.stream as _);
        // SAFETY: the range is the tensor.
        let work =
            |driver: &Driver| unsafe { (driver.cuMemsetD32Async)(tensor.address(), 1f32.to_bits(), len, stream) };
        self.device.call(work)?;
        Ok(tensor)
    }

    /// # Safety
    /// `address` has room for `bytes`.
    pub(crate) unsafe fn zero(&self, address: Address, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the range.
        self.device.call(|driver| unsafe { (driver.cuMemsetD8Async)(address, 0, bytes, self.stream as _) })
    }

    /// # Safety
    /// The addresses hold what [`Product`] says.
    pub(crate) unsafe fn multiply(&self, product: &Product) -> Result<()> {
        let &Product { out, rows, columns, depth, accumulates, .. } = product;
        if rows == 0 || columns == 0 || (depth == 0 && accumulates) {
            return Ok(());
        }
        if depth > 0 {
            // SAFETY: the caller vouches for the arrays.
            return unsafe { self.device.multiply(product, self.stream) };
        }
        let [pitch, bytes] = [out.stride, columns].map(|count| count * size_of::<f32>());
        // SAFETY: those are the rows of `out`, which the caller vouches for.
        let work = |driver: &Driver| unsafe {
            (driver.cuMemsetD2D8Async)(out.address, pitch, 0, bytes, rows, self.stream as _)
        };
        self.device.call(work)
    }

    /// Returns false if a cooperative grid cannot be resident.
    ///
    /// # Safety
    /// `function` is this device's. `arguments` are the words of its struct, whose addresses hold what it expects.
    pub(crate) unsafe fn launch(&self, function: Function, grid: Grid, arguments: &[u64]) -> Result<bool> {
        // SAFETY: the caller vouches for the arguments, and memory is only reused in stream order.
        unsafe { self.device.launch(function, grid, arguments, self.stream) }
    }

    /// The blocks of a kernel that deals `items` out to its threads.
    pub(crate) fn blocks(&self, items: usize) -> usize {
        /// A guess: a few waves of blocks, past which a loop is cheaper than more of them.
        const BLOCKS_PER_PROCESSOR: usize = 32;
        items.div_ceil(THREADS).min(BLOCKS_PER_PROCESSOR * self.limits().processors)
    }

    /// Launches a kernel that deals `items` out with `FOR_EACH`.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub(crate) unsafe fn for_each(&self, function: Function, items: usize, arguments: &[u64]) -> Result<()> {
        if items > 0 {
            let grid = Grid { blocks: [self.blocks(items), 1], shared_bytes: 0, cooperative: false };
            // SAFETY: the caller vouches for the arguments.
            unsafe { self.launch(function, grid, arguments) }?;
        }
        Ok(())
    }
}
