// Attention on tensor cores, without a length-by-length matrix. The derivation is in attention.cuh.
//
// A block keeps 64 queries of one head in shared memory, 16 for each warp, and streams the keys and values past them.
// The kernel for dK and dV keeps keys and streams queries. Of two streamed tiles, one is refilled while the other is
// multiplied. Heads of 128 need 48 KiB for that, so two blocks share an SM of a GB10; with heads of 256 only one fits.
// Inputs are bf16, padded with zeros to whole chunks.
#include "attention.cuh"
#include "tensor_core.cuh"

constexpr int BLOCK = 128;
constexpr int KEPT = 64;
// The vectors in each of the two streamed tiles. The backward kernels keep two tiles, and so stream smaller ones.
constexpr int FORWARD_STREAMED = 64, BACKWARD_STREAMED = 32;
// The registers hold this many columns of both dK and dV. A longer head is split between blocks.
constexpr int KEY_COLS = 128;
constexpr float LOG2_E = 1.44269504f;

INLINE int warp_row() { return warp() * 16; }

INLINE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// Starts to fill `tile` with up to `count` vectors of one head, from the `first`-th vector of `all`.
template <int ROWS, int D>
INLINE void fetch_vectors(Tile<ROWS, D> tile, const u16* all, int head_dim, i64 first, int heads, int count) {
    int stored = pieces(head_dim, 8) * 8;
    if (count > 0) tile.template fetch<BLOCK>(all + first * stored, heads * stored, count, stored);
    commit_copies();
}

// The dot product of each of the warp's kept vectors with each streamed one.
template <int STREAMED, int D>
INLINE Strip<STREAMED> dots(Tile<KEPT, D> kept, Tile<STREAMED, D> streamed) {
    Strip<STREAMED> result;
    UNROLL for (int k = 0; k < D; k += 16) {
        Square left = kept.left(warp_row(), k);
        UNROLL for (int n = 0; n < STREAMED; n += 16) result.add_product(n, left, streamed.right_transposed(n, k));
    }
    return result;
}

// sums += weights · the columns of streamed from `first` on, which is a multiple of 64
template <int COLS, int STREAMED, int D>
INLINE void add_weighted(Strip<COLS>& sums, const Strip<STREAMED>& weights, Tile<STREAMED, D> streamed, int first = 0) {
    streamed.chunks += first / 8;
    UNROLL for (int k = 0; k < STREAMED; k += 16) {
        Square left = weights.left(k);
        UNROLL for (int n = 0; n < COLS; n += 16) sums.add_product(n, left, streamed.right(k, n));
    }
}

// A block's queries. The last queries come first in the grid, since under a causal mask they have the most work.
struct QueryBlock {
    const Attention& problem;
    Piece piece;
    Sequence sequence;
    int head, kv_head, keys;

    INLINE QueryBlock(const Attention& problem) : problem(problem) {
        piece = problem.queries.find<KEPT>((gridDim.x - 1 - blockIdx.x) / problem.heads);
        sequence = problem.sequence(piece.group);
        head = blockIdx.x % problem.heads;
        kv_head = head / problem.sharing();
        keys = visible(piece.rows - 1);
    }

    INLINE int visible(int row) const { return sequence.visible(piece.first - sequence.first_query + row); }
    INLINE i64 vector(int row) const { return problem.query_vector(piece.first + row, head); }

    template <int D>
    INLINE void fetch_queries(Tile<KEPT, D> tile, const u16* all) const {
        fetch_vectors(tile, all, problem.head_dim, vector(0), problem.heads, piece.rows);
    }

    template <int STREAMED, int D>
    INLINE void fetch_keys(Tile<STREAMED, D> tile, const u16* all, int first) const {
        i64 vector = problem.key_vector(sequence.first_key + first, kv_head);
        fetch_vectors(tile, all, problem.head_dim, vector, problem.kv_heads, keys - first);
    }

    template <int D>
    INLINE void add_to(Output out, const Strip<D>& strip) const {
        int size = problem.head_dim;
        strip.add_to(out, vector(warp_row()) * size, problem.heads * size, piece.rows - warp_row(), size);
    }
};

// Online softmax: each row keeps its largest score so far, and sums relative to it. Every query sees key 0, so that
// score is finite from the first tile on.
template <int D>
INLINE void forward(const Attention& problem, const u16* q, const u16* k, const u16* v, Output out, float* logsumexp) {
    constexpr int STREAMED = FORWARD_STREAMED;
    QueryBlock block(problem);
    Tile<KEPT, D> queries{shared_chunks};
    Tile<STREAMED, D> keys{queries.end()}, values{keys.end()};
    block.fetch_queries(queries, q);
    block.fetch_keys(keys, k, 0);

    Strip<D> sums;
    float row_max[] = {-INFINITE, -INFINITE}, total[] = {0.0f, 0.0f}, to_exponent = problem.scale * LOG2_E;
    int visible[] = {block.visible(warp_row() + sums.row(0)), block.visible(warp_row() + sums.row(2))};
    ROLLED for (int first = 0; first < block.keys; first += STREAMED) {
        await_copies<0>();
        block.fetch_keys(values, v, first);
        Strip<STREAMED> p = dots(queries, keys);
        await_copies<0>();
        block.fetch_keys(keys, k, first + STREAMED);

        float new_max[] = {row_max[0], row_max[1]}, rescale[2];
        FOR_LANE(p, f, i) {
            p.values[f][i] = first + p.col(f, i) < visible[i / 2] ? p.values[f][i] * to_exponent : -INFINITE;
            new_max[i / 2] = fmaxf(new_max[i / 2], p.values[f][i]);
        }
        UNROLL for (int r = 0; r < 2; ++r) {
            new_max[r] = across_lanes<4>(new_max[r], Larger());
            rescale[r] = power_of_two(row_max[r] - new_max[r]);
            row_max[r] = new_max[r];
            total[r] *= rescale[r];
        }
        FOR_LANE(p, f, i) total[i / 2] += p.values[f][i] = power_of_two(p.values[f][i] - row_max[i / 2]);
        FOR_LANE(sums, f, i) sums.values[f][i] *= rescale[i / 2];
        add_weighted(sums, p, values);
    }

    float inverse_total[2];
    UNROLL for (int r = 0; r < 2; ++r) {
        total[r] = across_lanes<4>(total[r], Plus());
        inverse_total[r] = 1.0f / total[r];
        int row = warp_row() + sums.row(2 * r);
        if (row < block.piece.rows && lane() % 4 == 0) {
            logsumexp[block.vector(row)] = row_max[r] / LOG2_E + logf(total[r]);
        }
    }
    FOR_LANE(sums, f, i) sums.values[f][i] *= inverse_total[i / 2];
    block.add_to(out.overwritten(), sums);
}

// What both backward kernels read. `logsumexp` and `means` are [queries, heads]. The kernel for dQ writes the means.
struct Backward {
    const u16 *q, *k, *v, *d_out;
    const float* logsumexp;
    float* means;
};

// dO · O for one vector, by the four lanes that share a row of a fragment.
INLINE float output_dot(const Attention& problem, const Backward& in, Input out, i64 vector) {
    int size = problem.head_dim;
    Input d_out{in.d_out + vector * (pieces(size, 8) * 8), true};
    float sum = 0.0f;
    _Pragma("unroll 4") for (int col = lane() % 4 * QUAD; col < size; col += 4 * QUAD) {
        sum += dot(out.quad(vector * size + col, size - col), d_out.quad(col, size - col));
    }
    return across_lanes<4>(sum, Plus());
}

template <int D>
INLINE void query_gradient(const Attention& problem, const Backward& in, Input out, Output dq) {
    constexpr int STREAMED = BACKWARD_STREAMED;
    QueryBlock block(problem);
    Tile<KEPT, D> queries{shared_chunks}, d_outs{queries.end()};
    Tile<STREAMED, D> keys{d_outs.end()}, values{keys.end()};
    block.fetch_queries(queries, in.q);
    block.fetch_queries(d_outs, in.d_out);
    block.fetch_keys(values, in.v, 0);

    Strip<D> sums;
    float row_lse[2], mean[2], to_exponent = problem.scale * LOG2_E;
    int visible[2];
    UNROLL for (int r = 0; r < 2; ++r) {
        int row = min(warp_row() + sums.row(2 * r), block.piece.rows - 1);
        row_lse[r] = in.logsumexp[block.vector(row)] * LOG2_E;
        mean[r] = output_dot(problem, in, out, block.vector(row));
        if (lane() % 4 == 0 && row == warp_row() + sums.row(2 * r)) in.means[block.vector(row)] = mean[r];
        visible[r] = block.visible(row);
    }
    ROLLED for (int first = 0; first < block.keys; first += STREAMED) {
        await_copies<0>();
        block.fetch_keys(keys, in.k, first);
        Strip<STREAMED> ds = dots(d_outs, values);
        await_copies<0>();
        block.fetch_keys(values, in.v, first + STREAMED);
        Strip<STREAMED> scores = dots(queries, keys);
        FOR_LANE(ds, f, i) {
            float p = power_of_two(scores.values[f][i] * to_exponent - row_lse[i / 2]);
            bool seen = first + ds.col(f, i) < visible[i / 2];
            ds.values[f][i] = seen ? p * (ds.values[f][i] - mean[i / 2]) * problem.scale : 0.0f;
        }
        add_weighted(sums, ds, keys);
    }
    block.add_to(dq, sums);
}

// The queries that see a block's keys, a tile at a time, through all the heads that share those keys.
template <int STREAMED>
struct QueryStream {
    const Attention& problem;
    Sequence sequence;
    int start, end_head, head, first = start;

    INLINE int count() const { return head < end_head ? sequence.queries - first : 0; }
    INLINE i64 vector(int row) const { return problem.query_vector(sequence.first_query + first + row, head); }

    INLINE void advance() {
        first += STREAMED;
        if (first >= sequence.queries) first = start, ++head;
    }

    template <int D>
    INLINE void fetch(Tile<STREAMED, D> tile, const u16* all) const {
        fetch_vectors(tile, all, problem.head_dim, vector(0), problem.heads, count());
    }

    // Starts to copy one float for each query. The copy is committed with the next batch.
    INLINE void fetch(float* numbers, const float* all) const {
        int row = threadIdx.x;
        if (row < STREAMED && count() > 0) copy_async(numbers + row, all + vector(min(row, count() - 1)), true);
    }
};

// Here the strips are transposed: a row for each key, a column for each query.
template <int D>
INLINE void key_gradients(const Attention& problem, const Backward& in, Output dk, Output dv) {
    constexpr int STREAMED = BACKWARD_STREAMED, COLS = D < KEY_COLS ? D : KEY_COLS;
    int number = blockIdx.x / (D / COLS), first_col = blockIdx.x % (D / COLS) * COLS;
    __shared__ float logsumexp[STREAMED], means[STREAMED];
    Tile<KEPT, D> keys{shared_chunks}, values{keys.end()};
    Tile<STREAMED, D> queries{values.end()}, d_outs{queries.end()};

    Piece piece = problem.keys.find<KEPT>(number / problem.kv_heads);
    Sequence sequence = problem.sequence(piece.group);
    int kv_head = number % problem.kv_heads, first_key = piece.first - sequence.first_key;
    int first_head = kv_head * problem.sharing();
    QueryStream<STREAMED> stream{problem, sequence, sequence.first_viewer(first_key), first_head + problem.sharing(),
                              first_head};
    i64 first_vector = problem.key_vector(piece.first, kv_head);
    fetch_vectors(keys, in.k, problem.head_dim, first_vector, problem.kv_heads, piece.rows);
    fetch_vectors(values, in.v, problem.head_dim, first_vector, problem.kv_heads, piece.rows);
    stream.fetch(d_outs, in.d_out);

    Strip<COLS> key_sums, value_sums;
    float to_exponent = problem.scale * LOG2_E;
    int lane_key = first_key + warp_row() + key_sums.row(0);
    int first_viewer[] = {sequence.first_viewer(lane_key), sequence.first_viewer(lane_key + 8)};
    ROLLED while (stream.count() > 0) {
        await_copies<0>();
        stream.fetch(logsumexp, in.logsumexp);
        stream.fetch(means, in.means);
        stream.fetch(queries, in.q);
        Strip<STREAMED> ds = dots(values, d_outs);
        await_copies<0>();
        Strip<STREAMED> p = dots(keys, queries);
        FOR_LANE(p, f, i) {
            int col = p.col(f, i), query = stream.first + col;
            bool seen = query >= first_viewer[i / 2] && query < sequence.queries;
            float weight = power_of_two(p.values[f][i] * to_exponent - logsumexp[col] * LOG2_E);
            p.values[f][i] = seen ? weight : 0.0f;
            ds.values[f][i] = p.values[f][i] * (ds.values[f][i] - means[col]) * problem.scale;
        }
        add_weighted(value_sums, p, d_outs, first_col);
        __syncthreads();
        stream.advance();
        stream.fetch(d_outs, in.d_out);
        add_weighted(key_sums, ds, queries, first_col);
    }
    await_copies<0>();

    int size = problem.head_dim, rows = piece.rows - warp_row();
    i64 corner = problem.key_vector(piece.first + warp_row(), kv_head) * size + first_col;
    key_sums.add_to(dk, corner, problem.kv_heads * size, rows, size - first_col);
    value_sums.add_to(dv, corner, problem.kv_heads * size, rows, size - first_col);
}

template <int D, int KEPT_TILES, int STREAMED>
constexpr int SHARED_BYTES = sizeof(Chunk) * (KEPT_TILES * Tile<KEPT, D>::CHUNKS + 2 * Tile<STREAMED, D>::CHUNKS);

// For even head sizes up to D.
#define ATTENTION(D)                                                                                           \
    TILING(attention_##D##_forward, BLOCK, KEPT, D, 1, 1, SHARED_BYTES<D, 1, FORWARD_STREAMED>)                \
    TILING(attention_##D##_backward_q, BLOCK, KEPT, D, 1, 1, SHARED_BYTES<D, 2, BACKWARD_STREAMED>)            \
    TILING(attention_##D##_backward_kv, BLOCK, KEPT, KEY_COLS, 1, 1, SHARED_BYTES<D, 2, BACKWARD_STREAMED>)    \
    KERNEL __launch_bounds__(BLOCK, 2) attention_##D##_forward(Attention problem, const u16* q, const u16* k,  \
                                                               const u16* v, Output out, float* logsumexp) {   \
        forward<D>(problem, q, k, v, out, logsumexp);                                                          \
    }                                                                                                          \
    KERNEL __launch_bounds__(BLOCK, 2) attention_##D##_backward_q(Attention problem, Backward in, Input out,   \
                                                                  Output dq) {                                 \
        query_gradient<D>(problem, in, out, dq);                                                               \
    }                                                                                                          \
    KERNEL __launch_bounds__(BLOCK, 2) attention_##D##_backward_kv(Attention problem, Backward in, Output dk,  \
                                                                   Output dv) {                                \
        key_gradients<D>(problem, in, dk, dv);                                                                 \
    }

ATTENTION(64)
ATTENTION(80)
ATTENTION(128)
ATTENTION(256)
