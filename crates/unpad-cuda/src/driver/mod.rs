//! One device, through NVIDIA's driver: its context, its memory, its compiled kernels and its cuBLAS handle.

mod blas;
mod compiler;
mod libraries;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{
    CUdevice_attribute as Attribute, CUfunction_attribute, CUmemAllocationHandleType, CUmemAllocationType,
    CUmemLocation, CUmemLocation_st__bindgen_ty_1, CUmemLocationType, CUmemPool_attribute, CUmemPoolProps, CUresult,
};
use unpad::{Error, ErrorKind, Result};
use unpad_model::refuse;

use self::blas::Blas;
pub(crate) use self::blas::{Operand, Product};
pub(crate) use self::libraries::Driver;
use self::libraries::{MAJORS, Nvrtc};
use crate::Paths;
use crate::kernel::{Address, Function, Grid, Module, PLAIN_SHARED_BYTES, THREADS};

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Driver {
    fn check(&self, status: CUresult) -> Result<()> {
        let kind = match status {
            CUresult::CUDA_SUCCESS => return Ok(()),
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            _ => ErrorKind::Device,
        };
        let mut text = null();
        // SAFETY: it writes a pointer to a static string that ends in NUL, or null.
        let text = unsafe {
            (self.cuGetErrorString)(status, &mut text);
            if text.is_null() { c"no description" } else { CStr::from_ptr(text) }
        };
        Err(Error::new(kind, format!("CUDA failed with {status:?}: {}.", text.to_string_lossy())))
    }
}

/// What a launch must fit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// Streaming multiprocessors.
    pub processors: usize,
    /// The most shared memory that a block can opt in to.
    pub shared_bytes: usize,
    /// The shared memory that the driver takes for each block, beside what the block asks for.
    pub reserved_bytes: usize,
    /// Whether cooperative launches work.
    pub cooperative: bool,
}

impl Limits {
    /// The shared memory that each block may have, if `blocks` of them are to share a processor.
    pub fn shared_bytes_each(self, blocks: usize) -> usize {
        ((self.shared_bytes + self.reserved_bytes) / blocks).saturating_sub(self.reserved_bytes)
    }
}

/// Opened once, and kept for the life of the process. Handles are integers, since CUDA lets any thread use them.
pub(crate) struct Device {
    pub ordinal: usize,
    pub limits: Limits,
    pub paths: Mutex<Paths>,
    driver: Driver,
    /// The primary context, which is also PyTorch's.
    context: usize,
    driver_major: u32,
    capability: i32,
    nvrtc: Nvrtc,
    /// The entry points of each source that has been compiled.
    functions: Mutex<HashMap<String, Arc<[Function]>>>,
    pool: Mutex<Option<usize>>,
    blas: Mutex<Option<Blas>>,
}

/// While it lives, a device's context is current on this thread. Then the one from before is again.
struct Entered<'d>(&'d Driver);

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        // SAFETY: this undoes the push that made `self`, on the same thread.
        unsafe { (self.0.cuCtxPopCurrent_v2)(&mut null_mut()) };
    }
}

impl Device {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&Device>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        if let Some(device) = open.iter().find(|device| device.ordinal == ordinal) {
            return Ok(device);
        }
        let device = Box::leak(Box::new(Self::open(ordinal)?));
        open.push(device);
        Ok(device)
    }

    fn open(ordinal: usize) -> Result<Self> {
        let driver = Driver::open()?;
        let (mut count, mut version, mut device, mut context) = (0, 0, 0, null_mut());
        // SAFETY: after the first, each writes one integer.
        unsafe {
            driver.check((driver.cuInit)(0))?;
            driver.check((driver.cuDeviceGetCount)(&mut count))?;
            driver.check((driver.cuDriverGetVersion)(&mut version))?;
        }
        if ordinal >= count as usize {
            refuse!(Device, "device {ordinal} was asked for, but CUDA sees {count}.");
        }
        let (driver_major, oldest) = (version as u32 / 1000, MAJORS[MAJORS.len() - 1]);
        if driver_major < oldest {
            refuse!(Device, "the driver is for CUDA {driver_major}, but must be for {oldest} or later.");
        }
        let nvrtc = Nvrtc::open(driver_major)?;
        // SAFETY: each writes one handle.
        unsafe {
            driver.check((driver.cuDeviceGet)(&mut device, ordinal as i32))?;
            driver.check((driver.cuDevicePrimaryCtxRetain)(&mut context, device))?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            driver.check(unsafe { (driver.cuDeviceGetAttribute)(&mut value, which, device) }).map(|()| value)
        };
        Ok(Self {
            ordinal,
            driver_major,
            capability: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            limits: Limits {
                processors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
                reserved_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK)? as usize,
                cooperative: attribute(Attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0,
            },
            driver,
            nvrtc,
            context: context as usize,
            paths: Mutex::default(),
            functions: Mutex::default(),
            pool: Mutex::default(),
            blas: Mutex::default(),
        })
    }

    fn enter(&self) -> Result<Entered<'_>> {
        // SAFETY: the context is never released.
        self.driver.check(unsafe { (self.driver.cuCtxPushCurrent_v2)(self.context as _) })?;
        Ok(Entered(&self.driver))
    }

    /// Makes a driver call in this device's context.
    pub fn call(&self, call: impl FnOnce(&Driver) -> CUresult) -> Result<()> {
        let _entered = self.enter()?;
        self.driver.check(call(&self.driver))
    }

    /// The entry points of `module`, in its order. It is compiled and loaded on first use.
    pub fn functions(&self, module: &Module) -> Result<Arc<[Function]>> {
        if let Some((_, functions)) = lock(&module.loaded).iter().find(|(ordinal, _)| *ordinal == self.ordinal) {
            return Ok(functions.clone());
        }
        let known = lock(&self.functions).get(&module.source).cloned();
        // Unlocked, so that other threads' launches do not wait for the compiler.
        let functions = known.map_or_else(|| self.load(module), Ok)?;
        lock(&self.functions).entry(module.source.clone()).or_insert_with(|| functions.clone());
        lock(&module.loaded).push((self.ordinal, functions.clone()));
        Ok(functions)
    }

    fn load(&self, module: &Module) -> Result<Arc<[Function]>> {
        let image = self.nvrtc.compile(module, self.capability, &[])?;
        let mut loaded = null_mut();
        // SAFETY: the image is NVRTC's.
        self.call(|driver| unsafe { (driver.cuModuleLoadData)(&mut loaded, image.bytes.as_ptr().cast()) })?;
        let function = |entry: &String| {
            let name = CString::new(format!("unpad_{entry}")).expect("our own text has no NUL");
            let mut function = null_mut();
            // SAFETY: the module is never unloaded.
            self.call(|driver| unsafe { (driver.cuModuleGetFunction)(&mut function, loaded, name.as_ptr()) })?;
            // No kernel has static shared memory, which would count against the limit.
            if self.limits.shared_bytes > PLAIN_SHARED_BYTES {
                let dynamic = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                let bytes = self.limits.shared_bytes as i32;
                // SAFETY: the function came from the driver.
                self.call(|driver| unsafe { (driver.cuFuncSetAttribute)(function, dynamic, bytes) })?;
            }
            Ok(Function(function as usize))
        };
        module.entries.iter().map(function).collect()
    }

    /// A pool of our own, which keeps what is freed. The default one gives it all back at each synchronisation.
    pub fn pool(&self) -> Result<usize> {
        let mut known = lock(&self.pool);
        if let Some(pool) = *known {
            return Ok(pool);
        }
        let properties = CUmemPoolProps {
            allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handleTypes: CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location: CUmemLocation {
                type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                __bindgen_anon_1: CUmemLocation_st__bindgen_ty_1 { id: self.ordinal as i32 },
            },
            // SAFETY: each enum in it has a variant 0, and the rest are integers and a pointer.
            ..unsafe { std::mem::zeroed() }
        };
        let (mut pool, mut kept_bytes) = (null_mut(), u64::MAX);
        // SAFETY: it reads the properties and writes one handle.
        self.call(|driver| unsafe { (driver.cuMemPoolCreate)(&mut pool, &properties) })?;
        let threshold = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: that attribute is a `u64`.
        self.call(|driver| unsafe { (driver.cuMemPoolSetAttribute)(pool, threshold, (&raw mut kept_bytes).cast()) })?;
        Ok(*known.insert(pool as usize))
    }

    /// Queues a product, none of whose sizes is 0.
    ///
    /// # Safety
    /// `stream` is this device's, and the addresses hold what [`Product`] says until the product has run.
    pub unsafe fn multiply(&self, product: &Product, stream: usize) -> Result<()> {
        let (_entered, mut blas) = (self.enter()?, lock(&self.blas));
        let blas = match &mut *blas {
            Some(blas) => blas,
            absent => absent.insert(Blas::new(self.driver_major, self.capability)?),
        };
        let allocate = |bytes| {
            let mut address: Address = 0;
            // SAFETY: it writes one address.
            self.driver.check(unsafe { (self.driver.cuMemAlloc_v2)(&mut address, bytes) }).map(|()| address)
        };
        // SAFETY: the context is current, the driver aligns to 256, and the caller vouches for the rest.
        unsafe {
            blas.use_stream(stream, allocate)?;
            blas.multiply(product)
        }
    }

    /// Queues `function` on `stream`. Returns false, having queued nothing, if a cooperative grid cannot be resident.
    ///
    /// # Safety
    /// `arguments` are the words of the kernel's struct, whose addresses hold what it expects until it has run.
    pub unsafe fn launch(&self, function: Function, grid: Grid, arguments: &[u64], stream: usize) -> Result<bool> {
        let (function, stream) = (function.0 as _, stream as _);
        let [x, y] = grid.blocks.map(|blocks| blocks as u32);
        let (threads, bytes) = (THREADS as u32, grid.shared_bytes as u32);
        let parameters = &mut arguments.as_ptr().cast_mut().cast();
        let _entered = self.enter()?;
        // SAFETY: the kernel has one parameter, which the driver copies before it returns. The caller vouches for it.
        let status = unsafe {
            if grid.cooperative {
                (self.driver.cuLaunchCooperativeKernel)(function, x, y, 1, threads, 1, 1, bytes, stream, parameters)
            } else {
                (self.driver.cuLaunchKernel)(function, x, y, 1, threads, 1, 1, bytes, stream, parameters, null_mut())
            }
        };
        match status {
            CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE => Ok(false),
            _ => self.driver.check(status).map(|()| true),
        }
    }
}
