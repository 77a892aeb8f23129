//! Our own helper threads.

use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::door::{Door, Knock};
use super::job::Job;
use super::sync::Backoff;
use crate::spawn::spawn;

/// How long a thread waits awake before it sleeps. Waking one takes tens of microseconds.
const STAY_AWAKE: Duration = Duration::from_micros(300);

struct Pool {
    /// A forked child inherits the pool but none of its threads.
    process: u32,
    /// Locked by the caller whose job is running.
    helpers: Mutex<Vec<Thread>>,
    door: Door,
    /// Valid for whoever is inside the door.
    job: AtomicPtr<Job<'static>>,
}

impl Pool {
    fn current() -> &'static Self {
        static POOL: AtomicPtr<Pool> = AtomicPtr::new(std::ptr::null_mut());
        let process = std::process::id();
        loop {
            let known = POOL.load(Acquire);
            // SAFETY: it is null or a box that was leaked below, and is never freed or borrowed mutably.
            if let Some(pool) = unsafe { known.as_ref() }.filter(|pool| pool.process == process) {
                return pool;
            }
            let fresh = Self { process, helpers: Mutex::default(), door: Door::default(), job: AtomicPtr::default() };
            _ = POOL.compare_exchange(known, Box::into_raw(Box::new(fresh)), AcqRel, Acquire);
        }
    }

    /// The life of a helper thread.
    fn serve(&self, member: usize) {
        let mut served = 0;
        loop {
            served = self.enter_next(member, served);
            // SAFETY: the job was stored before the door opened, and `run` keeps it alive until the door is empty.
            let job = unsafe { &*self.job.load(Relaxed) };
            job.take_part(member);
            self.door.leave();
        }
    }

    /// Waits for a call after the one `served`, enters it and gives its number.
    fn enter_next(&self, member: usize, served: u64) -> u64 {
        let mut backoff = Backoff::default();
        let mut latest = served;
        let mut idle_since = Instant::now();
        loop {
            match self.door.knock(member, served) {
                Knock::Entered(call) => return call,
                // A call ended before this thread woke. Staying awake catches the next one.
                Knock::Refused(call) if call != latest && member == 1 => (latest, idle_since) = (call, Instant::now()),
                Knock::Refused(_) if backoff.is_spinning() || idle_since.elapsed() < STAY_AWAKE => backoff.wait(),
                Knock::Refused(_) => thread::park(),
            }
        }
    }
}

/// Runs `job` on this thread, and on each helper that arrives before this thread's part ends. While another
/// thread's call has the helpers, none arrives.
pub(super) fn run(job: &Job) {
    let pool = Pool::current();
    let Ok(mut helpers) = pool.helpers.try_lock() else { return job.take_part(0) };
    for member in helpers.len() + 1..job.members {
        let Some(helper) = spawn(format!("unpad-{member}"), move || pool.serve(member)) else { break };
        helpers.push(helper);
    }

    // Nothing from here on unwinds, so the job outlives every helper inside the door.
    pool.job.store(std::ptr::from_ref(job).cast_mut().cast(), Relaxed);
    pool.door.open(job.members);
    helpers.iter().take(job.members - 1).for_each(Thread::unpark);
    job.take_part(0);
    pool.door.close();
    job.wait_while(|| !pool.door.is_empty());
}
