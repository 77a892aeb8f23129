//! A graph, its nodes and the values between them, as the runtime shows them to a provider.
//!
//! Each type holds a pointer that the runtime keeps valid for `'g`: the call in which it was shown.

use std::ffi::c_char;
use std::marker::PhantomData;
use std::ptr::{null, null_mut};

use ndarray::Dimension;
use ort_sys::{OrtGraph, OrtNode, OrtOpAttr, OrtOpAttrType, OrtStatusPtr, OrtValue, OrtValueInfo};
use ort_sys::{OrtTensorTypeAndShapeInfo, OrtTypeInfo};
use unpad::{Attribute, Result};
use unpad_model::error::refuse;

use super::tensor::shape_of;
use super::{Api, Tensor, fetch, text};

/// Something of the runtime's that lives for `'g`.
pub struct Shown<'g, T> {
    api: Api,
    pointer: *const T,
    lifetime: PhantomData<&'g T>,
}

pub type Graph<'g> = Shown<'g, OrtGraph>;
pub type Node<'g> = Shown<'g, OrtNode>;
pub type Value<'g> = Shown<'g, OrtValueInfo>;

type Count<T> = unsafe extern "system" fn(*const T, *mut usize) -> OrtStatusPtr;
type List<T, Item> = unsafe extern "system" fn(*const T, *mut *const Item, usize) -> OrtStatusPtr;
type Name<T> = unsafe extern "system" fn(*const T, *mut *const c_char) -> OrtStatusPtr;

impl<'g, T> Shown<'g, T> {
    /// # Safety
    /// `pointer` is from the runtime of `api`, which keeps it and all that it refers to alive for `'g`.
    pub unsafe fn new(api: Api, pointer: *const T) -> Self {
        Self { api, pointer, lifetime: PhantomData }
    }

    pub fn as_ptr(&self) -> *const T {
        self.pointer
    }

    /// `name` is one of the runtime's functions that lend a string.
    fn string(&self, name: Name<T>) -> Result<String> {
        let mut string = null();
        // SAFETY: the pointer is alive, and what the function lends is null or ends in a zero.
        unsafe { self.api.check(name(self.pointer, &raw mut string)).map(|()| text(string)) }
    }

    /// `count` and `list` are a pair of the runtime's functions that lend parts of it. An absent part is `None`.
    fn parts<Item>(&self, count: Count<T>, list: List<T, Item>) -> Result<Vec<Option<Shown<'g, Item>>>> {
        let mut len = 0;
        // SAFETY: the pointer is alive, `parts` has room for `len` pointers, and they live as long as their owner.
        unsafe {
            self.api.check(count(self.pointer, &raw mut len))?;
            let mut parts = vec![null(); len];
            if len > 0 {
                self.api.check(list(self.pointer, parts.as_mut_ptr(), len))?;
            }
            Ok(parts.into_iter().map(|part| (!part.is_null()).then(|| Shown::new(self.api, part))).collect())
        }
    }
}

impl<'g> Graph<'g> {
    pub fn nodes(&self) -> Result<Vec<Node<'g>>> {
        let functions = self.api.functions();
        Ok(self.parts(functions.Graph_GetNumNodes, functions.Graph_GetNodes)?.into_iter().flatten().collect())
    }

    /// Whether it is the model's own graph, and not a branch or a loop's body.
    pub fn is_outermost(&self) -> Result<bool> {
        // SAFETY: the graph is alive.
        Ok(unsafe { fetch!(self.api, Graph_GetParentNode(self.pointer) -> null::<OrtNode>()) }?.is_null())
    }
}

impl<'g> Node<'g> {
    pub fn name(&self) -> Result<String> {
        self.string(self.api.functions().Node_GetName)
    }

    pub fn op_type(&self) -> Result<String> {
        self.string(self.api.functions().Node_GetOperatorType)
    }

    /// Empty for ONNX's own operators.
    pub fn domain(&self) -> Result<String> {
        let domain = self.string(self.api.functions().Node_GetDomain)?;
        Ok(if domain == "ai.onnx" { String::new() } else { domain })
    }

    /// The opset in which its operator last changed.
    pub fn version(&self) -> Result<i32> {
        // SAFETY: the node is alive.
        unsafe { fetch!(self.api, Node_GetSinceVersion(self.pointer) -> 0i32) }
    }

    /// The provider that has claimed it, or nothing.
    pub fn provider(&self) -> Result<String> {
        self.string(self.api.functions().Node_GetEpName)
    }

    pub fn inputs(&self) -> Result<Vec<Option<Value<'g>>>> {
        self.parts(self.api.functions().Node_GetNumInputs, self.api.functions().Node_GetInputs)
    }

    pub fn outputs(&self) -> Result<Vec<Option<Value<'g>>>> {
        self.parts(self.api.functions().Node_GetNumOutputs, self.api.functions().Node_GetOutputs)
    }

    /// With the defaults that the runtime has filled in.
    pub fn attributes(&self) -> Result<Vec<Shown<'g, OrtOpAttr>>> {
        let functions = self.api.functions();
        Ok(self.parts(functions.Node_GetNumAttributes, functions.Node_GetAttributes)?.into_iter().flatten().collect())
    }
}

impl Shown<'_, OrtOpAttr> {
    pub fn name(&self) -> Result<String> {
        self.string(self.api.functions().OpAttr_GetName)
    }

    /// Its elements, if it is of this `kind`, whose elements are `T`s.
    fn elements<T: bytemuck::Pod>(&self, kind: OrtOpAttrType) -> Result<Vec<T>> {
        let read = self.api.functions().ReadOpAttr;
        let mut bytes = 0;
        // SAFETY: the attribute is alive. With no room the function fails, having said how many bytes it needs, and
        // `elements` then has that many.
        unsafe {
            _ = self.api.check(read(self.pointer, kind, null_mut(), 0, &raw mut bytes));
            let mut elements = vec![T::zeroed(); bytes.div_ceil(size_of::<T>())];
            if bytes > 0 {
                self.api.check(read(self.pointer, kind, elements.as_mut_ptr().cast(), bytes, &raw mut bytes))?;
            }
            Ok(elements)
        }
    }

    pub fn integers(&self) -> Result<Vec<i64>> {
        self.elements(OrtOpAttrType::ORT_OP_ATTR_INTS)
    }

    fn strings(&self, kind: OrtOpAttrType) -> Result<Vec<String>> {
        Ok(String::from_utf8_lossy(&self.elements(kind)?).split_terminator('\0').map(str::to_owned).collect())
    }

    /// Its value, if it is of a kind that a recurrent operator has.
    pub fn value(&self) -> Result<Attribute> {
        use OrtOpAttrType::*;
        // SAFETY: the attribute is alive. The kind is read as an integer, since later runtimes may have more.
        let code = unsafe { fetch!(self.api, OpAttr_GetType(self.pointer) -> 0i32) }?;
        let kinds = [ORT_OP_ATTR_INT, ORT_OP_ATTR_FLOAT, ORT_OP_ATTR_FLOATS, ORT_OP_ATTR_STRING, ORT_OP_ATTR_STRINGS];
        let value = match kinds.into_iter().find(|&kind| kind as i32 == code) {
            Some(kind @ ORT_OP_ATTR_INT) => self.elements(kind)?.pop().map(Attribute::Int),
            Some(kind @ ORT_OP_ATTR_FLOAT) => self.elements(kind)?.pop().map(Attribute::Float),
            Some(kind @ ORT_OP_ATTR_FLOATS) => Some(Attribute::Floats(self.elements(kind)?)),
            Some(kind @ ORT_OP_ATTR_STRING) => Some(Attribute::String(self.strings(kind)?.concat())),
            Some(kind @ ORT_OP_ATTR_STRINGS) => Some(Attribute::Strings(self.strings(kind)?)),
            _ => None,
        };
        let Some(value) = value else { refuse!(Unsupported, "its attribute {} is of an unknown kind.", self.name()?) };
        Ok(value)
    }
}

impl<'g> Value<'g> {
    pub fn name(&self) -> Result<String> {
        self.string(self.api.functions().GetValueInfoName)
    }

    /// The size of each axis, where the model fixes it. It has no axes if not even their number is known.
    pub fn sizes(&self) -> Result<Vec<Option<usize>>> {
        // SAFETY: the value is alive, and owns both descriptions. The second is null for what is not a tensor.
        let shape = unsafe {
            let kind = fetch!(self.api, GetValueInfoTypeInfo(self.pointer) -> null::<OrtTypeInfo>())?;
            if kind.is_null() {
                return Ok(Vec::new());
            }
            let info = fetch!(self.api, CastTypeInfoToTensorInfo(kind) -> null::<OrtTensorTypeAndShapeInfo>())?;
            if info.is_null() {
                return Ok(Vec::new());
            }
            shape_of(self.api, info)?
        };
        Ok(shape.slice().iter().map(|&size| isize::try_from(size).is_ok().then_some(size)).collect())
    }

    /// Its tensor, if that is stored in this graph or one around it, and no input can override it.
    pub fn constant(&self) -> Result<Option<Tensor<'g>>> {
        // SAFETY: the value is alive. Its graph owns an initializer, keeps it on the CPU and does not write it.
        unsafe {
            if !fetch!(self.api, ValueInfo_IsConstantInitializer(self.pointer) -> false)? {
                return Ok(None);
            }
            let tensor = fetch!(self.api, ValueInfo_GetInitializerValue(self.pointer) -> null::<OrtValue>())?;
            (!tensor.is_null()).then(|| Tensor::new(self.api, tensor)).transpose()
        }
    }

    /// The node that reads it, if nothing else does.
    pub fn only_reader(&self) -> Result<Option<Node<'g>>> {
        // SAFETY: the value is alive, and has the one reader that there is room for, which is a node of its graph.
        unsafe {
            let is_output = fetch!(self.api, ValueInfo_IsGraphOutput(self.pointer) -> false)?;
            if is_output || fetch!(self.api, ValueInfo_GetValueNumConsumers(self.pointer) -> 0usize)? != 1 {
                return Ok(None);
            }
            let (mut reader, mut input) = (null(), 0);
            let readers = self.api.functions().ValueInfo_GetValueConsumers;
            self.api.check(readers(self.pointer, &raw mut reader, &raw mut input, 1))?;
            Ok((!reader.is_null()).then(|| Node::new(self.api, reader)))
        }
    }
}
