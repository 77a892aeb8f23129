//! The recurrent layers of a file, and choosing one by name.

use std::fmt;

use crate::Stored;
use unpad_model::error::{refuse, within};
use unpad_model::layers::Layers;
use unpad_model::{Activation, Cell, Result};

/// A recurrent layer or stack in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LayerInfo {
    /// What `Rnn::load` takes: the prefix of its keys, or the name of its first ONNX node.
    pub name: String,
    /// `"lstm"`, `"gru"`, `"rnn"`, or `"program"` for a cell of the user's own.
    pub cell: &'static str,
    /// The width of an input row.
    pub input_size: usize,
    /// The units of each direction. For a program, the width of all of its states.
    pub hidden_size: usize,
    /// The width of `h`: the hidden size, unless it is projected. For a program, the width of its output.
    pub state_size: usize,
    /// The number of stacked layers.
    pub layers: usize,
    /// 1 or 2.
    pub directions: usize,
}

/// A layer or stack in a file, whether or not it loads.
#[derive(Debug)]
pub struct Entry {
    /// What loading it takes.
    pub name: String,
    /// Its keys, or its ONNX nodes from the bottom up.
    pub parts: Vec<String>,
    /// Its cell and sizes, or why it is refused.
    pub info: Result<LayerInfo>,
}

/// What a file holds.
#[derive(Debug)]
pub struct Contents {
    /// The name of its format.
    pub format: &'static str,
    /// Its layers and stacks.
    pub entries: Vec<Entry>,
    /// Why there is no entry, if there is none.
    pub absence: Option<String>,
}

/// The name of this kind of cell, in listings and in saved files.
pub(crate) fn kind(cell: &Cell) -> &'static str {
    match cell {
        Cell::Lstm(_) => "lstm",
        Cell::Gru(_) => "gru",
        _ => "rnn",
    }
}

impl LayerInfo {
    pub(crate) fn of(name: &str, stack: &Layers<f64>) -> Self {
        Self {
            name: name.to_owned(),
            cell: stack.weights().first().map_or("program", |weights| kind(&weights.cell)),
            input_size: stack.input_size(),
            hidden_size: stack.hidden_size(),
            state_size: stack.output_size() / stack.directions(),
            layers: stack.layers(),
            directions: stack.directions(),
        }
    }
}

impl fmt::Display for LayerInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}({}, {}", self.name, self.cell.to_uppercase(), self.input_size, self.hidden_size)?;
        if self.state_size != self.hidden_size {
            write!(f, ", projected to {}", self.state_size)?;
        }
        if self.layers > 1 {
            write!(f, ", {} layers", self.layers)?;
        }
        f.write_str(if self.directions == 2 { ", bidirectional)" } else { ")" })
    }
}

/// What a format's reader found. An index is one into [`Catalog::names`] followed by [`Catalog::inner_names`].
pub(crate) trait Catalog {
    fn format(&self) -> &'static str;

    /// One for each layer or stack, whether or not it loads. All differ.
    fn names(&self) -> Vec<String>;

    /// One for each layer inside a stack that can be read by itself.
    fn inner_names(&self) -> Vec<String> {
        Vec::new()
    }

    /// Why [`Catalog::names`] is empty, in whole sentences.
    fn absence(&self) -> String;

    /// The keys or nodes that a layer is made of.
    fn parts(&self, index: usize) -> Vec<String>;

    fn describe(&mut self, index: usize) -> Result<LayerInfo>;

    fn read(&mut self, index: usize, nonlinearity: Option<Activation>) -> Result<Stored>;
}

impl dyn Catalog + '_ {
    /// The layers that load. If there are layers and none does, the first one's error.
    pub fn list(&mut self) -> Result<Vec<LayerInfo>> {
        let (mut layers, mut first_error) = (Vec::new(), None);
        for index in 0..self.names().len() {
            match self.describe(index) {
                Ok(layer) => layers.push(layer),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        first_error.filter(|_| layers.is_empty()).map_or(Ok(layers), Err)
    }

    pub fn contents(&mut self) -> Contents {
        let names = self.names();
        let entry = |(index, name)| Entry { name, parts: self.parts(index), info: self.describe(index) };
        let entries = Vec::from_iter(names.into_iter().enumerate().map(entry));
        Contents { format: self.format(), absence: entries.is_empty().then(|| self.absence()), entries }
    }

    pub fn load(&mut self, name: Option<&str>, nonlinearity: Option<Activation>) -> Result<Stored> {
        let mut names = self.names();
        if names.is_empty() {
            refuse!(Weights, "there is no recurrent layer in it. {}", self.absence());
        }
        let all = Vec::from_iter(0..names.len());
        let mut chosen = name.map_or_else(|| all.clone(), |name| matching(&names, name));
        if let Some(name) = name.filter(|_| chosen.is_empty()) {
            names.extend(self.inner_names());
            chosen = matching(&names, name);
        }
        match (&chosen[..], name) {
            (&[index], _) => self.read(index, nonlinearity),
            (_, None) => {
                let (count, menu) = (names.len(), self.menu(&names, &all));
                refuse!(Argument, "it has {count} recurrent layers. Pass the name of one:{menu}")
            }
            ([], Some(name)) => {
                refuse!(Argument, "it has no recurrent layer named {name:?}. It has:{}", self.menu(&names, &all))
            }
            (_, Some(name)) => {
                let menu = self.menu(&names, &chosen);
                refuse!(Argument, "{name:?} fits several recurrent layers. Pass the whole name of one:{menu}")
            }
        }
    }

    /// A line for each of these layers.
    fn menu(&mut self, names: &[String], indices: &[usize]) -> String {
        const SHOWN: usize = 50;
        let mut menu = String::new();
        for &index in indices.iter().take(SHOWN) {
            let line = self.describe(index).map_err(|error| within(format_args!("{:?}, refused", names[index]), error));
            menu += &format!("\n  {}", line.map_or_else(|error| error.to_string(), |layer| layer.to_string()));
        }
        if indices.len() > SHOWN {
            menu += &format!("\n  and {} more", indices.len() - SHOWN);
        }
        menu
    }
}

/// The name that equals `wanted`, or else all that end with it, or else the ONNX nodes whose module does.
fn matching(names: &[String], wanted: &str) -> Vec<usize> {
    /// Without the parts that `DataParallel` and `torch.compile` add.
    fn parts(name: &str) -> Vec<&str> {
        name.split(['.', '/']).filter(|part| !["", "module", "_orig_mod"].contains(part)).collect()
    }
    let tail = parts(wanted);
    let ends = |name: &str| if tail.is_empty() { parts(name).is_empty() } else { parts(name).ends_with(&tail) };
    let rules: [&dyn Fn(&str) -> bool; 4] = [&|name| name == wanted, &|name| parts(name) == tail, &ends, &|name| {
        name.rsplit_once('/').is_some_and(|(module, _)| ends(module))
    }];
    let matches = rules.map(|rule| Vec::from_iter((0..names.len()).filter(|&index| rule(&names[index]))));
    matches.into_iter().find(|found| !found.is_empty()).unwrap_or_default()
}

/// For formats that record the activation: `nonlinearity` may repeat it, but not change it.
pub(crate) fn check_nonlinearity(stack: &Layers<f64>, nonlinearity: Option<Activation>) -> Result<()> {
    let Some(given) = nonlinearity else { return Ok(()) };
    if stack.own_program().is_some() {
        refuse!(Argument, "nonlinearity is given, but the layer is a program, which has its own. Leave it out.");
    }
    for weights in stack.weights() {
        match weights.cell {
            Cell::Simple(cell) if cell.activation == given => {}
            Cell::Simple(cell) => {
                refuse!(Argument, "nonlinearity is {given:?}, but the file says {:?}. Leave it out.", cell.activation)
            }
            cell => refuse!(
                Argument,
                "nonlinearity is given, but the layer's cell is {}. Only a one-gate RNN takes it.",
                kind(&cell)
            ),
        }
    }
    Ok(())
}
