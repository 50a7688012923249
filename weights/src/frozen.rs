//! A frozen weight, in the format that the matmul reads.

use std::io;

use anyhow::Result;
use bytemuck::cast_slice;
use rayon::prelude::*;
use vlft_kernels::format::affine::{Coding, Shuffle};
use vlft_kernels::format::nf4::{BLOCK, BLOCK_BYTES};
use vlft_kernels::format::{Affine, Fp4};
use vlft_kernels::{Cpu, Elements, Matrix};

use crate::tensors::Bytes;

/// Rounding to NF4 releases its source after about this many values, so a large tensor is never resident whole.
const BATCH_VALUES: usize = 1 << 24;

/// A stack of matrices: one, or a layer's experts.
pub struct Frozen {
    /// [matrices, outputs, inputs]
    pub(crate) shape: [usize; 3],
    pub(crate) transposed: bool,
    /// The floats or codes: mapped from the shard, unless they were repacked while loading.
    pub(crate) bytes: Bytes,
    pub(crate) values: Values,
}

/// What a weight's bytes hold, with the scales that turn codes into values. [`Elements`] explains the fields.
pub(crate) enum Values {
    F32,
    Bf16,
    F16,
    Fp8 { scales: Vec<f32>, block: [usize; 2] },
    Nf4 { scales: Vec<f32> },
    Integers { bits: usize, group: usize, coding: Coding, lines: Vec<u32>, shuffle: Option<ColumnGroups> },
    Nvfp4 { scales: Vec<u8>, factors: Vec<f32> },
}

/// An owned [`Shuffle`].
pub(crate) struct ColumnGroups {
    pub(crate) groups: Vec<u16>,
    pub(crate) band_rows: usize,
}

impl Frozen {
    /// `shape`: [matrices, outputs, inputs]
    pub fn from_values(values: Vec<f32>, shape: [usize; 3]) -> Self {
        assert_eq!(values.len(), shape.iter().product::<usize>());
        let len = size_of_val(values.as_slice());
        Self { shape, transposed: false, bytes: Bytes::Owned(values.into(), len), values: Values::F32 }
    }

    /// [matrices, outputs, inputs]
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    /// Whether each matrix is stored as [inputs, outputs].
    pub fn is_transposed(&self) -> bool {
        self.transposed
    }

    /// The whole stack, as stored.
    pub fn elements(&self) -> Elements<'_> {
        let codes = &*self.bytes;
        match &self.values {
            Values::F32 => Elements::F32(cast_slice(codes)),
            Values::Bf16 => Elements::Bf16(cast_slice(codes)),
            Values::F16 => Elements::F16(cast_slice(codes)),
            Values::Fp8 { scales, block } => Elements::Fp8 { codes, scales, block: *block },
            Values::Nf4 { scales } => Elements::Nf4 { codes, scales },
            &Values::Integers { bits, group, coding, ref lines, ref shuffle } => {
                let shuffle =
                    shuffle.as_ref().map(|table| Shuffle { groups: &table.groups, band_rows: table.band_rows });
                Elements::Affine(Affine { bits, codes, group, coding, lines, shuffle })
            }
            Values::Nvfp4 { scales, factors } => Elements::Fp4(Fp4 { codes, scales, factors }),
        }
    }

    /// Each matrix as [outputs, inputs].
    pub fn matrices(&self) -> impl Iterator<Item = Matrix<'_>> {
        (0..self.shape[0]).map(|index| self.matrix(index))
    }

    fn matrix(&self, index: usize) -> Matrix<'_> {
        let [count, outputs, inputs] = self.shape;
        let (rows, cols) = if self.transposed { (inputs, outputs) } else { (outputs, inputs) };
        let stored = match self.elements() {
            // Every matrix starts a new row of scale blocks.
            Elements::Fp8 { codes, scales, block } => {
                let codes = &codes[index * rows * cols..];
                let scales = &scales[index * scales.len() / count..];
                Matrix::new(Elements::Fp8 { codes, scales, block }, rows, cols)
            }
            elements => Matrix::new(elements, count * rows, cols).slice_rows(index * rows..(index + 1) * rows),
        };
        if self.transposed { stored.t() } else { stored }
    }

    /// Reads the weight from the disk in one go, so that the first step does not wait for it page by page.
    pub fn populate(&self) {
        self.bytes.populate(0..self.bytes.len());
    }

    /// Takes a mapped weight out of resident memory, until it is read again.
    pub fn release(&self) {
        self.bytes.release(0..self.bytes.len());
    }

    /// Copies the floats or codes of [`Frozen::elements`], from byte `offset` on, for a device that keeps a copy.
    pub fn read_stored(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        self.bytes.read_at(offset, out)
    }

    /// All values, as [matrices, outputs, inputs].
    pub fn values(&self) -> Vec<f32> {
        let cpu = Cpu::fastest();
        let size = self.shape[1] * self.shape[2];
        let mut values = vec![0.0; self.shape[0] * size];
        self.matrices().zip(values.chunks_mut(size)).for_each(|(matrix, out)| cpu.unpack(matrix, out));
        values
    }

    /// Rounds to NF4. Its blocks run along the inputs and across the ends of rows, whichever way the source is stored.
    pub(crate) fn to_nf4(&self) -> Result<Self> {
        let cpu = Cpu::fastest();
        let [count, outputs, inputs] = self.shape;
        let mut scales = vec![0.0; (count * outputs * inputs).div_ceil(BLOCK)];
        // A task takes `BLOCK` rows, which are `inputs` whole blocks. A batch is whole matrices, rounded up to a task.
        let batch_rows = ((BATCH_VALUES / (outputs * inputs)).max(1) * outputs).next_multiple_of(BLOCK);
        let batch_blocks = batch_rows / BLOCK * inputs;
        let source_start = |batch: usize| (batch * batch_rows / outputs).min(count) * (self.bytes.len() / count);
        let bytes = Bytes::filled(scales.len() * BLOCK_BYTES, |codes| {
            let batches = codes.chunks_mut(batch_blocks * BLOCK_BYTES).zip(scales.chunks_mut(batch_blocks));
            for (batch, (codes, scales)) in batches.enumerate() {
                std::thread::scope(|scope| {
                    // The next batch is read from the disk while this one is rounded.
                    scope.spawn(|| self.bytes.populate(source_start(batch)..source_start(batch + 2)));
                    let tasks = codes.par_chunks_mut(inputs * BLOCK_BYTES).zip(scales.par_chunks_mut(inputs));
                    tasks.enumerate().for_each_init(Vec::new, |values, (task, (codes, scales))| {
                        let first_row = batch * batch_rows + task * BLOCK;
                        values.resize(BLOCK.min(count * outputs - first_row) * inputs, 0.0);
                        self.unpack_rows(cpu, first_row, values);
                        cpu.quantize_nf4(values, codes, scales);
                    });
                });
                self.bytes.release(source_start(batch)..source_start(batch + 1));
            }
            Ok(())
        })?;
        Ok(Self { shape: self.shape, transposed: false, bytes, values: Values::Nf4 { scales } })
    }

    /// Fills `out` with the stack's rows from `first` on, which may span several matrices.
    fn unpack_rows(&self, cpu: Cpu, mut first: usize, mut out: &mut [f32]) {
        let [_, outputs, inputs] = self.shape;
        while !out.is_empty() {
            let row = first % outputs;
            let rows = (outputs - row).min(out.len() / inputs);
            let (part, rest) = out.split_at_mut(rows * inputs);
            cpu.unpack(self.matrix(first / outputs).slice_rows(row..row + rows), part);
            first += rows;
            out = rest;
        }
    }
}

/// Transposes each `rows` by `cols` matrix in `values`.
pub(crate) fn transposed(values: &[f32], rows: usize, cols: usize) -> Vec<f32> {
    let cpu = Cpu::fastest();
    let mut out = vec![0.0; values.len()];
    for (matrix, out) in values.chunks(rows * cols).zip(out.chunks_mut(rows * cols)) {
        cpu.unpack(Matrix::dense(matrix, cols).t(), out);
    }
    out
}
