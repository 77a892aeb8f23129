//! Parses a pickle into inert data. A call is recorded, never made, so any class may appear.

use std::collections::HashMap;
use std::io::{BufRead, Read, Take};
use std::ops::Range;

use crate::source::{Budget, io_error, read_exactly};
use unpad_model::error::refuse;
use unpad_model::{Error, ErrorKind, Result};

/// Indices point into the [`Pickle`], so sharing and cycles cost nothing, and dropping never recurses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    /// `None`, a float or a huge integer: nothing that leads to a tensor.
    Other,
    Int(i64),
    Text(usize),
    /// Bytes, or a string that is too long for a key. Only their place is kept.
    Data(usize),
    /// A class or function, as the text `module.name`.
    Global(usize),
    Object(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A tuple, list or set.
    Sequence,
    Dict,
    /// What calling `callable` with the sequence `arguments` would return.
    Call {
        callable: Value,
        arguments: Value,
    },
    /// A reference to data outside the pickle.
    Persistent(Value),
}

pub(crate) struct Object {
    pub kind: Kind,
    pub items: Vec<Value>,
    pub entries: Vec<(Value, Value)>,
    /// What `__setstate__` would get.
    pub state: Value,
}

pub(crate) struct Pickle {
    /// Each with the place of its bytes, from the start of the pickle.
    texts: Vec<(String, Range<u64>)>,
    pub objects: Vec<Object>,
    pub root: Value,
}

impl Pickle {
    /// Reads one pickle, and leaves `stream` just after it.
    pub fn parse(stream: &mut dyn BufRead, budget: &mut Budget) -> Result<Self> {
        let pickle = Self { texts: Vec::new(), objects: Vec::new(), root: Value::Other };
        let stream = Read::take(stream as &mut dyn BufRead, u64::MAX);
        let mut machine =
            Machine { stream, budget, pickle, stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
        loop {
            match machine.bytes()? {
                [b'.'] => return Ok(Self { root: machine.pop()?, ..machine.pickle }),
                [opcode] => machine.step(opcode)?,
            }
        }
    }

    /// A string, or the name of a global.
    pub fn text(&self, value: Value) -> Option<&str> {
        let (Value::Text(index) | Value::Global(index)) = value else { return None };
        Some(&self.texts[index].0)
    }

    /// Where the bytes of a string or of a bytes object are, from the start of the pickle.
    pub fn place(&self, value: Value) -> Option<Range<u64>> {
        let (Value::Text(index) | Value::Data(index)) = value else { return None };
        Some(self.texts[index].1.clone())
    }

    /// What the dict `value` has under the string `key`.
    pub fn entry(&self, value: Value, key: &str) -> Option<Value> {
        Some(self.object(value)?.entries.iter().rfind(|&&(name, _)| self.text(name) == Some(key))?.1)
    }

    pub fn object(&self, value: Value) -> Option<&Object> {
        let Value::Object(index) = value else { return None };
        Some(&self.objects[index])
    }

    /// The items of a sequence; nothing for other values.
    pub fn items(&self, value: Value) -> &[Value] {
        self.object(value).map_or(&[], |object| &object.items)
    }

    /// The name and arguments of a call.
    pub fn call(&self, value: Value) -> Option<(&str, &[Value])> {
        let Kind::Call { callable, arguments } = self.object(value)?.kind else { return None };
        Some((self.text(callable)?, self.items(arguments)))
    }
}

fn corrupt() -> Error {
    Error::new(ErrorKind::Format, "its pickle is corrupt.")
}

/// The stack machine that Python's `pickletools` documents.
struct Machine<'a> {
    /// Its limit counts down from `u64::MAX`, and so tells the position.
    stream: Take<&'a mut dyn BufRead>,
    budget: &'a mut Budget,
    pickle: Pickle,
    stack: Vec<Value>,
    /// The stack's height at each open mark.
    marks: Vec<usize>,
    memo: HashMap<u64, Value>,
}

impl Machine<'_> {
    /// Longer strings are not keys, and are skipped.
    const MAX_TEXT: u64 = 1024;

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream.read_exact(&mut bytes).map_err(io_error)?;
        Ok(bytes)
    }

    fn unsigned(&mut self, size: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.stream.read_exact(&mut bytes[..size]).map_err(io_error)?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn skip(&mut self, len: u64) -> Result<Value> {
        if std::io::copy(&mut self.stream.by_ref().take(len), &mut std::io::sink()).map_err(io_error)? < len {
            refuse!(Format, "its pickle claims a value of {len} bytes, but is cut short.");
        }
        Ok(Value::Other)
    }

    /// The bytes that follow a length of `size` bytes, unless there are too many to matter.
    fn counted(&mut self, size: usize) -> Result<Option<Vec<u8>>> {
        let len = self.unsigned(size)?;
        if len > Self::MAX_TEXT { self.skip(len).map(|_| None) } else { read_exactly(&mut self.stream, len).map(Some) }
    }

    /// The rest of the line, cut to [`Self::MAX_TEXT`].
    fn line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        self.stream.by_ref().take(Self::MAX_TEXT).read_until(b'\n', &mut line).map_err(io_error)?;
        if line.pop() != Some(b'\n') {
            self.stream.skip_until(b'\n').map_err(io_error)?;
        }
        Ok(String::from_utf8_lossy(&line).into_owned())
    }

    fn position(&self) -> u64 {
        u64::MAX - self.stream.limit()
    }

    fn text(&mut self, text: String) -> Result<usize> {
        self.placed_text(text, 0..0)
    }

    fn placed_text(&mut self, text: String, place: Range<u64>) -> Result<usize> {
        self.budget.spend(text.len() as u64)?;
        self.pickle.texts.push((text, place));
        Ok(self.pickle.texts.len() - 1)
    }

    fn string(&mut self, size: usize) -> Result<Value> {
        let start = self.position() + size as u64;
        let bytes = self.counted(size)?;
        let place = start..self.position();
        match bytes {
            Some(bytes) => self.placed_text(String::from_utf8_lossy(&bytes).into_owned(), place).map(Value::Text),
            None => self.placed_text(String::new(), place).map(Value::Data),
        }
    }

    fn data(&mut self, size: usize) -> Result<Value> {
        let len = self.unsigned(size)?;
        let start = self.position();
        self.skip(len)?;
        self.placed_text(String::new(), start..self.position()).map(Value::Data)
    }

    fn long(&mut self, size: usize) -> Result<Value> {
        let Some(bytes) = self.counted(size)?.filter(|bytes| bytes.len() <= 8) else { return Ok(Value::Other) };
        let mut wide = [if bytes.last().is_some_and(|&last| last >= 0x80) { 0xff } else { 0 }; 8];
        wide[..bytes.len()].copy_from_slice(&bytes);
        Ok(Value::Int(i64::from_le_bytes(wide)))
    }

    fn global(&mut self) -> Result<Value> {
        let name = format!("{}.{}", self.line()?, self.line()?);
        self.text(name).map(Value::Global)
    }

    fn pop(&mut self) -> Result<Value> {
        self.stack.pop().ok_or_else(corrupt)
    }

    fn top(&self) -> Result<Value> {
        self.stack.last().copied().ok_or_else(corrupt)
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Value>> {
        let height = self.stack.len().checked_sub(count).ok_or_else(corrupt)?;
        Ok(self.stack.drain(height..).collect())
    }

    fn pop_marked(&mut self) -> Result<Vec<Value>> {
        let height = self.marks.pop().ok_or_else(corrupt)?;
        self.pop_last(self.stack.len().checked_sub(height).ok_or_else(corrupt)?)
    }

    fn object(&mut self, kind: Kind, items: Vec<Value>) -> Value {
        self.pickle.objects.push(Object { kind, items, entries: Vec::new(), state: Value::Other });
        Value::Object(self.pickle.objects.len() - 1)
    }

    fn call(&mut self, callable: Value, arguments: Value) -> Value {
        self.object(Kind::Call { callable, arguments }, Vec::new())
    }

    /// The object on top of the stack.
    fn target(&mut self) -> Result<&mut Object> {
        let Value::Object(index) = self.top()? else { return Err(corrupt()) };
        Ok(&mut self.pickle.objects[index])
    }

    /// `flat` is key, value, key, value, ...
    fn set_items(&mut self, flat: &[Value]) -> Result<()> {
        let (pairs, []) = flat.as_chunks() else { return Err(corrupt()) };
        self.target()?.entries.extend(pairs.iter().map(|&[key, value]| (key, value)));
        Ok(())
    }

    fn memo_key(&mut self, opcode: u8) -> Result<u64> {
        match opcode {
            b'p' | b'g' => self.line()?.parse().map_err(|_| corrupt()),
            b'q' | b'h' => self.unsigned(1),
            b'r' | b'j' => self.unsigned(4),
            _ => Ok(self.memo.len() as u64),
        }
    }

    fn step(&mut self, opcode: u8) -> Result<()> {
        // About what one opcode can add, so that a pickle that is not compressed always fits.
        self.budget.spend(64)?;
        match opcode {
            0x80 => drop(self.unsigned(1)?), // PROTO
            0x95 => drop(self.unsigned(8)?), // FRAME
            b'(' => self.marks.push(self.stack.len()),
            b'0' if self.marks.last() == Some(&self.stack.len()) => drop(self.marks.pop()),
            b'0' => drop(self.pop()?),
            b'1' => drop(self.pop_marked()?),
            // PUT, BINPUT, LONG_BINPUT, MEMOIZE
            b'p' | b'q' | b'r' | 0x94 => {
                let key = self.memo_key(opcode)?;
                self.memo.insert(key, self.top()?);
            }
            // APPEND, APPENDS, ADDITEMS
            b'a' | b'e' | 0x90 => {
                let items = if opcode == b'a' { self.pop_last(1)? } else { self.pop_marked()? };
                self.target()?.items.extend(items);
            }
            // SETITEM, SETITEMS
            b's' | b'u' => {
                let flat = if opcode == b's' { self.pop_last(2)? } else { self.pop_marked()? };
                self.set_items(&flat)?;
            }
            // DICT
            b'd' => {
                let (flat, dict) = (self.pop_marked()?, self.object(Kind::Dict, Vec::new()));
                self.stack.push(dict);
                self.set_items(&flat)?;
            }
            // BUILD
            b'b' => {
                let state = self.pop()?;
                self.target()?.state = state;
            }
            _ => {
                let value = self.value(opcode)?;
                self.stack.push(value);
            }
        }
        Ok(())
    }

    /// The opcodes that push one value.
    fn value(&mut self, opcode: u8) -> Result<Value> {
        Ok(match opcode {
            b'N' => Value::Other,
            b'2' => self.top()?,
            b'g' | b'h' | b'j' => {
                let key = self.memo_key(opcode)?;
                *self.memo.get(&key).ok_or_else(corrupt)?
            }
            0x88 => Value::Int(1),
            0x89 => Value::Int(0),
            b'K' => Value::Int(self.unsigned(1)? as i64),
            b'M' => Value::Int(self.unsigned(2)? as i64),
            b'J' => Value::Int(i32::from_le_bytes(self.bytes()?).into()),
            0x8a => self.long(1)?,
            0x8b => self.long(4)?,
            b'I' | b'L' => self.line()?.trim_end_matches('L').parse().map_or(Value::Other, Value::Int),
            b'G' => self.skip(8)?,
            b'F' => self.line().map(|_| Value::Other)?,
            b'U' | 0x8c => self.string(1)?,
            b'T' | b'X' => self.string(4)?,
            0x8d => self.string(8)?,
            b'S' | b'V' => {
                let line = self.line()?;
                Value::Text(self.text(line.trim_matches('\'').to_owned())?)
            }
            // Bytes, by the size of their length.
            b'C' => self.data(1)?,
            b'B' => self.data(4)?,
            0x8e | 0x96 => self.data(8)?,
            b'}' => self.object(Kind::Dict, Vec::new()),
            b')' | b']' | 0x8f => self.object(Kind::Sequence, Vec::new()),
            // TUPLE1 to TUPLE3
            0x85..=0x87 => self.pop_last(usize::from(opcode - 0x84)).map(|items| self.object(Kind::Sequence, items))?,
            b't' | b'l' | 0x91 => self.pop_marked().map(|items| self.object(Kind::Sequence, items))?,
            b'c' => self.global()?,
            // STACK_GLOBAL
            0x93 => {
                let parts = self.pop_last(2)?.into_iter().map(|part| self.pickle.text(part));
                let name = parts.collect::<Option<Vec<_>>>().ok_or_else(corrupt)?.join(".");
                Value::Global(self.text(name)?)
            }
            // REDUCE, NEWOBJ, NEWOBJ_EX
            b'R' | 0x81 | 0x92 => {
                let parts = self.pop_last(if opcode == 0x92 { 3 } else { 2 })?;
                self.call(parts[0], parts[1])
            }
            // INST and OBJ: Python 2's old-style classes.
            b'i' | b'o' => {
                let class = if opcode == b'i' { self.global()? } else { Value::Other };
                self.pop_marked().map(|_| self.call(class, Value::Other))?
            }
            b'Q' => self.pop().map(|id| self.object(Kind::Persistent(id), Vec::new()))?,
            _ => refuse!(Format, "its pickle is corrupt: {opcode:#04x} is not an opcode that torch.save writes."),
        })
    }
}
