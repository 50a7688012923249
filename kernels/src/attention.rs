//! The parameters of attention, and which keys each query sees.

use std::ops::Range;

/// One packed sequence. It has `keys` positions, of which the last `queries` have a query.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub queries: usize,
    pub keys: usize,
}

impl Segment {
    /// A sequence with a query at every position.
    pub fn whole(length: usize) -> Self {
        Self { queries: length, keys: length }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionHeads {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// The factor on the scores.
    pub scale: f32,
}

impl AttentionHeads {
    /// With the usual scale, `1 / sqrt(head_dim)`.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self { heads, kv_heads, head_dim, scale: (head_dim as f32).sqrt().recip() }
    }
}

/// Which of its sequence's keys a query sees. They lie in one range, neither end of which moves back from query to query.
#[derive(Clone, Debug, Default)]
pub struct AttentionMask {
    pub causal: bool,
    /// A causal query sees no more than this many keys up to and with its own.
    pub window: Option<usize>,
    /// Rows of `k`, in order, within which a causal query also sees the later keys. Each lies in one sequence.
    pub bidirectional_spans: Vec<Range<usize>>,
    /// Of its range, a causal query without a window sees only these.
    pub selected: Option<SelectedKeys>,
}

/// For each query, a bit for each pool of consecutive keys in its sequence. Those past its own pool do not count.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SelectedKeys {
    pub(crate) pool_size: usize,
    /// For each query.
    pub(crate) words: usize,
    pub(crate) bits: Vec<u32>,
}

impl SelectedKeys {
    /// Whether the query in this row attends to the key at this position of its sequence.
    #[inline(always)]
    pub(crate) fn has(&self, query: usize, key: usize) -> bool {
        self.has_pool(query, key / self.pool_size)
    }

    #[inline(always)]
    fn has_pool(&self, query: usize, pool: usize) -> bool {
        self.bits[query * self.words + pool / 32] >> (pool % 32) & 1 == 1
    }

    /// Sets a query's scores of the other keys to minus infinity. The `scores` start with its sequence's first key.
    #[inline(always)]
    pub(crate) fn hide_others(&self, query: usize, scores: &mut [f32]) {
        for (pool, scores) in scores.chunks_mut(self.pool_size).enumerate() {
            if !self.has_pool(query, pool) {
                scores.fill(f32::NEG_INFINITY);
            }
        }
    }
}

/// Scaled dot-product attention over packed sequences, which do not attend to each other.
#[derive(Clone, Debug)]
pub struct Attention {
    pub shape: AttentionHeads,
    pub mask: AttentionMask,
    pub segments: Vec<Segment>,
}

/// A segment, with its first row in `q` and in `k`.
#[derive(Clone, Copy)]
pub(crate) struct PlacedSegment {
    pub(crate) segment: Segment,
    pub(crate) first_query: usize,
    pub(crate) first_key: usize,
}

impl Attention {
    pub(crate) fn q_len(&self) -> usize {
        self.segments.iter().map(|segment| segment.queries).sum::<usize>() * self.shape.heads * self.shape.head_dim
    }

    pub(crate) fn k_len(&self) -> usize {
        self.segments.iter().map(|segment| segment.keys).sum::<usize>() * self.shape.kv_heads * self.shape.head_dim
    }

    /// The FLOPs of `products` matrix products of the size of `Q Kᵀ`, without the scores that the mask hides.
    pub fn flops(&self, products: usize) -> usize {
        let scores = |placed: PlacedSegment| -> usize {
            (0..placed.segment.queries).map(|query| self.visible(placed, query).len()).sum()
        };
        2 * products * self.placed_segments().map(scores).sum::<usize>() * self.shape.heads * self.shape.head_dim
    }

    pub(crate) fn describe(&self) -> String {
        let AttentionHeads { heads, head_dim, .. } = self.shape;
        let queries = self.q_len() / heads / head_dim;
        format!("{queries} queries in {} sequences, {heads} heads of {head_dim}", self.segments.len())
    }

    /// The positions of the keys that a segment's `query`-th query sees.
    pub(crate) fn visible(
        &self,
        PlacedSegment { segment, first_key, .. }: PlacedSegment,
        query: usize,
    ) -> Range<usize> {
        let AttentionMask { causal, window, bidirectional_spans: spans, .. } = &self.mask;
        if !causal {
            return 0..segment.keys;
        }
        let position = segment.keys - segment.queries + query;
        let row = first_key + position;
        let span = spans.get(spans.partition_point(|span| span.end <= row)).filter(|span| span.contains(&row));
        let start = window.map_or(0, |window| (position + 1).saturating_sub(window));
        start..span.map_or(position + 1, |span| span.end - first_key)
    }

    pub(crate) fn kv_head(&self, head: usize) -> usize {
        head / (self.shape.heads / self.shape.kv_heads)
    }

    pub(crate) fn placed_segments(&self) -> impl Iterator<Item = PlacedSegment> {
        self.segments.iter().scan((0, 0), |next, &segment| {
            let (first_query, first_key) = *next;
            *next = (first_query + segment.queries, first_key + segment.keys);
            Some(PlacedSegment { segment, first_query, first_key })
        })
    }
}

/// `q`: [queries, heads * head_dim]; `k` and `v`: [keys, kv_heads * head_dim].
#[derive(Clone, Copy)]
pub struct AttentionInputs<'a> {
    pub q: &'a [f32],
    pub k: &'a [f32],
    pub v: &'a [f32],
}

/// The gradients of [`AttentionInputs`], in the same shapes.
pub struct AttentionGradients<'a> {
    pub q: &'a mut [f32],
    pub k: &'a mut [f32],
    pub v: &'a mut [f32],
}

#[cfg(test)]
mod tests {
    use super::*;

    /// transformers' mask for such layers is `(causal or same image) and within the window`.
    #[test]
    fn a_window_also_limits_an_images_own_tokens() {
        let mask =
            AttentionMask { causal: true, window: Some(3), bidirectional_spans: vec![0..2, 3..8], selected: None };
        let segments = vec![Segment::whole(2), Segment { queries: 6, keys: 7 }];
        let problem = Attention { shape: AttentionHeads::new(1, 1, 2), mask, segments };
        let second = problem.placed_segments().last().unwrap();
        assert_eq!(
            [0, 1, 2, 3, 4, 5].map(|query| problem.visible(second, query)),
            [0..6, 0..6, 1..6, 2..6, 3..6, 4..7]
        );
    }
}
