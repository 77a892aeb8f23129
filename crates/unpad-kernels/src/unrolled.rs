//! A loop that is always unrolled.

/// Runs `body` for each `index` below the constant `count`, without a loop: the compiler does not unroll large
/// bodies, and an array that a variable indexes cannot stay in registers.
macro_rules! unrolled {
    ($index:ident in lanes below $count:expr => $body:block) => {
        unrolled!($index in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] below $count => $body)
    };
    ($index:ident in terms below $count:expr => $body:block) => {
        unrolled!($index in lanes below $count => $body);
        unrolled!($index in [16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31] below $count => $body)
    };
    ($index:ident in [$($number:literal)*] below $count:expr => $body:block) => {{$(
        if const { $number < $count } {
            let $index: usize = $number;
            $body
        }
    )*}};
}
