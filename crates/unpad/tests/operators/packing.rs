use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use unpad::ndarray::{Array1, Array2, ArrayD, ArrayView2, array, s};
use unpad::{ErrorKind, Form, Layout, Padding, rearrange, rearrange_into};

use crate::{assert_refused, numbered, restrided, seeded};

const FORMS: &[Form] = &[Form::TimeFirst, Form::BatchFirst, Form::Ragged, Form::Packed];

/// A batch in this `form` whose elements say where they belong, and its layout.
fn build(form: Form, lengths: &[usize], spare: usize, row: &[usize], padding: Padding<u32>) -> (ArrayD<u32>, Layout) {
    let (batch, steps) = (lengths.len(), lengths.iter().max().unwrap_or(&0) + spare);
    let mut order = Vec::from_iter(0..batch);
    if form == Form::Packed {
        order.sort_by(|&a, &b| lengths[b].cmp(&lengths[a]));
    }
    let mut cells = Vec::from_iter((0..steps).flat_map(|step| order.iter().map(move |&sequence| (sequence, step))));
    if matches!(form, Form::BatchFirst | Form::Ragged) {
        cells.sort();
    }
    let is_padded = matches!(form, Form::TimeFirst | Form::BatchFirst);
    cells.retain(|&(sequence, step)| is_padded || step < lengths[sequence]);

    let width: usize = row.iter().product();
    let element = |(sequence, step): (usize, usize), column: usize| {
        let length = lengths[sequence];
        let (first, value) = match padding {
            Padding::Left(value) if is_padded => (steps - length, value),
            Padding::Left(value) | Padding::Right(value) => (0, value),
        };
        let is_live = (first..first + length).contains(&step);
        if is_live { (10 + ((step - first) * batch + sequence) * width + column) as u32 } else { value }
    };
    let values = cells.iter().flat_map(|&cell| (0..width).map(move |column| element(cell, column))).collect();
    let (leading, layout) = match form {
        Form::TimeFirst => (vec![steps, batch], Layout::time_first(steps, lengths)),
        Form::BatchFirst => (vec![batch, steps], Layout::batch_first(steps, lengths)),
        _ => (vec![cells.len()], Layout::concatenated(lengths).unwrap().to_form(form)),
    };
    (ArrayD::from_shape_vec([&leading, row].concat(), values).unwrap(), layout.unwrap())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_form_becomes_any_other(
        lengths in vec(0..6usize, 0..20),
        row in vec(0..4usize, 0..3),
        (from, to) in (select(FORMS), select(FORMS)),
        (spare_before, spare_after) in (0..3usize, 0..3usize),
        (strides, axis) in (0..4usize, 0..4usize),
        left: bool,
    ) {
        let side = if left { Padding::Left } else { Padding::Right };
        let (input, from) = build(from, &lengths, spare_before, &row, side(1));
        let (expected, to) = build(to, &lengths, spare_after, &row, side(2));
        let input = restrided(&input, strides, axis);
        let mut output = expected.map(|_| 3);
        rearrange_into(input.view(), &from, &to, side(2), output.view_mut())?;
        prop_assert_eq!(&output, &expected);
        prop_assert_eq!(&rearrange(input.view(), &from, &to, side(2))?, &expected);
    }

    #[test]
    fn a_layout_is_rebuilt_from_its_index_arrays(lengths in vec(0..6usize, 0..20)) {
        let ragged = Layout::concatenated(&lengths)?;
        prop_assert_eq!(&Layout::ragged(ragged.tokens(), &ragged.offsets()?)?, &ragged);
        let packed = ragged.to_packed(false)?;
        let (sizes, sorted, unsorted) = (packed.batch_sizes()?, packed.sorted_indices(), packed.unsorted_indices()?);
        prop_assert_eq!(&Layout::packed(packed.tokens(), &sizes, Some(sorted), Some(&unsorted))?, &packed);
    }

    #[test]
    fn lists_survive_packing_and_padding(lengths in vec(0..6usize, 1..9), batch_first: bool) {
        let sequences = Vec::from_iter((0..).zip(&lengths).map(|(index, &length)| numbered(&[length, 2]) + 100 * index));
        let views = Vec::from_iter(sequences.iter().map(|sequence| sequence.view()));
        let (data, layout) = unpad::pack_sequence(&views, false)?;
        prop_assert_eq!(&unpad::unpack_sequence(data.view(), &layout)?, &sequences);

        let padded = unpad::pad_sequence(&views, batch_first, Padding::Right(7))?;
        prop_assert_eq!(&unpad::unpad_sequence(padded.view(), &lengths, batch_first)?, &sequences);
        prop_assert_eq!(&unpad::pad_packed_sequence(data.view(), &layout, batch_first, 7, None)?, &padded);
        prop_assert_eq!(unpad::pack_padded_sequence(padded.view(), &lengths, batch_first, false)?, (data, layout));
    }
}

#[test]
fn threads_cut_a_large_batch_anywhere() {
    let lengths = [0, 0, 301, 7, 0, 1, 299, 150, 301, 0];
    for (&from, &to) in FORMS.iter().zip(FORMS.iter().cycle().skip(1)) {
        let (input, from) = build(from, &lengths, 1, &[700], Padding::Right(1));
        let (expected, to) = build(to, &lengths, 2, &[700], Padding::Right(2));
        for threads in [1, 2, 7] {
            let output = unpad::with_num_threads(threads, || rearrange(input.view(), &from, &to, Padding::Right(2)));
            assert!(output.unwrap() == expected, "{:?} to {:?} on {threads}", from.form(), to.form());
        }
    }
}

#[test]
fn ties_in_a_packed_batch_are_read_and_written_as_its_indices_say() {
    let packed = Layout::packed(5, &[3, 2], Some(&[2, 0, 1]), None).unwrap();
    let padded = unpad::pad_packed_sequence(array![5, 1, 3, 6, 2].view(), &packed, true, 0, Some(3)).unwrap();
    assert_eq!(padded, array![[1, 2, 0], [3, 0, 0], [5, 6, 0]]);
    let again = rearrange(padded.view(), &packed.to_padded(true, Some(3)).unwrap(), &packed, Padding::default());
    assert_eq!(again.unwrap(), array![5, 1, 3, 6, 2].into_dyn());
}

#[test]
fn no_sequences_give_empty_arrays() {
    let none: [ArrayView2<bool>; 0] = [];
    assert_eq!(unpad::pad_sequence(&none, false, Padding::default()).unwrap().dim(), (0, 0, 0));
    let (data, layout) = unpad::pack_sequence(&none, true).unwrap();
    assert!(unpad::unpack_sequence(data.view(), &layout).unwrap().is_empty());
}

#[test]
fn unsorted_lengths_are_refused_where_the_order_breaks() {
    let pack = || unpad::pack_padded_sequence(numbered(&[3, 4]).view(), &[3, 1, 2, 3], false, true);
    for phrase in ["lengths[2] is 2", "must be sorted in decreasing order", "Set `enforce_sorted` to false"] {
        assert_refused(pack(), ErrorKind::Lengths, phrase);
    }
}

#[test]
fn arguments_that_do_not_fit_are_refused() {
    let (data, ragged) = (array![1, 2, 3], Layout::concatenated(&[2, 1]).unwrap());
    let pad = |layout, total| unpad::pad_packed_sequence(data.view(), layout, false, 0, total);
    assert_refused(pad(&ragged, Some(1)), ErrorKind::Argument, "total_length is 1");
    assert_refused(pad(&ragged, Some(usize::MAX)), ErrorKind::OutOfMemory, "overflows");
    let padded = ragged.to_padded(false, None).unwrap();
    assert_refused(pad(&padded, None), ErrorKind::Argument, "TimeFirst");

    let copy = |to: &[usize]| rearrange(data.view(), &ragged, &Layout::concatenated(to).unwrap(), Padding::default());
    assert_refused(copy(&[1, 2]), ErrorKind::Lengths, "lengths[0] is 2");
    assert_refused(copy(&[2, 1, 0]), ErrorKind::Lengths, "has 2 sequences");
    assert_refused(unpad::unpack_sequence(data.slice(s![..2]), &ragged), ErrorKind::Shape, "starts with [3]");

    let (mut short, mut square) = (Array1::zeros(2), Array2::zeros((2, 2)));
    let into_short = rearrange_into(data.view(), &ragged, &ragged, Padding::default(), short.view_mut());
    assert_refused(into_short, ErrorKind::Shape, "must be [3]");
    let transposed = square.view_mut().reversed_axes();
    assert_refused(
        rearrange_into(data.view(), &ragged, &padded, Padding::default(), transposed),
        ErrorKind::Shape,
        "row-major",
    );

    let (wide, narrow, scalar) = (numbered(&[2, 3]), numbered(&[2, 2]), numbered(&[]));
    assert_refused(unpad::pack_sequence(&[wide.view(), narrow.view()], true), ErrorKind::Shape, "sequences[1]");
    assert_refused(unpad::pack_sequence(&[scalar.view()], true), ErrorKind::Shape, "time axis");
}

#[test]
fn a_mask_says_where_the_rows_lie() {
    let mask = unpad::ndarray::array![[true, false, true], [false, false, true]];
    let (masked, values) = (Layout::masked(&mask, true).unwrap(), unpad::ndarray::array![1, 2, 3].into_dyn());
    let ragged = masked.to_form(Form::Ragged).unwrap();
    let padded = unpad::rearrange(values.view(), &ragged, &masked, Padding::Right(9)).unwrap();
    assert_eq!(padded.as_slice().unwrap(), [1, 9, 2, 9, 9, 3]);
    assert_eq!(unpad::rearrange(padded.view(), &masked, &ragged, Padding::Right(0)).unwrap(), values);
    let refused = unpad::rearrange(values.view(), &ragged, &masked, Padding::Left(9));
    assert_eq!(refused.unwrap_err().kind(), unpad::ErrorKind::Argument);
}
