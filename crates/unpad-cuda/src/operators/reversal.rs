//! Reverses each sequence of a padded batch within its own length.

use std::sync::LazyLock;

use unpad::ndarray::aview1;
use unpad::{Integer, Result};
use unpad_model::memory;
use unpad_model::operators::Reversal;

use crate::kernel::{Address, Module, Shared, Source, shared_struct};
use crate::tensor::{WORDS, widest_word};
use crate::{Gpu, Tensor};

shared_struct! {
    struct Arguments {
        from: Address = "const T*",
        to: Address = "T*",
        /// `[batch]`
        lengths: Address = "const i64*",
        /// In the whole array.
        words: i64 = "i64",
        steps: i64 = "i64",
        time_stride: i64 = "i64",
        batch: i64 = "i64",
        batch_stride: i64 = "i64",
    }
}

/// For each of [`WORDS`].
pub(crate) static MODULES: LazyLock<[Module; 5]> = LazyLock::new(|| {
    let parts = [Arguments::DECLARATION, include_str!("../../kernels/reverse.cu")];
    WORDS.map(|word| Source::new(word).with(&parts).finish(&["reverse"], size_of::<Arguments>()))
});

impl Gpu {
    /// A copy of `input` in which, for each index `b` along `batch_axis`, the first `seq_lengths[b]` elements along
    /// `seq_axis` are reversed, as [`unpad::reverse_sequence`] gives it.
    ///
    /// Lengths are checked on the host: [`download`](Self::download) those that are on the device.
    pub fn reverse_sequence<I: Integer>(
        &self,
        input: &Tensor,
        seq_lengths: &[I],
        seq_axis: isize,
        batch_axis: isize,
    ) -> Result<Tensor> {
        self.expect_here("the input", input)?;
        let shape = input.shape();
        let Reversal { lengths, seq_axis, batch_axis } = Reversal::new(shape, seq_lengths, seq_axis, batch_axis)?;
        let lengths = self.upload_owned(memory::mapped(aview1(&lengths), |length| length as i64)?)?;
        let output = self.allocate(shape, input.dtype())?;
        let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>() * input.dtype().size();
        let row_bytes = stride(seq_axis.max(batch_axis));
        let (word_bytes, word) = widest_word([input.address(), output.address(), row_bytes as u64]);
        let words = input.bytes() / word_bytes;
        let arguments = Arguments {
            from: input.address(),
            to: output.address(),
            lengths: lengths.address(),
            words: words as i64,
            steps: shape[seq_axis] as i64,
            time_stride: (stride(seq_axis) / word_bytes) as i64,
            batch: shape[batch_axis] as i64,
            batch_stride: (stride(batch_axis) / word_bytes) as i64,
        };
        // SAFETY: there is a length for each sequence, and none is beyond the time axis.
        unsafe { self.for_each(self.functions(&MODULES[word])?[0], words, arguments.words()) }?;
        Ok(output)
    }
}
