//! The parts of `onnx.proto` that lead to recurrent nodes and their weights.

use prost::Message;
use prost::bytes::Bytes;
use prost::encoding::{WireType, decode_key, decode_varint};

use crate::detect::FORMATS;
use crate::source::Source;
use unpad_model::Result;
use unpad_model::error::refuse;

/// Protobuf's own limit.
const MAX_SIZE: u64 = 2 << 30;

#[derive(Message)]
pub(super) struct Model {
    #[prost(message, optional, tag = "7")]
    pub graph: Option<Graph>,
    #[prost(message, repeated, tag = "25")]
    pub functions: Vec<Function>,
}

impl Model {
    pub fn read(source: &mut Source) -> Result<Self> {
        // The format has no magic number. A foreign or cut file shows in its outermost fields, before it is read.
        const MAX_FIELDS: usize = 100_000;
        let (mut start, mut has_graph) = (0, false);
        for _ in 0..MAX_FIELDS {
            let head = source.peek(start, 20)?;
            let mut rest = &head[..];
            let (Ok((tag @ ..=32, wire)), Ok(value)) = (decode_key(&mut rest), decode_varint(&mut rest)) else { break };
            start += (head.len() - rest.len()) as u64;
            start = match wire {
                WireType::Varint => start,
                WireType::LengthDelimited if tag == 7 => source.end_of("its ONNX graph", start, value)?,
                WireType::LengthDelimited if value <= source.len - start => start + value,
                _ => break,
            };
            has_graph |= tag == 7;
        }
        if !has_graph {
            refuse!(Format, "it is cut short, corrupt or of an unknown format. {FORMATS}");
        }
        if source.len > MAX_SIZE {
            refuse!(Format, "it has {} bytes, but an ONNX file has at most {MAX_SIZE}.", source.len);
        }
        match Self::decode(Bytes::from(source.read("it", 0, source.len)?)) {
            Ok(model) => Ok(model),
            Err(error) => refuse!(Format, "it is a cut or corrupt ONNX model: {error}."),
        }
    }
}

#[derive(Message)]
pub(super) struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<Node>,
    #[prost(message, repeated, tag = "5")]
    pub initializers: Vec<Tensor>,
    #[prost(message, repeated, tag = "11")]
    pub inputs: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "12")]
    pub outputs: Vec<ValueInfo>,
    #[prost(message, repeated, tag = "13")]
    pub value_info: Vec<ValueInfo>,
}

#[derive(Message)]
pub(super) struct Function {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, repeated, tag = "4")]
    pub inputs: Vec<String>,
    #[prost(string, repeated, tag = "5")]
    pub outputs: Vec<String>,
    #[prost(message, repeated, tag = "7")]
    pub nodes: Vec<Node>,
    #[prost(string, tag = "10")]
    pub domain: String,
    #[prost(message, repeated, tag = "11")]
    pub defaults: Vec<Attribute>,
    #[prost(string, tag = "13")]
    pub overload: String,
}

#[derive(Message)]
pub(super) struct Node {
    #[prost(string, repeated, tag = "1")]
    pub inputs: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub outputs: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub op_type: String,
    #[prost(message, repeated, tag = "5")]
    pub attributes: Vec<Attribute>,
    #[prost(string, tag = "7")]
    pub domain: String,
    #[prost(string, tag = "8")]
    pub overload: String,
    #[prost(message, repeated, tag = "9")]
    pub metadata: Vec<Entry>,
}

#[derive(Message)]
pub(super) struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, optional, tag = "2")]
    pub float: Option<f32>,
    #[prost(int64, optional, tag = "3")]
    pub int: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = "4")]
    pub string: Option<Bytes>,
    #[prost(message, optional, boxed, tag = "5")]
    pub tensor: Option<Box<Tensor>>,
    #[prost(message, optional, boxed, tag = "6")]
    pub graph: Option<Box<Graph>>,
    #[prost(float, repeated, tag = "7")]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, tag = "8")]
    pub ints: Vec<i64>,
    #[prost(bytes = "bytes", repeated, tag = "9")]
    pub strings: Vec<Bytes>,
    /// 1 for a float, 2 for an integer, ... A writer may leave out a value of 0.
    #[prost(int32, tag = "20")]
    pub kind: i32,
    /// In a function: the attribute of the call that this one stands for.
    #[prost(string, tag = "21")]
    pub reference: String,
}

#[derive(Message)]
pub(super) struct Tensor {
    #[prost(int64, repeated, tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    #[prost(float, repeated, tag = "4")]
    pub floats: Vec<f32>,
    /// Also 8-bit integers, and the bits of 16-bit floats.
    #[prost(int32, repeated, tag = "5")]
    pub int32s: Vec<i32>,
    #[prost(int64, repeated, tag = "7")]
    pub int64s: Vec<i64>,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(bytes = "bytes", tag = "9")]
    pub raw: Bytes,
    #[prost(double, repeated, tag = "10")]
    pub doubles: Vec<f64>,
    #[prost(message, repeated, tag = "13")]
    pub external: Vec<Entry>,
    #[prost(bool, tag = "14")]
    pub is_external: bool,
}

#[derive(Message)]
pub(super) struct Entry {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
}

/// The text under `key`.
pub(super) fn lookup<'a>(entries: &'a [Entry], key: &str) -> Option<std::borrow::Cow<'a, str>> {
    entries.iter().find(|entry| entry.key == key).map(|entry| String::from_utf8_lossy(&entry.value))
}

#[derive(Message)]
pub(super) struct ValueInfo {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    kind: Option<Type>,
}

impl ValueInfo {
    /// `None` unless it declares a tensor's rank.
    pub fn dims(&self) -> Option<&[Dimension]> {
        Some(&self.kind.as_ref()?.tensor.as_ref()?.shape.as_ref()?.dims)
    }
}

#[derive(Message)]
struct Type {
    #[prost(message, optional, tag = "1")]
    tensor: Option<TensorType>,
}

#[derive(Message)]
struct TensorType {
    #[prost(message, optional, tag = "2")]
    shape: Option<Shape>,
}

#[derive(Message)]
struct Shape {
    #[prost(message, repeated, tag = "1")]
    dims: Vec<Dimension>,
}

#[derive(Message)]
pub(super) struct Dimension {
    #[prost(int64, tag = "1")]
    value: i64,
}

impl Dimension {
    /// `None` where the size is dynamic.
    pub fn size(&self) -> Option<i64> {
        (self.value > 0).then_some(self.value)
    }
}
