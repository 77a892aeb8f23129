//! AMX in plain Rust, for tests on any machine. It panics where the hardware would fault.

use half::bf16;

use super::Instructions;

#[derive(Clone, Copy)]
struct Register {
    rows: usize,
    row_bytes: usize,
    bytes: [[u8; 64]; 16],
}

impl Register {
    fn word(&self, row: usize, index: usize) -> [u8; 4] {
        self.bytes[row].as_chunks().0[index]
    }
}

pub(crate) struct Model([Register; 8]);

impl Model {
    fn register(&mut self, number: usize) -> &mut Register {
        assert!(self.0[number].rows > 0, "register {number} is not configured");
        &mut self.0[number]
    }

    /// Replaces each sum by `add` of it and its operands' words, after the checks of every product.
    fn dot(&mut self, numbers: [usize; 3], add: impl Fn([u8; 4], &mut dyn Iterator<Item = [[u8; 4]; 2]>) -> [u8; 4]) {
        assert!(numbers[0] != numbers[1] && numbers[0] != numbers[2] && numbers[1] != numbers[2]);
        let [sums, left, right] = numbers.map(|number| *self.register(number));
        assert!(sums.rows == left.rows && sums.row_bytes == right.row_bytes && left.row_bytes == 4 * right.rows);
        for row in 0..sums.rows {
            for column in 0..sums.row_bytes / 4 {
                let mut words = (0..right.rows).map(|k| [left.word(row, k), right.word(k, column)]);
                self.0[numbers[0]].bytes[row].as_chunks_mut().0[column] = add(sums.word(row, column), &mut words);
            }
        }
    }
}

impl Instructions for Model {
    unsafe fn configure(shapes: &[u8; 64]) -> Self {
        // The palette, the row to restart at, 16 widths of two bytes from byte 16, and 16 heights from byte 48.
        assert_eq!(shapes[..2], [1, 0]);
        assert!([2..16, 32..48, 56..64].into_iter().flatten().all(|reserved| shapes[reserved] == 0));
        Self(std::array::from_fn(|number| {
            let row_bytes = usize::from(u16::from_le_bytes([shapes[16 + 2 * number], shapes[17 + 2 * number]]));
            let rows = usize::from(shapes[48 + number]);
            assert!(rows <= 16 && row_bytes <= 64 && (rows == 0) == (row_bytes == 0));
            Register { rows, row_bytes, bytes: [[0; 64]; 16] }
        }))
    }

    fn zero<const TO: usize>(&mut self) {
        self.register(TO).bytes = [[0; 64]; 16];
    }

    unsafe fn load<const TO: usize>(&mut self, from: *const u8, stride: usize) {
        let register = self.register(TO);
        for (row, bytes) in register.bytes[..register.rows].iter_mut().enumerate() {
            // SAFETY: the register's rows are readable, and none is wider than `bytes`.
            unsafe { from.add(row * stride).copy_to_nonoverlapping(bytes.as_mut_ptr(), register.row_bytes) };
        }
    }

    unsafe fn store<const FROM: usize>(&mut self, to: *mut u8, stride: usize) {
        let register = self.register(FROM);
        for (row, bytes) in register.bytes[..register.rows].iter().enumerate() {
            // SAFETY: the register's rows are writable, and none is wider than `bytes`.
            unsafe { to.add(row * stride).copy_from_nonoverlapping(bytes.as_ptr(), register.row_bytes) };
        }
    }

    /// The lower halves' products and the upper halves' are summed apart, and then added.
    fn dot_bf16<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&mut self) {
        let half = |word: [u8; 4], shift: u32| bf16::from_bits((u32::from_ne_bytes(word) >> shift) as u16).to_f32();
        self.dot([SUMS, LEFT, RIGHT], |sum, words| {
            let (lower, upper) = words.fold((0.0, 0.0), |(lower, upper), [left, right]| {
                (lower + half(left, 0) * half(right, 0), upper + half(left, 16) * half(right, 16))
            });
            (f32::from_ne_bytes(sum) + (lower + upper)).to_ne_bytes()
        });
    }

    fn dot_bytes<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&mut self) {
        self.dot([SUMS, LEFT, RIGHT], |sum, words| {
            let terms = words.flat_map(|[left, right]| left.into_iter().zip(right));
            let products = terms.map(|(left, right)| i32::from(left as i8) * i32::from(right));
            products.fold(i32::from_ne_bytes(sum), i32::wrapping_add).to_ne_bytes()
        });
    }
}
