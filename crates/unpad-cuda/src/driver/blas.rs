//! Matrix products, by cuBLAS.

use std::collections::HashMap;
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

/// A row-major matrix in a product.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub address: Address,
    /// The elements from one row to the next.
    pub stride: usize,
    /// The product is with its transpose.
    pub transposed: bool,
}

impl Operand {
    pub fn new(address: Address, stride: usize) -> Self {
        Self { address, stride, transposed: false }
    }

    fn operation(self) -> cublasOperation_t {
        if self.transposed { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N }
    }
}

/// `out = left · right`, or `+=`.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    /// Of `left` and `right`.
    pub dtype: DType,
    /// `[rows, depth]`, after its transposition.
    pub left: Operand,
    /// `[depth, columns]`, after its transposition.
    pub right: Operand,
    /// `[rows, columns]`, always f32 and never transposed.
    pub out: Operand,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub accumulates: bool,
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
    workspace_bytes: usize,
    /// By stream. With one of its own, a stream gets the same bits whatever others do.
    workspaces: HashMap<usize, Address>,
    /// The one that the handle is set to.
    stream: Option<usize>,
}

impl Blas {
    /// For the current context, whose device has compute capability `capability / 10`.
    pub fn new(driver_major: u32, capability: i32) -> Result<Self> {
        let (library, mut handle) = (Cublas::open(driver_major)?, null_mut());
        // SAFETY: the first call writes the handle that the second takes.
        unsafe {
            check((library.cublasCreate_v2)(&mut handle))?;
            // A flag on top of the default mode, 0, which never uses TF32.
            check((library.cublasSetMathMode)(handle, cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION))?;
        }
        // As cuBLAS advises: more from Hopper on.
        let workspace_bytes = if capability >= 90 { 32 << 20 } else { 4 << 20 };
        Ok(Self { library, handle: handle as usize, workspace_bytes, workspaces: HashMap::new(), stream: None })
    }

    /// Sends the next products to `stream`.
    ///
    /// # Safety
    /// The handle's context is current, and `stream` is one of its own. `allocate` gives so many bytes for good,
    /// aligned to 256.
    pub unsafe fn use_stream(&mut self, stream: usize, allocate: impl FnOnce(usize) -> Result<Address>) -> Result<()> {
        if self.stream == Some(stream) {
            return Ok(());
        }
        let workspace = self.workspaces.get(&stream).map_or_else(|| allocate(self.workspace_bytes), |&own| Ok(own))?;
        self.workspaces.insert(stream, workspace);
        self.stream = None;
        // SAFETY: the caller vouches for both. They are in this order because setting the stream forgets the workspace.
        unsafe {
            check((self.library.cublasSetStream_v2)(self.handle as _, stream as _))?;
            check((self.library.cublasSetWorkspace_v2)(self.handle as _, workspace as _, self.workspace_bytes))?;
        }
        self.stream = Some(stream);
        Ok(())
    }

    /// # Safety
    /// The handle's context is current, and the addresses hold what [`Product`] says until the product has run.
    pub unsafe fn multiply(&mut self, product: &Product) -> Result<()> {
        let &Product { left, right, out, .. } = product;
        let sizes = [product.rows, product.columns, product.depth, left.stride, right.stride, out.stride];
        let [Ok(rows), Ok(columns), Ok(depth), Ok(left_stride), Ok(right_stride), Ok(out_stride)] =
            sizes.map(c_int::try_from)
        else {
            refuse!(Unsupported, "a product has sizes and strides {sizes:?}, but cuBLAS takes at most {}.", c_int::MAX);
        };
        let operands = match product.dtype {
            DType::F16 => cudaDataType::CUDA_R_16F,
            DType::BF16 => cudaDataType::CUDA_R_16BF,
            _ => cudaDataType::CUDA_R_32F,
        };
        let (alpha, beta) = (1f32, f32::from(product.accumulates));
        // SAFETY: the caller vouches for the arrays; the two scalars are read before the call returns.
        check(unsafe {
            // cuBLAS is column-major, so it sees each matrix transposed: outᵀ = rightᵀ · leftᵀ.
            (self.library.cublasGemmEx)(
                self.handle as _,
                right.operation(),
                left.operation(),
                columns,
                rows,
                depth,
                (&raw const alpha).cast(),
                right.address as _,
                operands,
                right_stride,
                left.address as _,
                operands,
                left_stride,
                (&raw const beta).cast(),
                out.address as _,
                cudaDataType::CUDA_R_32F,
                out_stride,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublasGemmAlgo_t::CUBLAS_GEMM_DFALT,
            )
        })
    }
}
