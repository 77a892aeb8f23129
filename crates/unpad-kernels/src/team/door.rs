//! The handshake by which helpers join and leave a call.
//!
//! What the caller wrote before `open` is visible to a helper that has entered. Once the caller has closed the door
//! and seen it empty, what the helpers wrote is visible to it, and none of them touches that call again.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::AtomicU64;

// The word holds, from the top: 32 bits that count calls, 16 for the members that the current call wants (0 once
// nobody may join), and 16 for the helpers inside it.
const CALL: u64 = 1 << 32;
const MEMBER: u64 = 1 << 16;
const FIELD: u64 = 0xffff;

/// One caller at a time opens it, closes it, and waits until it is empty.
#[derive(Default)]
pub(super) struct Door(AtomicU64);

/// What a helper finds, with the number of the latest call.
pub(super) enum Knock {
    /// It is inside that call, and must `leave`.
    Entered(u64),
    /// That call is over, has no place for this helper, or was served by it already.
    Refused(u64),
}

impl Door {
    /// Starts a call that helpers numbered below `members` may enter.
    pub fn open(&self, members: usize) {
        debug_assert!(members as u64 <= FIELD);
        self.0.fetch_add(CALL + members as u64 * MEMBER, Release);
    }

    /// Lets no more helpers in.
    pub fn close(&self) {
        self.0.fetch_and(!(FIELD * MEMBER), Relaxed);
    }

    pub fn is_empty(&self) -> bool {
        self.0.load(Acquire) & FIELD == 0
    }

    /// Enters as `member`, unless the latest call is the one `served`.
    pub fn knock(&self, member: usize, served: u64) -> Knock {
        let has_place = |word: u64| word / CALL != served && (member as u64) < (word / MEMBER) & FIELD;
        let mut word = self.0.load(Relaxed);
        while has_place(word) {
            match self.0.compare_exchange(word, word + 1, Acquire, Relaxed) {
                Ok(_) => return Knock::Entered(word / CALL),
                Err(changed) => word = changed,
            }
        }
        Knock::Refused(word / CALL)
    }

    pub fn leave(&self) {
        self.0.fetch_sub(1, Release);
    }
}
