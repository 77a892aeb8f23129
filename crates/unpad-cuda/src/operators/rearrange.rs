//! Packing and unpacking.

use unpad::{Form, Layout, Padding, Result, rearranged_shape};
use unpad_model::layout::Placement;
use unpad_model::refuse;

use crate::kernel::{Address, Kernel, Shared, shared_struct};
use crate::rows::{Batch, Rows, Tables};
use crate::tensor::widest_word;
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
        /// These three describe the output.
        form: i64 = "i64",
        steps: i64 = "i64",
        rows: i64 = "i64",
        /// In one row.
        words: i64 = "i64",
        /// One element, repeated.
        padding: [u8; 16] = "u8"[16],
    }
}

pub(crate) fn kernel(word: &str) -> Kernel {
    const PARTS: &[&str] = &[
        Batch::DECLARATION,
        Rows::DECLARATION,
        Arguments::DECLARATION,
        include_str!("../../kernels/rows.cuh"),
        include_str!("../../kernels/rearrange.cu"),
    ];
    Kernel::new::<Arguments>("rearrange", PARTS, word)
        .define("TIME_FIRST", Form::TimeFirst as i64)
        .define("BATCH_FIRST", Form::BatchFirst as i64)
        .define("RAGGED", Form::Ragged as i64)
}

/// # Safety
/// Each tensor has its layout's leading axes, the rows of the two are alike, and the tables are the layouts'.
pub(crate) unsafe fn copy_rows(
    gpu: &Gpu,
    batch: Batch,
    (input, from, from_rows): (&Tensor, &Layout, Rows),
    (output, to, to_rows): (&Tensor, &Layout, Rows),
    padding: Padding<[u8; 16]>,
) -> Result<()> {
    if output.bytes() == 0 {
        return Ok(());
    }
    let rows: usize = to.leading_axes().product();
    let row_bytes = output.bytes() / rows;
    let (word_bytes, word) = widest_word([input.address(), output.address(), row_bytes as u64]);
    let end = |layout: &Layout| match (padding, layout.form()) {
        (Padding::Left(_), Form::TimeFirst | Form::BatchFirst) => layout.steps() as i64,
        _ => 0,
    };
    let (Padding::Left(pattern) | Padding::Right(pattern)) = padding;
    let arguments = Arguments {
        from: input.address(),
        to: output.address(),
        batch,
        from_rows,
        to_rows,
        from_end: end(from),
        to_end: end(to),
        form: to.form() as i64,
        steps: to.steps() as i64,
        rows: rows as i64,
        words: (row_bytes / word_bytes) as i64,
        padding: pattern,
    };
    // SAFETY: the caller vouches for the arrays, and the word divides their addresses and rows.
    unsafe { gpu.for_each(&kernel(word), output.bytes() / word_bytes, &arguments) }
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
        self.expect("the input", input, T::DTYPE, input.shape())?;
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
        let (Padding::Left(bytes) | Padding::Right(bytes)) = padding;
        let dtype = input.dtype();
        if bytes.len() != dtype.size() {
            refuse!(Argument, "the padding has {} bytes, but an element of {dtype} has {}.", bytes.len(), dtype.size());
        }
        let pattern = std::array::from_fn(|index| bytes[index % bytes.len()]);
        let padding =
            if matches!(padding, Padding::Left(_)) { Padding::Left(pattern) } else { Padding::Right(pattern) };
        let output = self.allocate(&rearranged_shape(input.shape(), from, to)?, dtype)?;
        let tables = Tables::new(self, from, to)?;
        // SAFETY: `rearranged_shape` has checked the input against `from`, and the two layouts' lengths.
        unsafe { copy_rows(self, tables.batch, (input, from, tables.from), (&output, to, tables.to), padding) }?;
        Ok(output)
    }
}
