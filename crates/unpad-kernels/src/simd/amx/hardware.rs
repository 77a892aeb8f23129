//! AMX itself. Stable Rust has no intrinsics for it, and the compiler never uses its registers.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::marker::PhantomData;

use super::Instructions;

/// Asks Linux to save this process's AMX registers, and says whether it may now use them.
pub(crate) fn request() -> bool {
    /// AMX-BF16, AMX-TILE and AMX-INT8, in EDX of CPUID's leaf 7.
    const FEATURES: u32 = 1 << 22 | 1 << 24 | 1 << 25;
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the request takes no pointer, and only makes the process's signal frames larger.
    let granted = || unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) } == 0;
    __cpuid_count(7, 0).edx & FEATURES == FEATURES && granted()
}

/// Proof that this thread's registers are configured.
pub(crate) struct Hardware(PhantomData<*const ()>);

impl Instructions for Hardware {
    #[inline(always)]
    unsafe fn configure(shapes: &[u8; 64]) -> Self {
        // SAFETY: the process may use AMX, and the instruction reads these 64 bytes.
        unsafe { asm!("ldtilecfg [{}]", in(reg) shapes.as_ptr(), options(nostack, readonly, preserves_flags)) };
        Self(PhantomData)
    }

    #[inline(always)]
    fn zero<const TO: usize>(&mut self) {
        // SAFETY: the registers are configured, and it touches nothing else.
        unsafe { asm!("tilezero tmm{}", const TO, options(nostack, nomem, preserves_flags)) }
    }

    #[inline(always)]
    unsafe fn load<const TO: usize>(&mut self, from: *const u8, stride: usize) {
        // SAFETY: the registers are configured, and it reads only the rows that are readable.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {} * 1]", const TO, in(reg) from, in(reg) stride,
                options(nostack, readonly, preserves_flags));
        }
    }

    #[inline(always)]
    unsafe fn store<const FROM: usize>(&mut self, to: *mut u8, stride: usize) {
        // SAFETY: the registers are configured, and it writes only the rows that are writable.
        unsafe {
            asm!("tilestored [{} + {} * 1], tmm{}", in(reg) to, in(reg) stride, const FROM,
                options(nostack, preserves_flags));
        }
    }

    #[inline(always)]
    fn dot_bf16<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&mut self) {
        // SAFETY: the registers are configured, and it touches nothing else.
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const LEFT, const RIGHT,
                options(nostack, nomem, preserves_flags));
        }
    }

    #[inline(always)]
    fn dot_bytes<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&mut self) {
        // SAFETY: the registers are configured, and it touches nothing else.
        unsafe {
            asm!("tdpbsud tmm{}, tmm{}, tmm{}", const SUMS, const LEFT, const RIGHT,
                options(nostack, nomem, preserves_flags));
        }
    }
}

impl Drop for Hardware {
    /// Unused registers cost nothing at a context switch, and other libraries find them as they expect.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this value's existence shows that the instruction may be used.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) }
    }
}
