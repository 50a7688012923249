//! The case of sparse attention's indexer, for the CPU and a GPU alike.

use super::harness::{Case, KernelTest, on_host};
use super::samples::Sample;
#[cfg(feature = "cuda")]
use super::upload::OnGpu;
use crate::{Cost, IndexedSequence, Indexer, IndexerInputs, Segment, SelectedKeys};

/// `segments` has the number of queries and of keys in each sequence. As in a KV cache, there are gaps between them.
pub(super) fn check(test: &mut impl KernelTest, [heads, head_dim]: [usize; 2], budget: usize, segments: &[[usize; 2]]) {
    let pool_size = 4;
    let mut rows = 0;
    let sequences = Vec::from_iter(segments.iter().map(|&[queries, keys]| {
        rows += 3 + keys;
        IndexedSequence { first_key: rows - keys, segment: Segment { queries, keys } }
    }));
    let problem = &Indexer { heads, head_dim, pool_size, budget, sequences };
    // Small integers, and gates that leave one key of a pool: every score is then exact, and some tie.
    let mut integers = |len, range| {
        Sample::stored_as(test.storage(), test.random().values(len, range).into_iter().map(f32::round).collect())
    };
    let [q, weights, keys] = [problem.queries() * heads * head_dim, problem.queries() * heads, rows * head_dim]
        .map(|len| integers(len, 1.4));
    let gates = Sample::stored_as(keys.storage, integers(keys.len(), 1.4).iter().map(|gate| gate * 4096.0).collect());
    let biases = (0..pool_size * head_dim).map(|at| ((at / head_dim + at % head_dim) % pool_size) as f32 * 1024.0);
    let inputs = IndexerInputs { q, weights, keys, gates, position_biases: Sample::new(biases.collect()) };

    let pools = 32 * problem.words();
    let as_floats = |selected: SelectedKeys| {
        let has = |at: usize| f32::from(selected.has(at / pools, at % pools * pool_size));
        Vec::from_iter((0..problem.queries() * pools).map(has))
    };
    let case = Case::writing("select_pools", &format!("{} queries, {heads} heads of {head_dim}", problem.queries()));
    let cost = Cost::once(2 * inputs.q.len() * problem.most_pools(), 0);
    test.check(
        Case { tolerance: 0.0, f32_outputs: 1, ..case.on_cpu("select_keys", 0.0, cost) },
        [problem.queries() * pools],
        |cpu, [out]| out.copy_from_slice(&as_floats(on_host!(cpu, select_keys(problem, inputs.map(|all| &all[..]))))),
        #[cfg(feature = "cuda")]
        |gpu, [out]| {
            let IndexerInputs { q, weights, keys, gates, position_biases } = inputs.map(|sample| sample.on(gpu));
            let inputs = IndexerInputs {
                q: q?,
                weights: weights?,
                keys: keys?,
                gates: gates?,
                position_biases: position_biases?,
            };
            gpu.copy(gpu.upload(&as_floats(gpu.select_keys(problem, inputs)?))?.view(), out)
        },
    );
}
