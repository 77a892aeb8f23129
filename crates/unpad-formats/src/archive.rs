//! Zip archives, which hold both `.npz` files and PyTorch checkpoints.

use std::io::Read;

use zip::read::{ZipArchive, ZipReadOptions};
use zip::result::ZipError;

use crate::source::{Budget, Source, Stream, io_error, read_exactly};
use unpad_model::error::refuse;
use unpad_model::{Error, ErrorKind, Result};

fn zip_error(error: ZipError) -> Error {
    match error {
        ZipError::Io(error) if error.raw_os_error().is_some() && error.kind() != std::io::ErrorKind::InvalidInput => {
            io_error(error)
        }
        error => Error::new(ErrorKind::Format, format!("the zip archive is cut short or corrupt ({error}).")),
    }
}

pub(crate) struct Archive<'a> {
    zip: ZipArchive<Box<dyn Stream + 'a>>,
    len: u64,
}

impl<'a> Archive<'a> {
    pub fn open(source: Source<'a>) -> Result<Self> {
        Ok(Self { zip: ZipArchive::new(source.stream).map_err(zip_error)?, len: source.len })
    }

    pub fn names(&self) -> impl Iterator<Item = String> {
        self.zip.file_names().filter_map(|name| Some(name.ok()?.into_owned()))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.zip.index_for_name(name).is_some()
    }

    /// A whole entry, checked against its checksum.
    pub fn read(&mut self, name: &str, budget: &mut Budget) -> Result<Vec<u8>> {
        /// The most that deflate can achieve.
        const MAX_RATIO: u64 = 1032;
        let Some(index) = self.zip.index_for_name(name) else { refuse!(Format, "the archive has no entry {name}.") };
        // `torch.serialization.set_crc32_options(False)` writes 0 for every checksum.
        let unchecked = self.zip.by_index_raw(index).map_err(zip_error)?.crc32() == 0;
        let options = ZipReadOptions::new().ignore_crc32(unchecked);
        let mut entry = self.zip.by_index_with_options(index, options).map_err(zip_error)?;
        let (size, stored) = (entry.size(), entry.compressed_size());
        let ratio = if entry.compression() == zip::CompressionMethod::Stored { 1 } else { MAX_RATIO };
        if size > stored.min(self.len).saturating_mul(ratio) {
            refuse!(Format, "the entry {name} claims {size} bytes, which the file cannot hold.");
        }
        budget.spend(size)?;
        let bytes = read_exactly(&mut entry, size)?;
        // Reaching the end is what compares the checksum.
        if entry.read(&mut [0]).map_err(io_error)? != 0 {
            refuse!(Format, "the entry {name} is corrupt: it is longer than the {size} bytes that it claims.");
        }
        Ok(bytes)
    }
}
