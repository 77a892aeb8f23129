//! A steady call allocates nothing. The test is alone in its process, so that every thread is counted.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use unpad::ndarray::Array2;
use unpad::{Batch, Cell, Rnn, Stack, Streams, Weights};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn assert_settles(what: &str, mut call: impl FnMut()) {
    (0..200).for_each(|_| call());
    let before = ALLOCATIONS.load(Relaxed);
    (0..200).for_each(|_| call());
    assert_eq!(ALLOCATIONS.load(Relaxed), before, "{what}");
}

#[test]
fn a_steady_call_allocates_nothing() {
    unpad::set_num_threads(2).unwrap();
    for (units, count, steps) in [(128, 1, 1), (128, 64, 1), (8, 1, 64), (8, 40, 20), (40, 2, 30)] {
        let matrix = || Array2::from_elem((4 * units, units), 0.01f32);
        let layer = || Weights::new(Cell::lstm(), matrix(), matrix());
        let rnn = Rnn::new(Stack::new(vec![layer(), layer()]).unwrap()).unwrap();
        let (x, lengths) = (Array2::<f32>::ones((count * steps, units)), vec![steps; count]);
        let what = format!("{count} sequences of {steps} steps on {units} units");

        let mut streams = Streams::new(&rnn).unwrap();
        let ids = Vec::from_iter((0..count).map(|_| streams.open().unwrap()));
        let mut streamed = Array2::zeros(x.dim());
        assert_settles(&what, || streams.advance_into(&ids, &lengths, x.view(), streamed.view_mut()).unwrap());

        let (layout, mut state) = (unpad::Layout::concatenated(&lengths).unwrap(), rnn.zero_state(count).unwrap());
        let mut y = Array2::zeros(x.dim());
        assert_settles(&what, || rnn.run_into(Batch::new(&x, &layout), y.view_mut(), &mut state).unwrap());
        assert!(y == streamed && y.iter().all(|&value| value > 0.0));
    }
}
