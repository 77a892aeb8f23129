// Brings rows within `max_norm`, a warp for each, in f64 and as the CPU defines the norm.

// Every lane gets `combine` over `term(|x|)` of the whole row, always in the same order. `combine` commutes.
template <class Term, class Combine>
DEVICE f64 reduce(const T* row, i64 width, f64 result, Term term, Combine combine) {
    for (i64 column = threadIdx.x % WARP; column < width; column += WARP) {
        result = combine(result, term(fabs(f64(widen(row[column])))));
    }
    for (int mask = WARP / 2; mask > 0; mask /= 2) result = combine(result, __shfl_xor_sync(WHOLE_WARP, result, mask));
    return result;
}

template <class Term>
DEVICE f64 sum(const T* row, i64 width, Term term) {
    return reduce(row, width, 0.0, term, [](f64 x, f64 y) { return x + y; });
}

DEVICE f64 p_norm(const T* row, i64 width, f64 p) {
    const f64 infinity = __uint_as_float(0x7f800000u), smallest_normal = 2.2250738585072014e-308;
    if (p == 0.0) return sum(row, width, [](f64 x) { return f64(x != 0.0); });
    if (p == 1.0) return sum(row, width, [](f64 x) { return x; });
    if (p == 2.0) {
        const f64 squares = sum(row, width, [](f64 x) { return x * x; });
        if (squares >= smallest_normal && squares < infinity) return sqrt(squares);
    }
    // The magnitude whose power is largest, or NaN. Relative to it, every power is at most 1.
    const auto dominant = [p](f64 best, f64 x) { return x != x || (p > 0.0 ? x > best : x < best) ? x : best; };
    const f64 pivot = reduce(row, width, p > 0.0 ? 0.0 : infinity, [](f64 x) { return x; }, dominant);
    if (fabs(p) == infinity || pivot == 0.0 || !(pivot < infinity)) return pivot;
    return pivot * pow(sum(row, width, [=](f64 x) { return pow(x / pivot, p); }), 1.0 / p);
}

// True for exactly one of the positions that name `row`. Which one does not matter: any would write the same bits.
DEVICE bool claim(const Arguments& a, i64 position, i64 row) {
    const u32 bit = 1u << row % 32;
    return !(atomicOr(a.flags + row / 32, bit) & bit);
}

// With flags, a bit for each row, it rescales the named rows of the table. With none, every row of the output.
KERNEL(rescale, 1) {
    FOR_EACH(item, a.count * WARP) {
        const i64 position = item / WARP;
        i64 row = position;
        if (a.flags) {
            row = -1;
            if (threadIdx.x % WARP == 0) {
                row = row_named(a, position);
                if (row >= 0 && !claim(a, position, row)) row = -1;
            }
            row = __shfl_sync(WHOLE_WARP, row, 0);
            if (row < 0) continue;
        }
        T* values = (a.flags ? a.table : a.output) + row * a.width;
        const f64 norm = p_norm(values, a.width, a.norm_type);
        if (!(norm > a.max_norm)) continue;
        const f64 scale = a.max_norm / (norm + 1e-7);
        for (i64 column = threadIdx.x % WARP; column < a.width; column += WARP) {
            store(values + column, decltype(widen(T()))(widen(values[column]) * scale));
        }
    }
}
