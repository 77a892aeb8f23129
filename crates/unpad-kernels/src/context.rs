//! What a call runs with: threads, scratch and an interrupt.

use std::cell::Cell;
use std::num::NonZero;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;

use crate::team::Interrupt;
use crate::{Buffer, Stop, Store};

/// The most threads that one call uses.
pub const MAX_THREADS: usize = 256;

/// Another program's threads. Given a count and some work, it calls the work with each number below the count, on
/// whichever threads, and returns when those calls have. Numbers that it leaves out or repeats cost only time.
pub type Host<'a> = &'a (dyn Fn(usize, &(dyn Fn(usize) + Sync)) + Sync);

/// The threads of a context that names none. It is 0 until it is first read or set.
static DEFAULT_THREADS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// Its references are not really `'static`: they live as long as the `enter` that put them here.
    static CURRENT: Cell<Context<'static>> = const { Cell::new(Context::DEFAULT) };
}

/// What a call runs with. [`Context::fill_seats`] and [`Context::for_each`] share work among its threads.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    threads: Option<NonZero<usize>>,
    pub(crate) host: Option<Host<'a>>,
    pub(crate) interrupt: Option<&'a Interrupt<'a>>,
    store: &'a Store,
}

impl<'a> Context<'a> {
    /// The process's own threads and scratch, and no interrupt.
    pub const DEFAULT: Context<'static> =
        Context { threads: None, host: None, interrupt: None, store: &crate::buffer::PROCESS_STORE };

    /// Sets the threads of every context that names none.
    pub fn set_default_threads(threads: NonZero<usize>) {
        DEFAULT_THREADS.store(threads.get(), Relaxed);
    }

    /// The same, on at most `threads` threads.
    pub fn with_threads(self, threads: NonZero<usize>) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The same, on the threads of `host`.
    pub fn with_host(self, host: Host<'a>) -> Self {
        Self { host: Some(host), ..self }
    }

    /// The same, with calls ending early when `interrupt` says so.
    pub fn with_interrupt(self, interrupt: &'a Interrupt<'a>) -> Self {
        Self { interrupt: Some(interrupt), ..self }
    }

    /// The same, with scratch from `store`.
    pub fn with_store(self, store: &'a Store) -> Self {
        Self { store, ..self }
    }

    /// How many threads a call may use. The default starts as the cores that affinity and quota allow.
    pub fn threads(&self) -> usize {
        let named = self.threads.or_else(|| NonZero::new(DEFAULT_THREADS.load(Relaxed)));
        let threads = named.map_or_else(first_default_threads, NonZero::get);
        threads.min(MAX_THREADS)
    }

    /// `len` arbitrary values that start on a cache line. They go back to this context's store when dropped.
    pub fn scratch<T: Pod>(&self, len: usize) -> Result<Buffer<T>, Stop> {
        self.store.scratch(len)
    }

    /// Makes this the current context of this thread while `work` runs.
    pub fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        struct Restore(Context<'static>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }

        // SAFETY: only the lifetime changes. `Restore` takes the value out of `CURRENT` before `'a` ends, also on a
        // panic, and `with_current` lends it only to calls that end before then.
        let erased = unsafe { std::mem::transmute::<Context<'a>, Context<'static>>(self) };
        let _restore = Restore(CURRENT.replace(erased));
        work()
    }

    /// Calls `work` with the context that this thread entered last, or else with the default one.
    #[inline]
    pub fn with_current<R>(work: impl FnOnce(&Context) -> R) -> R {
        work(&CURRENT.get())
    }
}

#[cold]
fn first_default_threads() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    DEFAULT_THREADS.compare_exchange(0, cores, Relaxed, Relaxed).err().unwrap_or(cores)
}
