//! What a saved file's metadata says of its layer, as JSON.
//!
//! ```json
//! {"version": 1, "batch_first": false, "needs_state": false, "precision": "full", "cells": [
//!   {"kind": "gru", "reverse": false, "activations": ["HardSigmoid 0.2 0.5", "Tanh"], "clip": "3",
//!    "linear_before_reset": true}]}
//! ```
//!
//! Files outlive releases: whatever an older reader would get wrong needs a new version, every version stays readable,
//! and a layer is written in the oldest version that can hold it. Version 2 adds `stored_state` and `program`.

use serde::{Deserialize, Serialize};
use unpad_model::error::refuse;
use unpad_model::{Activation, Cell, Error, ErrorKind, Gru, Lstm, Result, Simple, program};

use super::MARK;
use crate::activations;

const NEWEST_VERSION: u64 = 2;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Description {
    pub version: u64,
    pub batch_first: bool,
    pub precision: String,
    /// The layer starts from a state other than zero, which the file does not hold.
    pub needs_state: bool,
    /// The file holds the state that the layer starts from.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stored_state: bool,
    /// `[layers * directions]`
    pub cells: Vec<Direction>,
    /// In place of any `cells`: a cell of the user's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<program::Description>,
}

pub(super) fn corrupt(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Format, format!("the {MARK:?} entry of its metadata is corrupt: {cause}."))
}

impl Description {
    /// The oldest version that can hold it.
    pub fn oldest_version(&self) -> u64 {
        if self.stored_state || self.program.is_some() { 2 } else { 1 }
    }

    pub fn to_json(&self) -> String {
        // Through a value, whose keys are sorted.
        serde_json::to_value(self).expect("it has no map with odd keys").to_string()
    }

    pub fn from_json(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let Versioned { version } = serde_json::from_str(text).map_err(corrupt)?;
        if version > NEWEST_VERSION {
            refuse!(
                Unsupported,
                "it has format version {version}, but this unpad reads up to {NEWEST_VERSION}. Upgrade unpad."
            );
        }
        let description: Self = serde_json::from_str(text).map_err(corrupt)?;
        if version < description.oldest_version() {
            return Err(corrupt(format_args!("version {version} cannot hold this layer")));
        }
        Ok(description)
    }
}

/// A float as text, because JSON has no infinity. Rust prints a float so that it parses back exactly.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(super) struct Float(f32);

impl From<Float> for String {
    fn from(Float(value): Float) -> Self {
        value.to_string()
    }
}

impl TryFrom<String> for Float {
    type Error = std::num::ParseFloatError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

/// The cell of one direction of one layer.
#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase", deny_unknown_fields)]
pub(super) enum Direction {
    Rnn { reverse: bool, activations: [String; 1], clip: Option<Float> },
    Gru { reverse: bool, activations: [String; 2], clip: Option<Float>, linear_before_reset: bool },
    Lstm { reverse: bool, activations: [String; 3], clip: Option<Float>, input_forget: bool },
}

fn parsed(text: &str) -> Result<Activation> {
    activations::from_text(text).ok_or_else(|| corrupt(format_args!("{text:?} is no activation")))
}

impl Direction {
    pub fn new(cell: Cell, reverse: bool) -> Result<Self> {
        let text = activations::to_text;
        Ok(match cell {
            Cell::Simple(Simple { activation, clip }) => {
                Self::Rnn { reverse, activations: [text(activation)?], clip: clip.map(Float) }
            }
            Cell::Gru(Gru { gate, candidate, clip, linear_before_reset }) => {
                let activations = [text(gate)?, text(candidate)?];
                Self::Gru { reverse, activations, clip: clip.map(Float), linear_before_reset }
            }
            Cell::Lstm(Lstm { gate, candidate, output, clip, input_forget }) => {
                let activations = [text(gate)?, text(candidate)?, text(output)?];
                Self::Lstm { reverse, activations, clip: clip.map(Float), input_forget }
            }
            _ => refuse!(Unsupported, "{cell:?} cannot be saved."),
        })
    }

    pub fn is_reverse(&self) -> bool {
        let (Self::Rnn { reverse, .. } | Self::Gru { reverse, .. } | Self::Lstm { reverse, .. }) = self;
        *reverse
    }

    pub fn cell(&self) -> Result<Cell> {
        let (Self::Rnn { clip, .. } | Self::Gru { clip, .. } | Self::Lstm { clip, .. }) = self;
        let clip = clip.map(|Float(clip)| clip);
        Ok(match *self {
            Self::Rnn { activations: [ref activation], .. } => {
                Cell::Simple(Simple { activation: parsed(activation)?, clip })
            }
            Self::Gru { activations: [ref gate, ref candidate], linear_before_reset, .. } => {
                Cell::Gru(Gru { gate: parsed(gate)?, candidate: parsed(candidate)?, clip, linear_before_reset })
            }
            Self::Lstm { activations: [ref gate, ref candidate, ref output], input_forget, .. } => {
                let (gate, candidate, output) = (parsed(gate)?, parsed(candidate)?, parsed(output)?);
                Cell::Lstm(Lstm { gate, candidate, output, clip, input_forget })
            }
        })
    }
}
