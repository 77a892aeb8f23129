//! The tables of ONNX Runtime's provider interface as of version 23, which `ort-sys` does not declare.
//!
//! The order of the fields is the interface. A table only ever grows at its end.

use std::ffi::{c_char, c_void};

use ort_sys::{OrtEpDevice, OrtGraph, OrtHardwareDevice, OrtKernelContext, OrtKeyValuePairs, OrtLogger, OrtNode};
use ort_sys::{OrtSessionOptions, OrtStatusPtr};

pub const VERSION: u32 = 23;

/// An entry that this provider leaves null, or never calls.
pub type Unused = Option<unsafe extern "system" fn()>;
/// `OrtEpGraphSupportInfo`, in which a provider lists its claims.
pub type Claims = c_void;

/// `OrtEpApi`: the runtime's functions for providers, up to the last that is used.
#[repr(C)]
pub struct ProviderApi {
    pub create_device: unsafe extern "system" fn(
        factory: *mut FactoryTable,
        hardware: *const OrtHardwareDevice,
        metadata: *const OrtKeyValuePairs,
        options: *const OrtKeyValuePairs,
        device: *mut *mut OrtEpDevice,
    ) -> OrtStatusPtr,
    pub release_device: Unused,
    pub add_nodes_to_fuse: unsafe extern "system" fn(
        claims: *mut Claims,
        nodes: *const *const OrtNode,
        count: usize,
        options: *const FusionOptions,
    ) -> OrtStatusPtr,
}

/// `OrtNodeFusionOptions`
#[repr(C)]
pub struct FusionOptions {
    pub version: u32,
    pub drop_constant_initializers: bool,
}

/// `OrtEpFactory`
#[repr(C)]
pub struct FactoryTable {
    pub version: u32,
    pub name: unsafe extern "system" fn(*const Self) -> *const c_char,
    pub vendor: unsafe extern "system" fn(*const Self) -> *const c_char,
    pub supported_devices: unsafe extern "system" fn(
        this: *mut Self,
        hardware: *const *const OrtHardwareDevice,
        hardware_count: usize,
        devices: *mut *mut OrtEpDevice,
        room: usize,
        count: *mut usize,
    ) -> OrtStatusPtr,
    pub create_provider: unsafe extern "system" fn(
        this: *mut Self,
        hardware: *const *const OrtHardwareDevice,
        metadata: *const *const OrtKeyValuePairs,
        hardware_count: usize,
        options: *const OrtSessionOptions,
        logger: *const OrtLogger,
        provider: *mut *mut ProviderTable,
    ) -> OrtStatusPtr,
    pub release_provider: unsafe extern "system" fn(*mut Self, *mut ProviderTable),
    pub vendor_id: unsafe extern "system" fn(*const Self) -> u32,
    pub provider_version: unsafe extern "system" fn(*const Self) -> *const c_char,
    pub validate_compiled_model: Unused,
    pub create_allocator: unsafe extern "system" fn(
        this: *mut Self,
        memory: *const c_void,
        options: *const OrtKeyValuePairs,
        allocator: *mut *mut c_void,
    ) -> OrtStatusPtr,
    pub release_allocator: Unused,
    pub create_data_transfer: unsafe extern "system" fn(*mut Self, *mut *mut c_void) -> OrtStatusPtr,
    pub is_stream_aware: unsafe extern "system" fn(*const Self) -> bool,
    pub create_sync_stream: Unused,
    /// Later versions' entries are null to a runtime that reads them without looking at `version`.
    pub later: [Unused; 32],
}

/// `OrtEp`
#[repr(C)]
pub struct ProviderTable {
    pub version: u32,
    pub name: unsafe extern "system" fn(*const Self) -> *const c_char,
    pub claim: unsafe extern "system" fn(*mut Self, *const OrtGraph, *mut Claims) -> OrtStatusPtr,
    pub compile: unsafe extern "system" fn(
        this: *mut Self,
        graphs: *const *const OrtGraph,
        fused: *const *const OrtNode,
        count: usize,
        kernels: *mut *mut KernelTable,
        context_nodes: *mut *mut OrtNode,
    ) -> OrtStatusPtr,
    pub release_kernels: unsafe extern "system" fn(*mut Self, *mut *mut KernelTable, usize),
    /// The rest is optional: layouts, options, the start and end of a run, allocators, streams, and later entries.
    pub optional: [Unused; 40],
}

/// `OrtNodeComputeInfo`
#[repr(C)]
pub struct KernelTable {
    pub version: u32,
    pub create_state: unsafe extern "system" fn(*mut Self, *mut c_void, *mut *mut c_void) -> OrtStatusPtr,
    pub compute: unsafe extern "system" fn(*mut Self, *mut c_void, *mut OrtKernelContext) -> OrtStatusPtr,
    pub release_state: unsafe extern "system" fn(*mut Self, *mut c_void),
}

/// One of our objects as the runtime holds it: by a pointer to the table of its functions, which comes first.
#[repr(C)]
pub struct Exposed<Table, T> {
    table: Table,
    object: T,
}

impl<Table, T> Exposed<Table, T> {
    /// Gives `object` to the runtime, until [`Exposed::release`].
    pub fn create(table: Table, object: T) -> *mut Table {
        Box::into_raw(Box::new(Self { table, object })).cast()
    }

    /// # Safety
    /// `table` came from [`Exposed::create`] with this `T`, and is not released during `'a`.
    pub unsafe fn object<'a>(table: *const Table) -> &'a T {
        // SAFETY: the caller's promise. The table is the first field, so it has the address of the whole.
        unsafe { &(*table.cast::<Self>()).object }
    }

    /// # Safety
    /// `table` is null, or came from [`Exposed::create`] with this `T` and is never used again.
    pub unsafe fn release(table: *mut Table) {
        if !table.is_null() {
            // SAFETY: the caller's promise.
            drop(unsafe { Box::from_raw(table.cast::<Self>()) });
        }
    }
}
