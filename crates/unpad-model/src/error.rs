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

/// A refused call: its [kind](Self::kind), and a message that names the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// A result whose error is unpad's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error of this kind, with this message.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Returns an error of the named kind, with a formatted message.
#[macro_export]
macro_rules! refuse {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)))
    };
}
pub use refuse;
