// Where a step of a sequence lives, in every form of batch.

DEVICE i64 row_of(const Rows& rows, i64 sequence, i64 time) {
    const i64 row = rows.by_sequence[sequence] + (rows.by_time ? rows.by_time[time] : time * rows.stride);
    return rows.places ? rows.places[row] : row;
}
