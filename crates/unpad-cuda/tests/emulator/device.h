// What CUDA gives a kernel, for a host compiler. It comes before every kernel's source.
#pragma once

#include <string.h>

namespace emulator {
struct Index { unsigned x, y; };
// Of the thread that is running. Only one ever is.
extern Index threadIdx, blockIdx, gridDim;
extern unsigned char* block_memory;

// At each of these, other threads of any block may run.
void pause();
void spin();
void meet_block(int line);
unsigned long long exchange_in_warp(unsigned long long bits, unsigned from_lane);

inline float widen_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short narrow_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
}  // namespace emulator

#ifdef IS_KERNEL
using emulator::blockIdx, emulator::gridDim, emulator::threadIdx;

// math.h takes longer to compile than most kernels do.
extern "C" {
float fabsf(float), floorf(float), rintf(float), sqrtf(float), expf(float), expm1f(float), logf(float), log1pf(float);
float sinf(float), cosf(float), erff(float), tanhf(float), powf(float, float), fmaf(float, float, float);
double fabs(double), sqrt(double), pow(double, double);
}

#define KERNEL(name, blocks) extern "C" void unpad_##name(const Arguments& a)
#define __device__
#define __forceinline__ static inline
#define __syncthreads() emulator::meet_block(__LINE__)
#define __syncwarp() emulator::exchange_in_warp(0, 0)
#define __expf expf

inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdividef(float x, float y) { return x / y; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

template <class Value>
Value __shfl_sync(unsigned mask, Value value, unsigned lane) {
    if (mask != 0xffffffffu) __builtin_trap();
    unsigned long long bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = emulator::exchange_in_warp(bits, lane);
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <class Value>
Value __shfl_xor_sync(unsigned mask, Value value, unsigned flip) {
    return __shfl_sync(mask, value, (threadIdx.x ^ flip) % 32);
}

inline unsigned atomicOr(unsigned* word, unsigned bits) {
    emulator::pause();
    return __atomic_fetch_or(word, bits, __ATOMIC_RELAXED);
}

// The rest stand in for the inline PTX of common.cuh.
inline unsigned char* shared_memory() { return emulator::block_memory; }

inline void increment_and_release(unsigned long long* counter) {
    emulator::pause();
    ++*counter;
}

inline unsigned long long acquire(const unsigned long long* counter) {
    emulator::spin();
    return *counter;
}

template <class Quad>
Quad load_from_peers(const Quad* from) {
    emulator::pause();
    return *from;
}
#endif
