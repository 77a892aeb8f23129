"""Settings of the whole process."""

from . import _native


def set_num_threads(n: int) -> None:
    """Set the most threads that a call uses, its caller's included. `unpad.torch` follows PyTorch's setting."""
    if n < 1:
        raise ValueError(f"the number of threads is {n}, but must be at least 1.")
    _native.set_num_threads(n)


def get_num_threads() -> int:
    """The most threads that a call uses. At first, the cores that affinity and CPU quota allow."""
    return _native.get_num_threads()


def simd_level() -> str:
    """The instruction set in use: "avx512", "avx2", "neon" or "portable". `UNPAD_SIMD` can name another, or "amx"."""
    return _native.simd_level()


def bf16_level() -> str:
    """What multiplies in bf16: "amx", "avx512-bf16", or "ordinary" instructions, which are no faster than f32."""
    return _native.bf16_level()
