//! One device, through NVIDIA's driver: its context, its compiled kernels and its cuBLAS handle.

mod blas;
mod compiler;
mod libraries;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute, CUresult};
use cudarc::driver::{DriverError, result};
use unpad::{Error, ErrorKind, Result};
use unpad_model::refuse;

use self::blas::Blas;
pub(crate) use self::blas::{Product, WORKSPACE_BYTES};
use self::libraries::{MAJORS, Nvrtc};
use crate::kernel::{Grid, Kernel, Launcher, Limits, THREADS};

fn failed(error: DriverError) -> Error {
    let kind = if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Device };
    let text = error.error_string().map_or("no description".into(), |text| text.to_string_lossy());
    Error::new(kind, format!("CUDA failed with {:?}: {text}.", error.0))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Opened once, and kept for the life of the process. Handles are integers, since CUDA lets any thread use them.
pub(crate) struct Device {
    pub ordinal: usize,
    /// The primary context, which is also PyTorch's.
    context: usize,
    driver_major: u32,
    capability: i32,
    limits: Limits,
    nvrtc: Nvrtc,
    /// By name and defines.
    functions: Mutex<HashMap<(&'static str, String), usize>>,
    blas: Mutex<Option<Blas>>,
}

/// While it lives, a device's context is current on this thread. Then the one from before is again.
struct Entered;

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this undoes the push that made `self`, on the same thread.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

impl Device {
    pub fn get(ordinal: usize) -> Result<Arc<Self>> {
        static OPEN: Mutex<Vec<Arc<Device>>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        if let Some(device) = open.iter().find(|device| device.ordinal == ordinal) {
            return Ok(device.clone());
        }
        let device = Arc::new(Self::open(ordinal)?);
        open.push(device.clone());
        Ok(device)
    }

    fn open(ordinal: usize) -> Result<Self> {
        // SAFETY: NVIDIA's driver may be loaded at any time. Without this check, cudarc would panic.
        if !unsafe { sys::is_culib_present() } {
            refuse!(Device, "cannot load NVIDIA's driver (libcuda). The CUDA path needs an NVIDIA GPU and its driver.");
        }
        result::init().map_err(failed)?;
        let count = result::device::get_count().map_err(failed)?;
        if ordinal >= count as usize {
            refuse!(Device, "device {ordinal} was asked for, but CUDA sees {count}.");
        }
        let mut version = 0;
        // SAFETY: it writes one integer.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(failed)?;
        let (driver_major, oldest) = (version as u32 / 1000, MAJORS[MAJORS.len() - 1]);
        if driver_major < oldest {
            refuse!(Device, "the driver is for CUDA {driver_major}, but must be for {oldest} or later.");
        }
        let device = result::device::get(ordinal as i32).map_err(failed)?;
        // SAFETY: the device came from the driver.
        let attribute = |which| unsafe { result::device::get_attribute(device, which) }.map_err(failed);
        Ok(Self {
            ordinal,
            driver_major,
            capability: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            limits: Limits {
                processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
                cooperative: attribute(Attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0,
            },
            nvrtc: Nvrtc::open(driver_major)?,
            // SAFETY: the device came from the driver.
            context: unsafe { result::primary_ctx::retain(device) }.map_err(failed)? as usize,
            functions: Mutex::default(),
            blas: Mutex::default(),
        })
    }

    fn enter(&self) -> Result<Entered> {
        // SAFETY: the context is never released.
        unsafe { sys::cuCtxPushCurrent_v2(self.context as _) }.result().map_err(failed)?;
        Ok(Entered)
    }

    /// Makes driver calls in this device's context.
    pub fn call<T>(&self, calls: impl FnOnce() -> Result<T, DriverError>) -> Result<T> {
        let _entered = self.enter()?;
        calls().map_err(failed)
    }

    /// Compiles and loads on first use.
    fn function(&self, kernel: &Kernel) -> Result<usize> {
        let key = (kernel.name, kernel.defines.clone());
        if let Some(&function) = lock(&self.functions).get(&key) {
            return Ok(function);
        }
        // Unlocked, so that other threads' launches do not wait for the compiler.
        let image = self.nvrtc.compile(kernel, self.capability, &[])?;
        let name = CString::new(kernel.name).expect("our own text has no NUL");
        // SAFETY: the image is NVRTC's, and its module is never unloaded.
        let function = self.call(|| unsafe {
            let function = result::module::get_function(result::module::load_data(image.bytes.as_ptr().cast())?, name)?;
            // Beyond 48 KiB a kernel must opt in. None has static shared memory, which would count against the limit.
            let dynamic = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            result::function::set_function_attribute(function, dynamic, self.limits.shared_bytes as i32)?;
            Ok(function as usize)
        })?;
        Ok(*lock(&self.functions).entry(key).or_insert(function))
    }

    /// Queues a product, none of whose sizes is 0.
    ///
    /// # Safety
    /// `stream` is this device's, and the addresses hold what [`Product`] says until the product has run.
    pub unsafe fn multiply(&self, product: &Product, stream: usize) -> Result<()> {
        let (_entered, mut blas) = (self.enter()?, lock(&self.blas));
        let blas = match &mut *blas {
            Some(blas) => blas,
            absent => absent.insert(Blas::new(self.driver_major)?),
        };
        // SAFETY: the context is current, and the caller vouches for the rest.
        unsafe { blas.multiply(product, stream) }
    }
}

impl Launcher for Device {
    fn limits(&self) -> Limits {
        self.limits
    }

    unsafe fn launch(&self, kernel: &Kernel, grid: Grid, arguments: *const u8, stream: usize) -> Result<bool> {
        let function = self.function(kernel)? as _;
        let (blocks, threads) = ((grid.blocks[0] as u32, grid.blocks[1] as u32, 1), (THREADS as u32, 1, 1));
        let launch = if grid.cooperative { result::launch_cooperative_kernel } else { result::launch_kernel };
        let (shared_bytes, parameters) = (grid.shared_bytes as u32, &mut [arguments.cast_mut().cast()]);
        let _entered = self.enter()?;
        // SAFETY: the kernel has one parameter, which the driver copies before it returns. The caller vouches for it.
        match unsafe { launch(function, blocks, threads, shared_bytes, stream as _, parameters) } {
            Err(DriverError(CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE)) => Ok(false),
            launched => launched.map(|()| true).map_err(failed),
        }
    }
}
