// The whole time loop of a layer in one launch, with the recurrent weights on chip.
//
// The grid is [teams * SLICES, directions]. A team of SLICES blocks holds one copy of a direction's weights, and runs
// every `teams`-th sequence in order of length, `capacity` of them at a time. Teams never wait for each other.
// A block owns SLICE units. LANES neighbouring threads share UNITS of them, and split the columns of their weights:
// each has CHUNKS chunks of four columns, the first HELD in registers and the rest in shared memory.

constexpr int SLICE = THREADS / LANES * UNITS;
constexpr int ROWS = UNITS * GATES;
constexpr int QUADS = LANES * CHUNKS;  // in a row of h, which is zero past HIDDEN
constexpr int WIDTH = 4 * QUADS;
// A lone block writes the next h beside the current one. A team writes it to global memory.
constexpr int BUFFERS = SLICES == 1 ? 2 : 1;

struct Arguments : Teams {
    Walk sides[2];
};

// The cell, which is generated from the step's map and follows this file. Each function is about the unit `c`.
// The first reads what the unit needs of a token, and the second what it needs of the parameters, SLICE apart.
// The third takes those and the unit's sums of the recurrent product, updates its states and writes its outputs.
#define FETCH DEVICE void fetch(const Walk& a, const Token& t, int c, f32 (&x)[FETCHED])
#define FETCH_VECTORS DEVICE void fetch_vectors(const Walk& a, int c, f32* vectors)
#define ADVANCE \
    DEVICE void advance(const Walk& a, const Token& t, int c, const f32 (&x)[FETCHED], const f32* vectors, \
                        const f32 (&sums)[GATES], f32 (&states)[STATES])
FETCH;
FETCH_VECTORS;
ADVANCE;

// A sequence that the block is running.
struct Slot {
    i32 sequence, length;
    i32 token[2];  // at even and odd steps
};

// In this order, as `Geometry::shared_bytes` counts them.
struct Shared {
    Four<f32>* weights;  // [CHUNKS - HELD, ROWS, THREADS]
    f32* h;              // [BUFFERS, capacity, WIDTH]: the state RECURRENT
    f32* others;         // [capacity, STATES - 1, SLICE]
    f32* vectors;        // [VECTORS, SLICE]
    Slot* slots;         // [capacity], longest first
};

struct Step {
    int index, live;
    const f32* h;  // [capacity, WIDTH]
    f32* next_h;   // [capacity, WIDTH]
};

// Where a slot has one unit of a state other than h.
DEVICE f32& other_state(const Shared& shared, int slot, int state, int local) {
    return shared.others[(slot * (STATES - 1) + state - (state > RECURRENT)) * SLICE + local];
}

// The first packed row of a sequence's `step`, which in a descent counts from its own end.
DEVICE int step_start(const Walk& walk, int length, int step) {
    return walk.batch.step_starts[walk.descends ? length - 1 - step : step];
}

// Reads this thread's weights, four at a time if ALIGNED. Those beyond the matrix are zero. They read its first
// element instead of branching, so that all the loads are in flight together.
template <bool ALIGNED>
DEVICE void load_weights(const T* matrix, Four<f32> (&held)[HELD][ROWS], Four<f32>* rest) {
    #pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        #pragma unroll
        for (int row = 0; row < ROWS; ++row) {
            const int unit = blockIdx.x % SLICES * SLICE + threadIdx.x / LANES * UNITS + row / GATES;
            const int column = 4 * (chunk * LANES + threadIdx.x % LANES);
            const int index = (row % GATES * HIDDEN + unit) * MATRIX_STRIDE + column;
            const auto inside = [=](int k) { return unit < HIDDEN && column + k < HIDDEN; };
            Four<T> stored;
            if (ALIGNED) stored = *reinterpret_cast<const Four<T>*>(matrix + (inside(0) ? index : 0));
            Four<f32> wide;
            #pragma unroll
            for (int k = 0; k < 4; ++k) {
                if (!ALIGNED) stored.at[k] = matrix[inside(k) ? index + k : 0];
                wide.at[k] = inside(k) ? widen(stored.at[k]) : 0.0f;
            }
            if (chunk < HELD) held[chunk % HELD][row] = wide;
            else rest[((chunk - HELD) * ROWS + row) * THREADS + threadIdx.x] = wide;
        }
    }
}

// Adds up the first COUNT cells over 2 * MASK lanes. While there are several, each exchange also halves a lane's
// share, so the totals end up spread over the lanes in order, at the front of `sums`.
template <int COUNT, int MASK, int CELLS>
DEVICE void add_across_lanes(f32 (&sums)[CELLS][GATES]) {
    if constexpr (MASK > 0) {
        constexpr int HALF = COUNT / 2, KEPT = HALF > 0 ? HALF : 1;
        const bool upper = threadIdx.x & MASK;
        #pragma unroll
        for (int cell = 0; cell < KEPT; ++cell) {
            #pragma unroll
            for (int g = 0; g < GATES; ++g) {
                const f32 low = sums[cell][g], high = sums[cell + HALF][g];
                sums[cell][g] = (upper ? high : low) + __shfl_xor_sync(WHOLE_WARP, upper ? low : high, MASK);
            }
        }
        add_across_lanes<KEPT, MASK / 2>(sums);
    }
}

// One step of the slots `first..first + HEIGHT`. A cell is one unit of one of them.
template <int HEIGHT>
DEVICE void run_tile(const Walk& walk, const Shared& shared, const Four<f32> (&held)[HELD][ROWS], const Step& step,
                     int first) {
    constexpr int CELLS = HEIGHT * UNITS;
    constexpr int OWNED = CELLS > LANES ? CELLS / LANES : 1, COPIES = CELLS < LANES ? LANES / CELLS : 1;
    const int lane = threadIdx.x % LANES, first_cell = lane / COPIES * OWNED;
    const int first_local = threadIdx.x / LANES * UNITS, slice_start = blockIdx.x % SLICES * SLICE;

    // Asked for before the product, which hides the wait.
    f32 x[OWNED][FETCHED] = {};
    #pragma unroll
    for (int own = 0; own < OWNED; ++own) {
        const int slot = first + (first_cell + own) / UNITS;
        const int unit = slice_start + first_local + (first_cell + own) % UNITS;
        if (lane % COPIES != 0 || slot >= step.live || unit >= HIDDEN) continue;
        const Slot& running = shared.slots[slot];
        fetch(walk, {running.token[step.index & 1], 0, running.sequence}, unit, x[own]);
    }
    __syncwarp();  // or the compiler moves those loads down to their use

    f32 sums[CELLS][GATES] = {};
    const Four<f32>* h = reinterpret_cast<const Four<f32>*>(step.h) + first * QUADS + lane;
    #pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        Four<f32> weights[ROWS];
        #pragma unroll
        for (int row = 0; row < ROWS; ++row) {
            if (chunk < HELD) weights[row] = held[chunk % HELD][row];
            else weights[row] = shared.weights[((chunk - HELD) * ROWS + row) * THREADS + threadIdx.x];
        }
        #pragma unroll
        for (int slot = 0; slot < HEIGHT; ++slot) {
            const Four<f32> state = h[slot * QUADS + chunk * LANES];
            #pragma unroll
            for (int k = 0; k < 4; ++k) {
                #pragma unroll
                for (int row = 0; row < ROWS; ++row) {
                    f32& sum = sums[slot * UNITS + row / GATES][row % GATES];
                    sum += weights[row].at[k] * state.at[k];
                }
            }
        }
    }
    add_across_lanes<CELLS, LANES / 2>(sums);

    #pragma unroll
    for (int own = 0; own < OWNED; ++own) {
        const int slot = first + (first_cell + own) / UNITS;
        const int local = first_local + (first_cell + own) % UNITS, unit = slice_start + local;
        if (lane % COPIES != 0 || slot >= step.live || unit >= HIDDEN) continue;
        const Slot& running = shared.slots[slot];
        f32 states[STATES];
        #pragma unroll
        for (int state = 0; state < STATES; ++state) {
            states[state] = state == RECURRENT ? step.h[slot * WIDTH + unit] : other_state(shared, slot, state, local);
        }
        const Token token = {running.token[step.index & 1], 0, running.sequence};
        advance(walk, token, unit, x[own], shared.vectors + local, sums[own], states);
        #pragma unroll
        for (int state = 0; state < STATES; ++state) {
            if (step.index + 1 == running.length) {
                array<f32>(walk, FINAL_STATES + state)[token.sequence * HIDDEN + unit] = states[state];
            } else if (state == RECURRENT) {
                step.next_h[slot * WIDTH + unit] = states[state];
            } else {
                other_state(shared, slot, state, local) = states[state];
            }
        }
    }
}

// Returns once the team's blocks have arrived `arrivals` times in all, with their writes visible to every thread.
// The first block barrier puts the block's writes before the release, and the second its reads after the acquire.
DEVICE void wait_for_team(u64* counter, u64 arrivals) {
    __syncthreads();
    if (threadIdx.x == 0) {
        increment_and_release(counter);
        while (acquire(counter) < arrivals) {}
    }
    __syncthreads();
}

// Copies `count` quads, with several loads of each thread in flight.
DEVICE void fetch_state(f32* to, const f32* from, int count) {
    constexpr int IN_FLIGHT = 8;
    for (int first = threadIdx.x; first < count; first += IN_FLIGHT * THREADS) {
        Four<f32> quads[IN_FLIGHT] = {};
        #pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) {
            const int quad = first + k * THREADS;
            if (quad < count) quads[k] = load_from_peers(reinterpret_cast<const Four<f32>*>(from) + quad);
        }
        #pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k) {
            const int quad = first + k * THREADS;
            if (quad < count) reinterpret_cast<Four<f32>*>(to)[quad] = quads[k];
        }
    }
}

// Gives the first `count` slots their initial states, which for an empty sequence are also its final ones.
DEVICE void load_states(const Walk& walk, const Shared& shared, int count) {
    for (int item = threadIdx.x; item < count * HIDDEN; item += THREADS) {
        const int slot = item / HIDDEN, unit = item % HIDDEN;
        const i64 index = i64(shared.slots[slot].sequence) * HIDDEN + unit;
        const bool is_own = unit / SLICE == blockIdx.x % SLICES;
        for (int state = 0; state < STATES; ++state) {
            const f32* initial = array<f32>(walk, INITIAL_STATES + state);
            const f32 value = initial ? initial[index] : 0.0f;
            if (state == RECURRENT) shared.h[slot * WIDTH + unit] = value;
            else if (is_own) other_state(shared, slot, state, unit % SLICE) = value;
            if (is_own && shared.slots[slot].length == 0) array<f32>(walk, FINAL_STATES + state)[index] = value;
        }
    }
}

KERNEL(persistent, BLOCKS_PER_PROCESSOR) {
    const Walk& walk = a.sides[blockIdx.y];
    const int thread = threadIdx.x, team = blockIdx.x / SLICES, teams = gridDim.x / SLICES;
    const int capacity = a.capacity, buffer = capacity * WIDTH, slice_start = blockIdx.x % SLICES * SLICE;

    Shared shared;
    shared.weights = reinterpret_cast<Four<f32>*>(shared_memory());
    shared.h = reinterpret_cast<f32*>(shared.weights + (CHUNKS - HELD) * ROWS * THREADS);
    shared.others = shared.h + BUFFERS * buffer;
    shared.vectors = shared.others + capacity * (STATES - 1) * SLICE;
    shared.slots = reinterpret_cast<Slot*>(shared.vectors + VECTORS * SLICE);

    Four<f32> held[HELD][ROWS];
    const T* matrix = array<T>(walk, MATRIX) + MATRIX_OFFSET;
    const bool aligned = HIDDEN % 4 == 0 && MATRIX_STRIDE % 4 == 0 && u64(matrix) % sizeof(Four<T>) == 0;
    if (aligned) load_weights<true>(matrix, held, shared.weights);
    else load_weights<false>(matrix, held, shared.weights);
    for (int local = thread; local < SLICE && slice_start + local < HIDDEN; local += THREADS) {
        fetch_vectors(walk, slice_start + local, shared.vectors + local);
    }
    for (int item = thread; item < BUFFERS * buffer; item += THREADS) shared.h[item] = 0.0f;

    // The team's meetings so far. It takes its two exchange buffers in turn: a block writes to one again only after
    // the next meeting, by which time every block has read it.
    u32 meetings = 0;
    const int team_in_grid = blockIdx.y * teams + team;

    for (i64 first_rank = team; first_rank < walk.batch.count; first_rank += i64(teams) * capacity) {
        const i64 left = (walk.batch.count - first_rank + teams - 1) / teams;
        const int count = left < capacity ? int(left) : capacity;
        const int rank = first_rank + i64(thread < count ? thread : 0) * teams;  // of the slot with this thread's number
        int length = 0;
        __syncthreads();
        if (thread < count) {
            Slot& slot = shared.slots[thread];
            slot.sequence = walk.batch.order[rank];
            slot.length = length = walk.batch.lengths[slot.sequence];
            if (length > 0) slot.token[0] = step_start(walk, length, 0) + rank;
        }
        __syncthreads();
        load_states(walk, shared, count);
        __syncthreads();

        Step step = {0, count, nullptr, nullptr};
        while (step.live > 0 && shared.slots[step.live - 1].length == 0) --step.live;
        while (step.live > 0) {
            const int parity = step.index & 1;
            step.h = shared.h + (SLICES == 1 ? parity * buffer : 0);
            if (SLICES == 1) step.next_h = shared.h + (1 - parity) * buffer;
            else step.next_h = a.exchange + i64(2 * team_in_grid + (meetings & 1)) * buffer;

            // Looked up a step ahead and used after the tiles, so that nothing waits for a table.
            const int next_start = step.index + 1 < length ? step_start(walk, length, step.index + 1) : 0;
            for (int first = 0; first < step.live; first += TILE) {
                const int left = step.live - first;
                if (left == 1) run_tile<1>(walk, shared, held, step, first);
                else if (left == 2) run_tile<2>(walk, shared, held, step, first);
                else if (left <= 4 || TILE == 4) run_tile<4>(walk, shared, held, step, first);
                else run_tile<TILE>(walk, shared, held, step, first);
            }
            if (++step.index < length) shared.slots[thread].token[1 - parity] = next_start + rank;
            while (step.live > 0 && shared.slots[step.live - 1].length == step.index) --step.live;

            if (SLICES > 1 && step.live > 0) {
                wait_for_team(a.counters + team_in_grid * COUNTER_STRIDE, u64(++meetings) * SLICES);
                fetch_state(shared.h, step.next_h, step.live * QUADS);
            }
            __syncthreads();
        }
    }
}
