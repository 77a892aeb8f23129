//! Reads what `torch.save` and `torch.jit.save` write: a pickle whose tensors are views into storages.

mod pickle;
mod search;
mod tensor;

use std::collections::HashMap;
use std::io::{BufReader, Seek};

use ndarray::{ArrayViewD, IxDyn, ShapeBuilder};

use self::pickle::{Pickle, Value};
use self::search::Found;
use self::tensor::{Array, Inline, Storage, View};
use crate::archive::Archive;
use crate::keyed::Container;
use crate::number::{Number, Tensor};
use crate::source::{Budget, Source, io_error};
use unpad_model::Result;
use unpad_model::error::refuse;
use unpad_model::memory::{collect, mapped};

/// The integer that the first pickle of a legacy checkpoint holds.
pub(crate) const LEGACY_MAGIC: &[u8] = b"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// Where the storages are, and the bytes of the pickle, which holds NumPy's arrays itself.
enum Storages<'a> {
    /// In the entries `{folder}data/{key}`. Flattened weights share one storage, so the last is kept.
    Zip { archive: Archive<'a>, folder: String, big_endian: bool, last: Option<(String, Vec<u8>)>, pickled: Vec<u8> },
    /// After the pickles. `places` has each key's first byte and length.
    Legacy { source: Source<'a>, places: HashMap<String, (u64, u64)>, pickle_start: u64 },
}

pub(crate) struct Checkpoint<'a> {
    pickle: Pickle,
    found: Found,
    storages: Storages<'a>,
    budget: Budget,
}

impl<'a> Checkpoint<'a> {
    /// `folder` is that of `data.pkl`, with its slash.
    pub fn of_zip(mut archive: Archive<'a>, folder: &str, mut budget: Budget) -> Result<Self> {
        let pickled = archive.read(&format!("{folder}data.pkl"), &mut budget)?;
        let pickle = Pickle::parse(&mut &pickled[..], &mut budget)?;
        let order = format!("{folder}byteorder");
        let big_endian = archive.contains(&order) && archive.read(&order, &mut budget)? == b"big";
        Self::new(pickle, Storages::Zip { archive, folder: folder.to_owned(), big_endian, last: None, pickled }, budget)
    }

    /// The format before PyTorch 1.6: five pickles, then each storage as a count and its elements.
    pub fn of_legacy(mut source: Source<'a>) -> Result<Self> {
        let mut budget = Budget::new(source.len);
        source.stream.rewind().map_err(io_error)?;
        let mut stream = BufReader::new(&mut source.stream);
        for _header in ["magic", "version", "system"] {
            Pickle::parse(&mut stream, &mut budget)?;
        }
        let pickle_start = stream.stream_position().map_err(io_error)?;
        let pickle = Pickle::parse(&mut stream, &mut budget)?;
        let keys = Pickle::parse(&mut stream, &mut budget)?;
        let mut start = stream.stream_position().map_err(io_error)?;

        let storages = (0..pickle.objects.len()).filter_map(|index| Storage::parse(&pickle, Value::Object(index)));
        let sizes: HashMap<_, _> = storages.map(|storage| (storage.key, storage.element_size())).collect();
        let mut places = HashMap::new();
        for &key in keys.items(keys.root) {
            let Some((&key, &Some(size))) = keys.text(key).and_then(|key| sizes.get_key_value(key)) else {
                refuse!(Format, "it is corrupt: it lists a storage that has no known type.");
            };
            let count = source.read("a storage", start, 8)?.try_into().map_or(0, u64::from_le_bytes);
            let len = count.saturating_mul(size);
            places.insert(key.to_owned(), (start + 8, len));
            start = source.end_of("a storage", start + 8, len)?;
        }
        Self::new(pickle, Storages::Legacy { source, places, pickle_start }, budget)
    }

    fn new(pickle: Pickle, storages: Storages<'a>, mut budget: Budget) -> Result<Self> {
        Ok(Self { found: Found::in_pickle(&pickle, &mut budget)?, pickle, storages, budget })
    }

    /// Elements `first..first + count` of a storage.
    fn elements(&mut self, key: &str, number: Number, first: usize, count: usize) -> Result<Tensor> {
        let [start, len] = [first, count].map(|elements| (elements as u64).saturating_mul(number.size() as u64));
        let within = |size: u64| {
            if start.saturating_add(len) > size {
                refuse!(Format, "it claims {len} bytes from byte {start} of a storage that has {size}.");
            }
            Ok(())
        };
        match &mut self.storages {
            Storages::Zip { archive, folder, big_endian, last, .. } => {
                let stored = match last.take().filter(|(last, _)| last == key) {
                    Some((_, bytes)) => bytes,
                    None => {
                        let mut bytes = archive.read(&format!("{folder}data/{key}"), &mut self.budget)?;
                        if *big_endian {
                            number.swap(&mut bytes);
                        }
                        bytes
                    }
                };
                let (_, bytes) = last.insert((key.to_owned(), stored));
                within(bytes.len() as u64)?;
                number.decode(&bytes[start as usize..][..len as usize], &[count], &mut self.budget)
            }
            Storages::Legacy { source, places, .. } => {
                let Some(&(place, size)) = places.get(key) else { refuse!(Format, "its storage is missing.") };
                within(size)?;
                self.budget.spend(len)?;
                number.decode(&source.read("it", place + start, len)?, &[count], &mut self.budget)
            }
        }
    }

    fn inline(&mut self, Inline { number, shape, order, place, is_text }: Inline) -> Result<Tensor> {
        let len = place.end - place.start;
        self.budget.spend(2 * len)?;
        let mut bytes = match &mut self.storages {
            Storages::Zip { pickled, .. } => Source::of_bytes(pickled).read("it", place.start, len)?,
            Storages::Legacy { source, pickle_start, .. } => source.read("it", *pickle_start + place.start, len)?,
        };
        if is_text {
            let Ok(text) = str::from_utf8(&bytes) else { refuse!(Format, "its data is corrupt.") };
            let mut characters = text.chars();
            bytes = collect((0..text.chars().count()).map(|_| characters.next().map_or(0, |byte| byte as u8)))?;
        }
        number.decode_numpy(&mut bytes, &shape, order, &mut self.budget)
    }

    fn view(&mut self, View { storage, number, offset, shape, strides }: View) -> Result<Tensor> {
        self.budget.spend_on(&shape)?;
        if shape.contains(&0) {
            return Tensor::new(number, &shape, Vec::new());
        }
        let reach = shape.iter().zip(&strides).map(|(&size, &stride)| (size - 1).saturating_mul(stride));
        let span = self.elements(&storage, number, offset, reach.fold(1, usize::saturating_add))?.values;
        let layout = IxDyn(&shape).strides(IxDyn(&strides));
        let Some(Ok(view)) = span.as_slice().map(|span| ArrayViewD::from_shape(layout, span)) else {
            refuse!(Format, "its strides {strides:?} do not fit its shape {shape:?}.");
        };
        Ok(Tensor { values: mapped(view, |value| value)?.into(), number })
    }
}

impl Container for Checkpoint<'_> {
    fn format(&self) -> &'static str {
        "PyTorch checkpoint"
    }

    fn keys(&self) -> Vec<String> {
        self.found.arrays.keys().cloned().collect()
    }

    fn tensor(&mut self, key: &str) -> Result<Tensor> {
        match Array::parse(&self.pickle, self.found.arrays[key])? {
            Array::View(view) => self.view(view),
            Array::Inline(inline) => self.inline(inline),
        }
    }

    fn nonlinearity(&self, prefix: &str) -> Option<String> {
        self.found.nonlinearities.get(prefix).cloned()
    }
}
