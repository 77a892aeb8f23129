//! What a pickle says of a tensor or a NumPy array: its type, its shape, and where its bytes are.

use std::ops::Range;

use unpad_model::Result;
use unpad_model::error::refuse;

use super::pickle::{Kind, Pickle, Value};
use crate::number::{Number, Order, not_floats};

fn count(value: Value) -> Option<usize> {
    let Value::Int(value) = value else { return None };
    value.try_into().ok()
}

/// A shape or its strides.
fn counts(pickle: &Pickle, value: Value) -> Option<Vec<usize>> {
    pickle.items(value).iter().map(|&item| count(item)).take(64).collect()
}

/// The persistent id `("storage", type, key, device, size)`. The device does not change the bytes.
pub(super) struct Storage<'p> {
    /// `Float` for `torch.FloatStorage`.
    element: &'p str,
    pub key: &'p str,
    /// Before PyTorch 0.4.1 a storage could be a view into another, from this element on.
    offset: usize,
}

impl<'p> Storage<'p> {
    pub fn parse(pickle: &'p Pickle, value: Value) -> Option<Self> {
        let Kind::Persistent(id) = pickle.object(value)?.kind else { return None };
        let [_, class, key, _, _, view @ ..] = pickle.items(id) else { return None };
        let offset = view.first().and_then(|&view| pickle.items(view).get(1)).map_or(Some(0), |&first| count(first))?;
        let element = pickle.text(*class)?.rsplit('.').next()?.strip_suffix("Storage")?;
        Some(Self { element, key: pickle.text(*key)?, offset })
    }

    pub fn element_size(&self) -> Option<u64> {
        Some(match self.element {
            "Untyped" | "Byte" | "Char" | "Bool" | "QInt8" | "QUInt8" | "QUInt4x2" | "QUInt2x4" => 1,
            "Half" | "BFloat16" | "Short" => 2,
            "Float" | "Int" | "QInt32" => 4,
            "Double" | "Long" | "ComplexFloat" => 8,
            "ComplexDouble" => 16,
            _ => return None,
        })
    }
}

/// A dense tensor. The offset and strides count elements.
pub(super) struct View {
    pub storage: String,
    pub number: Number,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

impl View {
    /// `arguments` are those of `_rebuild_tensor`.
    fn parse(pickle: &Pickle, arguments: &[Value]) -> Result<Self> {
        if arguments.get(6).and_then(|&flags| pickle.object(flags)).is_some_and(|flags| !flags.entries.is_empty()) {
            refuse!(Unsupported, "it is a lazily negated view. Save it after PyTorch's resolve_neg.");
        }
        let parts = || {
            let &[storage, offset, shape, strides, ..] = arguments else { return None };
            let (shape, strides) = (counts(pickle, shape)?, counts(pickle, strides)?);
            (shape.len() == strides.len()).then_some((Storage::parse(pickle, storage)?, count(offset)?, shape, strides))
        };
        let Some((storage, offset, shape, strides)) = parts() else { refuse!(Format, "its description is corrupt.") };
        let number = match storage.element {
            "Half" => Number::F16,
            "BFloat16" => Number::Bf16,
            "Float" => Number::F32,
            "Double" => Number::F64,
            "Char" => Number::I8,
            "Byte" | "Bool" => Number::U8,
            other => return Err(not_floats(other)),
        };
        let offset = offset.saturating_add(storage.offset);
        Ok(Self { storage: storage.key.to_owned(), number, offset, shape, strides })
    }
}

/// A NumPy array, whose bytes are inside the pickle.
pub(super) struct Inline {
    pub number: Number,
    pub shape: Vec<usize>,
    pub order: Order,
    pub place: Range<u64>,
    /// Before protocol 3, bytes are written as a string with a character for each.
    pub is_text: bool,
}

impl Inline {
    /// `maker` is the last part of the name of the function that makes `array`.
    fn parse(pickle: &Pickle, array: Value, maker: &str) -> Result<Self> {
        let state = |value| pickle.object(value).map_or(&[][..], |object| pickle.items(object.state));
        let arguments = pickle.call(array).map_or(&[][..], |(_, arguments)| arguments);
        let (data, dtype, shape, fortran) = match (maker, state(array), arguments) {
            ("_reconstruct", &[_, shape, dtype, Value::Int(fortran), data], _) => (data, dtype, shape, fortran != 0),
            ("_frombuffer", _, &[data, dtype, shape, order]) if matches!(pickle.text(order), Some("C" | "F")) => {
                (data, dtype, shape, pickle.text(order) == Some("F"))
            }
            _ => refuse!(Unsupported, "it is a NumPy array, but not a plain one in C or Fortran order."),
        };
        let (data, is_text) = match pickle.call(data) {
            Some(("_codecs.encode", &[text, _])) => (text, true),
            _ => (data, false),
        };
        let number = match pickle.call(dtype).and_then(|(_, arguments)| pickle.text(*arguments.first()?)) {
            Some("ml_dtypes.bfloat16") => Number::Bf16,
            code => Number::of_numpy(code.unwrap_or("unknown"))?,
        };
        let big_endian = state(dtype).get(1).and_then(|&mark| pickle.text(mark)) == Some(">");
        let Some((shape, place)) = counts(pickle, shape).zip(pickle.place(data)) else {
            refuse!(Format, "its description is corrupt.")
        };
        Ok(Self { number, shape, order: Order { big_endian, fortran }, place, is_text })
    }
}

/// An array in a checkpoint.
pub(super) enum Array {
    View(View),
    Inline(Inline),
}

impl Array {
    pub fn parse(pickle: &Pickle, mut value: Value) -> Result<Self> {
        const MAX_WRAPPERS: usize = 6;
        /// A parameter wraps a tensor. So does a tensor from a device without storages, such as XLA's.
        const WRAPPERS: [&str; 4] = [
            "torch._utils._rebuild_parameter",
            "torch.nn.parameter.Parameter",
            "torch._utils._rebuild_device_tensor_from_",
            "torch._utils._rebuild_xla_tensor",
        ];
        let mut call = pickle.call(value);
        for _ in 0..MAX_WRAPPERS {
            call = match call {
                Some((name, &[data, ..])) if WRAPPERS.iter().any(|wrapper| name.starts_with(wrapper)) => {
                    value = data;
                    pickle.call(data)
                }
                // A subclass of a tensor.
                Some(("torch._tensor._rebuild_from_type_v2", &[rebuild, _, arguments, ..])) => {
                    pickle.text(rebuild).map(|name| (name, pickle.items(arguments)))
                }
                _ => break,
            };
        }
        match call {
            Some(("torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2", arguments)) => {
                View::parse(pickle, arguments).map(Self::View)
            }
            Some((name, _)) if name.starts_with("numpy.") && !name.ends_with(".scalar") => {
                Inline::parse(pickle, value, name.rsplit('.').next().unwrap_or(name)).map(Self::Inline)
            }
            Some((maker, _)) => {
                refuse!(Unsupported, "it is made by {maker}, but must be a dense tensor in f16, bf16, f32 or f64.")
            }
            None => refuse!(Unsupported, "it is neither a tensor nor a NumPy array."),
        }
    }
}
