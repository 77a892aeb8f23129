//! The library's entry points, and the factory of providers that they give the runtime.

use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};

use ort_sys::{OrtApiBase, OrtEpDevice, OrtErrorCode, OrtHardwareDevice, OrtHardwareDeviceType, OrtKeyValuePairs};
use ort_sys::{OrtLogger, OrtSessionOptions, OrtStatusPtr};
use unpad::Result;
use unpad_model::error::refuse;

use crate::provider::{self, Provider};
use crate::runtime::abi::{Exposed, FactoryTable, ProviderTable, VERSION};
use crate::runtime::{Api, fetch, text};

/// The runtime keeps the provider's options among the session's settings, with this before their names.
const OPTION_PREFIX: &str = "ep.unpadexecutionprovider.";

type Factory = Exposed<FactoryTable, Api>;

const TABLE: FactoryTable = FactoryTable {
    version: VERSION,
    name,
    vendor,
    supported_devices,
    create_provider,
    release_provider,
    vendor_id,
    provider_version,
    validate_compiled_model: None,
    create_allocator,
    release_allocator: None,
    create_data_transfer,
    is_stream_aware,
    create_sync_stream: None,
    later: [None; 32],
};

/// Called by ONNX Runtime when the library is registered.
///
/// # Safety
/// `base` is that runtime's, `factories` has `room` entries, and `count` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn CreateEpFactories(
    _registered_name: *const c_char,
    base: *const OrtApiBase,
    _logger: *const OrtLogger,
    factories: *mut *mut FactoryTable,
    room: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    // SAFETY: the caller's promise. The function gives null for a version that the runtime lacks.
    let table = |version| unsafe { ((*base).GetApi)(version) };
    if table(VERSION).is_null() {
        let message = c"unpad needs ONNX Runtime 1.23 or later.";
        // SAFETY: every runtime has version 1, whose first entry this is. No other entry is read.
        return unsafe { ((*table(1)).CreateStatus)(OrtErrorCode::ORT_FAIL, message.as_ptr()) };
    }
    // SAFETY: the caller's promise. The function lends a string that ends in a zero.
    let release = unsafe { text(((*base).GetVersionString)()) };
    // SAFETY: the table has this version, and the runtime releases the factory before it ends.
    let api = unsafe { Api::new(table(VERSION), &release) };
    api.answer(|| {
        if room == 0 {
            refuse!(Argument, "there is no room for unpad's factory.");
        }
        // SAFETY: the caller's promise.
        unsafe { (*factories, *count) = (Factory::create(TABLE, api), 1) };
        Ok(())
    })
}

/// Called by ONNX Runtime when the library is unregistered.
///
/// # Safety
/// `factory` came from [`CreateEpFactories`], and is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn ReleaseEpFactory(factory: *mut FactoryTable) -> OrtStatusPtr {
    // SAFETY: the caller's promise.
    unsafe { Factory::release(factory) };
    OrtStatusPtr::default()
}

extern "system" fn name(_: *const FactoryTable) -> *const c_char {
    provider::NAME.as_ptr()
}

extern "system" fn vendor(_: *const FactoryTable) -> *const c_char {
    c"unpad".as_ptr()
}

extern "system" fn vendor_id(_: *const FactoryTable) -> u32 {
    0
}

extern "system" fn provider_version(_: *const FactoryTable) -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

extern "system" fn is_stream_aware(_: *const FactoryTable) -> bool {
    false
}

/// None: the runtime's own allocator for the CPU serves.
///
/// # Safety
/// `allocator` can be written.
unsafe extern "system" fn create_allocator(
    _: *mut FactoryTable,
    _memory: *const c_void,
    _options: *const OrtKeyValuePairs,
    allocator: *mut *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: the caller's promise.
    unsafe { *allocator = null_mut() };
    OrtStatusPtr::default()
}

/// None: tensors never leave the CPU's memory.
///
/// # Safety
/// `transfer` can be written.
unsafe extern "system" fn create_data_transfer(_: *mut FactoryTable, transfer: *mut *mut c_void) -> OrtStatusPtr {
    // SAFETY: the caller's promise.
    unsafe { *transfer = null_mut() };
    OrtStatusPtr::default()
}

/// One device: the first CPU.
///
/// # Safety
/// `this` is a living factory, `hardware` has `hardware_count` of the runtime's devices, `devices` has `room`
/// entries, and `count` can be written.
unsafe extern "system" fn supported_devices(
    this: *mut FactoryTable,
    hardware: *const *const OrtHardwareDevice,
    hardware_count: usize,
    devices: *mut *mut OrtEpDevice,
    room: usize,
    count: *mut usize,
) -> OrtStatusPtr {
    // SAFETY: the caller's promise, for each pointer in turn.
    unsafe {
        let api = *Factory::object(this);
        let kind = api.functions().HardwareDevice_Type;
        let mut all = (0..hardware_count).map(|index| *hardware.add(index));
        *count = 0;
        api.answer(|| {
            let cpu = all.find(|&device| kind(device) == OrtHardwareDeviceType::OrtHardwareDeviceType_CPU);
            if let Some(cpu) = cpu.filter(|_| room > 0) {
                api.check((api.for_providers().create_device)(this, cpu, null(), null(), devices))?;
                *count = 1;
            }
            Ok(())
        })
    }
}

/// # Safety
/// `this` is a living factory, `options` are alive, and `provider` can be written.
unsafe extern "system" fn create_provider(
    this: *mut FactoryTable,
    _hardware: *const *const OrtHardwareDevice,
    _metadata: *const *const OrtKeyValuePairs,
    _hardware_count: usize,
    options: *const OrtSessionOptions,
    _logger: *const OrtLogger,
    provider: *mut *mut ProviderTable,
) -> OrtStatusPtr {
    // SAFETY: the caller's promise, for each pointer in turn.
    unsafe {
        let api = *Factory::object(this);
        api.answer(|| {
            *provider = Provider::new(api, told_threads(&own_options(api, options)?)?).expose();
            Ok(())
        })
    }
}

/// # Safety
/// `provider` came from `create_provider`, and is not used again.
unsafe extern "system" fn release_provider(_: *mut FactoryTable, provider: *mut ProviderTable) {
    // SAFETY: the caller's promise.
    unsafe { Exposed::<_, Provider>::release(provider) }
}

/// The names and values of the options that the session has for this provider.
///
/// # Safety
/// `options` are alive.
unsafe fn own_options(api: Api, options: *const OrtSessionOptions) -> Result<Vec<(String, String)>> {
    let (mut keys, mut values, mut count) = (null(), null(), 0);
    // SAFETY: the caller's promise. `pairs` is ours, and lends `count` keys and values, which are strings that are
    // copied before it is released.
    let settings = unsafe {
        let pairs = fetch!(api, GetSessionOptionsConfigEntries(options) -> null_mut::<OrtKeyValuePairs>())?;
        (api.functions().GetKeyValuePairs)(pairs, &raw mut keys, &raw mut values, &raw mut count);
        let settings = Vec::from_iter((0..count).map(|index| (text(*keys.add(index)), text(*values.add(index)))));
        (api.functions().ReleaseKeyValuePairs)(pairs);
        settings
    };
    let own = |(key, value): (String, String)| Some((key.strip_prefix(OPTION_PREFIX)?.to_owned(), value));
    Ok(settings.into_iter().filter_map(own).collect())
}

/// The provider's one option, `threads`, unless it is absent or 0.
fn told_threads(options: &[(String, String)]) -> Result<Option<usize>> {
    if let Some((name, _)) = options.iter().find(|(name, _)| name != "threads") {
        refuse!(Argument, "unpad's provider has no option {name:?}. Its one option is \"threads\".");
    }
    let Some((_, value)) = options.first() else { return Ok(None) };
    let Ok(threads) = value.parse::<usize>() else {
        refuse!(Argument, "the option threads is {value:?}, but must be the session's number of threads, or 0.");
    };
    Ok(Some(threads).filter(|&threads| threads > 0))
}
