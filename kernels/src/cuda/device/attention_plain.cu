// Attention in f32 for any head size, written to be evidently right. The derivation is in attention.cuh.
//
// A warp has one vector of the output. It takes the other side's vectors 32 at a time: first a lane for each, to
// find their weights, then a lane for each dimension, to add them up.
#include "attention.cuh"

INLINE float dot(const float* a, const float* b, int size) {
    float sum = 0.0f;
    for (int i = 0; i < size; ++i) sum += a[i] * b[i];
    return sum;
}

// out = fade · out + the sum over the first `count` lanes j of j's weight · vectors[j · stride]
INLINE void add_weighted(float* out, float fade, float weight, const float* vectors, i64 stride, int count, int size) {
    __shared__ float of_team[THREADS / WARP][WARP];
    float* weights = of_team[threadIdx.y];
    weights[lane()] = weight;
    __syncwarp();
    FOR_COLS(i, size) {
        float sum = 0.0f;
        for (int j = 0; j < min(count, WARP); ++j) sum += weights[j] * vectors[j * stride + i];
        out[i] = fade * out[i] + sum;
    }
    __syncwarp();
}

// The warp's vector of `out`, which is f32 and holds zeros if it was blank.
INLINE float* own_vector(Sum out, int size) {
    float* vector = out.values + team_row() * size;
    if (out.blank) FOR_COLS(i, size) vector[i] = 0.0f;
    return vector;
}

// The keys that the warp's query sees: how many, where the first starts, and the distance to the next.
struct Seen {
    int count;
    i64 start, stride;

    INLINE Seen(const Attention& problem) : stride(problem.kv_heads * problem.head_dim) {
        int row = team_row() / problem.heads, head = team_row() % problem.heads;
        Sequence sequence = problem.sequence(problem.queries.find<1>(row).group);
        count = sequence.visible(row - sequence.first_query);
        start = problem.key_vector(sequence.first_key, head / problem.sharing()) * problem.head_dim;
    }

    INLINE i64 at(int key) const { return start + key * stride; }
};

KERNEL plain_attention_forward(Attention problem, const float* q, const float* k, const float* v, float* out,
                               float* log_sums) {
    if (team_row() >= problem.query_vector(problem.queries.rows, 0)) return;
    int size = problem.head_dim;
    Seen seen(problem);
    float *sums = own_vector({out, false, true}, size), peak = -INFINITE, total = 0.0f;
    for (int first = 0; first < seen.count; first += WARP) {
        int key = first + lane();
        float score = key < seen.count ? dot(q + team_row() * size, k + seen.at(key), size) * problem.scale : -INFINITE;
        float new_peak = fmaxf(peak, across_lanes(score, Larger()));
        float fade = expf(peak - new_peak), weight = expf(score - new_peak);
        total = fade * total + across_lanes(weight, Plus());
        add_weighted(sums, fade, weight, v + seen.at(first), seen.stride, seen.count - first, size);
        peak = new_peak;
    }
    FOR_COLS(i, size) sums[i] /= total;
    if (lane() == 0) log_sums[team_row()] = peak + logf(total);
}

// Each query's dO · O, for the fused kernels as well.
KERNEL attention_means(Reals out, Reals d_out, i64 vectors, int size, float* means) {
    if (team_row() >= vectors) return;
    float sum = 0.0f;
    FOR_QUADS(col, size) {
        Quad a = out.quad(team_row() * size + col, size - col), b = d_out.quad(team_row() * size + col, size - col);
        UNROLL for (int i = 0; i < QUAD; ++i) sum += a[i] * b[i];
    }
    sum = across_team(sum, Plus());
    if (threadIdx.x == 0) means[team_row()] = sum;
}

struct Backward {
    const float *q, *k, *v, *d_out, *log_sums, *means;

    // P and dS for the `query`-th vector and the key that starts at `key_at`.
    INLINE float2 weights(const Attention& problem, i64 query, i64 key_at) const {
        int size = problem.head_dim;
        float p = expf(dot(q + query * size, k + key_at, size) * problem.scale - log_sums[query]);
        return {p, p * (dot(d_out + query * size, v + key_at, size) - means[query]) * problem.scale};
    }
};

KERNEL plain_attention_backward_q(Attention problem, Backward in, Sum dq) {
    if (team_row() >= problem.query_vector(problem.queries.rows, 0)) return;
    Seen seen(problem);
    float* sums = own_vector(dq, problem.head_dim);
    for (int first = 0; first < seen.count; first += WARP) {
        int key = first + lane();
        float ds = key < seen.count ? in.weights(problem, team_row(), seen.at(key)).y : 0.0f;
        add_weighted(sums, 1.0f, ds, in.k + seen.at(first), seen.stride, seen.count - first, problem.head_dim);
    }
}

KERNEL plain_attention_backward_kv(Attention problem, Backward in, Sum dk, Sum dv) {
    if (team_row() >= problem.key_vector(problem.keys.rows, 0)) return;
    int size = problem.head_dim, row = team_row() / problem.kv_heads, kv_head = team_row() % problem.kv_heads;
    Sequence sequence = problem.sequence(problem.keys.find<1>(row).group);
    float *key_sums = own_vector(dk, size), *value_sums = own_vector(dv, size);
    for (int head = kv_head * problem.sharing(); head < (kv_head + 1) * problem.sharing(); ++head) {
        for (int first = sequence.first_viewer(row - sequence.first_key); first < sequence.queries; first += WARP) {
            i64 vector = problem.query_vector(sequence.first_query + first, head);
            int count = sequence.queries - first;
            float2 weights = {};
            if (lane() < count) weights = in.weights(problem, vector + lane() * problem.heads, team_row() * size);
            add_weighted(value_sums, 1.0f, weights.x, in.d_out + vector * size, problem.heads * size, count, size);
            add_weighted(key_sums, 1.0f, weights.y, in.q + vector * size, problem.heads * size, count, size);
        }
    }
}
