//! Attention over packed sequences: fused on tensor cores, or plain.

use std::sync::Arc;

use super::convert::Rows;
use super::indexer::UploadedSelection;
use super::launch::{Argument, Either, Launch, THREADS};
use super::{Buffer, Error, Gpu, Result, View, ViewMut};
use crate::{Attention, AttentionHeads, Dtype, Segment, SelectedKeys};

/// The head sizes that `attention_fused.cu` has kernels for.
pub(crate) const FUSED_SIZES: [usize; 5] = [64, 80, 128, 256, 512];
/// As in `attention_cached.cu`.
const LARGEST_CACHED_HEAD: usize = 512;

/// A problem whose segments have been uploaded. It encodes as `Attention` in `attention.cuh`.
struct Uploaded<'a> {
    problem: &'a Attention,
    offsets: Arc<Buffer<u32>>,
    spans: Option<Arc<Buffer<u32>>>,
    selected: UploadedSelection,
    queries: usize,
    keys: usize,
}

impl Argument for Uploaded<'_> {
    fn encode(&self, words: &mut Vec<u64>) {
        let Attention { shape: AttentionHeads { heads, kv_heads, head_dim, scale }, ref mask, ref segments } =
            *self.problem;
        let count = segments.len();
        for (side, rows) in [self.queries, self.keys].into_iter().enumerate() {
            (self.offsets.view().slice(side * (count + 1)..(side + 1) * (count + 1)), count, rows).encode(words);
        }
        let window = mask.window.map_or(self.keys, |window| window.min(self.keys));
        ([heads, kv_heads, head_dim], scale).encode(words);
        (mask.causal, window, self.spans.as_deref().map(Buffer::view), mask.bidirectional_spans.len()).encode(words);
        self.selected.encode(words);
    }
}

impl Uploaded<'_> {
    fn query_vectors(&self) -> usize {
        self.queries * self.problem.shape.heads
    }

    /// Launches a block for each tile of queries or keys (as `rows` selects) and each head. Heads are padded to `size`.
    fn fused<'a>(
        &self,
        gpu: &Gpu,
        kernel: &'a str,
        size: usize,
        rows: fn(&Segment) -> usize,
        heads: usize,
    ) -> Result<Launch<'a>> {
        let tiling = gpu.tiling(kernel)?;
        let tiles: usize = self.problem.segments.iter().map(|segment| rows(segment).div_ceil(tiling.rows)).sum();
        let launch = Launch::tiled(kernel, tiles * heads * size.div_ceil(tiling.cols), tiling);
        Ok(launch.shape([self.queries, self.problem.shape.heads, self.problem.shape.head_dim]))
    }
}

/// The name of the fused kernel for this head size and `pass`, and the size to which that kernel pads a head.
pub(crate) fn fused_kernel(head_dim: usize, pass: &str) -> Option<(String, usize)> {
    let size = FUSED_SIZES.into_iter().find(|&size| head_dim <= size && head_dim.is_multiple_of(2))?;
    Some((format!("attention_{size}_{pass}"), size))
}

impl Gpu {
    /// Writes `out`, shaped like `q`, and `logsumexp`, [queries, heads]: each softmax's log-denominator.
    ///
    /// `q`: [queries, heads * head_dim]; `k` and `v`: [keys, kv_heads * head_dim].
    pub fn attention(
        &self,
        problem: &Attention,
        [q, k, v]: [View; 3],
        dtype: Dtype,
        out: ViewMut,
        logsumexp: ViewMut,
    ) -> Result<()> {
        let uploaded = self.uploaded(problem, [q, k, v])?;
        let out = out.blank();
        let logsumexp = logsumexp.blank();
        assert!(out.len == q.len && logsumexp.len == uploaded.query_vectors());
        if let Some((kernel, size)) = self.trusted_fused(problem, dtype, "forward", &[out.address]) {
            let rounded = self.heads_in_bf16([q, k, v], problem.shape.head_dim)?;
            let launch = uploaded.fused(self, &kernel, size, |segment| segment.queries, problem.shape.heads)?;
            let [q, k, v] = views_of(&rounded).map(View::bf16_bits);
            return self.launch(launch.flops(problem.flops(2)), &[&uploaded, &q, &k, &v, &Either(out), &logsumexp]);
        }
        let rounded = self.heads_in_f32([q, k, v], problem.shape.head_dim, dtype)?;
        let [q, k, v] = views_of(&rounded);
        let launch = Launch::warp_per_row("plain_attention_forward", uploaded.query_vectors()).flops(problem.flops(2));
        self.through_f32([out], |[out]| self.launch(launch, &[&uploaded, &q, &k, &v, &out, &logsumexp]))
    }

    /// Adds to the gradients of `q`, `k` and `v`, given what [`Gpu::attention`] wrote and the gradient of `out`.
    pub fn attention_backward(
        &self,
        problem: &Attention,
        [q, k, v]: [View; 3],
        dtype: Dtype,
        [out, logsumexp, d_out]: [View; 3],
        [dq, dk, dv]: [ViewMut; 3],
    ) -> Result<()> {
        let uploaded = self.uploaded(problem, [q, k, v])?;
        let head_dim = problem.shape.head_dim;
        let vectors = uploaded.query_vectors();
        let inputs = [q, k, v, d_out];
        assert!(
            [out.len, d_out.len, dq.len] == [q.len; 3] && [dk.len, dv.len] == [k.len; 2] && logsumexp.len == vectors
        );
        let mut means = self.allocate::<f32>(vectors)?;
        let outputs = [dq.address, dk.address, dv.address];
        let [query_flops, key_flops] = [3, 4].map(|products| problem.flops(products));
        if let Some((kernel, size)) = self.trusted_fused(problem, dtype, "backward", &outputs) {
            let rounded = self.heads_in_bf16(inputs, head_dim)?;
            let saved = (views_of::<4>(&rounded).map(View::bf16_bits), logsumexp, means.view());
            let [for_queries, for_keys] = ["q", "kv"].map(|side| format!("{kernel}_{side}"));
            let launch = uploaded.fused(self, &for_queries, size, |segment| segment.queries, problem.shape.heads)?;
            self.launch(launch.flops(query_flops), &[&uploaded, &saved, &Either(out), &Either(dq)])?;
            let launch = uploaded.fused(self, &for_keys, size, |segment| segment.keys, problem.shape.kv_heads)?;
            return self.launch(launch.flops(key_flops), &[&uploaded, &saved, &Either(dk), &Either(dv)]);
        }
        let launch = Launch::per_row("attention_means", vectors, head_dim);
        self.launch(launch, &[&Either(out), &Either(d_out), &(vectors as u64), &head_dim, &means.blank()])?;
        let rounded = self.heads_in_f32(inputs, head_dim, dtype)?;
        let saved = (views_of::<4>(&rounded), logsumexp, means.view());
        self.through_f32([dq, dk, dv], |[dq, dk, dv]| {
            let launch = Launch::warp_per_row("plain_attention_backward_q", vectors);
            self.launch(launch.flops(query_flops), &[&uploaded, &saved, &dq])?;
            let launch = Launch::warp_per_row("plain_attention_backward_kv", k.rows(head_dim));
            self.launch(launch.flops(key_flops), &[&uploaded, &saved, &dk, &dv])
        })
    }

    /// Writes `out`, shaped like `q`. `spans`: [queries, 2], the first row of each query's keys, and their number.
    pub fn cached_attention(
        &self,
        shape: AttentionHeads,
        spans: View<u32>,
        selected: Option<&SelectedKeys>,
        [q, k, v]: [View; 3],
        out: ViewMut,
    ) -> Result<()> {
        let AttentionHeads { heads, kv_heads, head_dim, scale } = shape;
        let queries = q.rows(heads * head_dim);
        let rows = k.rows(kv_heads * head_dim);
        assert!(out.len == q.len && v.len == k.len && spans.len == 2 * queries && heads.is_multiple_of(kv_heads));
        if head_dim > LARGEST_CACHED_HEAD {
            return Err(Error::Message(format!(
                "a GPU generates with heads of up to {LARGEST_CACHED_HEAD}; set model.device = \"cpu\""
            )));
        }
        let [q, k, v] = [q, k, v].map(Either);
        let out = Either(out.blank());
        let launch = Launch::new("cached_attention", queries * heads, THREADS);
        let selected = self.upload_selection(selected, queries)?;
        self.launch(launch, &[&q, &k, &v, &spans, &selected, &rows, &heads, &kv_heads, &head_dim, &scale, &out])
    }

    /// The fused kernel, if it may be used. It writes pairs of values, so the `outputs` must be aligned to 8 bytes.
    fn trusted_fused(&self, problem: &Attention, dtype: Dtype, pass: &str, outputs: &[u64]) -> Option<(String, usize)> {
        let suits = dtype == Dtype::Bf16 && outputs.iter().all(|address| address.is_multiple_of(8));
        fused_kernel(problem.shape.head_dim, pass).filter(|(kernel, _)| suits && self.trusts(kernel))
    }

    fn uploaded<'a>(&self, problem: &'a Attention, [q, k, v]: [View; 3]) -> Result<Uploaded<'a>> {
        let Attention { shape: AttentionHeads { heads, kv_heads, head_dim, .. }, ref mask, ref segments } = *problem;
        let queries = q.rows(heads * head_dim);
        let keys = k.rows(kv_heads * head_dim);
        for segment in segments {
            let fewest_keys = if mask.causal { segment.queries } else { segment.queries.min(1) };
            assert!(segment.keys >= fewest_keys, "a query sees no key");
        }
        assert!(
            q.len == problem.q_len() && k.len == problem.k_len() && v.len == k.len && heads.is_multiple_of(kv_heads)
        );
        assert!(mask.window != Some(0), "a query sees no key");
        let spans =
            Vec::from_iter(mask.bidirectional_spans.iter().flat_map(|span| [span.start as u32, span.end as u32]));
        let spans = (!spans.is_empty()).then(|| self.upload_once(spans)).transpose()?;
        let selected = self.upload_selection(mask.selected.as_ref(), queries)?;
        Ok(Uploaded { problem, offsets: self.starts_of(segments)?, spans, selected, queries, keys })
    }

    fn heads_in_bf16<'a, const N: usize>(&self, all: [View<'a>; N], width: usize) -> Result<Vec<Rows<'a>>> {
        all.into_iter().map(|x| self.rows_in_bf16(x, width, width.next_multiple_of(8))).collect()
    }

    fn heads_in_f32<'a, const N: usize>(
        &self,
        all: [View<'a>; N],
        width: usize,
        dtype: Dtype,
    ) -> Result<Vec<Rows<'a>>> {
        all.into_iter().map(|x| self.rows_in_f32(x, width, dtype)).collect()
    }
}

fn views_of<'a, const N: usize>(all: &'a [Rows]) -> [View<'a>; N] {
    std::array::from_fn(|index| all[index].view())
}
