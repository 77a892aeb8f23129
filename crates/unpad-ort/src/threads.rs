//! Finds out how many threads a session has. The runtime lends them, but has no function that counts them.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use unpad::Host;

/// How long a roll call waits for threads to wake.
const PATIENCE: Duration = Duration::from_millis(1);
/// A thread may be busy with another run, so a roll call that finds fewer than the cores is repeated after this
/// long, and then after twice as long each time.
const FIRST_PAUSE: Duration = Duration::from_millis(50);

pub struct Census {
    /// The most threads that have answered one roll call.
    found: AtomicUsize,
    /// No more than this are looked for.
    cores: usize,
    /// When the next roll call is due, and the pause after that one.
    next: Mutex<(Instant, Duration)>,
}

impl Census {
    /// `told` is the number that the user gave, which is then not checked.
    pub fn new(told: Option<usize>) -> Self {
        let cores = unpad::num_threads().min(told.unwrap_or(usize::MAX));
        let found = AtomicUsize::new(if told.is_some() { cores } else { 1 });
        Self { found, cores, next: Mutex::new((Instant::now(), FIRST_PAUSE)) }
    }

    /// The threads of `pool`, the caller included, as far as is known after a roll call that is due.
    pub fn count(&self, pool: &dyn Host) -> usize {
        if self.found.load(Relaxed) < self.cores
            && let Ok(mut next) = self.next.try_lock()
            && let (due, pause) = *next
            && Instant::now() >= due
        {
            self.found.fetch_max(self.roll_call(pool), Relaxed);
            *next = (Instant::now() + pause, 2 * pause);
        }
        self.found.load(Relaxed)
    }

    /// Offers a task for each core, and keeps each thread that takes one from taking another.
    fn roll_call(&self, pool: &dyn Host) -> usize {
        let deadline = Instant::now() + PATIENCE;
        let present = Mutex::new(Vec::<ThreadId>::new());
        let answer = || {
            let mut present = present.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
            if !present.contains(&thread::current().id()) {
                present.push(thread::current().id());
            }
            present.len()
        };
        pool.run(self.cores, &|_| {
            while answer() < self.cores && Instant::now() < deadline {
                thread::yield_now();
            }
        });
        answer().min(self.cores)
    }
}
