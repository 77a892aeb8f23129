//! Tells the formats apart by their first bytes.

use std::path::Path;

use crate::archive::Archive;
use crate::catalog::Catalog;
use crate::keyed::{Container, Keyed};
use crate::npz::Npz;
use crate::onnx;
use crate::safetensors::Safetensors;
use crate::saved::{MARK, Saved};
use crate::shards::{self, Shards};
use crate::source::{Budget, Source};
use crate::torch::{Checkpoint, LEGACY_MAGIC};
use unpad_model::Result;
use unpad_model::error::refuse;

pub(crate) const FORMATS: &str = "unpad reads safetensors, .npz, PyTorch checkpoints and ONNX.";

const KERAS: &str = "Only unpad's Python package reads Keras files. \
    Load the layer there and save it, which gives a file that opens anywhere.";

/// What people mistake for a model that we read: an offset, the bytes there, and what they mean.
const FOREIGN: [(usize, &[u8], &str); 8] = [
    (0, b"version https://git-lfs", "a Git LFS pointer, not the file that it points to"),
    (0, b"\x93NUMPY", "a single .npy array"),
    (0, b"\x1f\x8b", "compressed with gzip"),
    (0, b"GGUF", "a GGUF file"),
    (4, b"TFL3", "a TFLite model"),
    (4, b"ORTM", "in ONNX Runtime's own .ort format"),
    (0, b"\x80", "a plain pickle, not one that torch.save wrote"),
    (0, b"<", "HTML or XML"),
];

/// A file whose format is known.
pub(crate) enum Opened<'a> {
    /// Arrays under names, which may be one shard of several.
    Arrays(Box<dyn Container + 'a>),
    /// JSON, which can only be the index of shards.
    Json(Source<'a>),
    Saved(Saved<'a>),
    Onnx(Source<'a>),
}

pub(crate) fn open(mut source: Source) -> Result<Opened> {
    let (head, budget) = (source.peek(0, 32)?, Budget::new(source.len));
    if head.is_empty() {
        refuse!(Format, "it is empty.");
    }
    // No other format has a brace here after a plausible length. With an absurd length, it takes `{"`.
    if let Some((length, [b'{', rest @ ..])) = head.split_first_chunk()
        && (length[4..] == [0; 4] || rest.starts_with(b"\"") && !shards::is_json(&head) && !head.starts_with(b"\x08"))
    {
        let file = Safetensors::open(source, u64::from_le_bytes(*length))?;
        let is_ours = file.metadata(MARK).is_some();
        return Ok(if is_ours { Opened::Saved(Saved(file)) } else { Opened::Arrays(Box::new(file)) });
    }
    if head.starts_with(b"PK") {
        return open_archive(Archive::open(source)?, budget).map(Opened::Arrays);
    }
    // Pickle protocols 0 and 1 write the magic number in decimal.
    if head.windows(LEGACY_MAGIC.len()).any(|at| at == LEGACY_MAGIC) || head.starts_with(b"L119547037146038801333356") {
        return Ok(Opened::Arrays(Box::new(Checkpoint::of_legacy(source)?)));
    }
    if shards::is_json(&head) {
        return Ok(Opened::Json(source));
    }
    if head.starts_with(b"\x89HDF") {
        refuse!(Format, "it is an HDF5 file. {KERAS}");
    }
    let starts = |offset: usize, magic| head.get(offset..).is_some_and(|bytes: &[u8]| bytes.starts_with(magic));
    if let Some((_, _, what)) = FOREIGN.iter().find(|(offset, magic, _)| starts(*offset, magic)) {
        refuse!(Format, "it is {what}. {FORMATS}");
    }
    Ok(Opened::Onnx(source))
}

fn open_archive<'a>(archive: Archive<'a>, budget: Budget) -> Result<Box<dyn Container + 'a>> {
    let folders = archive.names().filter_map(|name| Some(name.strip_suffix("data.pkl")?.to_owned()));
    if let Some(folder) = folders.filter(|folder| folder.is_empty() || folder.ends_with('/')).min_by_key(String::len) {
        return Ok(Box::new(Checkpoint::of_zip(archive, &folder, budget)?));
    }
    if archive.contains("model.weights.h5") {
        refuse!(Format, "it is a Keras model. {KERAS}");
    }
    if archive.names().next().is_some() && !archive.names().any(|name| name.ends_with(".npy")) {
        refuse!(Format, "it is a zip archive with neither data.pkl nor .npy files in it. {FORMATS}");
    }
    Ok(Box::new(Npz { archive, budget }))
}

/// Gives `use_catalog` the layers in `source`. `path` is where it came from, if from a file.
pub(crate) fn with_catalog<R>(
    source: Source,
    path: Option<&Path>,
    use_catalog: impl FnOnce(&mut dyn Catalog) -> Result<R>,
) -> Result<R> {
    match open(source)? {
        Opened::Arrays(arrays) => use_catalog(&mut Keyed::new(Shards::around(arrays, path)?)),
        Opened::Json(index) => use_catalog(&mut Keyed::new(Shards::of_index(index, path)?)),
        Opened::Saved(mut saved) => use_catalog(&mut saved),
        Opened::Onnx(source) => onnx::with_catalog(source, path, use_catalog),
    }
}
