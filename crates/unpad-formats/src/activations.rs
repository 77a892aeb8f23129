//! Activations by their ONNX names, which saved files use too.

use unpad_model::error::refuse;
use unpad_model::{Activation, Result};

/// The activation that ONNX calls `name`, in any case. It asks `alpha` and `beta` for a value only if it takes one.
///
/// The defaults are ONNX Runtime's.
pub(crate) fn from_onnx(
    name: &str,
    alpha: &mut dyn Iterator<Item = f32>,
    beta: &mut dyn Iterator<Item = f32>,
) -> Option<Activation> {
    let (mut alpha, mut beta) = (|default| alpha.next().unwrap_or(default), |default| beta.next().unwrap_or(default));
    Some(match name.to_ascii_lowercase().as_str() {
        "sigmoid" => Activation::Sigmoid,
        "tanh" => Activation::Tanh,
        "relu" => Activation::Relu,
        "softsign" => Activation::Softsign,
        "softplus" => Activation::Softplus,
        "leakyrelu" => Activation::LeakyRelu { alpha: alpha(0.01) },
        "thresholdedrelu" => Activation::ThresholdedRelu { alpha: alpha(0.0) },
        "elu" => Activation::Elu { alpha: alpha(1.0) },
        "affine" => Activation::Affine { alpha: alpha(0.0), beta: beta(0.0) },
        "scaledtanh" => Activation::ScaledTanh { alpha: alpha(0.0), beta: beta(0.0) },
        "hardsigmoid" => Activation::HardSigmoid { alpha: alpha(0.2), beta: beta(0.5) },
        _ => return None,
    })
}

/// Its name and parameters, between spaces. Rust prints a float so that it parses back exactly.
pub(crate) fn to_text(activation: Activation) -> Result<String> {
    Ok(match activation {
        Activation::Sigmoid => "Sigmoid".into(),
        Activation::Tanh => "Tanh".into(),
        Activation::Relu => "Relu".into(),
        Activation::Softsign => "Softsign".into(),
        Activation::Softplus => "Softplus".into(),
        Activation::LeakyRelu { alpha } => format!("LeakyRelu {alpha}"),
        Activation::ThresholdedRelu { alpha } => format!("ThresholdedRelu {alpha}"),
        Activation::Elu { alpha } => format!("Elu {alpha}"),
        Activation::Affine { alpha, beta } => format!("Affine {alpha} {beta}"),
        Activation::ScaledTanh { alpha, beta } => format!("ScaledTanh {alpha} {beta}"),
        Activation::HardSigmoid { alpha, beta } => format!("HardSigmoid {alpha} {beta}"),
        Activation::Clamp { min, max } => format!("Clamp {min} {max}"),
        _ => refuse!(Unsupported, "{activation:?} cannot be saved."),
    })
}

/// The inverse of [`to_text`].
pub(crate) fn from_text(text: &str) -> Option<Activation> {
    let mut words = text.split(' ');
    let (name, numbers) = (words.next()?, words.map(|word| word.parse().ok()).collect::<Option<Vec<f32>>>()?);
    let activation = match (name, &numbers[..]) {
        ("Clamp", &[min, max]) => Activation::Clamp { min, max },
        _ => from_onnx(name, &mut numbers.iter().copied(), &mut numbers.iter().copied().skip(1))?,
    };
    (to_text(activation).ok()?.split(' ').count() == 1 + numbers.len()).then_some(activation)
}
