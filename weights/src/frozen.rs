//! A frozen weight, in the format that the matmul reads.

use bytemuck::cast_slice;
use vlft_kernels::format::affine::{Coding, Shuffle};
use vlft_kernels::format::{Affine, Fp4};
use vlft_kernels::{Cpu, Elements, Matrix};

use crate::tensors::Bytes;

/// A stack of matrices: one, or a layer's experts.
pub struct Frozen {
    /// [matrices, outputs, inputs]
    pub(crate) shape: [usize; 3],
    /// Each matrix is stored as [inputs, outputs].
    pub(crate) transposed: bool,
    pub(crate) values: Values,
}

pub(crate) enum Values {
    F32(Bytes),
    Bf16(Bytes),
    F16(Bytes),
    Fp8 {
        codes: Bytes,
        scales: Vec<f32>,
        block: [usize; 2],
    },
    Nf4 {
        codes: Bytes,
        scales: Vec<f32>,
    },
    /// See [`Affine`].
    Integers {
        bits: usize,
        codes: Bytes,
        group: usize,
        coding: Coding,
        lines: Vec<u32>,
        shuffle: Option<(Vec<u16>, usize)>,
    },
    Nvfp4 {
        codes: Bytes,
        scales: Vec<u8>,
        factors: Vec<f32>,
    },
}

impl Frozen {
    /// `shape`: [matrices, outputs, inputs]
    pub fn from_values(values: Vec<f32>, shape: [usize; 3]) -> Self {
        assert_eq!(values.len(), shape.iter().product::<usize>());
        let len = size_of_val(values.as_slice());
        Self { shape, transposed: false, values: Values::F32(Bytes::Owned(values.into(), len)) }
    }

    /// [matrices, outputs, inputs]
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    /// The whole stack, as stored.
    pub fn elements(&self) -> Elements<'_> {
        match &self.values {
            Values::F32(bytes) => Elements::F32(cast_slice(bytes)),
            Values::Bf16(bytes) => Elements::Bf16(cast_slice(bytes)),
            Values::F16(bytes) => Elements::F16(cast_slice(bytes)),
            Values::Fp8 { codes, scales, block } => Elements::Fp8 { codes, scales, block: *block },
            Values::Nf4 { codes, scales } => Elements::Nf4 { codes, scales },
            &Values::Integers { bits, ref codes, group, coding, ref lines, ref shuffle } => {
                let shuffle = shuffle.as_ref().map(|(groups, band_rows)| Shuffle { groups, band_rows: *band_rows });
                Elements::Affine(Affine { bits, codes, group, coding, lines, shuffle })
            }
            Values::Nvfp4 { codes, scales, factors } => Elements::Fp4(Fp4 { codes, scales, factors }),
        }
    }

    /// Each matrix as [outputs, inputs].
    pub fn matrices(&self) -> impl Iterator<Item = Matrix<'_>> {
        (0..self.shape[0]).map(|index| self.matrix(index))
    }

    pub(crate) fn matrix(&self, index: usize) -> Matrix<'_> {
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

    /// Reads the stored values into memory now, in order, and not page by page in the first step.
    pub fn populate(&self) {
        self.stored_bytes().populate(0..self.stored_bytes().len());
    }

    /// Takes what has been read of the shard out of resident memory, until it is touched again.
    pub fn release(&self) {
        self.stored_bytes().release(0..self.stored_bytes().len());
    }

    /// All values, as [matrices, outputs, inputs].
    pub fn values(&self) -> Vec<f32> {
        let cpu = Cpu::fastest();
        let size = self.shape[1] * self.shape[2];
        let mut values = vec![0.0; self.shape[0] * size];
        self.matrices().zip(values.chunks_mut(size)).for_each(|(matrix, out)| cpu.unpack(matrix, out));
        values
    }

    /// The values or codes: in the shard, unless they were rearranged while loading.
    pub(crate) fn stored_bytes(&self) -> &Bytes {
        match &self.values {
            Values::F32(bytes) | Values::Bf16(bytes) | Values::F16(bytes) => bytes,
            Values::Fp8 { codes, .. } | Values::Nf4 { codes, .. } => codes,
            Values::Integers { codes, .. } | Values::Nvfp4 { codes, .. } => codes,
        }
    }
}
