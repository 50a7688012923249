//! cuBLAS's matrix product, C = alpha op(A) op(B) + beta C, on column-major matrices in device memory.

use std::sync::Mutex;

use crate::error::ensure;
use crate::numeric::{Bf16, F16, Narrow};
use crate::{Memory, Result, parallel};

/// The part of C that is summed in registers.
const TILE_ROWS: usize = 32;
const TILE_COLUMNS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Element {
    F16,
    Bf16,
    F32,
}

impl Element {
    fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    #[inline(always)]
    fn get(self, data: &[u8], index: usize) -> f32 {
        let code = || u16::from_ne_bytes(data.as_chunks().0[index]).into();
        match self {
            Self::F16 => F16::decode(code()),
            Self::Bf16 => Bf16::decode(code()),
            Self::F32 => f32::from_ne_bytes(data.as_chunks().0[index]),
        }
    }

    #[inline(always)]
    fn set(self, data: &mut [u8], index: usize, value: f32) {
        match self {
            Self::F16 => data.as_chunks_mut().0[index] = (F16::nearest(value) as u16).to_ne_bytes(),
            Self::Bf16 => data.as_chunks_mut().0[index] = (Bf16::nearest(value) as u16).to_ne_bytes(),
            Self::F32 => data.as_chunks_mut().0[index] = value.to_ne_bytes(),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub(crate) address: u64,
    pub(crate) element: Element,
    pub(crate) transposed: bool,
    /// The rows and columns, after any transposition.
    pub(crate) shape: [usize; 2],
    pub(crate) leading: usize,
    /// Elements from one matrix of the batch to the next.
    pub(crate) stride: i64,
}

impl Matrix {
    fn stored_shape(&self) -> [usize; 2] {
        if self.transposed { [self.shape[1], self.shape[0]] } else { self.shape }
    }

    /// The elements from the first to the last.
    fn extent(&self) -> usize {
        let [rows, columns] = self.stored_shape();
        if rows * columns == 0 { 0 } else { (columns - 1) * self.leading + rows }
    }

    fn check(&self, name: &str) -> Result {
        let leading = self.leading;
        let least = self.stored_shape()[0].max(1);
        ensure!(leading >= least, Invalid, "the leading dimension of {name} is {leading}, less than {least}");
        let aligned = self.address.is_multiple_of(self.element.bytes() as u64);
        ensure!(aligned, Invalid, "{name} is misaligned at {:#x}", self.address);
        Ok(())
    }

    fn data<'a>(&self, memory: &'a mut Memory, batch: usize) -> Result<&'a mut [u8]> {
        let offset = self.stride.wrapping_mul((batch * self.element.bytes()) as i64);
        memory.bytes_mut(self.address.wrapping_add_signed(offset), self.extent() * self.element.bytes())
    }

    /// Panels of `WIDTH` rows, or with `by_columns` columns, each laid out along k and padded with zeros.
    fn panels<const WIDTH: usize>(&self, data: &[u8], by_columns: bool) -> Vec<[f32; WIDTH]> {
        let [outer, depth] = if by_columns { [self.shape[1], self.shape[0]] } else { self.shape };
        let [outer_step, k_step] = if self.transposed == by_columns { [1, self.leading] } else { [self.leading, 1] };
        let mut panels = vec![[0.0; WIDTH]; outer.div_ceil(WIDTH) * depth];
        for (panel, first) in panels.chunks_mut(depth).zip((0..outer).step_by(WIDTH)) {
            for (k, values) in panel.iter_mut().enumerate() {
                for (value, at) in values.iter_mut().zip(first..outer) {
                    *value = self.element.get(data, at * outer_step + k * k_step);
                }
            }
        }
        panels
    }
}

pub(crate) struct Gemm {
    pub(crate) a: Matrix,
    pub(crate) b: Matrix,
    pub(crate) c: Matrix,
    pub(crate) alpha: f32,
    pub(crate) beta: f32,
    pub(crate) batches: usize,
}

impl Gemm {
    pub(crate) fn run(&self, memory: &mut Memory) -> Result {
        let Self { a, b, c, .. } = self;
        [(a, "A"), (b, "B"), (c, "C")].into_iter().try_for_each(|(matrix, name)| matrix.check(name))?;
        let [m, n] = c.shape;
        if m * n == 0 {
            return Ok(());
        }
        // The matrices of a batch may be interleaved, but two must not begin within one column.
        let apart = self.batches < 2 || c.stride.unsigned_abs() as usize >= if c.leading == m { m * n } else { m };
        ensure!(apart, Invalid, "the matrices of C overlap: their stride is {}", c.stride);
        (0..self.batches).try_for_each(|batch| self.run_one(memory, batch))
    }

    fn run_one(&self, memory: &mut Memory, batch: usize) -> Result {
        // A and B need not be valid if alpha is 0, nor C's values if beta is.
        let depth = if self.alpha == 0.0 { 0 } else { self.a.shape[1] };
        let mut a = Vec::new();
        let mut b = Vec::new();
        if depth > 0 {
            a = self.a.panels::<TILE_ROWS>(self.a.data(memory, batch).map_err(|error| error.at("A"))?, false);
            b = self.b.panels::<TILE_COLUMNS>(self.b.data(memory, batch).map_err(|error| error.at("B"))?, true);
        }
        let Matrix { element, leading, shape: [m, n], .. } = self.c;
        let c = self.c.data(memory, batch).map_err(|error| error.at("C"))?;
        let strips: Vec<_> = c.chunks_mut(TILE_COLUMNS * leading * element.bytes()).map(Mutex::new).collect();
        let fill_strip = |strip: u64| {
            let strip = strip as usize;
            let mut c = strips[strip].lock().expect("each strip has one task");
            for panel in 0..m.div_ceil(TILE_ROWS) {
                let tile = multiply(&a[panel * depth..][..depth], &b[strip * depth..][..depth]);
                for (column, sums) in tile.iter().enumerate().take(n - strip * TILE_COLUMNS) {
                    for (sum, row) in sums.iter().zip(panel * TILE_ROWS..m) {
                        let at = column * leading + row;
                        let old = if self.beta == 0.0 { 0.0 } else { self.beta * element.get(&c, at) };
                        element.set(&mut c, at, self.alpha * sum + old);
                    }
                }
            }
            Ok(())
        };
        parallel::for_each(strips.len() as u64, || fill_strip)
    }
}

#[inline(never)]
fn multiply(a: &[[f32; TILE_ROWS]], b: &[[f32; TILE_COLUMNS]]) -> [[f32; TILE_ROWS]; TILE_COLUMNS] {
    let mut tile = [[0.0; TILE_ROWS]; TILE_COLUMNS];
    for (a, b) in a.iter().zip(b) {
        for (sums, b) in tile.iter_mut().zip(b) {
            *sums = std::array::from_fn(|row| a[row].mul_add(*b, sums[row]));
        }
    }
    tile
}
