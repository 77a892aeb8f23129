// What the generated maps are written in. Every array with a row for each token is packed.

// One pass over one batch. `Table`, in Rust, says which array is where.
struct Walk : Head {
    u64 arrays[ARRAYS];
};

// A row of a map. Only a map that needs its rank or its sequence gets them.
struct Token {
    i64 index, rank, sequence;
};

#define TABLE(name) __device__ const i32 name[] =

template <class Element>
DEVICE Element* array(const Walk& a, int index) { return reinterpret_cast<Element*>(a.arrays[index]); }

template <class Element>
DEVICE f32 load(const Element* from) { return widen(*from); }

DEVICE T* output_row(const Walk& a, const Token& t, int index) {
    return array<T>(a, index) + t.index * i64(a.arrays[index + 1]);
}

template <bool IS_STEP, bool NEEDS_SEQUENCE>
DEVICE Token token_at(const Walk& a, i64 row) {
    Token t = {a.first + row, row, 0};
    if (NEEDS_SEQUENCE) {
        if (!IS_STEP) t.rank -= a.batch.step_starts[last_at_most(a.batch.step_starts, a.batch.steps, row)];
        t.sequence = a.batch.order[t.rank];
    }
    return t;
}

// Whether the state of this rank is dropped, at the boundary that `marks` is about.
DEVICE bool is_cut(const Walk& a, i64 rank) { return rank < a.marked && a.marks[rank] != 0; }

// Hands one column of the states to the next step.
DEVICE void carry(const Walk& a, const Token& t, i64 column, f32 value) {
    if (is_cut(a, t.rank)) value = 0.0f;
    a.next[t.rank * STATES_WIDTH + column] = value;
    if (sizeof(T) < sizeof(f32)) store(a.rounded + t.rank * STATES_WIDTH + column, value);
}

// The sum of the columns of `from` that `columns[bounds[0]..bounds[1]]` lists.
template <class Element>
DEVICE f32 sum_listed(const Element* from, const i32* columns, const i32* bounds) {
    f32 sum = 0.0f;
    for (int entry = bounds[0]; entry < bounds[1]; ++entry) sum += load(from + columns[entry]);
    return sum;
}

// In a map whose columns depend on each other, a crew of CREW threads shares a row: a warp or the block.
#define CREW_INDEX(CREW) (i64(blockIdx.x) * (THREADS / CREW) + threadIdx.x / CREW)
#define FOR_EACH_ROW(row, CREW) for (i64 row = CREW_INDEX(CREW); row < a.rows; row += i64(gridDim.x) * (THREADS / CREW))
#define FOR_EACH_COLUMN(c, CREW, width) for (i64 c = threadIdx.x % CREW; c < (width); c += CREW)

template <int CREW, i64 WIDTH, bool SPILLS>
DEVICE f32* local_memory(const Walk& a) {
    return SPILLS ? a.spill + CREW_INDEX(CREW) * WIDTH : reinterpret_cast<f32*>(shared_memory()) + threadIdx.x / CREW * WIDTH;
}

struct Summing {
    static __device__ f32 start() { return 0.0f; }
    static __device__ f32 join(f32 a, f32 b) { return a + b; }
};

struct Comparing {
    static __device__ f32 start() { return __uint_as_float(0xff800000u); }
    static __device__ f32 join(f32 a, f32 b) { return Max(a, b); }
};

// One number from each of GROUPS runs of SIZE, always in the same order. A thread takes a short run, a warp a long one.
template <class How, int CREW, i64 GROUPS, i64 SIZE, class From, class To>
DEVICE void fold(const From* from, To* to) {
    constexpr int LANES = SIZE < WARP / 2 ? 1 : WARP;
    const int lane = threadIdx.x % LANES;
    for (i64 group = threadIdx.x % CREW / LANES; group < GROUPS; group += CREW / LANES) {
        f32 result = How::start();
        for (i64 column = lane; column < SIZE; column += LANES) result = How::join(result, load(from + group * SIZE + column));
        for (int mask = LANES / 2; mask > 0; mask /= 2) result = How::join(result, __shfl_xor_sync(WHOLE_WARP, result, mask));
        if (lane == 0) store(to + group, result);
    }
}

// A thread takes each of GROUPS runs of SIZE.
template <bool FROM_LAST, int CREW, i64 GROUPS, i64 SIZE, class From, class To>
DEVICE void running_sums(const From* __restrict__ from, To* __restrict__ to) {
    FOR_EACH_COLUMN(group, CREW, GROUPS) {
        f32 sum = 0.0f;
        for (i64 count = 0; count < SIZE; ++count) {
            const i64 column = group * SIZE + (FROM_LAST ? SIZE - 1 - count : count);
            sum += load(from + column);
            store(to + column, sum);
        }
    }
}
