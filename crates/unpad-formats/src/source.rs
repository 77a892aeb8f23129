//! The bytes of a file and of those beside it, and the limit on the memory that reading them may take.

use std::fs::{self, File};
use std::io::{self, BufReader, Cursor, Read, Seek, SeekFrom, Write};
use std::path::{Component, Path, PathBuf};

use unpad_model::error::{refuse, within};
use unpad_model::memory::filled;
use unpad_model::{Error, ErrorKind, Result};

pub(crate) fn system_error(error: io::Error) -> Error {
    Error::new(ErrorKind::Io(error.kind()), format!("{error}."))
}

/// An error in reading. Unless it comes from the system, it comes from a decoder, and is the content's fault.
pub(crate) fn io_error(error: io::Error) -> Error {
    match error.kind() {
        _ if error.raw_os_error().is_some() => system_error(error),
        io::ErrorKind::UnexpectedEof => Error::new(ErrorKind::Format, "the data is cut short."),
        _ => Error::new(ErrorKind::Format, format!("the data is corrupt: {error}.")),
    }
}

/// Refuses directories, devices and pipes, on which a read or a rename would block or do harm.
fn regular(metadata: &fs::Metadata) -> Result<()> {
    if metadata.is_file() {
        return Ok(());
    }
    let kind = if metadata.is_dir() { io::ErrorKind::IsADirectory } else { io::ErrorKind::InvalidInput };
    Err(Error::new(ErrorKind::Io(kind), "it is not a regular file."))
}

/// Writes beside `path`, then renames, so that `path` holds either the old file or the new.
pub(crate) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    // Through a link, and with the old file's permissions, as writing in place would be.
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path)).map_err(system_error)?;
    let old = fs::metadata(&path).ok();
    old.as_ref().map_or(Ok(()), regular)?;
    let write = || {
        let mut file = tempfile::Builder::new().make_in(path.parent().unwrap_or(&path), |new| File::create_new(new))?;
        old.map_or(Ok(()), |old| file.as_file().set_permissions(old.permissions()))?;
        file.as_file_mut().write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        Ok(())
    };
    write().map_err(system_error)
}

/// The real folders of the file at `path`: its own, and its target's if it is a link.
///
/// A model hub's cache makes a model and the files beside it links into one other folder.
pub(crate) fn folders(path: &Path) -> Result<[PathBuf; 2]> {
    let real = |path: &Path| fs::canonicalize(path).map_err(io_error);
    let folder_of = |file: PathBuf| real(file.parent().unwrap_or(&file));
    Ok([folder_of(std::path::absolute(path).map_err(io_error)?)?, folder_of(real(path)?)?])
}

/// The real path of the `location` that the file `model` names, which must be inside one of its [`folders`].
pub(crate) fn beside(model: Option<&Path>, location: &Path) -> Result<PathBuf> {
    let Some(model) = model else {
        refuse!(Unsupported, "a model that comes as bytes has no folder to read it from. Load it by its path.");
    };
    let outside = Error::new(ErrorKind::Format, "it lies outside the model's folder.");
    if !location.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside);
    }
    let folders = folders(model)?;
    let path = fs::canonicalize(folders[0].join(location)).map_err(io_error)?;
    if folders.iter().any(|folder| path.starts_with(folder)) { Ok(path) } else { Err(outside) }
}

pub(crate) trait Stream: Read + Seek {}

impl<S: Read + Seek> Stream for S {}

/// A file or a buffer. Only the parts that hold recurrent weights are read, where the format allows.
pub(crate) struct Source<'a> {
    pub stream: Box<dyn Stream + 'a>,
    pub len: u64,
}

impl<'a> Source<'a> {
    pub fn open(path: &Path) -> Result<Self> {
        let metadata = fs::metadata(path).map_err(system_error)?;
        regular(&metadata)?;
        Ok(Self { stream: Box::new(BufReader::new(File::open(path).map_err(io_error)?)), len: metadata.len() })
    }

    pub fn of_bytes(bytes: &'a [u8]) -> Self {
        Self { stream: Box::new(Cursor::new(bytes)), len: bytes.len() as u64 }
    }

    /// The end of the `len` bytes at `start`, which must lie within the file.
    pub fn end_of(&self, what: &str, start: u64, len: u64) -> Result<u64> {
        let size = self.len;
        let Some(end) = start.checked_add(len).filter(|&end| end <= size) else {
            refuse!(Format, "{what} needs {len} bytes from byte {start}, but the file is cut short at {size} bytes.");
        };
        Ok(end)
    }

    pub fn read(&mut self, what: &str, start: u64, len: u64) -> Result<Vec<u8>> {
        self.end_of(what, start, len)?;
        self.stream.seek(SeekFrom::Start(start)).map_err(io_error)?;
        read_exactly(&mut self.stream, len)
    }

    /// Up to `len` bytes at `start`.
    pub fn peek(&mut self, start: u64, len: u64) -> Result<Vec<u8>> {
        self.read("the header", start, len.min(self.len.saturating_sub(start)))
    }
}

/// The next `len` bytes. The caller has checked `len` against the file or the [`Budget`].
pub(crate) fn read_exactly(stream: &mut dyn Read, len: u64) -> Result<Vec<u8>> {
    let (mut bytes, _) = filled(usize::try_from(len).unwrap_or(usize::MAX), 0)?.into_raw_vec_and_offset();
    stream.read_exact(&mut bytes).map_err(io_error)?;
    Ok(bytes)
}

/// The bytes that a reader may still allocate, in total, freed or not.
///
/// Compression, views that repeat their storage and computed weights let a small file describe any amount of
/// data. Every such step pays here first, which bounds both the memory and the time that a file can take.
pub(crate) struct Budget(u64);

impl Budget {
    const FLOOR: u64 = 128 << 20;
    /// Weights widen to 8 bytes from as little as 1, and are copied a few times on the way to their gate order.
    const PER_BYTE: u64 = 64;

    pub fn new(file_size: u64) -> Self {
        let mut budget = Self(Self::FLOOR);
        budget.grant(file_size);
        budget
    }

    /// Makes room for one more file.
    pub fn grant(&mut self, file_size: u64) {
        self.0 = self.0.saturating_add(file_size.saturating_mul(Self::PER_BYTE));
    }

    pub fn spend(&mut self, bytes: u64) -> Result<()> {
        let Some(left) = self.0.checked_sub(bytes) else {
            let (floor, factor) = (Self::FLOOR >> 20, Self::PER_BYTE);
            refuse!(Format, "it claims more memory than the limit of {floor} MiB plus {factor} times the file's size.");
        };
        self.0 = left;
        Ok(())
    }

    /// Pays for an f64 array. An empty axis counts as 1, so that the other axes cannot be absurd.
    pub fn spend_on(&mut self, shape: &[usize]) -> Result<()> {
        const MAX_RANK: usize = 16;
        if shape.len() > MAX_RANK {
            refuse!(Format, "an array has {} axes, but the limit is {MAX_RANK}.", shape.len());
        }
        let bytes = shape.iter().fold(8u64, |bytes, &size| bytes.saturating_mul(size.max(1) as u64));
        self.spend(bytes).map_err(|error| within(format_args!("an array of shape {shape:?}"), error))
    }
}
