//! A [`Gpu`] whose driver, NVRTC and cuBLAS are the stand-ins of `tests/emulator`. All else is the real code.

use std::ffi::{CStr, CString, c_char};
use std::process::Command;
use std::sync::LazyLock;

use libloading::Library;
use unpad_cuda::Gpu;

static LIBRARIES: LazyLock<[Library; 3]> = LazyLock::new(|| {
    let (sources, out) = (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/emulator"), env!("CARGO_TARGET_TMPDIR"));
    let built = Command::new("make").args(["-s", "-C", sources, &format!("OUT={out}/emulator")]).status();
    assert!(built.is_ok_and(|status| status.success()), "the emulator needs make and g++");
    // SAFETY: they are our own, and run nothing as they load.
    ["libcuda.so.1", "libnvrtc.so.12", "libcublas.so.12"]
        .map(|name| unsafe { Library::new(format!("{out}/emulator/{name}")) }.unwrap())
});

/// Seeds the order in which this thread's blocks and warps run.
pub fn seed(seed: u64) {
    // SAFETY: that is the function's signature.
    unsafe { LIBRARIES[0].get::<extern "C" fn(u64)>("emulator_seed") }.unwrap()(seed);
}

/// From now on, the emulator refuses this thread's work on any other stream.
pub fn expect_stream(stream: usize, capturing: bool) {
    // SAFETY: that is the function's signature.
    unsafe { LIBRARIES[0].get::<extern "C" fn(usize, bool)>("emulator_expect_stream") }.unwrap()(stream, capturing);
}

/// The depth of this thread's stack of contexts.
pub fn contexts_entered() -> i32 {
    // SAFETY: that is the function's signature.
    unsafe { LIBRARIES[0].get::<extern "C" fn() -> i32>("emulator_contexts_entered") }.unwrap()()
}

/// An emulated device.
#[derive(Clone, Copy)]
pub struct Device {
    pub processors: i32,
    pub shared_bytes: i32,
    /// The most blocks of a cooperative launch, or 0 if there are no such launches.
    pub resident_blocks: i32,
    /// The first text is replaced by the second in what it compiles, to make faulty kernels.
    pub edit: [&'static str; 2],
}

/// Few processors, so that small batches fill tiles and grids take several turns.
pub const SMALL: Device = Device { processors: 4, shared_bytes: 227 << 10, resident_blocks: 4, edit: [""; 2] };
pub const H100: Device = Device { processors: 132, resident_blocks: 132, ..SMALL };
/// No persistent kernel fits.
pub const NO_SHARED_MEMORY: Device = Device { shared_bytes: 0, ..SMALL };

impl Device {
    pub fn ordinal(self) -> usize {
        type Add = extern "C" fn(i32, i32, i32, *const c_char, *const c_char) -> i32;
        let [old, new] = self.edit.map(|text| CString::new(text).unwrap());
        // SAFETY: that is the function's signature.
        let add = unsafe { LIBRARIES[0].get::<Add>("emulator_device") }.unwrap();
        add(self.processors, self.shared_bytes, self.resident_blocks, old.as_ptr(), new.as_ptr()) as usize
    }

    pub fn gpu(self) -> Gpu {
        Gpu::new(self.ordinal()).unwrap()
    }
}

pub fn gpu() -> Gpu {
    SMALL.gpu()
}

/// A kernel's launch, or a product, whose name is `cublas`.
#[derive(Clone, Debug)]
pub struct Launch {
    pub name: String,
    pub blocks: [usize; 2],
    pub cooperative: bool,
}

/// This thread's launches since the last call, of those whose name contains `part`. The others are forgotten.
pub fn launches(part: &str) -> Vec<Launch> {
    // SAFETY: that is the function's signature, and its text lasts until this thread calls it again.
    let text = unsafe {
        CStr::from_ptr(LIBRARIES[0].get::<extern "C" fn() -> *const c_char>("emulator_take_launches").unwrap()())
    };
    let launch = |line: &str| {
        let [name, x, y, cooperative] = Vec::from_iter(line.split(' '))[..] else { panic!("{line}") };
        Launch {
            name: name.to_owned(),
            blocks: [x, y].map(|count| count.parse().unwrap()),
            cooperative: cooperative == "true",
        }
    };
    text.to_str().unwrap().lines().map(launch).filter(|launch| launch.name.contains(part)).collect()
}
