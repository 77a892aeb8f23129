//! Contexts: their threads, their hosts and their interrupts.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use unpad::ndarray::Array2;
use unpad::{Batch, Cell, Context, ErrorKind, Host, Layout, Result, Rnn, Stack, Weights};
use unpad::{num_threads, with_interrupt, with_num_threads};

/// Values in ±0.05 that repeat seldom.
fn scattered(rows: usize, columns: usize) -> Array2<f32> {
    Array2::from_shape_fn((rows, columns), |(i, j)| ((31 * i + 17 * j + i * j) % 101) as f32 / 1000.0 - 0.05)
}

fn wide_lstm() -> Rnn {
    let weights = Weights::new(Cell::lstm(), scattered(1024, 3), scattered(1024, 256));
    Rnn::new(Stack::new(vec![weights]).unwrap()).unwrap()
}

fn run(rnn: &Rnn, lengths: &[usize]) -> Result<Array2<f32>> {
    let x = scattered(lengths.iter().sum(), 3) * 20.0;
    Ok(rnn.run(Batch::new(&x, &Layout::concatenated(lengths)?), None)?.values)
}

#[derive(Clone, Copy, Debug)]
enum Manner {
    ThreadEach,
    LastFirst,
    Twice,
    Never,
}

struct Pool(Manner, AtomicUsize);

impl Host for Pool {
    fn run(&self, count: usize, work: &(dyn Fn(usize) + Sync)) {
        self.1.fetch_max(count, Relaxed);
        match self.0 {
            Manner::ThreadEach => std::thread::scope(|scope| {
                (1..count).for_each(|member| _ = scope.spawn(move || work(member)));
                work(0);
            }),
            Manner::LastFirst => (0..count).rev().for_each(work),
            Manner::Twice => (0..=count).chain(0..count).for_each(work),
            Manner::Never => {}
        }
    }
}

#[test]
fn any_host_and_its_threads_give_the_same_bits() {
    let rnn = wide_lstm();
    // One is cut into slices, which meet at every step, and the other into groups.
    for lengths in [&[2000][..], &[40; 48]] {
        let expected = with_num_threads(1, || run(&rnn, lengths)).unwrap();
        for manner in [Manner::ThreadEach, Manner::LastFirst, Manner::Twice, Manner::Never] {
            let pool = Pool(manner, AtomicUsize::new(0));
            let context = Context::new().with_threads(3).unwrap().with_host(&pool);
            assert_eq!(context.run(|| run(&rnn, lengths)).unwrap(), expected, "{manner:?}");
            assert!((2..=3).contains(&pool.1.load(Relaxed)), "{manner:?} was asked for {:?}", pool.1);
        }
    }
}

#[test]
fn a_context_holds_inside_run_and_takes_the_rest_from_around_it() {
    let context = Context::new().with_threads(5).unwrap();
    with_num_threads(7, || {
        assert_eq!(context.run(num_threads), 5);
        assert_eq!(context.run(|| Context::new().run(num_threads)), 5);
        assert_eq!(context.run(|| with_num_threads(2, || Ok(num_threads())))?, 2);
        let panicking = std::panic::AssertUnwindSafe(|| context.run(|| panic!("on purpose")));
        assert!(std::panic::catch_unwind(panicking).is_err());
        assert_eq!(num_threads(), 7);
        Ok(())
    })
    .unwrap();
    assert_eq!(Context::new().with_threads(0).unwrap_err().kind(), ErrorKind::Argument);
}

#[test]
fn an_interrupt_ends_a_long_call_on_any_threads_and_the_next_call_is_right() {
    const ENDLESS: &[usize] = &[100_000];
    const NEXT: &[usize] = &[30, 7];
    let rnn = wide_lstm();
    let expected = run(&rnn, NEXT).unwrap();
    assert!(expected.iter().filter(|value| value.abs() > 1e-3).count() > expected.len() / 2);
    let pool = Pool(Manner::ThreadEach, AtomicUsize::new(0));
    for threads in [1, 2, 5] {
        let own = Context::new().with_threads(threads).unwrap();
        for context in [own.clone(), own.with_host(&pool)] {
            let outcome = context.clone().with_interrupt(&|| true).run(|| run(&rnn, ENDLESS));
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Cancelled);
            assert_eq!(context.run(|| run(&rnn, NEXT)).unwrap(), expected);
        }
        let outcome = with_num_threads(threads, || with_interrupt(&|| true, || run(&rnn, ENDLESS)));
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(with_num_threads(threads, || run(&rnn, NEXT)).unwrap(), expected);
    }
}
