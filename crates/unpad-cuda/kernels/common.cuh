// What every kernel starts with. NVRTC has no headers, so nothing here needs one.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

template <class Item>
struct alignas(4 * sizeof(Item)) Four { Item at[4]; };

#define DEVICE __device__ __forceinline__

// All that only a GPU can run. The emulator in the tests has its own version of each.
#ifdef __CUDACC__
#define KERNEL(name, blocks) \
    extern "C" __global__ void __launch_bounds__(THREADS, blocks) unpad_##name(const __grid_constant__ Arguments a)

DEVICE f32 widen(f16 x) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

DEVICE void store(f16* to, f32 x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    to->bits = bits;
}

DEVICE u8* shared_memory() {
    extern __shared__ __align__(16) u8 dynamic_shared[];
    return dynamic_shared;
}

// Whoever sees the increment through `acquire` also sees all that happened before it.
DEVICE void increment_and_release(u64* counter) {
    asm volatile("red.release.gpu.global.add.u64 [%0], 1;" : : "l"(__cvta_generic_to_global(counter)) : "memory");
}

DEVICE u64 acquire(const u64* counter) {
    u64 count;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(count) : "l"(__cvta_generic_to_global(counter)) : "memory");
    return count;
}

// Reads what other blocks wrote. It goes to L2, since the L1 caches are not coherent.
DEVICE Four<f32> load_from_peers(const Four<f32>* from) {
    Four<f32> x;
    asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x.at[0]), "=f"(x.at[1]), "=f"(x.at[2]), "=f"(x.at[3])
                 : "l"(__cvta_generic_to_global(from)) : "memory");
    return x;
}
#else
DEVICE f32 widen(f16 x) { return emulator::widen_half(x.bits); }
DEVICE void store(f16* to, f32 x) { to->bits = emulator::narrow_half(x); }
#endif

DEVICE f32 widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE f32 widen(f32 x) { return x; }
DEVICE f64 widen(f64 x) { return x; }

DEVICE void store(bf16* to, f32 x) {
    const u32 bits = __float_as_uint(x);  // to nearest, ties to even; the carry would turn some NaNs into zero
    to->bits = x != x ? u16(0x7fff) : u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
DEVICE void store(f32* to, f32 x) { *to = x; }
DEVICE void store(f64* to, f64 x) { *to = x; }

#define WARP 32
#define WHOLE_WARP 0xffffffffu

// Deals `0..count` out to the threads of the grid.
#define FOR_EACH(item, count) \
    for (i64 item = i64(blockIdx.x) * THREADS + threadIdx.x; item < (count); item += i64(gridDim.x) * THREADS)

// The last index of `starts[..count]` whose value is at most `row`. That skips empty sequences.
DEVICE i64 last_at_most(const i64* starts, i64 count, i64 row) {
    i64 low = 0;
    for (i64 high = count; high - low > 1;) {
        const i64 middle = (low + high) / 2;
        if (starts[middle] <= row) low = middle;
        else high = middle;
    }
    return low;
}
