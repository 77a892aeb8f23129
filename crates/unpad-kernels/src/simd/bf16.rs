//! Which kernel multiplies in bf16.

use super::{Level, portable};
use crate::product::Bf16Kernel;

/// The quickest for `level`, which this CPU must have.
fn best(level: Level) -> &'static Bf16Kernel {
    match level {
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        Level::Amx => const { &Bf16Kernel::amx::<super::avx512::F32, super::amx::hardware::Hardware>() },
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 if dot_is_quicker() => const { &Bf16Kernel::dot::<super::avx512::F32>() },
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => const { &Bf16Kernel::ordinary::<super::avx512::F32>() },
        #[cfg(target_arch = "x86_64")]
        Level::Avx2 => const { &Bf16Kernel::ordinary::<super::avx2::F32>() },
        #[cfg(target_arch = "aarch64")]
        Level::Neon => const { &Bf16Kernel::ordinary::<super::neon::F32>() },
        _ => const { &Bf16Kernel::ordinary::<portable::F32>() },
    }
}

/// AMD's cores run AVX512-BF16 at twice the rate of f32. Intel's, which have AMX for this, run it at half.
#[cfg(target_arch = "x86_64")]
fn dot_is_quicker() -> bool {
    use std::sync::atomic::AtomicU32;
    use std::sync::atomic::Ordering::Relaxed;

    // The first four letters of the maker's name. CPUID takes microseconds in a virtual machine.
    static MAKER: AtomicU32 = AtomicU32::new(0);
    if MAKER.load(Relaxed) == 0 {
        MAKER.store(std::arch::x86_64::__cpuid(0).ebx, Relaxed);
    }
    MAKER.load(Relaxed) == u32::from_le_bytes(*b"Auth") && std::arch::is_x86_feature_detected!("avx512bf16")
}

/// That of this process's level.
pub(crate) fn bf16_kernel() -> &'static Bf16Kernel {
    best(super::level().unwrap_or(Level::Portable))
}

/// What multiplies in bf16 in this process: `"amx"`, `"avx512-bf16"`, or `"ordinary"` instructions.
pub fn bf16_level() -> &'static str {
    bf16_kernel().name
}

/// Every kernel that this CPU runs, and those that run on the models of the instructions.
#[cfg(test)]
pub(crate) fn bf16_kernels() -> Vec<Bf16Kernel> {
    let mut all = Vec::from_iter(Level::ALL.into_iter().filter(|level| level.is_available()).map(|level| *best(level)));
    #[cfg(target_arch = "x86_64")]
    if Level::Avx512.is_available() && std::arch::is_x86_feature_detected!("avx512bf16") {
        let other = if dot_is_quicker() {
            Bf16Kernel::ordinary::<super::avx512::F32>
        } else {
            Bf16Kernel::dot::<super::avx512::F32>
        };
        all.push(other());
    }
    all.extend([Bf16Kernel::dot::<portable::F32>(), Bf16Kernel::amx::<portable::F32, super::amx::model::Model>()]);
    all
}
