//! A device, a stream and a source of memory.

use std::fmt;
use std::sync::Arc;

use cudarc::driver::result;
use cudarc::driver::sys::CUstreamCaptureStatus;
use unpad::Result;
use unpad::ndarray::{Array, ArrayD, AsArray, Dimension};
use unpad_model::{memory, refuse};

use crate::driver::{Device, Product};
use crate::kernel::{Address, Grid, Kernel, Launcher, Limits, Shared, THREADS};
use crate::tensor::byte_count;
use crate::{DType, Tensor, Value};

type Allocator = dyn Fn(&[usize], DType) -> Result<Tensor> + Send + Sync;

/// Where work runs: a device and one of its streams. Clones are cheap, and share the compiled kernels.
///
/// Calls check their arguments, queue their work and return. [`download`](Self::download) waits for it.
#[derive(Clone)]
pub struct Gpu {
    device: Arc<Device>,
    launcher: Arc<dyn Launcher>,
    stream: usize,
    allocator: Option<Arc<Allocator>>,
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu").field("device", &self.device.ordinal).field("stream", &self.stream).finish()
    }
}

/// Memory from the driver's pool. It goes back in stream order, so after the work that uses it.
struct Allocation {
    device: Arc<Device>,
    stream: usize,
    address: Address,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address came from `malloc_async` and is freed once. A failure leaves nothing to be done.
        let _ = self.device.call(|| unsafe { result::free_async(self.address, self.stream as _) });
    }
}

impl Gpu {
    /// The device with this ordinal, in its primary context and on its default stream.
    ///
    /// Without a driver, a device or NVRTC, this is an error of kind [`Device`](unpad::ErrorKind::Device).
    pub fn new(device: usize) -> Result<Self> {
        let device = Device::get(device)?;
        Ok(Self { launcher: device.clone(), device, stream: 0, allocator: None })
    }

    /// The same, on another stream.
    ///
    /// # Safety
    /// `stream` is a `CUstream` of the device's primary context, which outlives the result and the tensors it makes.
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

    /// The same, with launches going through what `wrap` makes of the driver.
    #[doc(hidden)]
    pub fn with_launcher(self, wrap: impl FnOnce(Arc<dyn Launcher>) -> Arc<dyn Launcher>) -> Self {
        Self { launcher: wrap(self.launcher), ..self }
    }

    /// A copy of `array` on the device.
    pub fn upload<'a, T: Value + 'a, D: Dimension>(&self, array: impl AsArray<'a, T, D>) -> Result<Tensor> {
        self.upload_owned(memory::mapped(array.into(), |value| value)?)
    }

    /// Waits for the stream, and returns a copy of `tensor`, whose type must be `T`.
    pub fn download<T: Value>(&self, tensor: &Tensor) -> Result<ArrayD<T>> {
        self.expect("the tensor", tensor, T::DTYPE, tensor.shape())?;
        self.refuse_capture()?;
        let mut array = memory::filled(tensor.shape(), T::default())?;
        if let Some(values) = array.as_slice_mut().filter(|values| !values.is_empty()) {
            // SAFETY: both hold the same count of `T`, and the copy is over when the stream is idle.
            self.device.call(|| unsafe {
                result::memcpy_dtoh_async(values, tensor.address(), self.stream as _)?;
                result::stream::synchronize(self.stream as _)
            })?;
        }
        Ok(array)
    }

    /// Waits for all that is queued on the stream, and reports its failure.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream outlives `self`.
        self.device.call(|| unsafe { result::stream::synchronize(self.stream as _) })
    }

    pub(crate) fn limits(&self) -> Limits {
        self.launcher.limits()
    }

    /// Checks that the tensor called `name` is on this device.
    pub(crate) fn expect_here(&self, name: &str, tensor: &Tensor) -> Result<()> {
        let (found, here) = (tensor.device(), self.device.ordinal);
        if found != here {
            refuse!(Argument, "{name} is on device {found}, but the call runs on device {here}.");
        }
        Ok(())
    }

    /// Checks all that a kernel relies on.
    pub(crate) fn expect(&self, name: &str, tensor: &Tensor, dtype: DType, shape: &[usize]) -> Result<()> {
        self.expect_here(name, tensor)?;
        if tensor.dtype() != dtype {
            refuse!(Argument, "{name} is {}, but must be {dtype}.", tensor.dtype());
        }
        if tensor.shape() != shape {
            refuse!(Shape, "{name} has shape {:?}, but must be {shape:?}.", tensor.shape());
        }
        Ok(())
    }

    /// A graph would replay our copies from host memory that is long gone.
    fn refuse_capture(&self) -> Result<()> {
        // SAFETY: the stream outlives `self`.
        let status = self.device.call(|| unsafe { result::stream::is_capturing(self.stream as _) })?;
        if status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            refuse!(Unsupported, "the stream is capturing a CUDA graph, which unpad does not serve.");
        }
        Ok(())
    }

    /// A tensor that nothing has written yet.
    pub(crate) fn allocate(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let bytes = byte_count(shape, dtype.size())?;
        if let Some(allocate) = &self.allocator {
            let tensor = allocate(shape, dtype)?;
            self.expect("the allocator's tensor", &tensor, dtype, shape)?;
            return Ok(tensor);
        }
        // SAFETY: the stream outlives the tensor.
        let address = self.device.call(|| unsafe { result::malloc_async(self.stream as _, bytes.max(1)) })?;
        let owner = Allocation { device: self.device.clone(), stream: self.stream, address };
        // SAFETY: the owner keeps that many bytes.
        unsafe { Tensor::from_raw(self.device.ordinal, address, dtype, shape.to_vec(), owner) }
    }

    /// One allocation, and in it an address aligned to 256 for each of these sizes in bytes.
    pub(crate) fn scratch<const N: usize>(&self, sizes: [usize; N]) -> Result<(Tensor, [Address; N])> {
        const ALIGNMENT: usize = 256;
        let sizes = sizes.map(|bytes| bytes.next_multiple_of(ALIGNMENT));
        let tensor = self.allocate(&[sizes.into_iter().fold(ALIGNMENT, usize::saturating_add)], DType::U8)?;
        let mut next = tensor.address().next_multiple_of(ALIGNMENT as u64);
        let addresses = sizes.map(|bytes| {
            next += bytes as u64;
            next - bytes as u64
        });
        Ok((tensor, addresses))
    }

    /// Uploads a row-major array without waiting for the stream.
    pub(crate) fn upload_owned<T: Value, D: Dimension>(&self, array: Array<T, D>) -> Result<Tensor> {
        self.refuse_capture()?;
        let (tensor, values) = (self.allocate(array.shape(), T::DTYPE)?, array.as_slice().expect("row-major"));
        if !values.is_empty() {
            // SAFETY: the sizes agree. A caller's memory might be pinned, and so be read later; ours is pageable,
            // which the driver has staged when it returns.
            self.device.call(|| unsafe { result::memcpy_htod_async(tensor.address(), values, self.stream as _) })?;
        }
        Ok(tensor)
    }

    /// # Safety
    /// `address` has room for `bytes`.
    pub(crate) unsafe fn zero(&self, address: Address, bytes: usize) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the range.
        self.device.call(|| unsafe { result::memset_d8_async(address, 0, bytes, self.stream as _) })
    }

    /// # Safety
    /// The addresses hold what [`Product`] says.
    pub(crate) unsafe fn multiply(&self, product: &Product) -> Result<()> {
        // SAFETY: the caller vouches for the arrays.
        unsafe {
            match (product.rows * product.columns, product.depth, product.accumulate) {
                (0, _, _) | (_, 0, true) => Ok(()),
                (outputs, 0, false) => self.zero(product.output, outputs * size_of::<f32>()),
                _ => self.device.multiply(product, self.stream),
            }
        }
    }

    /// Returns false if a cooperative grid cannot be resident.
    ///
    /// # Safety
    /// `A` is the kernel's struct, and its addresses hold what the kernel expects.
    pub(crate) unsafe fn launch<A: Shared>(&self, kernel: &Kernel, grid: Grid, arguments: &A) -> Result<bool> {
        // SAFETY: the caller vouches for the arguments, and memory is only reused in stream order.
        unsafe { self.launcher.launch(kernel, grid, std::ptr::from_ref(arguments).cast(), self.stream) }
    }

    /// Launches a kernel that deals `items` out with `FOR_EACH`.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub(crate) unsafe fn for_each<A: Shared>(&self, kernel: &Kernel, items: usize, arguments: &A) -> Result<()> {
        /// A guess: a few waves of blocks, past which a loop is cheaper than more of them.
        const BLOCKS_PER_PROCESSOR: usize = 32;
        let blocks = items.div_ceil(THREADS).min(BLOCKS_PER_PROCESSOR * self.limits().processors);
        if blocks > 0 {
            // SAFETY: the caller vouches for the arguments.
            unsafe {
                self.launch(kernel, Grid { blocks: [blocks, 1], shared_bytes: 0, cooperative: false }, arguments)
            }?;
        }
        Ok(())
    }
}
