//! Looks rows up in a table, after rescaling those whose norm is too large.

use std::sync::LazyLock;

use unpad::ndarray::aview1;
use unpad::{EmbeddingOptions, Result};
use unpad_model::operators::Lookup;
use unpad_model::refuse;

use crate::kernel::{Address, Module, Shared, Source, WARP, shared_struct};
use crate::tensor::{FLOATS, WORDS, widest_word};
use crate::{DType, Gpu, Tensor};

shared_struct! {
    struct Arguments {
        /// `[count]`, of `i64` if `wide`, else of `i32`.
        indices: Address = "const void*",
        wide: i64 = "i64",
        count: i64 = "i64",
        /// `[rows, width]`
        table: Address = "T*",
        rows: i64 = "i64",
        width: i64 = "i64",
        /// `[count, width]`
        output: Address = "T*",
        /// Zeroed bits, for a kernel to set.
        flags: Address = "u32*",
        max_norm: f64 = "f64",
        norm_type: f64 = "f64",
    }
}

fn module(element: &str, code: &str, entries: &[&str]) -> Module {
    let parts = [Arguments::DECLARATION, include_str!("../../kernels/indices.cuh"), code];
    Source::new(element).with(&parts).finish(entries, size_of::<Arguments>())
}

/// For each of [`WORDS`].
pub(crate) static LOOKUPS: LazyLock<[Module; 5]> = LazyLock::new(|| {
    WORDS.map(|word| module(word, include_str!("../../kernels/lookup.cu"), &["check_indices", "look_up"]))
});
/// For each of [`FLOATS`].
pub(crate) static RESCALES: LazyLock<[Module; 4]> =
    LazyLock::new(|| FLOATS.map(|(_, float)| module(float, include_str!("../../kernels/rescale.cu"), &["rescale"])));

impl Gpu {
    /// The rows of `table`, `[rows, width]`, at the 32- or 64-bit indices `input`, of any shape:
    /// `[..input's shape, width]`, as [`unpad::embedding`] gives them. `max_norm` leaves the table alone.
    ///
    /// This waits for the stream once, to learn whether every index is in the table.
    pub fn embedding(&self, input: &Tensor, table: &Tensor, options: EmbeddingOptions) -> Result<Tensor> {
        self.look_up(input, table, options, false)
    }

    /// [`embedding`](Self::embedding), with `max_norm` rescaling the table's own rows, as PyTorch does.
    ///
    /// Each distinct row is rescaled once, whatever the order and repeats of the indices. A bad index changes nothing.
    pub fn embedding_in_place(&self, input: &Tensor, table: &mut Tensor, options: EmbeddingOptions) -> Result<Tensor> {
        self.look_up(input, table, options, true)
    }

    fn look_up(&self, input: &Tensor, table: &Tensor, options: EmbeddingOptions, in_place: bool) -> Result<Tensor> {
        self.expect_here("the input", input)?;
        self.expect_here("the table", table)?;
        let (&[rows, width], dtype) = (table.shape(), table.dtype()) else {
            refuse!(Shape, "the table has shape {:?}, but must have two axes (rows, width).", table.shape());
        };
        let Some(float) = FLOATS.iter().position(|&(float, _)| float == dtype) else {
            refuse!(Argument, "the table is {dtype}, but must hold floats.")
        };
        if !matches!(input.dtype(), DType::I32 | DType::I64) {
            refuse!(Argument, "the input is {}, but indices must be int32 or int64.", input.dtype());
        }
        let rescaling = Lookup::new(aview1::<i64>(&[]).into_dyn(), rows, options)?.rescaling();
        let (max_norm, norm_type) = rescaling.unwrap_or_default();
        let (count, output) = (input.len(), self.allocate(&[input.shape(), &[width]].concat(), dtype)?);
        let arguments = Arguments {
            indices: input.address(),
            wide: i64::from(input.dtype() == DType::I64),
            count: count as i64,
            table: table.address(),
            rows: rows as i64,
            width: width as i64,
            output: output.address(),
            flags: 0,
            max_norm,
            norm_type,
        };
        let claims = (in_place && rescaling.is_some()).then(|| self.flags(rows)).transpose()?;
        let (bad, row_bytes) = (self.flags(1)?, width * dtype.size());
        let (word_bytes, word) = widest_word([table.address(), output.address(), row_bytes as u64]);
        let words = row_bytes / word_bytes;
        let lookups = self.functions(&LOOKUPS[word])?;
        let rescale = || Ok::<_, unpad::Error>(self.functions(&RESCALES[float])?[0]);

        // SAFETY: the arguments describe the three tensors, and each kernel skips an index that is not in the table.
        // The table is only written if the caller borrowed it mutably.
        unsafe {
            self.for_each(lookups[0], count, Arguments { flags: bad.address(), ..arguments }.words())?;
            if self.download::<u32>(&bad)?.sum() != 0 {
                match input.dtype() {
                    DType::I64 => Lookup::new(self.download::<i64>(input)?.view(), rows, options)?,
                    _ => Lookup::new(self.download::<i32>(input)?.view(), rows, options)?,
                };
                refuse!(Index, "the indices changed while they were being checked.");
            }
            if let Some(claims) = &claims {
                self.for_each(rescale()?, count * WARP, Arguments { flags: claims.address(), ..arguments }.words())?;
            }
            self.for_each(lookups[1], count * words, Arguments { width: words as i64, ..arguments }.words())?;
            if rescaling.is_some() && !in_place {
                self.for_each(rescale()?, count * WARP, arguments.words())?;
            }
        }
        Ok(output)
    }

    /// At least `count` zeroed bits, at an address that is not 0.
    fn flags(&self, count: usize) -> Result<Tensor> {
        self.zeros(&[count.div_ceil(32).max(1)], DType::U32)
    }
}
