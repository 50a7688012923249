// Sparse attention's indexer, as kernels/src/indexer.rs defines it. A launch takes one sequence.
#include "common.cuh"

struct Indexer {
    FIELD int heads;
    FIELD int head_dim;
    FIELD int pool_size;
    FIELD int budget;
    // The sequence's whole pools, and the words of a query's bits.
    FIELD int pools;
    FIELD int words;
};

// Writes `pools`, [head_dim, pools], so that neighbouring threads of `select_pools` read neighbouring values.
KERNEL pool_keys(Indexer problem, Input keys, Input gates, const float* position_biases, float* pools) {
    int size = problem.head_dim;
    FOR_EACH(at, i64(problem.pools) * size) {
        i64 pool = at / size, first = pool * problem.pool_size * size;
        int channel = at % size;
        float largest = LOWEST, sum = 0.0f, total = 0.0f;
        ROLLED for (int i = channel; i < problem.pool_size * size; i += size) {
            float logit = gates[first + i] + position_biases[i], larger = fmaxf(largest, logit);
            float rescale = expf(largest - larger), weight = expf(logit - larger);
            largest = larger, sum = rescale * sum + weight * keys[first + i], total = rescale * total + weight;
        }
        pools[i64(channel) * problem.pools + pool] = sum / total;
    }
}

// Σₕ weightₕ · relu(qₕ · pool), for some heads at a time, so that a value of the pool is loaded once for all of them.
INLINE float score(const Indexer& problem, Input q, Input weights, const float* pool) {
    constexpr int AT_ONCE = 8;
    float sum = 0.0f;
    ROLLED for (int first = 0; first < problem.heads; first += AT_ONCE) {
        float products[AT_ONCE] = {};
        ROLLED for (int col = 0; col < problem.head_dim; col += QUAD) {
            int count = problem.head_dim - col;
            Quad key = QUAD_OF(i, i < count ? pool[i64(col + i) * problem.pools] : 0.0f);
            UNROLL for (int h = 0; h < AT_ONCE; ++h) {
                if (first + h < problem.heads) products[h] += dot(key, q.quad((first + h) * problem.head_dim + col, count));
            }
        }
        UNROLL for (int h = 0; h < AT_ONCE; ++h) {
            if (first + h < problem.heads) sum += weights[first + h] * fmaxf(products[h], 0.0f);
        }
    }
    return sum;
}

// A block takes one query, the first of which is at `position`. It ranks the pools by their score and then by their
// number, and finds the rank of the last selected one bit by bit.
KERNEL select_pools(Indexer problem, Input q, Input weights, const float* pools, int position, float* all_scores,
                    u32* bits) {
    i64 query = blockIdx.x;
    int seen = (position + query + 1) / problem.pool_size, number_bits = 1;
    while (seen >> number_bits) ++number_bits;
    // A thread reads only the scores that it has written.
    float* scores = all_scores + query * problem.pools;
    auto rank = [&](int pool) { return u64(total_order(scores[pool]) ^ 0x80000000u) << number_bits | (seen - pool); };
    u64 lowest_selected = 0;
    if (seen > problem.budget) {
        Input own_q = q + query * problem.heads * problem.head_dim, own_weights = weights + query * problem.heads;
        ROLLED FOR_COLS(pool, seen) scores[pool] = score(problem, own_q, own_weights, pools + pool);
        ROLLED for (int bit = 31 + number_bits; bit >= 0; --bit) {
            u64 trial = lowest_selected | u64(1) << bit;
            float count = 0.0f;
            ROLLED FOR_COLS(pool, seen) count += rank(pool) >= trial;
            if (across_team(count, Plus()) >= problem.budget) lowest_selected = trial;
        }
    }
    ROLLED FOR_COLS(pool, problem.words * WARP) {
        u32 word = __ballot_sync(ALL_LANES, seen <= problem.budget || pool >= seen || rank(pool) >= lowest_selected);
        if (lane() == 0) bits[query * problem.words + pool / WARP] = word;
    }
}
