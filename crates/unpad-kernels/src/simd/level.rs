//! Which instruction set runs.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::kernels::Kernels;

/// An instruction set that the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// Plain Rust.
    Portable,
    /// Arm's NEON.
    Neon,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX-512, with AMX for products in bf16 and 8 bits. It has not run on hardware, so only `UNPAD_SIMD` picks it.
    Amx,
}

impl Level {
    /// Slowest first.
    pub(crate) const ALL: [Self; 5] = [Self::Portable, Self::Neon, Self::Avx2, Self::Avx512, Self::Amx];

    /// Its name in the `UNPAD_SIMD` environment variable.
    pub fn name(self) -> &'static str {
        ["portable", "neon", "avx2", "avx512", "amx"][self as usize]
    }

    pub(crate) fn is_available(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as has;
        match self {
            Self::Portable => true,
            #[cfg(target_arch = "aarch64")]
            Self::Neon => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                let extensions = has!("avx512bw") && has!("avx512dq") && has!("avx512vl") && has!("bmi2");
                Self::Avx2.is_available() && has!("avx512f") && extensions
            }
            #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
            Self::Amx => {
                let is_wanted = std::env::var_os("UNPAD_SIMD").is_some_and(|wanted| wanted == self.name());
                let vectors = Self::Avx512.is_available() && has!("avx512bf16") && has!("avx512vnni");
                is_wanted && vectors && super::amx::hardware::request()
            }
            _ => false,
        }
    }
}

/// The level that this process runs: the best there is, unless `UNPAD_SIMD` names another.
///
/// The error is a message, for a variable that names no level of this CPU.
pub fn level() -> Result<Level, String> {
    // Not a `OnceLock`, which a fork in mid-initialisation would leave locked.
    static CHOSEN: AtomicUsize = AtomicUsize::new(usize::MAX);
    if let Some(&level) = Level::ALL.get(CHOSEN.load(Relaxed)) {
        return Ok(level);
    }
    let available = Level::ALL.into_iter().filter(|level| level.is_available());
    let wanted = std::env::var_os("UNPAD_SIMD").unwrap_or_default();
    let Some(level) = available.clone().rfind(|level| wanted.is_empty() || wanted == level.name()) else {
        let names = Vec::from_iter(available.map(Level::name));
        return Err(format!("UNPAD_SIMD is {wanted:?}, but this CPU runs only {names:?}."));
    };
    CHOSEN.store(level as usize, Relaxed);
    Ok(level)
}

macro_rules! kernels {
    ($function:ident, $t:ty, $vector:ident) => {
        /// The kernels of `level`, or the portable ones if this CPU lacks it.
        pub(crate) fn $function(level: Level) -> &'static Kernels<$t> {
            match level {
                #[cfg(target_arch = "x86_64")]
                Level::Avx512 | Level::Amx if Level::Avx512.is_available() => {
                    const { &Kernels::of::<super::avx512::$vector>() }
                }
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 if level.is_available() => const { &Kernels::of::<super::avx2::$vector>() },
                #[cfg(target_arch = "aarch64")]
                Level::Neon => const { &Kernels::of::<super::neon::$vector>() },
                _ => const { &Kernels::of::<super::portable::$vector>() },
            }
        }
    };
}
kernels!(kernels_f32, f32, F32);
kernels!(kernels_f64, f64, F64);
