//! The one error type.

use std::fmt;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An array has the wrong rank or sizes.
    Shape,
    /// Lengths, offsets, batch sizes or sorting indices do not describe a batch.
    Lengths,
    /// An index is out of range.
    Index,
    /// Weights are missing or do not fit each other.
    Weights,
    /// Some other argument has a value that makes no sense.
    Argument,
    /// The request makes sense, but unpad does not serve it.
    Unsupported,
    /// A file is cut short, corrupt or of a foreign format.
    Format,
    /// The operating system refused to read or write a file.
    Io(std::io::ErrorKind),
    /// A size overflows, or cannot be allocated.
    OutOfMemory,
    /// The interrupt that the caller gave stopped the call.
    Cancelled,
    /// A GPU, its driver or one of its libraries is missing or has failed.
    Device,
}

/// What a caller can do about an error. Each language's interface says it in the terms of its own arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WayOut {
    /// The lengths would fit if the batch were the first axis, or if `false`, the second.
    BatchFirst(bool),
    /// Packing can take lengths in any order.
    AnyOrder,
    /// The activation of a one-gate cell must be named.
    Nonlinearity,
    /// A second input needs weights of its own, or the backward direction to itself.
    AuxWeights,
    /// The layer must be read from its file, not from its arrays.
    Load,
}

impl fmt::Display for WayOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BatchFirst(first) => {
                write!(f, "If the batch is axis {}, set `batch_first` to {first}.", u8::from(!first))
            }
            Self::AnyOrder => f.write_str("Set `enforce_sorted` to false to take them in any order."),
            Self::Nonlinearity => f.write_str("Give `Activation::Tanh` or `Activation::Relu` as the `nonlinearity`."),
            Self::AuxWeights => f.write_str("Give both directions aux weights, or set `parallel_linking`."),
            Self::Load => f.write_str("Open its file with `Rnn::load`."),
        }
    }
}

/// A refused call: its [kind](Self::kind), and a message that names the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    way_out: Option<WayOut>,
}

/// A result whose error is unpad's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error of this kind, with this message.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), way_out: None }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.way_out.map_or(Ok(()), |way_out| write!(f, " {way_out}"))
    }
}

impl std::error::Error for Error {}

/// The same error, followed by `way_out`.
pub fn with_way_out(error: Error, way_out: WayOut) -> Error {
    Error { way_out: Some(way_out), ..error }
}

/// The same error, after `context` and a colon.
pub fn within(context: impl fmt::Display, error: Error) -> Error {
    Error { message: format!("{context}: {}", error.message), ..error }
}

/// The cause and the way out apart, for an interface that has its own words for the second.
pub fn parts(error: &Error) -> (&str, Option<WayOut>) {
    (&error.message, error.way_out)
}

/// Returns an error of the named kind, with a formatted message and perhaps a [`WayOut`].
#[macro_export]
macro_rules! refuse {
    ($kind:ident => $way_out:ident, $($message:tt)+) => {{
        let error = $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+));
        return Err($crate::error::with_way_out(error, $crate::error::WayOut::$way_out));
    }};
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)))
    };
}
pub use refuse;
