//! The cases of the steps that only a GPU has: sorting the router's choices, and downloading.

use bytemuck::cast_slice;

use super::gpu_test::GpuTest;
use crate::reference;
use crate::self_test::harness::{Case, KernelTest};
use crate::self_test::rowwise;
use crate::self_test::samples::Routing;
use crate::self_test::upload::{OnGpu, as_integers, upload_as};

impl GpuTest<'_> {
    pub(super) fn routing(&mut self, tokens: usize, experts: usize, top_k: usize) {
        let (choices, weights) = rowwise::routing(self, [tokens, experts, top_k], 0.0);
        let sorted = Routing::sorted(&choices, experts, top_k);
        let case = Case::writing("sort_choices", &format!("{tokens} tokens, {top_k} of {experts} experts"));
        self.check(
            Case { tolerance: 0.0, ..case },
            [experts + 1, choices.len(), choices.len(), choices.len()],
            |_, [offsets, tokens, rows, sorted_weights]| {
                for (out, list) in [(offsets, &sorted.gpu_offsets), (tokens, &sorted.tokens), (rows, &sorted.rows)] {
                    out.copy_from_slice(cast_slice(list));
                }
                reference::scatter_rows(&weights, &sorted.rows, 1, sorted_weights);
            },
            |gpu, [offsets, tokens, rows, sorted_weights]| {
                let lists = [offsets, tokens, rows].map(as_integers);
                gpu.sort_choices(choices.on(gpu)?, weights.on(gpu)?, top_k, lists, sorted_weights)
            },
        );
    }

    /// A download that directly follows a queue of launches must return what the last launch wrote.
    pub(super) fn download(&mut self, len: usize) {
        const LAUNCHES: u8 = 8;
        let x = self.activations(len, 1.0);
        self.check(
            Case::writing("download", &format!("{len} values")),
            [len - 1],
            |_, [out]| reference::add_scaled(&x[1..], LAUNCHES.into(), out),
            |gpu, [out]| {
                let mut scaled = gpu.allocate_in(x.storage, len)?;
                (1..=LAUNCHES).try_for_each(|scale| gpu.add_scaled(x.on(gpu)?, scale.into(), scaled.blank()))?;
                let arrived = gpu.download_reals(scaled.view().slice(1..len))?;
                gpu.copy(upload_as(gpu, x.storage, &arrived)?.view(), out)
            },
        );
    }
}
