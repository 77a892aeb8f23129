//! What became of each recurrent node of a session.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use serde_json::json;

use crate::runtime::c_text;

thread_local! {
    static LAST: RefCell<CString> = RefCell::new(c"[]".to_owned());
}

/// The recurrent nodes of the session that this thread made last with the provider, as JSON: a list of objects with
/// a `name`, an `op_type` and a `reason`, which is null for a node that was claimed.
///
/// The text is valid until this thread makes another such session, or ends.
#[unsafe(no_mangle)]
pub extern "system" fn UnpadLastReport() -> *const c_char {
    LAST.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"[]".as_ptr())
}

pub struct Verdict {
    pub name: String,
    pub op_type: String,
    /// Why it is left to the runtime, if it is.
    pub reason: Option<String>,
}

/// The runtime shows a provider its graphs in rounds, from the innermost to the outermost, and optimises them in
/// between. Only the last round's refusals stand.
#[derive(Default)]
pub struct Report {
    claimed: Vec<Verdict>,
    left: Vec<Verdict>,
    left_this_round: Vec<Verdict>,
}

impl Report {
    pub fn add(&mut self, verdict: Verdict) {
        if verdict.reason.is_some() { &mut self.left_this_round } else { &mut self.claimed }.push(verdict);
    }

    pub fn has_claims(&self) -> bool {
        !self.claimed.is_empty()
    }

    pub fn end_round(&mut self) {
        self.left = std::mem::take(&mut self.left_this_round);
    }

    /// For a runtime that does not show where a round ends: a node's latest refusal stands.
    pub fn end_graph(&mut self) {
        self.left.retain(|old| self.left_this_round.iter().all(|new| new.name != old.name));
        self.left.append(&mut self.left_this_round);
    }

    /// Makes it what `UnpadLastReport` gives on this thread.
    pub fn publish(&self) {
        let entry =
            |Verdict { name, op_type, reason }: &Verdict| json!({"name": name, "op_type": op_type, "reason": reason});
        let entries = serde_json::Value::from_iter(self.claimed.iter().chain(&self.left).map(entry));
        LAST.set(c_text(&entries.to_string()));
    }
}
