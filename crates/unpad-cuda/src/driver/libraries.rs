//! The driver, NVRTC and cuBLAS, opened by their versioned names.
//!
//! cudarc would try the unversioned ones first. `libcuda.so` may be the toolkit's stub, which runs nothing.
//! `libcublas.so` finds a system toolkit's copy ahead of the one that PyTorch has loaded, and pairs it with PyTorch's
//! `libcublasLt` of another release.

use std::ffi::{c_char, c_int, c_uint, c_void};

use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasMath_t, cublasOperation_t, cublasStatus_t,
    cudaDataType, cudaStream_t,
};
use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUfunction, CUfunction_attribute, CUmemPool_attribute,
    CUmemPoolProps, CUmemoryPool, CUmodule, CUresult, CUstream, CUstreamCaptureStatus,
};
use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use libloading::Library;
use unpad::Result;
use unpad_model::refuse;

/// The major versions of CUDA that are served, newest first.
pub(crate) const MAJORS: [u32; 2] = [13, 12];

/// The newest copy that a driver of version `driver_major` can run, and of those first one that is already loaded.
fn open(stem: &str, driver_major: u32) -> Result<Library> {
    let name = |major| match stem {
        "nvrtc" if cfg!(windows) => format!("nvrtc64_{major}0_0.dll"),
        _ if cfg!(windows) => format!("{stem}64_{major}.dll"),
        _ => format!("lib{stem}.so.{major}"),
    };
    #[cfg_attr(not(target_os = "linux"), allow(unused_mut))]
    let mut names = Vec::from_iter(MAJORS.into_iter().filter(|&major| major <= driver_major).map(name));
    #[cfg(target_os = "linux")]
    names.sort_by_key(|name| {
        // SAFETY: nothing is loaded, so no code runs.
        unsafe { libloading::os::unix::Library::open(Some(name), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.is_err()
    });
    // SAFETY: NVIDIA's libraries may be loaded at any time, from any thread.
    let Some(library) = names.iter().find_map(|name| unsafe { Library::new(name) }.ok()) else {
        refuse!(
            Device,
            "cannot load {}. Import a CUDA build of PyTorch first, or put the CUDA libraries on the loader's path.",
            names.join(" or ")
        );
    };
    Ok(library)
}

/// A table of a library's functions. The build checks each signature against cudarc's.
macro_rules! functions {
    ($table:ident, $module:ident, $status:ty { $($name:ident($($argument:ty),*);)* }) => {
        #[allow(non_snake_case)]
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $status,)*
            _library: Library,
        }

        $(const _: unsafe fn($($argument),*) -> $status = cudarc::$module::sys::$name;)*

        impl $table {
            fn from_library(library: Library) -> Result<Self> {
                Ok(Self {
                    // SAFETY: the type is the function's own, and the table keeps the library loaded.
                    $($name: match unsafe { library.get(stringify!($name)) } {
                        Ok(function) => *function,
                        Err(error) => refuse!(Device, "cannot find {}: {error}.", stringify!($name)),
                    },)*
                    _library: library,
                })
            }
        }
    };
}

impl Driver {
    pub fn open() -> Result<Self> {
        let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        // SAFETY: NVIDIA's driver may be loaded at any time, from any thread.
        let Ok(library) = (unsafe { Library::new(name) }) else {
            refuse!(Device, "cannot load NVIDIA's driver ({name}). The CUDA path needs an NVIDIA GPU and its driver.");
        };
        Self::from_library(library)
    }
}

impl Nvrtc {
    pub fn open(driver_major: u32) -> Result<Self> {
        Self::from_library(open("nvrtc", driver_major)?)
    }
}

impl Cublas {
    pub fn open(driver_major: u32) -> Result<Self> {
        Self::from_library(open("cublas", driver_major)?)
    }
}

functions!(Driver, driver, CUresult {
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxPushCurrent_v2(CUcontext);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDeviceGetCount(*mut c_int);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDriverGetVersion(*mut c_int);
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
    cuGetErrorString(CUresult, *mut *const c_char);
    cuInit(c_uint);
    cuLaunchCooperativeKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void
    );
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void
    );
    cuMemAllocFromPoolAsync(*mut CUdeviceptr, usize, CUmemoryPool, CUstream);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFreeAsync(CUdeviceptr, CUstream);
    cuMemPoolCreate(*mut CUmemoryPool, *const CUmemPoolProps);
    cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemsetD2D8Async(CUdeviceptr, usize, u8, usize, usize, CUstream);
    cuMemsetD32Async(CUdeviceptr, c_uint, usize, CUstream);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
    cuStreamSynchronize(CUstream);
});

functions!(Nvrtc, nvrtc, nvrtcResult {
    nvrtcCreateProgram(
        *mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char
    );
    nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char);
    nvrtcDestroyProgram(*mut nvrtcProgram);
    nvrtcGetCUBIN(nvrtcProgram, *mut c_char);
    nvrtcGetCUBINSize(nvrtcProgram, *mut usize);
    nvrtcGetNumSupportedArchs(*mut c_int);
    nvrtcGetPTX(nvrtcProgram, *mut c_char);
    nvrtcGetPTXSize(nvrtcProgram, *mut usize);
    nvrtcGetProgramLog(nvrtcProgram, *mut c_char);
    nvrtcGetProgramLogSize(nvrtcProgram, *mut usize);
    nvrtcGetSupportedArchs(*mut c_int);
});

functions!(Cublas, cublas, cublasStatus_t {
    cublasCreate_v2(*mut cublasHandle_t);
    cublasGemmEx(
        cublasHandle_t, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int,
        *const c_void, *const c_void, cudaDataType, c_int, *const c_void, cudaDataType, c_int,
        *const c_void, *mut c_void, cudaDataType, c_int, cublasComputeType_t, cublasGemmAlgo_t
    );
    cublasSetMathMode(cublasHandle_t, cublasMath_t);
    cublasSetStream_v2(cublasHandle_t, cudaStream_t);
    cublasSetWorkspace_v2(cublasHandle_t, *mut c_void, usize);
});
