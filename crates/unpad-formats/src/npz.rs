//! Reads NumPy's `.npz`: a zip archive of `.npy` files.

use crate::archive::Archive;
use crate::keyed::Container;
use crate::number::{Number, Order, Tensor};
use crate::source::Budget;
use unpad_model::Result;
use unpad_model::error::refuse;

pub(crate) struct Npz<'a> {
    pub archive: Archive<'a>,
    pub budget: Budget,
}

/// The header of a `.npy` file: `{'descr': '<f4', 'fortran_order': False, 'shape': (8, 2), }`.
struct Header {
    descr: String,
    fortran_order: bool,
    shape: Vec<usize>,
    /// Where the data starts.
    end: usize,
}

impl Header {
    fn parse(npy: &[u8]) -> Option<Self> {
        let (start, len) = match *npy.strip_prefix(b"\x93NUMPY")? {
            [1, _, low, high, ..] => (10usize, u16::from_le_bytes([low, high]).into()),
            [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d])),
            _ => return None,
        };
        let end = start.checked_add(len as usize)?;
        let text = str::from_utf8(npy.get(start..end)?).ok()?.replace('"', "'").replace(' ', "");
        let after = |key: &str| Some(text.split_once(key)?.1);
        let sizes = after("'shape':(")?.split_once(')')?.0.split_terminator(',');
        Some(Self {
            descr: after("'descr':'")?.split_once('\'')?.0.to_owned(),
            fortran_order: after("'fortran_order':True")
                .map(|_| true)
                .or(after("'fortran_order':False").map(|_| false))?,
            // Python 2 wrote long integers with an L.
            shape: sizes.map(|size| size.trim_end_matches('L').parse().ok()).collect::<Option<_>>()?,
            end,
        })
    }
}

impl Container for Npz<'_> {
    fn format(&self) -> &'static str {
        "npz"
    }

    fn keys(&self) -> Vec<String> {
        self.archive.names().filter_map(|name| Some(name.strip_suffix(".npy")?.to_owned())).collect()
    }

    fn tensor(&mut self, key: &str) -> Result<Tensor> {
        let mut npy = self.archive.read(&format!("{key}.npy"), &mut self.budget)?;
        let Some(header) = Header::parse(&npy) else {
            refuse!(Format, "its .npy header is corrupt, or not that of an array of numbers.");
        };
        let number = Number::of_numpy(header.descr.trim_start_matches(['<', '>', '|']))?;
        let order = Order { big_endian: header.descr.starts_with('>'), fortran: header.fortran_order };
        number.decode_numpy(&mut npy[header.end..], &header.shape, order, &mut self.budget)
    }
}
