// The kernels that stand around the steps of every pass.
//
// Running states are in order of rank, so that the live rows come first. The step at time `t` reads the buffer `t % 2`
// and writes the other. Here `a.state` is buffer 0 and `a.next` is buffer 1.

using Arguments = Walk;

__device__ const i64 state_starts[] = {STATE_STARTS};
__device__ const i64 state_widths[] = {STATE_WIDTHS};

// Calls `visit` with each state's index, a rank, the index of a number in the caller's array, and that in a buffer.
template <class Visit>
DEVICE void for_each_number(const Walk& a, Visit visit) {
    for (int state = 0; state != STATES; ++state) {
        const i64 width = state_widths[state];
        FOR_EACH(item, a.batch.count * width) {
            const i64 rank = item / width, column = item % width;
            visit(state, rank, a.batch.order[rank] * width + column, rank * STATES_WIDTH + state_starts[state] + column);
        }
    }
}

DEVICE i64 length_at(const Walk& a, i64 rank) { return a.batch.lengths[a.batch.order[rank]]; }

KERNEL(load_states, 1) {
    for_each_number(a, [&](int state, i64 rank, i64 theirs, i64 ours) {
        const f32* initial = array<f32>(a, INITIAL_STATES + state);
        const f32 value = initial && !is_cut(a, rank) ? initial[theirs] : 0.0f;
        const i64 first_time = a.descends ? length_at(a, rank) - 1 : 0;
        (first_time & 1 ? a.next : a.state)[ours] = value;
        if (sizeof(T) < sizeof(f32)) store(a.rounded + ours, value);
    });
}

KERNEL(store_states, 1) {
    for_each_number(a, [&](int state, i64 rank, i64 theirs, i64 ours) {
        const i64 end_time = a.descends ? -1 : length_at(a, rank);
        array<f32>(a, FINAL_STATES + state)[theirs] = (end_time & 1 ? a.next : a.state)[ours];
    });
}

// Adds each sequence's rows of the `a.rows` slots from `a.first` on, in order of time, to its row of `a.next`.
KERNEL(sum_sequences, 1) {
    FOR_EACH(item, a.batch.count * a.rows) {
        const i64 sequence = item / a.rows, column = item % a.rows;
        const f32* slots = a.slots + a.batch.ranks[sequence] * SLOTS_WIDTH + a.first + column;
        f32 sum = 0.0f;
        for (i64 time = 0; time < a.batch.lengths[sequence]; ++time) sum += slots[a.batch.step_starts[time] * SLOTS_WIDTH];
        a.next[item] += sum;
    }
}
