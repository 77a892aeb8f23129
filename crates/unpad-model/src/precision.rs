//! The forms that prepared weights take.

/// How prepared weights are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// In the type of the arithmetic.
    #[default]
    Full,
    /// Rounded to `f16`. The arithmetic stays `f32`.
    F16,
    /// Rounded to `bf16`. The arithmetic stays `f32`.
    Bf16,
    /// Rounded to 8 bits with a scale for each row, unless the file had its own. Products are in integers, with each
    /// token's input and state rounded to 8 bits by a scale of its own.
    Int8,
    /// Rounded to `bf16`, and so is the other operand of every product. Sums and states stay `f32`.
    FastBf16,
}

/// Every precision.
pub const PRECISIONS: [Precision; 5] =
    [Precision::Full, Precision::F16, Precision::Bf16, Precision::Int8, Precision::FastBf16];

impl Precision {
    /// Its name in Python and in saved files.
    pub fn name(self) -> &'static str {
        ["full", "f16", "bf16", "int8", "fast-bf16"][self as usize]
    }
}
