//! The numbers of a stored tensor, from the model or from a file beside it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use half::{bf16, f16};

use super::proto::{self, lookup};
use crate::number::{Number, Tensor};
use crate::source::{Budget, Source, beside};
use unpad_model::error::{refuse, within};
use unpad_model::memory::collect;
use unpad_model::{Error, ErrorKind, Result};

/// The type that `TensorProto.DataType` numbers so.
pub(super) fn number(data_type: i64) -> Result<Number> {
    Ok(match data_type {
        1 => Number::F32,
        // A boolean is a byte.
        2 | 9 => Number::U8,
        3 => Number::I8,
        6 => Number::I32,
        7 => Number::I64,
        10 => Number::F16,
        11 => Number::F64,
        16 => Number::Bf16,
        _ => refuse!(Unsupported, "it has the ONNX data type {data_type}, which unpad does not read."),
    })
}

pub(super) struct Data<'a> {
    /// The model's own path, unless it came as bytes.
    model: Option<&'a Path>,
    /// The external files that the budget has grown by.
    opened: HashSet<PathBuf>,
    pub budget: Budget,
}

impl<'a> Data<'a> {
    pub fn new(model: Option<&'a Path>, budget: Budget) -> Self {
        Self { model, opened: HashSet::new(), budget }
    }

    pub fn read(&mut self, tensor: &proto::Tensor) -> Result<Tensor> {
        let number = number(tensor.data_type.into())?;
        self.budget.spend(8 * (tensor.dims.len() + tensor.external.len()) as u64)?;
        let Ok(shape) = tensor.dims.iter().map(|&size| size.try_into()).collect::<Result<Vec<usize>, _>>() else {
            refuse!(Format, "it claims shape {:?}.", tensor.dims);
        };
        if tensor.is_external {
            let Some(location) = lookup(&tensor.external, "location") else {
                refuse!(Format, "its data is external, but has no location.");
            };
            let bytes = self.external(tensor, &location, number, &shape);
            let bytes = bytes.map_err(|error| within(format_args!("its external data {location:?}"), error))?;
            return number.decode(&bytes, &shape, &mut self.budget);
        }
        if !tensor.raw.is_empty() {
            return number.decode(&tensor.raw, &shape, &mut self.budget);
        }
        let values = match number {
            Number::F32 => collect(tensor.floats.iter().map(|&value| value.into())),
            Number::F64 => collect(tensor.doubles.iter().copied()),
            Number::I64 => collect(tensor.int64s.iter().map(|&value| value as f64)),
            Number::F16 => collect(tensor.int32s.iter().map(|&bits| f16::from_bits(bits as u16).to_f64())),
            Number::Bf16 => collect(tensor.int32s.iter().map(|&bits| bf16::from_bits(bits as u16).to_f64())),
            Number::I8 | Number::U8 | Number::I32 => collect(tensor.int32s.iter().map(|&v| number.round(v.into()))),
        }?;
        self.budget.spend_on(&[values.len()])?;
        let tensor = Tensor::new(number, &shape, values)?;
        self.budget.spend_on(&shape).map(|()| tensor)
    }

    fn external(&mut self, tensor: &proto::Tensor, location: &str, number: Number, shape: &[usize]) -> Result<Vec<u8>> {
        let count = |key| {
            let parsed = lookup(&tensor.external, key).map(|text| text.parse::<u64>()).transpose();
            parsed.map_err(|_| Error::new(ErrorKind::Format, format!("its {key} is not a count of bytes.")))
        };
        let needed = shape.iter().fold(number.size() as u64, |bytes, &size| bytes.saturating_mul(size as u64));
        let (offset, len) = (count("offset")?.unwrap_or(0), count("length")?.filter(|&len| len > 0).unwrap_or(needed));
        number.check_len(len, shape)?;
        let path = beside(self.model, Path::new(location))?;
        let mut source = Source::open(&path)?;
        if self.opened.insert(path) {
            self.budget.grant(source.len);
        }
        source.end_of("it", offset, len)?;
        self.budget.spend(len)?;
        source.read("it", offset, len)
    }
}
