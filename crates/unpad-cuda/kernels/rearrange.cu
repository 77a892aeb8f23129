// Copies a batch from one form into another, a word of type T for each thread.

KERNEL(rearrange, 1) {
    const Rows& to = a.to_rows;
    FOR_EACH(item, to.count * a.words) {
        const i64 row = item / a.words, word = item - row * a.words;
        i64 sequence, time;
        if (to.form == TIME_FIRST) {
            time = row / a.batch.count;
            sequence = row - time * a.batch.count;
        } else if (to.form == BATCH_FIRST) {
            sequence = row / to.steps;
            time = row - sequence * to.steps;
        } else if (to.form == RAGGED) {
            sequence = last_at_most(to.by_sequence, a.batch.count, row);
            time = row - to.by_sequence[sequence];
        } else {
            time = last_at_most(to.by_time, to.steps, row);
            sequence = a.batch.order[row - to.by_time[time]];
        }
        const i64 length = a.batch.lengths[sequence];
        if (to.times) time = to.times[row];
        if (a.to_end) time -= a.to_end - length;
        T value;
        memcpy(&value, a.padding, sizeof(T));
        if (0 <= time && time < length) {
            if (a.from_end) time += a.from_end - length;
            value = a.from[row_of(a.from_rows, sequence, time) * a.words + word];
        }
        a.to[item] = value;
    }
}
