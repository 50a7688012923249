// Attention in f32 for any head size, written to be evidently right. The derivation is in attention.cuh.
//
// A warp computes one vector of the output, as a weighted sum of 32 input vectors at a time. First each lane finds one
// vector's weight, and then each lane sums one dimension.
#include "attention.cuh"

INLINE float dot(const float* a, const float* b, int size) {
    float sum = 0.0f;
    for (int i = 0; i < size; ++i) sum += a[i] * b[i];
    return sum;
}

// out = rescale · out + the sum over j < count of (lane j's `weight`) · vectors[j · stride]
INLINE void add_weighted(float* out, float rescale, float weight, const float* vectors, i64 stride, int count,
                         int size) {
    __shared__ float of_team[THREADS / WARP][WARP];
    float* weights = of_team[threadIdx.y];
    weights[lane()] = weight;
    __syncwarp();
    FOR_COLS(i, size) {
        float sum = 0.0f;
        for (int j = 0; j < min(count, WARP); ++j) sum += weights[j] * vectors[j * stride + i];
        out[i] = rescale * out[i] + sum;
    }
    __syncwarp();
}

// The warp's vector of `out`, which must be f32. A blank output is zeroed first.
INLINE float* warp_vector(Output out, int size) {
    float* vector = out.values + team_row() * size;
    if (out.blank) FOR_COLS(i, size) vector[i] = 0.0f;
    return vector;
}

// The keys that the warp's query sees: how many, where the first starts, and the distance to the next.
struct VisibleKeys {
    int count, row, first_position;
    i64 start, stride;
    const SelectedKeys& selected;

    INLINE VisibleKeys(const Attention& problem)
        : row(team_row() / problem.heads), stride(problem.kv_heads * problem.head_dim), selected(problem.mask.selected) {
        int head = team_row() % problem.heads;
        Sequence sequence = problem.sequence(problem.queries.find<1>(row).group);
        Interval keys = sequence.visible(row - sequence.first_query);
        count = keys.end - keys.start, first_position = keys.start;
        start = problem.key_vector(sequence.first_key + keys.start, head / problem.sharing()) * problem.head_dim;
    }

    INLINE bool has(int key) const { return key < count && selected.has(row, first_position + key); }
    INLINE i64 at(int key) const { return start + key * stride; }
};

KERNEL plain_attention_forward(Attention problem, const float* q, const float* k, const float* v, float* out,
                               float* logsumexp) {
    if (team_row() >= problem.query_vector(problem.queries.rows, 0)) return;
    int size = problem.head_dim;
    VisibleKeys seen(problem);
    float *sums = warp_vector({out, false, true}, size), row_max = LOWEST, total = 0.0f;
    for (int first = 0; first < seen.count; first += WARP) {
        int key = first + lane();
        float score = seen.has(key) ? dot(q + team_row() * size, k + seen.at(key), size) * problem.scale : -INFINITE;
        float new_max = fmaxf(row_max, across_lanes(score, Larger()));
        float rescale = expf(row_max - new_max), weight = expf(score - new_max);
        total = rescale * total + across_lanes(weight, Plus());
        add_weighted(sums, rescale, weight, v + seen.at(first), seen.stride, seen.count - first, size);
        row_max = new_max;
    }
    FOR_COLS(i, size) sums[i] /= total;
    if (lane() == 0) logsumexp[team_row()] = row_max + logf(total);
}

// Writes each query's dO · O.
KERNEL attention_means(Input out, Input d_out, i64 vectors, int size, float* means) {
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
    const float *q, *k, *v, *d_out, *logsumexp, *means;

    // P and dS for the `query`-th vector and the key that starts at `key_at`.
    INLINE float2 weights(const Attention& problem, i64 query, i64 key_at) const {
        int size = problem.head_dim;
        float p = expf(dot(q + query * size, k + key_at, size) * problem.scale - logsumexp[query]);
        return {p, p * (dot(d_out + query * size, v + key_at, size) - means[query]) * problem.scale};
    }
};

KERNEL plain_attention_backward_q(Attention problem, Backward in, Output dq) {
    if (team_row() >= problem.query_vector(problem.queries.rows, 0)) return;
    VisibleKeys seen(problem);
    float* sums = warp_vector(dq, problem.head_dim);
    for (int first = 0; first < seen.count; first += WARP) {
        int key = first + lane();
        float ds = seen.has(key) ? in.weights(problem, team_row(), seen.at(key)).y : 0.0f;
        add_weighted(sums, 1.0f, ds, in.k + seen.at(first), seen.stride, seen.count - first, problem.head_dim);
    }
}

KERNEL plain_attention_backward_kv(Attention problem, Backward in, Output dk, Output dv) {
    if (team_row() >= problem.key_vector(problem.keys.rows, 0)) return;
    int size = problem.head_dim, row = team_row() / problem.kv_heads, kv_head = team_row() % problem.kv_heads;
    Sequence sequence = problem.sequence(problem.keys.find<1>(row).group);
    Interval viewers = sequence.viewers(row - sequence.first_key);
    float *key_sums = warp_vector(dk, size), *value_sums = warp_vector(dv, size);
    for (int head = kv_head * problem.sharing(); head < (kv_head + 1) * problem.sharing(); ++head) {
        for (int first = viewers.start; first < viewers.end; first += WARP) {
            i64 vector = problem.query_vector(sequence.first_query + first, head);
            int count = viewers.end - first;
            float2 weights = {};
            int query = sequence.first_query + first + lane();
            if (lane() < count && problem.mask.selected.has(query, row - sequence.first_key)) {
                weights = in.weights(problem, vector + lane() * problem.heads, team_row() * size);
            }
            add_weighted(value_sums, 1.0f, weights.x, in.d_out + vector * size, problem.heads * size, count, size);
            add_weighted(key_sums, 1.0f, weights.y, in.q + vector * size, problem.heads * size, count, size);
        }
    }
}
