//! Runs the kernels' own `seats.rs`, `crew.rs` and `door.rs` in every order of their threads, and with every stale
//! value that their orderings allow. A `loom` cell fails a test if two accesses to it are not ordered.

#[path = "../../unpad-kernels/src/team/crew.rs"]
mod crew;
#[path = "../../unpad-kernels/src/team/door.rs"]
mod door;
#[path = "../../unpad-kernels/src/team/seats.rs"]
mod seats;

use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use crew::{COUNTERS, Crew, SPACING};
use door::{Door, Knock};
use loom::cell::Cell;
use loom::thread;
use seats::Seats;
use sync::{AtomicBool, AtomicUsize};

mod sync {
    pub use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

    /// Waits once before it loses patience and stops spinning.
    #[derive(Default)]
    pub struct Backoff(bool);

    impl Backoff {
        pub fn is_patient(&self) -> bool {
            !self.0
        }

        pub fn is_spinning(&self) -> bool {
            !self.0
        }

        pub fn wait(&mut self) {
            self.0 = true;
            loom::thread::yield_now();
        }
    }
}

#[derive(Debug, PartialEq)]
enum Stop {
    Cancelled,
}

/// The real one is a relaxed flag, which orders nothing.
#[derive(Default)]
struct Signal<'a>(std::cell::Cell<bool>, PhantomData<&'a ()>);

impl Signal<'_> {
    fn stopped(&self) -> bool {
        self.0.get()
    }
}

/// Explores the orders in which threads are preempted at most `preemptions` times.
fn explore(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(test);
}

/// Runs `part` for each of `members` on a thread of its own, and waits for them.
fn together(members: &[usize], part: impl Fn(usize) + 'static) {
    let part = Rc::new(part);
    let spawn = |&member: &usize| {
        let part = part.clone();
        thread::spawn(move || part(member))
    };
    let helpers = Vec::from_iter(members[1..].iter().map(spawn));
    part(members[0]);
    helpers.into_iter().for_each(|helper| helper.join().unwrap());
}

#[test]
fn each_seat_is_filled_once_whoever_turns_up() {
    const SEATS: usize = 5;
    for present in [&[0, 1, 2][..], &[0, 2], &[1, 1]] {
        explore(2, move || {
            // Leaked, because the model's threads cannot borrow.
            let homes = Vec::leak(Vec::from_iter((0..3).map(|_| AtomicBool::new(false))));
            let seats = Seats::new(homes, SEATS);
            let fills = Rc::new([0; SEATS].map(Cell::new));
            let seen = fills.clone();
            together(present, move |member| {
                seats.claims(member).for_each(|seat| fills[seat].set(fills[seat].get() + 1))
            });
            assert!(seen.iter().all(|fills| fills.get() == 1));
        });
    }
}

fn counters(slices: usize) -> Vec<AtomicUsize> {
    Vec::from_iter((0..slices * COUNTERS * SPACING).map(|_| AtomicUsize::new(0)))
}

/// As in the time loop, each phase reads all of one copy of the state and writes its slice of the other.
fn run_phases(slices: usize, present: &[usize], phases: usize) {
    let counters = counters(slices);
    let state = Rc::new([0, 1].map(|_| Vec::from_iter((0..slices).map(|_| Cell::new(0)))));
    let result = state.clone();
    together(present, move |own| {
        let signal = Signal::default();
        let mut crew = Crew::new(&counters, own, &signal);
        for phase in 0..phases {
            let (previous, next) = (&state[phase % 2], &state[(phase + 1) % 2]);
            let step = |slice: usize| {
                assert!(previous.iter().all(|unit| unit.get() == phase));
                assert_ne!(next[slice].replace(phase + 1), phase + 1, "a slice was done twice");
            };
            crew.phase(step).unwrap();
        }
    });
    assert!(result[phases % 2].iter().all(|unit| unit.get() == phases));
}

#[test]
fn a_phase_sees_all_of_the_one_before() {
    explore(3, || run_phases(2, &[0, 1], 3));
}

#[test]
fn a_crew_covers_for_an_absent_thread() {
    explore(2, || run_phases(3, &[0, 2], 2));
    explore(2, || run_phases(2, &[1], 3));
}

#[test]
fn a_stopped_crew_does_not_wait_for_a_slice_that_never_ends() {
    explore(3, || {
        let (counters, signal) = (counters(2), Signal::default());
        // Slice 1 was begun by a thread that has since panicked.
        counters[COUNTERS * SPACING].store(1, Relaxed);
        signal.0.set(true);
        assert_eq!(Crew::new(&counters, 0, &signal).phase(|slice| assert_eq!(slice, 0)), Err(Stop::Cancelled));
    });
}

/// Member 0 makes a call for each entry of `calls`, which gives its members. Helpers knock `knocks` times.
fn run_calls(calls: &'static [usize], present: &[usize], knocks: usize) {
    let door = Door::default();
    // The members of the call in progress. It stands for the job, which is gone when its caller returns.
    let job = Cell::new(None);
    let parts_done = [0; 3].map(Cell::new);
    together(present, move |member| {
        if member == 0 {
            for &members in calls {
                job.set(Some(members));
                door.open(members);
                door.close();
                while !door.is_empty() {
                    thread::yield_now();
                }
                job.set(None);
                assert!(parts_done.iter().all(|parts| parts.replace(0) <= 1), "a helper served a call twice");
            }
            return;
        }
        let mut served = 0;
        for _ in 0..knocks {
            match door.knock(member, served) {
                Knock::Entered(call) => {
                    served = call;
                    assert!(member < job.get().expect("the job is gone"));
                    parts_done[member].set(parts_done[member].get() + 1);
                    door.leave();
                }
                Knock::Refused(call) => assert!(call >= served),
            }
        }
    });
}

#[test]
fn a_job_outlives_the_helpers_that_entered_it() {
    explore(4, || run_calls(&[2, 2], &[0, 1], 3));
    explore(3, || run_calls(&[3, 2], &[0, 1, 2], 1));
}
