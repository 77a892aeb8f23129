//! Memory from PyTorch's allocator with no Python object around it, which saves most of an allocation's time.

use std::ffi::{c_char, c_void};
use std::ptr::{NonNull, null, null_mut};

use unpad_cuda::{DType, Tensor};

use super::{DTYPES, data_type_of, index_of};
use crate::dlpack::{Allocate, Description, Managed};

struct Owner(NonNull<Managed>);

// SAFETY: it is only ever deleted, which PyTorch lets any thread do.
unsafe impl Send for Owner {}
// SAFETY: a reference to it gives access to nothing.
unsafe impl Sync for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the allocator handed it over, and it is deleted once.
        unsafe { (self.0.as_ref().delete)(self.0.as_ptr()) }
    }
}

extern "C" fn ignore(_context: *mut c_void, _kind: *const c_char, _message: *const c_char) {}

/// A tensor that nothing has written, on DLPack's `device`. `None` if `allocate`, which is PyTorch's, fails.
pub fn new(allocate: Allocate, device: [i32; 2], shape: &[usize], dtype: DType) -> Option<unpad::Result<Tensor>> {
    let sizes = shape.iter().map(|&size| i64::try_from(size).ok()).collect::<Option<Vec<_>>>()?;
    let mut prototype = Description {
        data: null_mut(),
        device,
        rank: sizes.len() as i32,
        data_type: data_type_of(DTYPES[index_of(dtype)]),
        shape: sizes.as_ptr(),
        strides: null(),
        byte_offset: 0,
    };
    let mut managed = null_mut();
    // SAFETY: it reads the prototype's device, type and shape, and writes one pointer.
    let status = unsafe { allocate(&mut prototype, &mut managed, null_mut(), ignore) };
    let owner = Owner(NonNull::new(managed).filter(|_| status == 0)?);
    // SAFETY: the owner keeps a row-major array like the prototype, which it describes.
    Some(unsafe {
        let made = &owner.0.as_ref().description;
        let address = made.data.addr() as u64 + made.byte_offset;
        Tensor::from_raw(device[1] as usize, address, dtype, shape.to_vec(), owner)
    })
}
