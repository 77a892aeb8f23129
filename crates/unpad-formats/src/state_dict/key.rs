//! What a key of a state dict says about the array under it.

use unpad_model::weights::key;

/// The arrays of one direction of a PyTorch module.
pub(super) const FIELDS: [&str; 5] = ["weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"];

/// An empty array in a saved layer that PyTorch cannot express. It keeps the weights from being read as PyTorch's.
pub(crate) const VARIANT: &str = "onnx_variant";

/// The submodule in which `torch.nn.utils.parametrize` keeps what a parameter is computed from.
pub(super) const PARAMETRIZATIONS: &str = "parametrizations.";

/// What PyTorch's pruning and norms, and weight drop, add to the name of the parameter that they compute.
pub(crate) const SUFFIXES: [&str; 6] = ["_orig", "_mask", "_g", "_v", "_u", "_raw"];

/// Whether PyTorch's modules have an array of this name.
pub(crate) fn is_pytorchs_field(field: &str) -> bool {
    FIELDS.contains(&field)
}

/// One array of a module: `weight_ih_l1_reverse`, or a cell's `weight_ih`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Parameter {
    /// `None` in a cell.
    pub layer: Option<usize>,
    pub reverse: bool,
    pub field: &'static str,
}

impl Parameter {
    /// The parameter whose name starts `text`, and the rest of the text.
    fn parse(text: &str) -> Option<(Self, &str)> {
        let (field, rest) = FIELDS.into_iter().find_map(|field| Some((field, text.strip_prefix(field)?)))?;
        let number = rest.strip_prefix("_l").and_then(|rest| rest.split(|c: char| !c.is_ascii_digit()).next());
        let layer = number.and_then(|digits| digits.parse().ok());
        [layer.is_some(), false].into_iter().find_map(|reverse| {
            let parameter = Self { layer, reverse, field };
            Some((parameter, text.strip_prefix(&parameter.name())?))
        })
    }

    pub fn name(self) -> String {
        self.layer.map_or_else(|| self.field.to_owned(), |layer| key(self.field, layer, self.reverse))
    }

    /// The same, with a cell counted as layer 0.
    pub fn in_layer(self) -> Self {
        Self { layer: self.layer.or(Some(0)), ..self }
    }

    /// Whether it is one of the two matrices that every module has.
    pub fn is_first_matrix(self) -> bool {
        self.layer.unwrap_or(0) == 0 && !self.reverse && FIELDS[..2].contains(&self.field)
    }
}

/// A key that looks like part of a stack.
#[derive(Clone, Debug)]
pub(super) struct Key {
    pub name: String,
    /// The bytes of `name` that are its module's path, which is empty or ends in a dot.
    prefix_len: usize,
    /// The parameter that it is about, if its name tells.
    pub parameter: Option<Parameter>,
    /// PyTorch would compute `parameter` from its values. A mask or an optimiser's moment only goes along with one.
    pub is_source: bool,
}

/// Where in `part`, one dotted part of a key in lower case, the name of a recurrent array starts.
fn mention(part: &str) -> Option<usize> {
    let is_whole = |&(start, field): &(usize, &str)| !part[start + field.len()..].starts_with(char::is_alphabetic);
    let field = FIELDS.into_iter().find_map(|field| part.match_indices(field).find(is_whole));
    // `b_ih_l0`, or `weight_ch_l0` in a subclass that has peepholes.
    let is_numbered = part.as_bytes().windows(6).any(|window| match *window {
        [b'_', first, second, b'_', b'l', b'0'..=b'9'] => {
            matches!(&[first, second], b"ih" | b"hh" | b"hr")
                || part.starts_with("weight_")
                || part.starts_with("bias_")
        }
        _ => false,
    });
    let is_ours = part.starts_with(VARIANT) || part.starts_with("peepholes_l");
    field.map(|(start, _)| start).or((is_numbered || is_ours).then_some(0))
}

/// Whether a key looks like part of a stack, so that it must be used or refused.
pub fn looks_recurrent(name: &str) -> bool {
    name.to_ascii_lowercase().split('.').any(|part| mention(part).is_some())
}

impl Key {
    /// `None` unless `name` [`looks_recurrent`].
    pub fn parse(name: &str) -> Option<Self> {
        let mut part_start = name.len() + 1;
        let (part, start) = name.rsplit('.').find_map(|part| {
            part_start -= part.len() + 1;
            Some((part, mention(&part.to_ascii_lowercase())?))
        })?;
        let path = &name[..part_start];
        let module = path.strip_suffix(PARAMETRIZATIONS).filter(|module| module.is_empty() || module.ends_with('.'));
        let is_leaf = part_start + part.len() == name.len();

        // With something before it, as in `rnn_weight_ih_l0_mean`, it is a copy under a flattened path.
        let is_flattened = start > 0;
        let is_known =
            |rest: &str| rest.split('_').skip(1).all(|word| SUFFIXES.iter().any(|known| &known[1..] == word));
        let parsed = Parameter::parse(&part[start..])
            .filter(|(_, rest)| is_flattened || (rest.is_empty() || rest.starts_with('_')) && is_known(rest));
        let has_values = parsed.is_some_and(|(_, rest)| !rest.ends_with("_mask"));
        Some(Self {
            name: name.to_owned(),
            prefix_len: module.unwrap_or(path).len(),
            parameter: parsed.map(|(parameter, _)| parameter),
            is_source: has_values && !is_flattened && (is_leaf || module.is_some()),
        })
    }

    pub fn prefix(&self) -> &str {
        &self.name[..self.prefix_len]
    }

    /// Whether it is what weight drop keeps of a parameter.
    pub fn is_raw(&self) -> bool {
        self.name.ends_with("_raw")
    }

    /// Its name within its module.
    pub fn local(&self) -> &str {
        &self.name[self.prefix_len..]
    }
}
