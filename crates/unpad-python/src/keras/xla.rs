//! Handlers for XLA's foreign function interface, through which compiled JAX code runs a [`Loop`] on its own buffers.
//!
//! The structures are the leading fields of those in XLA's C interface, which only grows at their ends.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use numpy::ndarray::{ArrayViewD, ArrayViewMutD};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use unpad::{Element, Real, Result};
use unpad_model::refuse;

use super::passes::{Loop, Pass};

/// That of the releases which ask about a handler without giving their own version.
const FIRST_MINOR_VERSION: c_int = 1;
const METADATA_EXTENSION: c_int = 1;
const STRING_ATTRIBUTE: c_int = 4;
const INVALID_ARGUMENT: c_int = 3;
const RESOURCE_EXHAUSTED: c_int = 8;
const INTERNAL: c_int = 13;
const PREDICATE: c_int = 1;
const F32: c_int = 11;
const F64: c_int = 12;

/// What most of the structures begin with.
#[repr(C)]
struct Header {
    size: usize,
    extension: *const Extension,
}

#[repr(C)]
struct Extension {
    size: usize,
    kind: c_int,
    next: *const Extension,
    /// Only an extension of that kind has it.
    metadata: *mut Metadata,
}

#[repr(C)]
struct Metadata {
    size: usize,
    version: Version,
    traits: u32,
}

#[repr(C)]
struct Version {
    header: Header,
    major: c_int,
    minor: c_int,
}

#[repr(C)]
struct Api {
    header: Header,
    version: Version,
    internal: *const c_void,
    create_error: unsafe extern "C" fn(*const NewError) -> *mut c_void,
}

#[repr(C)]
struct NewError {
    header: Header,
    message: *const c_char,
    code: c_int,
}

#[repr(C)]
struct Buffer {
    header: Header,
    dtype: c_int,
    data: *mut c_void,
    rank: i64,
    sizes: *const i64,
}

#[repr(C)]
struct Buffers {
    header: Header,
    count: i64,
    kinds: *const c_int,
    buffers: *const &'static Buffer,
}

#[repr(C)]
struct Text {
    bytes: *const u8,
    len: usize,
}

#[repr(C)]
struct Attributes {
    header: Header,
    count: i64,
    kinds: *const c_int,
    names: *const *const Text,
    values: *const *const Text,
}

#[repr(C)]
struct Frame {
    header: Header,
    api: *const Api,
    context: *const c_void,
    stage: c_int,
    arguments: Buffers,
    results: Buffers,
    attributes: Attributes,
}

/// # Safety
/// Unless `len` is zero, `start` must point at that many values, which stay as they are for `'a`.
unsafe fn slice<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: by the contract. XLA gives a null pointer for an empty list.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}

impl Buffer {
    /// Its shape and its first element, which must be of type `dtype`.
    fn parts<T>(&self, dtype: c_int) -> Result<(Vec<usize>, *mut T)> {
        if self.dtype != dtype {
            refuse!(Argument, "a buffer has XLA's element type {}, but must have {dtype}.", self.dtype);
        }
        // SAFETY: only XLA makes a `Buffer`, and gives it a size for each axis.
        let sizes = unsafe { slice(self.sizes, self.rank as usize) };
        let start = if sizes.contains(&0) { NonNull::dangling().as_ptr() } else { self.data.cast() };
        Ok((sizes.iter().map(|&size| size as usize).collect(), start))
    }

    /// # Safety
    /// It must be an argument of the running call, and `T` must be the type that `dtype` stands for.
    unsafe fn view<T>(&self, dtype: c_int) -> Result<ArrayViewD<'_, T>> {
        let (shape, start) = self.parts::<T>(dtype)?;
        // SAFETY: XLA's buffers are aligned and row-major, and nothing writes to an argument during the call.
        Ok(unsafe { ArrayViewD::from_shape_ptr(shape, start) })
    }

    /// # Safety
    /// It must be a result of the running call that has no other view, and `T` the type that `dtype` stands for.
    unsafe fn view_mut<T>(&self, dtype: c_int) -> Result<ArrayViewMutD<'_, T>> {
        let (shape, start) = self.parts::<T>(dtype)?;
        // SAFETY: XLA's buffers are aligned and row-major, and a result shares no memory, since no alias is declared.
        Ok(unsafe { ArrayViewMutD::from_shape_ptr(shape, start) })
    }
}

impl Buffers {
    fn all(&self) -> &[&Buffer] {
        // SAFETY: only XLA makes this list, of `count` buffers that outlive it.
        unsafe { slice(self.buffers, self.count as usize) }
    }
}

impl Attributes {
    /// The only one, which is a string.
    fn text(&self) -> Result<&[u8]> {
        // SAFETY: only XLA makes this list, with a kind for each of `count` attributes.
        if unsafe { slice(self.kinds, self.count as usize) } != [STRING_ATTRIBUTE] {
            refuse!(Argument, "the call must have one attribute, a string that describes its loop.");
        }
        // SAFETY: there is one value, and that of a string is a `Text` that outlives the call.
        Ok(unsafe { slice((**self.values).bytes, (**self.values).len) })
    }
}

/// A call carries the whole of its loop, and no address: JAX can keep compiled code for another process.
fn known_loop(text: &[u8]) -> Result<Arc<Loop>> {
    static KNOWN: LazyLock<Mutex<HashMap<Vec<u8>, Arc<Loop>>>> = LazyLock::new(Mutex::default);
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(found) = known.get(text) {
        return Ok(found.clone());
    }
    let parsed = Arc::new(Loop::from_json(text)?);
    known.insert(text.to_vec(), parsed.clone());
    Ok(parsed)
}

/// # Safety
/// `frame` must be that of the running call, and `T` must be the type that `dtype` stands for.
unsafe fn run<T: Real + Element<Compute = T>>(pass: Pass, frame: &Frame, dtype: c_int) -> Result<()> {
    let [mask, sources @ ..] = frame.arguments.all() else { refuse!(Argument, "the call has no arguments.") };
    // SAFETY: these are the call's arguments and results, each viewed once. XLA's predicates are bytes of 0 or 1.
    let (mask, sources, targets) = unsafe {
        let sources: Result<Vec<_>> = sources.iter().map(|source| source.view::<T>(dtype)).collect();
        let targets: Result<Vec<_>> = frame.results.all().iter().map(|target| target.view_mut(dtype)).collect();
        (mask.view::<bool>(PREDICATE)?, sources?, targets?)
    };
    known_loop(frame.attributes.text()?)?.run(pass, mask, sources, targets)
}

/// # Safety
/// Only XLA may call it, with the frame of a call or of a question about the handler.
unsafe extern "C" fn handler<const IS_BACKWARD: bool>(frame: *const Frame) -> *mut c_void {
    // SAFETY: by the contract. A frame's first fields are set for a question too, but only a call is sure to have an
    // `api`. The extension's kind is tested before the field that depends on it is read.
    let api = unsafe {
        let (extension, api) = ((*frame).header.extension, (*frame).api);
        if !extension.is_null() && (*extension).kind == METADATA_EXTENSION {
            // Every minor version has what is used here. XLA refuses the handler if its major version is another.
            let minor = api.as_ref().map_or(FIRST_MINOR_VERSION, |api| api.version.minor);
            let header = Header { size: size_of::<Version>(), extension: ptr::null() };
            (*(*extension).metadata).version = Version { header, major: 0, minor };
            (*(*extension).metadata).traits = 0;
            return ptr::null_mut();
        }
        &*api
    };
    let pass = if IS_BACKWARD { Pass::Backward } else { Pass::Forward };
    // SAFETY: this is a call, whose frame is whole, and each type is passed with its own code.
    let outcome = catch_unwind(AssertUnwindSafe(|| unsafe {
        let frame = &*frame;
        match frame.results.all().first().map(|result| result.dtype) {
            Some(F64) => run::<f64>(pass, frame, F64),
            _ => run::<f32>(pass, frame, F32),
        }
    }));
    let (code, message) = match outcome {
        Ok(Ok(())) => return ptr::null_mut(),
        Ok(Err(error)) if error.kind() == unpad::ErrorKind::OutOfMemory => (RESOURCE_EXHAUSTED, error.to_string()),
        Ok(Err(error)) => (INVALID_ARGUMENT, error.to_string()),
        Err(_) => (INTERNAL, "the engine panicked.".to_owned()),
    };
    let message = CString::new(format!("unpad: {message}")).unwrap_or_default();
    let header = Header { size: size_of::<NewError>(), extension: ptr::null() };
    // SAFETY: it is XLA's own function, which copies the message.
    unsafe { (api.create_error)(&NewError { header, message: message.as_ptr(), code }) }
}

/// The handlers of the forward and the backward pass, as `jax.ffi.register_ffi_target` takes them.
#[pyfunction]
pub fn xla_handlers(py: Python<'_>) -> PyResult<(Bound<'_, PyCapsule>, Bound<'_, PyCapsule>)> {
    let capsule = |handler: unsafe extern "C" fn(*const Frame) -> *mut c_void| {
        // SAFETY: a function's address is valid for good, so the capsule needs no destructor.
        unsafe {
            let capsule = pyo3::ffi::PyCapsule_New(handler as *mut c_void, ptr::null(), None);
            Ok::<_, PyErr>(Bound::from_owned_ptr_or_err(py, capsule)?.cast_into::<PyCapsule>()?)
        }
    };
    Ok((capsule(handler::<false>)?, capsule(handler::<true>)?))
}
