//! What calls run with: threads, scratch and an interrupt.

use std::fmt;
use std::num::NonZero;

use unpad_kernels::team::{self, Interrupt};
use unpad_kernels::{Context as Current, Store};

use crate::{Error, ErrorKind, Result};

/// The thread pool of the program that unpad runs in.
///
/// A pool of unpad's own would compete for its cores. How many threads a call asks it for is set by
/// [`Context::with_threads`].
pub trait Host: Sync {
    /// Calls `work` once with each number in `0..count`, on as many threads as are free, and returns when all have.
    ///
    /// The calls need not overlap: each does what no other has begun, and none waits for one that has not started.
    /// An interrupt is only polled by a call on the thread that called this.
    fn run(&self, count: usize, work: &(dyn Fn(usize) + Sync));
}

/// Threads, scratch memory and an interrupt, for the calls inside [`Context::run`].
///
/// It keeps its own scratch between calls. Clones share that, and it is freed with the last of them. What else a
/// context is not given, it takes from where it runs: from an enclosing context, or from the default one, which
/// [`set_num_threads`] and the `with_` functions act on. Any number of threads may run calls in one context.
///
/// ```
/// let context = unpad::Context::new().with_threads(3)?;
/// assert_eq!(context.run(unpad::num_threads), 3);
/// # Ok::<(), unpad::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Context<'a> {
    threads: Option<NonZero<usize>>,
    host: Option<&'a dyn Host>,
    interrupt: Option<&'a (dyn Fn() -> bool + Sync)>,
    store: Store,
}

impl<'a> Context<'a> {
    /// A context with no scratch yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Limits a call to `threads`, its caller's included. No call uses more than 256.
    pub fn with_threads(self, threads: usize) -> Result<Self> {
        Ok(Self { threads: Some(checked(threads)?), ..self })
    }

    /// Shares calls among the threads of `host`, in place of unpad's own.
    pub fn with_host(self, host: &'a dyn Host) -> Self {
        Self { host: Some(host), ..self }
    }

    /// Has a recurrent layer call `poll` on its caller's thread about every 50 ms, and end with
    /// [`ErrorKind::Cancelled`] if it returns true.
    pub fn with_interrupt(self, poll: &'a (dyn Fn() -> bool + Sync)) -> Self {
        Self { interrupt: Some(poll), ..self }
    }

    /// Runs `work`. The calls that it makes from this thread use this context.
    pub fn run<R>(&self, work: impl FnOnce() -> R) -> R {
        let interruptible = || match self.interrupt {
            Some(poll) => with_interrupt(poll, work),
            None => work(),
        };
        let hosted = || match self.host {
            Some(host) => with_host(host, interruptible),
            None => interruptible(),
        };
        Current::with_current(|outer| {
            let limited = self.threads.map_or(*outer, |threads| outer.with_threads(threads));
            limited.with_store(&self.store).enter(hosted)
        })
    }
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("threads", &self.threads)
            .field("has_host", &self.host.is_some())
            .field("has_interrupt", &self.interrupt.is_some())
            .finish_non_exhaustive()
    }
}

fn checked(threads: usize) -> Result<NonZero<usize>> {
    let refused = || Error::new(ErrorKind::Argument, "the number of threads is 0, but must be at least 1.");
    NonZero::new(threads).ok_or_else(refused)
}

/// Sets the most threads that a call uses, its caller's included, for the whole process. No call uses more than 256.
pub fn set_num_threads(threads: usize) -> Result<()> {
    checked(threads).map(Current::set_default_threads)
}

/// The most threads that a call from this thread uses. At first, the cores that affinity and CPU quota allow.
pub fn num_threads() -> usize {
    team::threads()
}

/// Runs `work` with another thread limit for the calls that it makes from this thread.
pub fn with_num_threads<R>(threads: usize, work: impl FnOnce() -> Result<R>) -> Result<R> {
    let threads = checked(threads)?;
    Current::with_current(|outer| outer.with_threads(threads).enter(work))
}

/// Runs `work` with the calls that it makes from this thread shared among the threads of `host`.
pub fn with_host<R>(host: &dyn Host, work: impl FnOnce() -> R) -> R {
    let share = |count, part: &(dyn Fn(usize) + Sync)| host.run(count, part);
    Current::with_current(|outer| outer.with_host(&share).enter(work))
}

/// Runs `work`. While it is inside a recurrent layer, `poll` is called on this thread about every 50 ms;
/// if it returns true, that layer's call ends with a cancellation error.
pub fn with_interrupt<R>(poll: &dyn Fn() -> bool, work: impl FnOnce() -> R) -> R {
    Interrupt::scoped(poll, |interrupt| Current::with_current(|outer| outer.with_interrupt(interrupt).enter(work)))
}
