//! The arrays of a model that may be spread over several files, which a JSON index lists.
//!
//! A shard that holds a stack's first layers looks like a smaller stack, so a file is always read with its fellows.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use unpad_model::error::{refuse, within};
use unpad_model::{Error, ErrorKind, Result};

use crate::detect::{self, FORMATS, Opened};
use crate::keyed::Container;
use crate::number::Tensor;
use crate::source::{Source, beside, folders};
use crate::state_dict::looks_recurrent;

const MAX_INDEX: u64 = 100_000_000;
const MAX_SHARDS: usize = 256;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text)
}

/// Whether a file that starts with `head` is a JSON object.
pub(crate) fn is_json(head: &[u8]) -> bool {
    without_mark(head).trim_ascii_start().starts_with(b"{")
}

#[derive(Deserialize)]
struct Index {
    /// The name of each key's file.
    weight_map: BTreeMap<String, String>,
}

impl Index {
    fn text(mut source: Source) -> Result<Vec<u8>> {
        if source.len > MAX_INDEX {
            refuse!(Format, "it is JSON of {} bytes, but an index of shards has at most {MAX_INDEX}.", source.len);
        }
        source.read("it", 0, source.len)
    }

    fn parse(text: &[u8]) -> Result<Self> {
        serde_json::from_slice(without_mark(text)).map_err(|error| {
            Error::new(ErrorKind::Format, format!("it is JSON, but no index of shards ({error}). {FORMATS}"))
        })
    }
}

/// What the shards of one model share of a name like `model-00001-of-00002.safetensors`.
fn family(name: &str) -> Option<(&str, &str)> {
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    let (numbered, rest) = name.rsplit_once("-of-")?;
    let (stem, number) = numbered.rsplit_once('-')?;
    (is_number(number) && is_number(rest.get(..5)?)).then_some((stem, rest))
}

fn file_name(path: &Path) -> &str {
    path.file_name().and_then(OsStr::to_str).unwrap_or_default()
}

fn open(path: &Path) -> Result<Box<dyn Container>> {
    match detect::open(Source::open(path)?)? {
        Opened::Arrays(arrays) => Ok(arrays),
        _ => refuse!(Format, "it is not a file of named arrays."),
    }
}

struct Shard<'a> {
    /// A file that cannot be opened only spoils the keys that it should hold.
    arrays: Result<Box<dyn Container + 'a>>,
    /// How errors name it, unless it is the file that the caller named.
    title: Option<String>,
}

/// Where a key's array is.
#[derive(Clone, Copy)]
enum Place {
    /// In the shard with this index.
    In(usize),
    /// Nowhere, though an index lists it in this shard. It counts all the same, and is refused when it is read.
    MissingFrom(usize),
}

/// The arrays of one or more files.
#[derive(Default)]
pub(crate) struct Shards<'a> {
    shards: Vec<Shard<'a>>,
    places: BTreeMap<String, Place>,
}

impl<'a> Shards<'a> {
    /// All the shards that the index in `source`, read from `path`, lists.
    pub fn of_index(source: Source, path: Option<&Path>) -> Result<Self> {
        let mut shards = Self::default();
        shards.add_index(&Index::parse(&Index::text(source)?)?, path, None)?;
        Ok(shards)
    }

    /// The `arrays` of the file at `path`, and those of its fellows if it is a shard.
    pub fn around(arrays: Box<dyn Container + 'a>, path: Option<&Path>) -> Result<Self> {
        let mut shards = Self::default();
        shards.add(Ok(arrays), None);
        // A file that is only open, such as a deleted one, has no folder.
        let Some((path, Ok(folders))) = path.map(|path| (path, folders(path))) else { return Ok(shards) };
        // A link may be in a hub's cache, beside its index, or lead to the file that is.
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let mut places = Vec::from_iter(folders.into_iter().zip([file_name(path), file_name(&target)]));
        places.dedup();
        for (folder, own) in places {
            shards.add_fellows(&folder, own)?;
        }
        Ok(shards)
    }

    /// Adds the shards that go with the file called `own` in `folder`: by an index, or else by their names.
    fn add_fellows(&mut self, folder: &Path, own: &str) -> Result<()> {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let is_index = |path: &PathBuf| file_name(path).contains("index") && file_name(path).ends_with(".json");
        let is_fellow = |path: &PathBuf| family(own).is_some() && family(file_name(path)) == family(own);
        let (mut indices, mut fellows): (Vec<_>, Vec<_>) =
            entries.filter(|path| is_index(path) || is_fellow(path)).partition(is_index);
        indices.sort();
        fellows.sort();
        for path in indices {
            let Ok(text) = Source::open(&path).and_then(Index::text) else { continue };
            let blame = |error| within(format_args!("its index {}", file_name(&path)), error);
            let may_list_own =
                || family(own).is_some() || !own.is_empty() && String::from_utf8_lossy(&text).contains(own);
            match Index::parse(&text) {
                Ok(index) if index.weight_map.values().any(|shard| file_name(shard.as_ref()) == own) => {
                    return self.add_index(&index, Some(&path), Some(own)).map_err(blame);
                }
                Err(error) if file_name(&path).contains(".index.") && may_list_own() => return Err(blame(error)),
                _ => {}
            }
        }
        for path in fellows.iter().filter(|path| file_name(path) != own).take(MAX_SHARDS) {
            let title = format!("the shard {}", file_name(path));
            let arrays = open(path).map_err(|error| within(&title, error))?;
            if arrays.keys().iter().any(|key| looks_recurrent(key)) {
                self.add(Ok(arrays), Some(title));
            }
        }
        Ok(())
    }

    /// Adds the shards in which `index`, at `path`, has recurrent keys. That called `own` is the first already.
    fn add_index(&mut self, index: &Index, path: Option<&Path>, own: Option<&str>) -> Result<()> {
        let listed = || index.weight_map.iter().filter(|(key, _)| looks_recurrent(key));
        let names = BTreeSet::from_iter(listed().map(|(_, name)| name));
        if names.len() > MAX_SHARDS {
            refuse!(Format, "it has recurrent layers in {} shards, but the limit is {MAX_SHARDS}.", names.len());
        }
        let mut others = HashMap::new();
        for name in names.into_iter().filter(|name| Some(file_name(name.as_ref())) != own) {
            others.insert(name, self.shards.len());
            let title = format!("the shard {name}, which {} lists", path.map_or("the index", file_name));
            self.add(beside(path, name.as_ref()).and_then(|path| open(&path)), Some(title));
        }
        for (key, name) in listed() {
            self.places.entry(key.clone()).or_insert(Place::MissingFrom(others.get(name).copied().unwrap_or(0)));
        }
        Ok(())
    }

    fn add(&mut self, arrays: Result<Box<dyn Container + 'a>>, title: Option<String>) {
        for key in arrays.iter().flat_map(|arrays| arrays.keys()) {
            self.places.entry(key).or_insert(Place::In(self.shards.len()));
        }
        self.shards.push(Shard { arrays, title });
    }

    /// The arrays of the file that the caller named, unless that is an index.
    fn named(&self) -> Option<&(dyn Container + 'a)> {
        self.shards.first().filter(|shard| shard.title.is_none())?.arrays.as_deref().ok()
    }

    pub fn format(&self) -> &'static str {
        self.named().map_or("index of shards", Container::format)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.places.keys().map(String::as_str)
    }

    /// Whether `key` is in the file that the caller named, as it is if that is the index.
    pub fn is_asked_for(&self, key: &str) -> bool {
        self.named().is_none() || matches!(self.places[key], Place::In(0))
    }

    /// As [`Container::nonlinearity`].
    pub fn nonlinearity(&self, prefix: &str) -> Option<String> {
        self.named()?.nonlinearity(prefix)
    }

    /// `key` is one of [`Shards::keys`].
    pub fn tensor(&mut self, key: &str) -> Result<Tensor> {
        let place @ (Place::In(index) | Place::MissingFrom(index)) = self.places[key];
        let Shard { arrays, title } = &mut self.shards[index];
        let tensor = match (arrays, place) {
            (Err(error), _) => Err(error.clone()),
            (Ok(arrays), Place::In(_)) => arrays.tensor(key),
            (Ok(_), Place::MissingFrom(_)) => Err(Error::new(ErrorKind::Format, "it lacks that key of the index.")),
        };
        tensor.map_err(|error| title.iter().fold(error, |error, title| within(title, error)))
    }
}
