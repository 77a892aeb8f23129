//! Packing and unpacking.

use std::sync::LazyLock;

use unpad::{Form, Layout, Padding, Result, rearranged_shape};
use unpad_model::refuse;
use unpad_model::shapes::check_side;

use crate::kernel::{Address, Module, Shared, Source, shared_struct};
use crate::rows::{Batch, Rows, Tables};
use crate::tensor::{WORDS, widest_word};
use crate::{Gpu, Tensor, Value};

shared_struct! {
    struct Arguments {
        from: Address = "const T*",
        to: Address = "T*",
        batch: Batch = "Batch",
        from_rows: Rows = "Rows",
        to_rows: Rows = "Rows",
        /// The step at which all sequences of a left-padded array end. 0 for other arrays.
        from_end: i64 = "i64",
        to_end: i64 = "i64",
        /// In one row.
        words: i64 = "i64",
        /// One element, repeated.
        padding: [u8; 16] = "u8"[16],
    }
}

/// For each of [`WORDS`].
pub(crate) static MODULES: LazyLock<[Module; 5]> = LazyLock::new(|| {
    let parts = [
        Batch::DECLARATION,
        Rows::DECLARATION,
        Arguments::DECLARATION,
        include_str!("../../kernels/rows.cuh"),
        include_str!("../../kernels/rearrange.cu"),
    ];
    WORDS.map(|word| {
        Source::new(word)
            .define("TIME_FIRST", Form::TimeFirst as i64)
            .define("BATCH_FIRST", Form::BatchFirst as i64)
            .define("RAGGED", Form::Ragged as i64)
            .with(&parts)
            .finish(&["rearrange"], size_of::<Arguments>())
    })
});

/// Copies a batch with rows of `row_bytes`, and fills the padding with a repeated pattern.
///
/// # Safety
/// Each array has the rows that come with it. They are `batch`'s, whose order is that of `to` if it is packed.
pub(crate) unsafe fn copy_rows(
    gpu: &Gpu,
    batch: Batch,
    (from, from_rows): (Address, Rows),
    (to, to_rows): (Address, Rows),
    row_bytes: usize,
    padding: Padding<[u8; 16]>,
) -> Result<()> {
    let bytes = to_rows.count as usize * row_bytes;
    if bytes == 0 {
        return Ok(());
    }
    let (word_bytes, word) = widest_word([from, to, row_bytes as u64]);
    let end = |rows: Rows| match padding {
        Padding::Left(_) if rows.is_padded() => rows.steps,
        _ => 0,
    };
    let (Padding::Left(pattern) | Padding::Right(pattern)) = padding;
    let arguments = Arguments {
        from,
        to,
        batch,
        from_rows,
        to_rows,
        from_end: end(from_rows),
        to_end: end(to_rows),
        words: (row_bytes / word_bytes) as i64,
        padding: pattern,
    };
    // SAFETY: the caller vouches for the arrays, and the word divides their addresses and rows.
    unsafe { gpu.for_each(gpu.functions(&MODULES[word])?[0], bytes / word_bytes, arguments.words()) }
}

impl Gpu {
    /// The batch `input`, whose layout is `from`, in the layout `to`, as [`unpad::rearrange`] gives it.
    ///
    /// To pack, `to` is [`from.to_packed(..)`](Layout::to_packed); to unpack, [`from.to_padded(..)`](Layout::to_padded).
    pub fn rearrange<T: Value>(
        &self,
        input: &Tensor,
        from: &Layout,
        to: &Layout,
        padding: Padding<T>,
    ) -> Result<Tensor> {
        let (Padding::Left(value) | Padding::Right(value)) = &padding;
        // SAFETY: no `Value` has padding bytes.
        let bytes = unsafe { std::slice::from_raw_parts(std::ptr::from_ref(value).cast(), size_of::<T>()) };
        self.expect_type("the input", input, T::DTYPE)?;
        let left = matches!(padding, Padding::Left(_));
        self.rearrange_bytes(input, from, to, if left { Padding::Left(bytes) } else { Padding::Right(bytes) })
    }

    /// [`rearrange`](Self::rearrange) for a type that is only known at run time: the padding is one element's bytes.
    pub fn rearrange_bytes(
        &self,
        input: &Tensor,
        from: &Layout,
        to: &Layout,
        padding: Padding<&[u8]>,
    ) -> Result<Tensor> {
        self.expect_here("the input", input)?;
        check_side(matches!(padding, Padding::Left(_)), from, to)?;
        let (Padding::Left(bytes) | Padding::Right(bytes)) = padding;
        let dtype = input.dtype();
        if bytes.len() != dtype.size() {
            refuse!(Argument, "the padding has {} bytes, but an element of {dtype} has {}.", bytes.len(), dtype.size());
        }
        let pattern = std::array::from_fn(|index| bytes[index % bytes.len()]);
        let padding =
            if matches!(padding, Padding::Left(_)) { Padding::Left(pattern) } else { Padding::Right(pattern) };
        let output = self.allocate(&rearranged_shape(input.shape(), from, to)?, dtype)?;
        let Tables { batch, rows: [to, from], memory: _memory } = Tables::new(self, [to, from])?;
        let row_bytes = output.bytes().checked_div(to.count as usize).unwrap_or(0);
        // SAFETY: `rearranged_shape` has checked the input against `from`, and the two layouts' lengths.
        unsafe { copy_rows(self, batch, (input.address(), from), (output.address(), to), row_bytes, padding) }?;
        Ok(output)
    }
}
