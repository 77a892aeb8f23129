//! Parameters that a module computes on each call from other arrays, which its state dict holds in their place.

use std::collections::BTreeMap;

use ndarray::{ArrayD, Axis, CowArray, IxDyn, Zip};
use unpad_model::error::refuse;
use unpad_model::memory::mapped;
use unpad_model::{Real, Result};

use super::Read;
use super::key::PARAMETRIZATIONS;

/// A module's keys: from the name within the module to the whole name.
pub(super) type Names<'k> = BTreeMap<&'k str, &'k str>;

/// How to get an array from the arrays under some keys.
pub(super) enum Recipe<'k> {
    Stored(&'k str),
    /// Pruning: the weight and its mask.
    Masked(Box<[Self; 2]>),
    /// Weight normalisation: the direction `v` and the magnitude `g`.
    Normalised(Box<[Self; 2]>),
    /// Weight drop. Under the parameter's own name it may leave the last training step's dropped copy.
    Undropped {
        raw: Box<Self>,
        dropped: Option<&'k str>,
    },
    /// A stored array beside a mask, which must have been applied to it already.
    Pruned {
        stored: &'k str,
        mask: &'k str,
    },
    /// A stored array beside a second way to get it. Nothing says which is meant, so they must agree.
    Twice {
        stored: &'k str,
        computed: Box<Self>,
    },
}

impl<'k> Recipe<'k> {
    /// How often these may be applied to each other's arrays, as when the `v` of a norm is pruned.
    const MAX_DEPTH: usize = 3;

    /// The recipe for the array called `name` within its module, if the module's keys make one.
    pub fn find(name: &str, names: &Names<'k>) -> Option<Self> {
        Self::nested(name, names, 0)
    }

    fn nested(name: &str, names: &Names<'k>, depth: usize) -> Option<Self> {
        let stored = names.get(name).copied();
        if depth == Self::MAX_DEPTH {
            return stored.map(Self::Stored);
        }
        let inner = |name: String| Self::nested(&name, names, depth + 1);
        let pair = |first: String, second: String| Some(Box::new([inner(first)?, inner(second)?]));
        if let Some(raw) = inner(format!("{name}_raw")) {
            return Some(Self::Undropped { raw: Box::new(raw), dropped: stored });
        }
        let original = |index: usize| format!("{PARAMETRIZATIONS}{name}.original{index}");
        let computed = (pair(format!("{name}_orig"), format!("{name}_mask")).map(Self::Masked))
            .or_else(|| pair(format!("{name}_v"), format!("{name}_g")).map(Self::Normalised))
            .or_else(|| pair(original(1), original(0)).map(Self::Normalised));
        match (stored, computed) {
            (Some(stored), None) => match names.get(&*format!("{name}_mask")) {
                Some(mask) => Some(Self::Pruned { stored, mask }),
                None => Some(Self::Stored(stored)),
            },
            (Some(stored), Some(computed)) => Some(Self::Twice { stored, computed: Box::new(computed) }),
            (None, computed) => computed,
        }
    }

    /// The keys that it accounts for.
    pub fn keys(&self) -> Vec<&'k str> {
        match self {
            Self::Stored(key) => vec![key],
            Self::Masked(pair) | Self::Normalised(pair) => pair.iter().flat_map(Self::keys).collect(),
            Self::Undropped { raw, dropped } => raw.keys().into_iter().chain(*dropped).collect(),
            Self::Pruned { stored, mask } => vec![stored, mask],
            Self::Twice { stored, computed } => computed.keys().into_iter().chain([*stored]).collect(),
        }
    }

    pub fn compute<'a, T: Real>(&self, read: &mut Read<'_, 'a, T>) -> Result<CowArray<'a, T, IxDyn>> {
        match self {
            Self::Stored(key) => read(key),
            Self::Undropped { raw, .. } => raw.compute(read),
            _ => Ok(mapped(self.in_f64(read)?.view(), T::from_f64)?.into()),
        }
    }

    /// Rounding only once gives a file and its state dict the same bits.
    fn in_f64<T: Real>(&self, read: &mut Read<T>) -> Result<ArrayD<f64>> {
        match self {
            Self::Stored(key) => mapped(read(key)?.view(), T::into_f64),
            Self::Undropped { raw, .. } => raw.in_f64(read),
            Self::Masked(pair) => {
                let (weight, mask) = (pair[0].in_f64(read)?, pair[1].in_f64(read)?);
                if mask.shape() != weight.shape() {
                    let (key, shape) = (pair[1].keys()[0], mask.shape());
                    refuse!(Weights, "{key} has shape {shape:?}, but must be {:?}.", weight.shape());
                }
                Ok(weight * mask)
            }
            Self::Normalised(pair) => {
                let (direction, magnitude) = (pair[0].in_f64(read)?, pair[1].in_f64(read)?);
                let Some(norm) = norm_like(&direction, magnitude.shape())? else {
                    let [v, g] = [&pair[0], &pair[1]].map(|recipe| recipe.keys()[0]);
                    let (v_shape, g_shape) = (direction.shape(), magnitude.shape());
                    refuse!(Weights, "{g} has shape {g_shape:?}, which no weight_norm of {v}, {v_shape:?}, has.");
                };
                Ok(direction * (magnitude / norm))
            }
            Self::Pruned { stored, mask } => {
                let (weight, kept) = (Self::Stored(stored).in_f64(read)?, Self::Stored(mask).in_f64(read)?);
                if weight.shape() != kept.shape() || !Zip::from(&weight).and(&kept).all(|&w, &kept| w * kept == w) {
                    refuse!(Weights, "{mask} has not been applied to {stored}. Apply it, or leave it out.");
                }
                Ok(weight)
            }
            Self::Twice { stored, computed } => {
                let (ours, theirs) = (Self::Stored(stored).in_f64(read)?, computed.in_f64(read)?);
                let is_close = |a: &f64, b: &f64| a == b || (a - b).abs() <= 1e-5 * a.abs();
                if ours.shape() != theirs.shape() || !Zip::from(&ours).and(&theirs).all(is_close) {
                    let keys = computed.keys().join(" and ");
                    refuse!(Weights, "{stored} differs from what {keys} give. Keep only the one that is meant.");
                }
                Ok(ours)
            }
        }
    }
}

/// The 2-norms of `direction` in `shape`, which tells weight_norm's `dim`: it keeps at most that one axis.
fn norm_like(direction: &ArrayD<f64>, shape: &[usize]) -> Result<Option<ArrayD<f64>>> {
    let mut sums = mapped(direction.view(), |value| value * value)?;
    for axis in (0..direction.ndim()).filter(|&axis| shape.get(axis).is_none_or(|&size| size == 1)) {
        sums = sums.sum_axis(Axis(axis)).insert_axis(Axis(axis));
    }
    let fits = shape.is_empty() || sums.shape() == shape && shape.iter().filter(|&&size| size != 1).count() <= 1;
    Ok(fits.then(|| sums.mapv_into(f64::sqrt)))
}
