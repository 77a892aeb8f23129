//! What the lock-free protocols are built from. `unpad-loom` has a module of the same names.

pub(super) use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

/// Waits politely: spins at first, then lets other threads have the core.
#[derive(Default)]
pub(super) struct Backoff(u32);

impl Backoff {
    /// Longer than threads that run side by side arrive apart.
    const PATIENCE: u32 = 32;
    /// A few microseconds: longer than threads on their own cores keep each other waiting at a step.
    const SPINS: u32 = 128;

    pub fn is_patient(&self) -> bool {
        self.0 < Self::PATIENCE
    }

    pub fn is_spinning(&self) -> bool {
        self.0 < Self::SPINS
    }

    pub fn wait(&mut self) {
        if self.is_spinning() {
            self.0 += 1;
            std::hint::spin_loop();
        } else {
            std::thread::yield_now();
        }
    }
}
