//! Runs calls on the threads of PyTorch's OpenMP runtime.
//!
//! Those spin for milliseconds after each of PyTorch's operations. Threads of our own would have to share their
//! cores, which costs a third of a call's speed.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;

use pyo3::prelude::*;

type Parallel = unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
type ThreadNumber = unsafe extern "C" fn() -> c_int;

/// An OpenMP runtime that stays loaded.
struct Runtime {
    parallel: Parallel,
    thread_number: ThreadNumber,
    /// Its threads do not survive a fork.
    process: u32,
}

/// Only set under the GIL, so no fork of Python's finds it half set.
static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// Takes the addresses of `GOMP_parallel` and `omp_get_thread_num`.
#[pyfunction]
pub fn borrow_openmp(parallel: usize, thread_number: usize) {
    // SAFETY: only `unpad.torch` calls this, with those two functions of PyTorch's runtime, which is never unloaded.
    RUNTIME.get_or_init(|| unsafe {
        Runtime {
            parallel: std::mem::transmute::<usize, Parallel>(parallel),
            thread_number: std::mem::transmute::<usize, ThreadNumber>(thread_number),
            process: std::process::id(),
        }
    });
}

/// Runs `work` on that many of PyTorch's `threads`, or else as the process's own setting says.
pub fn on_threads<R>(threads: Option<usize>, work: impl FnOnce() -> unpad::Result<R>) -> unpad::Result<R> {
    let Some(threads) = threads else { return work() };
    let limited = || unpad::with_num_threads(threads, work);
    match RUNTIME.get().filter(|runtime| threads > 1 && runtime.process == std::process::id()) {
        Some(runtime) => unpad::with_host(&Team { runtime, threads }, limited),
        None => limited(),
    }
}

/// The threads that PyTorch's own operations use.
struct Team {
    runtime: &'static Runtime,
    threads: usize,
}

struct Region<'a> {
    count: usize,
    work: &'a (dyn Fn(usize) + Sync),
    thread_number: ThreadNumber,
}

/// # Safety
/// `region` points to a `Region` that outlives the call.
unsafe extern "C" fn enter(region: *mut c_void) {
    // SAFETY: the caller's promise.
    let region = unsafe { &*region.cast::<Region>() };
    // SAFETY: it is `omp_get_thread_num`, which any thread may call.
    let member = unsafe { (region.thread_number)() } as usize;
    if member < region.count {
        (region.work)(member);
    }
}

impl unpad::Host for Team {
    fn run(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
        let region = Region { count, work, thread_number: self.runtime.thread_number };
        // Always the whole team: the runtime ends the threads that a smaller one leaves out.
        let threads = self.threads as c_uint;
        // SAFETY: it is `GOMP_parallel`, which returns once every thread has left `enter`, so `region` outlives them.
        unsafe { (self.runtime.parallel)(enter, (&raw const region).cast_mut().cast(), threads, 0) }
    }
}
