use super::softmax::softmax;
use crate::{IndexedSequence, Indexer, IndexerInputs, SelectedKeys};

pub fn select_keys(problem: &Indexer, inputs: IndexerInputs<&[f32]>) -> SelectedKeys {
    let Indexer { heads, head_dim, pool_size, budget, .. } = *problem;
    let mut bits = Vec::new();
    let mut rows = 0..;
    for &IndexedSequence { first_key, segment } in &problem.sequences {
        let pooled = |pool: usize, channel: usize| -> f64 {
            let at = |member: usize| (first_key + pool * pool_size + member) * head_dim + channel;
            let logit =
                |member| f64::from(inputs.gates[at(member)] + inputs.position_biases[member * head_dim + channel]);
            let (weights, _) = softmax(&Vec::from_iter((0..pool_size).map(logit)));
            weights.iter().enumerate().map(|(member, weight)| weight * f64::from(inputs.keys[at(member)])).sum()
        };
        let pools = (0..segment.keys / pool_size).map(|pool| Vec::from_iter((0..head_dim).map(|at| pooled(pool, at))));
        let pools = Vec::from_iter(pools);
        for (query, row) in (0..segment.queries).zip(rows.by_ref()) {
            let term = |pool: &[f64], head: usize| {
                let q = &inputs.q[(row * heads + head) * head_dim..];
                let product: f64 = pool.iter().zip(q).map(|(key, &q)| key * f64::from(q)).sum();
                f64::from(inputs.weights[row * heads + head]) * product.max(0.0)
            };
            let seen = &pools[..problem.pools_seen(segment, query)];
            let scores =
                Vec::from_iter(seen.iter().map(|pool| (0..heads).fold(0.0, |sum, head| sum + term(pool, head))));
            let mut order = Vec::from_iter(0..scores.len());
            order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            let mut words = vec![u32::MAX; problem.words()];
            order.iter().skip(budget).for_each(|pool| words[pool / 32] ^= 1 << (pool % 32));
            bits.extend(words);
        }
    }
    problem.selection(bits)
}
