//! Every allocation of this process touches a page that cannot be read, so a vector that strays from an input, a
//! weight, a state, an output or a gradient ends the process.
#![cfg(unix)]

#[allow(dead_code)]
#[path = "engine/cases.rs"]
mod cases;
#[allow(dead_code)]
mod oracle;

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use cases::{Case, Dice, Kind, SMALL, narrowed};
use unpad::half::f16;
use unpad::{Batch, Element, Precision, Real, Rnn, Stack, State};

/// Whether new allocations end at a guard page. Otherwise they begin at one.
static AT_END: AtomicBool = AtomicBool::new(true);

struct Guarded;

/// The size of a page, and of the whole pages that hold `layout`.
fn pages(layout: Layout) -> (usize, usize) {
    // SAFETY: it only reads a setting.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    (page, layout.size().next_multiple_of(page))
}

// SAFETY: each allocation has its own mapping, and nothing here asks for more alignment than a page's.
unsafe impl GlobalAlloc for Guarded {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let ((page, size), flags) = (pages(layout), libc::MAP_PRIVATE | libc::MAP_ANON);
        let offset = if AT_END.load(Relaxed) { size - layout.pad_to_align().size() } else { 0 };
        // SAFETY: the mapping is new, and all but its first and last page are opened.
        unsafe {
            let base = libc::mmap(std::ptr::null_mut(), size + 2 * page, libc::PROT_NONE, flags, -1, 0);
            let open = libc::PROT_READ | libc::PROT_WRITE;
            if base == libc::MAP_FAILED || libc::mprotect(base.byte_add(page), size, open) != 0 {
                return std::ptr::null_mut();
            }
            base.byte_add(page + offset).cast()
        }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let (page, size) = pages(layout);
        // SAFETY: `alloc` put the pointer in the second page of a mapping of this size.
        unsafe { libc::munmap(pointer.sub(pointer.addr() % page + page).cast(), size + 2 * page) };
    }
}

#[global_allocator]
static ALLOCATOR: Guarded = Guarded;

/// Just short of and just past each vector's and panel's width.
const AWKWARD: Kind = Kind { widths: &[1, 3, 5, 7, 9, 15, 17, 31, 33, 47, 63, 65, 129], ..SMALL };

fn forward_and_backward<T: Real + Element<Compute = T>>(case: &Case, layout: &unpad::Layout, trains: bool) {
    let (stack, x): (Stack<T>, _) = (case.stack.cast().unwrap(), case.arrange(&case.x, layout, 0.0).mapv(T::from_f64));
    let state = State { h: case.state.h.mapv(T::from_f64), c: case.state.c.as_ref().map(|c| c.mapv(T::from_f64)) };
    let mask = case.resets.as_ref().map(|mask| case.arrange(mask, layout, false));
    let batch = || mask.iter().fold(Batch::new(&x, layout), Batch::with_resets);

    let prepared = Rnn::new(stack.clone()).unwrap().run(batch(), Some(&state)).unwrap();
    let (mut output, mut carried) = (prepared.values.mapv(|_| T::nan()), state.clone());
    stack.run_into(batch(), output.view_mut(), &mut carried).unwrap();
    assert_eq!((&output, &carried), (&prepared.values, &prepared.state));
    if trains {
        let (_, tape) = stack.record(batch(), Some(&state)).unwrap();
        let mut gradients = stack.gradients(Some(x.shape())).unwrap();
        gradients.state = Some(state);
        stack.backward(&tape, x.view(), Some(output.view()), Some(&carried), &mut gradients).unwrap();
        assert!(gradients.parameters.iter().chain([&gradients.input]).flatten().flatten().all(|v| v.is_finite()));
    }
}

#[test]
fn no_kernel_strays_from_its_arrays() {
    for seed in 0..120 {
        AT_END.store(seed % 4 != 0, Relaxed);
        let (dice, trains) = (&mut Dice::new(seed), seed % 3 != 0);
        let case = Case::new(dice, Kind { variants: !trains, ..AWKWARD });
        let layout = case.layout(dice);
        forward_and_backward::<f32>(&case, &layout, trains);
        forward_and_backward::<f64>(&case, &layout, trains);

        let full = Rnn::<f32>::new(case.stack.cast().unwrap()).unwrap();
        let x = case.arrange(&case.x, &layout, 0.0).mapv(f16::from_f64);
        let (wide_x, state) = (x.mapv(f32::from), narrowed(&case.state));
        for precision in [dice.pick(&[Precision::F16, Precision::Bf16, Precision::FastBf16]), Precision::Int8] {
            let narrow = full.with_precision(precision).unwrap();
            let output = narrow.run(Batch::new(&x, &layout), Some(&state)).unwrap();
            assert!(output.values.iter().all(|value| !value.is_nan()), "seed {seed}, {precision:?}");
            // A 16-bit input is staged, but this one is read where it lies, against a guard page.
            let wide_output = narrow.run(Batch::new(&wide_x, &layout), Some(&state)).unwrap();
            assert_eq!(wide_output.values.mapv(f16::from_f32), output.values, "seed {seed}, {precision:?}");
        }
    }
}
