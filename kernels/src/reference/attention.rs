use super::softmax::softmax;
use crate::{
    Attention, AttentionGradients, AttentionHeads, AttentionInputs, AttentionMask, Dtype, Segment, SelectedKeys,
};

/// One head of one query: its offset in `q`, the offsets in `k` of the keys that it sees, and its softmax over them.
struct Query {
    at: usize,
    keys: Vec<usize>,
    weights: Vec<f64>,
    logsumexp: f64,
}

fn dot(a: &[f32], b: &[f32], length: usize) -> f64 {
    (0..length).map(|i| f64::from(a[i]) * f64::from(b[i])).sum()
}

fn queries(problem: &Attention, inputs: AttentionInputs) -> Vec<Query> {
    let AttentionHeads { heads, kv_heads, head_dim: dim, scale } = problem.shape;
    let mut queries = Vec::new();
    for placed in problem.placed_segments() {
        for query in 0..placed.segment.queries {
            for head in 0..heads {
                let at = ((placed.first_query + query) * heads + head) * dim;
                let key_at = |key| ((placed.first_key + key) * kv_heads + problem.kv_head(head)) * dim;
                let is_selected =
                    |&key: &usize| problem.mask.selected.iter().all(|all| all.has(placed.first_query + query, key));
                let keys: Vec<usize> = problem.visible(placed, query).filter(is_selected).map(key_at).collect();
                let score = |&key: &usize| dot(&inputs.q[at..], &inputs.k[key..], dim) * f64::from(scale);
                let (weights, logsumexp) = softmax(&keys.iter().map(score).collect::<Vec<_>>());
                queries.push(Query { at, keys, weights, logsumexp });
            }
        }
    }
    queries
}

/// Ignores the dtype, and rounds nothing to bf16.
pub fn attention(problem: &Attention, inputs: AttentionInputs, _: Dtype, out: &mut [f32], logsumexp: &mut [f32]) {
    for (query, logsumexp) in queries(problem, inputs).iter().zip(logsumexp) {
        *logsumexp = query.logsumexp as f32;
        for i in 0..problem.shape.head_dim {
            let terms =
                query.keys.iter().zip(&query.weights).map(|(key, weight)| weight * f64::from(inputs.v[key + i]));
            out[query.at + i] = terms.sum::<f64>() as f32;
        }
    }
}

/// Ignores the dtype too, and recomputes the softmax instead of reading the saved logsumexp.
pub fn attention_backward(
    problem: &Attention,
    inputs: AttentionInputs,
    _: Dtype,
    [out, _, d_out]: [&[f32]; 3],
    gradients: AttentionGradients,
) {
    let dim = problem.shape.head_dim;
    for Query { at, keys, weights, .. } in queries(problem, inputs) {
        let d_weights: Vec<f64> = keys.iter().map(|&key| dot(&d_out[at..], &inputs.v[key..], dim)).collect();
        let mean = dot(&d_out[at..], &out[at..], dim);
        for ((key, weight), d_weight) in keys.into_iter().zip(weights).zip(d_weights) {
            let d_score = (weight * (d_weight - mean)) as f32 * problem.shape.scale;
            for i in 0..dim {
                gradients.q[at + i] += d_score * inputs.k[key + i];
                gradients.k[key + i] += d_score * inputs.q[at + i];
                gradients.v[key + i] += weight as f32 * d_out[at + i];
            }
        }
    }
}

/// Runs [`attention`] for each query, on the rows of the cache that `spans` lists for that query.
pub fn cached_attention(
    shape: AttentionHeads,
    spans: &[u32],
    selected: Option<&SelectedKeys>,
    inputs: AttentionInputs,
    out: &mut [f32],
) {
    let AttentionHeads { heads, kv_heads, head_dim, .. } = shape;
    let rows = inputs.q.chunks(heads * head_dim).zip(out.chunks_mut(heads * head_dim));
    for (query, ((q, out), span)) in rows.zip(spans.chunks(2)).enumerate() {
        let keys = Vec::from_iter((0..span[1] as usize).filter(|&key| selected.is_none_or(|all| all.has(query, key))));
        let width = kv_heads * head_dim;
        let [k, v] = [inputs.k, inputs.v].map(|cache| {
            Vec::from_iter(keys.iter().flat_map(|key| &cache[(span[0] as usize + key) * width..][..width]).copied())
        });
        let segments = vec![Segment { queries: 1, keys: keys.len() }];
        let one = Attention { shape, mask: AttentionMask::default(), segments };
        attention(&one, AttentionInputs { q, k: &k, v: &v }, Dtype::F32, out, &mut vec![0.0; heads]);
    }
}
