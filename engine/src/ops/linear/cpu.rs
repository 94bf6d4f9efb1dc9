//! Matrix products on the CPU: `gemm` on f32 tiles, one tile to a thread.

use std::ops::Range;

use super::product::{Form, Product};
use crate::array::Array;
use crate::cpu::{self, View, math};

/// A weight with more values is taken in blocks, so that the memory of a thread's copies does not grow with it.
const MOST_WHOLE_VALUES: usize = 128 * 1024;
const BLOCK_SIDE: usize = 256;

/// Some rows and columns of a row-major matrix that is stored in an array.
pub(crate) struct Window {
    start: usize,
    stride: usize,
    sides: [usize; 2],
}

impl Window {
    pub fn new(stride: usize, rows: &Range<usize>, columns: &Range<usize>) -> Self {
        Self { start: rows.start * stride + columns.start, stride, sides: [rows.len(), columns.len()] }
    }

    pub fn read(&self, from: View<'_>) -> Vec<f32> {
        let mut values = vec![0.0; self.sides[0] * self.sides[1]];
        for (row, values) in values.chunks_exact_mut(self.sides[1]).enumerate() {
            from.read_into(self.start + row * self.stride, values);
        }
        values
    }

    pub fn write(&self, to: View<'_>, values: &[f32]) {
        for (row, values) in values.chunks_exact(self.sides[1]).enumerate() {
            to.write(self.start + row * self.stride, values);
        }
    }
}

/// A row-major matrix, or the transpose of one.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    values: &'a [f32],
    sides: [usize; 2],
    strides: [isize; 2],
}

impl<'a> Matrix<'a> {
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self { values, sides: [values.len() / columns, columns], strides: [columns as isize, 1] }
    }

    pub fn transposed(self) -> Self {
        Self { sides: [self.sides[1], self.sides[0]], strides: [self.strides[1], self.strides[0]], ..self }
    }

    pub fn times(self, right: Matrix<'_>) -> Vec<f32> {
        let mut out = vec![0.0; self.sides[0] * right.sides[1]];
        self.times_into(right, &mut out);
        out
    }

    pub fn times_into(self, right: Matrix<'_>, out: &mut [f32]) {
        self.multiply(right, out, false);
    }

    /// `out += self × right`.
    pub fn add_times(self, right: Matrix<'_>, out: &mut [f32]) {
        self.multiply(right, out, true);
    }

    fn multiply(self, right: Matrix<'_>, out: &mut [f32], adds: bool) {
        let ([rows, depth], columns) = (self.sides, right.sides[1]);
        assert_eq!((depth, rows * columns), (right.sides[0], out.len()));
        // SAFETY: the sides and strides of each matrix stay within its slice.
        unsafe {
            gemm::gemm(
                rows,
                columns,
                depth,
                out.as_mut_ptr(),
                1,
                columns as isize,
                adds,
                self.values.as_ptr(),
                self.strides[1],
                self.strides[0],
                right.values.as_ptr(),
                right.strides[1],
                right.strides[0],
                f32::from(adds),
                1.0,
                false,
                false,
                false,
                gemm::Parallelism::None,
            );
        }
    }
}

/// Enough rows to repay the packing of the other operand.
pub(crate) fn rows_per_tile(width: usize) -> usize {
    cpu::rows_per_tile(width).max(256)
}

/// Many rows times a small matrix.
pub(super) fn by_rows(product: Product<'_>) {
    let Form { rows, columns, depth, right_transposed, .. } = product.form;
    if depth * columns > MOST_WHOLE_VALUES {
        return by_blocks(product);
    }
    let weights = product.right.view().read_all();
    let right =
        if right_transposed { Matrix::new(&weights, depth).transposed() } else { Matrix::new(&weights, columns) };
    let bias = product.bias.map(|bias| bias.view().read_all());
    let (left, addend, out) = (product.left.view(), product.addend.map(Array::view), product.out.view());
    cpu::for_each_tile(rows, rows_per_tile(depth.max(columns)), |rows| {
        let mut tile = Matrix::new(&left.read_rows(&rows, depth), depth).times(right);
        if let Some(bias) = &bias {
            tile.chunks_exact_mut(columns).for_each(|row| math::add_scaled(row, 1.0, bias));
        }
        out.write_sum(rows.start * columns, tile, addend);
    });
}

/// A small result from two long operands, added to `out`.
pub(super) fn by_depth(product: Product<'_>) {
    let Form { rows, columns, depth, .. } = product.form;
    if rows * columns > MOST_WHOLE_VALUES {
        return by_blocks(product);
    }
    let (left, right) = (product.left.view(), product.right.view());
    let totals = cpu::sum_over_tiles(depth, rows_per_tile(rows.max(columns)), rows * columns, |depths, sums| {
        let (left, right) = (left.read_rows(&depths, rows), right.read_rows(&depths, columns));
        Matrix::new(&left, rows).transposed().times_into(Matrix::new(&right, columns), sums);
    });
    product.out.view().add(&totals);
}

/// Two matrices of any size. A thread keeps one block of the result, and walks along the depth.
fn by_blocks(product: Product<'_>) {
    let Form { rows, columns, depth, left_transposed, right_transposed, .. } = product.form;
    let [left, right, out] = [product.left, product.right, product.out].map(Array::view);
    let [bias, addend] = [product.bias, product.addend].map(|array| array.map(Array::view));
    let nth = |index: usize, count: usize| index * BLOCK_SIDE..count.min((index + 1) * BLOCK_SIDE);
    let across = columns.div_ceil(BLOCK_SIDE);
    cpu::for_each_tile(rows.div_ceil(BLOCK_SIDE) * across, 1, |index| {
        let (down, along) = (nth(index.start / across, rows), nth(index.start % across, columns));
        let window = Window::new(columns, &down, &along);
        let mut block = addend.map_or_else(|| vec![0.0; down.len() * along.len()], |addend| window.read(addend));
        for deep in (0..depth.div_ceil(BLOCK_SIDE)).map(|index| nth(index, depth)) {
            let left = Block::read(left, [rows, depth], [&down, &deep], left_transposed);
            let right = Block::read(right, [depth, columns], [&deep, &along], right_transposed);
            left.matrix().add_times(right.matrix(), &mut block);
        }
        if let Some(bias) = bias.map(|bias| bias.read(along.clone())) {
            block.chunks_exact_mut(along.len()).for_each(|row| math::add_scaled(row, 1.0, &bias));
        }
        window.write(out, &block);
    });
}

/// A copy of part of an operand, in the order in which it is stored.
struct Block {
    values: Vec<f32>,
    width: usize,
    transposed: bool,
}

impl Block {
    fn read(from: View<'_>, sides: [usize; 2], ranges: [&Range<usize>; 2], transposed: bool) -> Self {
        let [outer, inner] = if transposed { [1, 0] } else { [0, 1] };
        let values = Window::new(sides[inner], ranges[outer], ranges[inner]).read(from);
        Self { values, width: ranges[inner].len(), transposed }
    }

    fn matrix(&self) -> Matrix<'_> {
        let stored = Matrix::new(&self.values, self.width);
        if self.transposed { stored.transposed() } else { stored }
    }
}

/// One square matrix times many, each taken in strips of columns.
pub(super) fn by_batch(product: Product<'_>) {
    let Form { batch, columns, depth: side, .. } = product.form;
    let matrix = product.left.view().read_all();
    let (right, out) = (product.right.view(), product.out.view());
    let strip = rows_per_tile(side).min(columns);
    let strips = columns.div_ceil(strip);
    cpu::for_each_tile(batch * strips, 1, |index| {
        let (item, first) = (index.start / strips, index.start % strips * strip);
        let width = strip.min(columns - first);
        let window = Window::new(columns, &(item * side..(item + 1) * side), &(first..first + width));
        window.write(out, &Matrix::new(&matrix, side).times(Matrix::new(&window.read(right), width)));
    });
}
