//! Rounds a frozen weight to NF4, a few rows at a time.

use rayon::prelude::*;
use vlft_kernels::Cpu;
use vlft_kernels::format::nf4::{BLOCK, BLOCK_BYTES};

use crate::frozen::{Frozen, Values};
use crate::tensors::Bytes;

/// The source is released after about this many values, so a large tensor is never resident whole.
const RELEASE_VALUES: usize = 1 << 24;

impl Frozen {
    /// Blocks run along the inputs and across row ends, whichever way the source is stored.
    pub(crate) fn to_nf4(&self) -> Self {
        let cpu = Cpu::fastest();
        let [count, outputs, inputs] = self.shape;
        let mut scales = vec![0.0; (count * outputs * inputs).div_ceil(BLOCK)];
        let len = scales.len() * BLOCK_BYTES;
        let source = self.stored_bytes();
        let mut words = vec![0f32; len / size_of::<f32>()];
        let codes: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        // A task takes `BLOCK` rows, which are `inputs` whole blocks. A batch of tasks ends at a matrix's end.
        let matrices = (RELEASE_VALUES / (outputs * inputs)).max(1);
        let batch_rows = (matrices * outputs).next_multiple_of(BLOCK);
        let batch_blocks = batch_rows / BLOCK * inputs;
        let batches = codes.chunks_mut(batch_blocks * BLOCK_BYTES).zip(scales.chunks_mut(batch_blocks));
        let done = |batches: usize| (batches * batch_rows / outputs).min(count) * (source.len() / count);
        for (batch, (codes, scales)) in batches.enumerate() {
            std::thread::scope(|scope| {
                // The disk works on the next batch meanwhile.
                scope.spawn(|| source.populate(done(batch)..done(batch + 2)));
                let tasks = codes.par_chunks_mut(inputs * BLOCK_BYTES).zip(scales.par_chunks_mut(inputs));
                tasks.enumerate().for_each_init(Vec::new, |values, (task, (codes, scales))| {
                    let first = batch * batch_rows + task * BLOCK;
                    values.resize(BLOCK.min(count * outputs - first) * inputs, 0.0);
                    self.unpack_rows(cpu, first, values);
                    cpu.quantize_nf4(values, codes, scales);
                });
            });
            source.release(done(batch)..done(batch + 1));
        }
        let codes = Bytes::Owned(words.into(), len);
        Self { shape: self.shape, transposed: false, values: Values::Nf4 { codes, scales } }
    }

    /// Fills `out` with the stack's rows from `first` on, which may span several matrices.
    fn unpack_rows(&self, cpu: Cpu, mut first: usize, mut out: &mut [f32]) {
        let [_, outputs, inputs] = self.shape;
        while !out.is_empty() {
            let row = first % outputs;
            let rows = (outputs - first % outputs).min(out.len() / inputs);
            let (part, rest) = out.split_at_mut(rows * inputs);
            cpu.unpack(self.matrix(first / outputs).slice_rows(row..row + rows), part);
            (first, out) = (first + rows, rest);
        }
    }
}
