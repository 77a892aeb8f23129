//! Matrix products, by cuBLAS.

use std::ffi::c_int;
use std::ptr::null_mut;

use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasMath_t, cublasOperation_t, cublasStatus_t, cudaDataType,
};
use unpad::Result;
use unpad_model::refuse;

use super::libraries::Cublas;
use crate::DType;
use crate::kernel::Address;

/// The scratch that a product gets. cuBLAS advises at least this much.
pub(crate) const WORKSPACE_BYTES: usize = 4 << 20;

/// `output = input · weightsᵀ`, or `+=`. All three are row-major.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    /// Of the input and the weights.
    pub dtype: DType,
    /// `[rows, depth]`
    pub input: Address,
    /// `[columns, depth]`
    pub weights: Address,
    /// `[rows, columns]`, always f32.
    pub output: Address,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub accumulate: bool,
    /// [`WORKSPACE_BYTES`], aligned to 256. With one of its own, a stream gets the same bits whatever others do.
    pub workspace: Address,
}

fn check(status: cublasStatus_t) -> Result<()> {
    match status {
        cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
        cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => refuse!(OutOfMemory, "cuBLAS cannot allocate its memory."),
        _ => refuse!(Device, "cuBLAS failed with {status:?}."),
    }
}

/// A handle of our own, so that nobody else's TF32 setting reaches it. It lasts as long as the process.
pub(super) struct Blas {
    library: Cublas,
    handle: usize,
}

impl Blas {
    /// For the current context.
    pub fn new(driver_major: u32) -> Result<Self> {
        let (library, mut handle) = (Cublas::open(driver_major)?, null_mut());
        // SAFETY: the first call writes the handle that the second takes.
        unsafe {
            check((library.cublasCreate_v2)(&mut handle))?;
            // A flag on top of the default mode, 0, which never uses TF32.
            check((library.cublasSetMathMode)(handle, cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION))?;
        }
        Ok(Self { library, handle: handle as usize })
    }

    /// # Safety
    /// The handle's context is current, and the addresses hold what [`Product`] says until the product has run.
    pub unsafe fn multiply(&mut self, product: &Product, stream: usize) -> Result<()> {
        let sizes = [product.rows, product.columns, product.depth];
        let [Ok(rows), Ok(columns), Ok(depth)] = sizes.map(c_int::try_from) else {
            refuse!(Unsupported, "a product has sizes {sizes:?}, but cuBLAS takes at most {}.", c_int::MAX);
        };
        let operands = match product.dtype {
            DType::F16 => cudaDataType::CUDA_R_16F,
            DType::BF16 => cudaDataType::CUDA_R_16BF,
            _ => cudaDataType::CUDA_R_32F,
        };
        let (library, handle) = (&self.library, self.handle as _);
        let (alpha, beta) = (1f32, f32::from(product.accumulate));
        // SAFETY: the caller vouches for the arrays; the two scalars are read before the call returns.
        unsafe {
            // In this order: setting the stream forgets the workspace.
            check((library.cublasSetStream_v2)(handle, stream as _))?;
            check((library.cublasSetWorkspace_v2)(handle, product.workspace as _, WORKSPACE_BYTES))?;
            // cuBLAS is column-major, so it sees each matrix transposed: outputᵀ = (weightsᵀ)ᵀ · inputᵀ.
            check((library.cublasGemmEx)(
                handle,
                cublasOperation_t::CUBLAS_OP_T,
                cublasOperation_t::CUBLAS_OP_N,
                columns,
                rows,
                depth,
                (&raw const alpha).cast(),
                product.weights as _,
                operands,
                depth,
                product.input as _,
                operands,
                depth,
                (&raw const beta).cast(),
                product.output as _,
                cudaDataType::CUDA_R_32F,
                columns,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublasGemmAlgo_t::CUBLAS_GEMM_DFALT,
            ))
        }
    }
}
