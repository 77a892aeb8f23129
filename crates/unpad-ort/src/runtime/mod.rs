//! ONNX Runtime's C interface, behind safe types.

pub mod abi;
mod call;
mod graph;
mod tensor;

use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use call::Call;
pub use graph::{Graph, Node, Value};
use ort_sys::{OrtApi, OrtErrorCode, OrtStatusPtr};
pub use tensor::{Number, Tensor};
use unpad::{Error, ErrorKind, Result};

/// The functions of the runtime that loaded this library.
#[derive(Clone, Copy)]
pub struct Api {
    functions: &'static OrtApi,
    /// As in `[1, 23, 2]`.
    release: [u32; 3],
}

impl Api {
    /// # Safety
    /// `api` is a runtime's table of version 23 or later, and the runtime outlives all that is made with it.
    pub unsafe fn new(api: *const OrtApi, release: &str) -> Self {
        let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
        // SAFETY: the caller's promise.
        let functions = unsafe { &*api };
        Self { functions, release: std::array::from_fn(|_| numbers.next().unwrap_or(0)) }
    }

    /// Whether it numbers the kernels of each graph from zero, and then refuses two of one name. It may also show
    /// every graph as the outermost.
    pub fn confuses_graphs(self) -> bool {
        self.release < [1, 24, 4]
    }

    pub fn functions(self) -> &'static OrtApi {
        self.functions
    }

    pub fn for_providers(self) -> &'static abi::ProviderApi {
        // SAFETY: the function takes nothing, and gives a static table that starts with the entries of ours.
        unsafe { &*(self.functions.GetEpApi)().cast() }
    }

    /// Takes over what a function of the runtime returned.
    ///
    /// # Safety
    /// `status` is null or a status of this runtime, which is not used again.
    pub unsafe fn check(self, status: OrtStatusPtr) -> Result<()> {
        if status.0.is_null() {
            return Ok(());
        }
        // SAFETY: the status is alive and owns its message, which is copied before it is released.
        let message = unsafe { text((self.functions.GetErrorMessage)(status.0)) };
        // SAFETY: the caller's promise.
        unsafe { (self.functions.ReleaseStatus)(status.0) };
        Err(Error::new(ErrorKind::Device, message))
    }

    /// Does `work` for the runtime, and turns an error or a panic into a status.
    pub fn answer(self, work: impl FnOnce() -> Result<()>) -> OrtStatusPtr {
        let (code, message) = match catch_unwind(AssertUnwindSafe(work)) {
            Ok(Ok(())) => return OrtStatusPtr::default(),
            Ok(Err(error)) if error.kind() == ErrorKind::Argument => {
                (OrtErrorCode::ORT_INVALID_ARGUMENT, error.to_string())
            }
            Ok(Err(error)) => (OrtErrorCode::ORT_FAIL, error.to_string()),
            Err(_) => (OrtErrorCode::ORT_FAIL, "unpad panicked, which is a fault of its own.".to_owned()),
        };
        // SAFETY: the message ends in a zero, and the runtime copies it.
        unsafe { (self.functions.CreateStatus)(code, c_text(&message).as_ptr()) }
    }
}

/// Calls a function of the runtime whose last argument receives its result, which starts as `$initial`.
///
/// It is used in an `unsafe` block, whose comment says why the other arguments are valid.
macro_rules! fetch {
    ($api:expr, $function:ident($($argument:expr),*) -> $initial:expr) => {{
        let mut result = $initial;
        $api.check(($api.functions().$function)($($argument,)* (&raw mut result).cast())).map(|()| result)
    }};
}
pub(crate) use fetch;

/// A copy of a C string. Null is empty.
///
/// # Safety
/// `pointer` is null or points to bytes that end in a zero.
pub unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

pub fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}
