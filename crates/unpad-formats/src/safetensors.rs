//! Reads the safetensors container.

use std::collections::HashSet;

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::keyed::Container;
use crate::number::{Number, Tensor, not_floats};
use crate::source::{Budget, Source};
use crate::state_dict::looks_recurrent;
use unpad_model::Result;
use unpad_model::error::refuse;

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

pub(crate) struct Safetensors<'a> {
    source: Source<'a>,
    header: Metadata,
    /// Where the header's offsets count from.
    start: u64,
    budget: Budget,
}

impl<'a> Safetensors<'a> {
    pub fn open(mut source: Source<'a>, header_len: u64) -> Result<Self> {
        if header_len > MAX_HEADER {
            refuse!(Format, "its safetensors header claims {header_len} bytes, but the limit is {MAX_HEADER}.");
        }
        let header: Metadata = match serde_json::from_slice(&source.read("the safetensors header", 8, header_len)?) {
            Ok(header) => header,
            Err(error) => refuse!(Format, "its safetensors header is corrupt: {error}."),
        };
        let start = 8 + header_len;
        let end = source.end_of("the data", start, header.data_len() as u64)?;
        if end != source.len {
            refuse!(Format, "it is corrupt: its arrays end at byte {end}, but it has {} bytes.", source.len);
        }
        Ok(Self { budget: Budget::new(source.len), source, header, start })
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        Some(self.header.metadata().as_ref()?.get(key)?)
    }
}

impl Container for Safetensors<'_> {
    fn format(&self) -> &'static str {
        "safetensors"
    }

    /// Of tied weights, `save_model` stores one, and names the others in the metadata. Those count where their module
    /// has stored keys too, since it would pass for a smaller stack.
    fn keys(&self) -> Vec<String> {
        fn module(key: &str) -> &str {
            key.rsplit_once('.').map_or("", |(module, _)| module)
        }
        let stored = self.header.offset_keys();
        let modules = HashSet::<_>::from_iter(stored.iter().filter(|key| looks_recurrent(key)).map(|key| module(key)));
        let tied = self.header.metadata().iter().flatten().filter(|(key, kept)| {
            looks_recurrent(key) && modules.contains(module(key)) && self.header.info(kept).is_some()
        });
        stored.iter().chain(tied.map(|(key, _)| key)).cloned().collect()
    }

    fn tensor(&mut self, key: &str) -> Result<Tensor> {
        let Some(info) = self.header.info(key) else {
            match self.metadata(key) {
                Some(kept) => refuse!(Weights, "it was left out, as some view of {kept}. Save a copy of each weight."),
                None => refuse!(Format, "it is missing from the file."),
            }
        };
        let number = match info.dtype {
            Dtype::F16 => Number::F16,
            Dtype::BF16 => Number::Bf16,
            Dtype::F32 => Number::F32,
            Dtype::F64 => Number::F64,
            Dtype::I8 => Number::I8,
            Dtype::U8 | Dtype::BOOL => Number::U8,
            other => return Err(not_floats(other)),
        };
        let (first, end) = info.data_offsets;
        let bytes = self.source.read("it", self.start + first as u64, (end - first) as u64)?;
        number.decode(&bytes, &info.shape, &mut self.budget)
    }
}
