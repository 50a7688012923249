// Attention on tensor cores, without a length-by-length matrix. The derivation is in attention.cuh.
//
// A block keeps some queries of one head in shared memory, 16 for each warp, and streams past them the keys and values
// that any of them sees. The kernel for dK and dV keeps keys and streams queries. Of two streamed tiles, one is refilled
// while the other is multiplied. Inputs are bf16, padded with zeros to whole chunks.
#include "attention.cuh"
#include "tensor_core.cuh"

constexpr float LOG2_E = 1.44269504f;

// How a kernel divides its work, for heads of up to D.
//
// A block has KEPT vectors in each kept tile, and STREAMED in each streamed one. A warp's registers hold COLS columns of
// each sum. SPLIT warps take the same 16 vectors and other columns, and each of them computes all their scores. Columns
// beyond those go to further blocks.
template <int D_, int KEPT_, int STREAMED_, int COLS_, int SPLIT_ = 1>
struct Layout {
    static constexpr int D = D_, KEPT = KEPT_, STREAMED = STREAMED_, COLS = COLS_, SPLIT = SPLIT_;
    static constexpr int BLOCK = KEPT / 16 * SPLIT * WARP;
    using Kept = Tile<KEPT, D>;
    using Streamed = Tile<STREAMED, D>;

    static constexpr int shared_bytes(int kept_tiles) {
        return sizeof(Chunk) * (kept_tiles * Kept::CHUNKS + 2 * Streamed::CHUNKS);
    }

    static INLINE int warp_row() { return (SPLIT == 1 ? warp() : warp() / SPLIT) * 16; }
    static INLINE int warp_col() { return warp() % SPLIT * COLS; }
};

// Heads of 128 need 48 KiB, so two blocks share an SM of a GB10; with heads of 256 only one fits. The backward kernels
// keep two tiles, and so stream smaller ones.
template <int D>
struct Layouts {
    using Forward = Layout<D, 64, 64, D>;
    using Queries = Layout<D, 64, 32, D>;
    using Keys = Layout<D, 64, 32, D < 128 ? D : 128>;
};

// Each takes 96 KiB, of the 99 that a block of a GB10 may have.
template <>
struct Layouts<512> {
    using Forward = Layout<512, 64, 16, 256, 2>;
    using Queries = Layout<512, 32, 16, 256, 2>;
    using Keys = Layout<512, 32, 16, 128, 4>;
};

INLINE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// Starts to fill `tile` with up to `count` vectors of one head, from the `first`-th vector of `all`.
template <int BLOCK, class Vectors>
INLINE void fetch_vectors(Vectors tile, const u16* all, int head_dim, i64 first, int heads, int count) {
    int stored = pieces(head_dim, 8) * 8;
    if (count > 0) tile.template fetch<BLOCK>(all + first * stored, heads * stored, count, stored);
    commit_copies();
}

// The dot product of each of the warp's kept vectors with each streamed one.
template <class L>
INLINE Strip<L::STREAMED> dots(typename L::Kept kept, typename L::Streamed streamed) {
    Strip<L::STREAMED> result;
    UNROLL for (int k = 0; k < L::D; k += 16) {
        Square left = kept.left(L::warp_row(), k);
        UNROLL for (int n = 0; n < L::STREAMED; n += 16) result.add_product(n, left, streamed.right_transposed(n, k));
    }
    return result;
}

// Sets the scores for which `is_selected(row, col)` fails to minus infinity. The rolled loop spares registers.
template <int COLS, class IsSelected>
INLINE void hide_unselected(const Attention& problem, Strip<COLS>& scores, IsSelected is_selected) {
    if (!problem.mask.selected.bits) return;
    u32 hidden = 0;
    ROLLED for (int at = 0; at < COLS / 2; ++at) {
        hidden |= u32(!is_selected(scores.row(at % 4), scores.col(at / 4, at % 4))) << at;
    }
    FOR_LANE(scores, f, i) scores.values[f][i] = hidden >> (4 * f + i) & 1 ? -INFINITE : scores.values[f][i];
}

// sums += weights · the columns of streamed from `first` on, which is a multiple of 64
template <int COLS, int STREAMED, int D>
INLINE void add_weighted(Strip<COLS>& sums, const Strip<STREAMED>& weights, Tile<STREAMED, D> streamed, int first) {
    streamed.chunks += first / 8;
    UNROLL for (int k = 0; k < STREAMED; k += 16) {
        Square left = weights.left(k);
        UNROLL for (int n = 0; n < COLS; n += 16) sums.add_product(n, left, streamed.right(k, n));
    }
}

// A block's queries. The last queries come first in the grid, since under a causal mask they have the most work.
template <class L>
struct QueryBlock {
    const Attention& problem;
    Piece piece;
    Sequence sequence;
    int head, kv_head;
    // The keys that any of the queries sees.
    Interval keys;

    INLINE QueryBlock(const Attention& problem)
        : problem(problem),
          piece(problem.queries.find<L::KEPT>((gridDim.x - 1 - blockIdx.x) / problem.heads)),
          sequence(problem.sequence(piece.group)),
          head(blockIdx.x % problem.heads),
          kv_head(head / problem.sharing()),
          keys{visible(0).start, visible(piece.rows - 1).end} {}

    INLINE Interval visible(int row) const { return sequence.visible(piece.first - sequence.first_query + row); }
    INLINE i64 vector(int row) const { return problem.query_vector(piece.first + row, head); }

    // Whether this lane writes the one number that the kernel has for the query in `row`.
    INLINE bool owns(int row) const { return row < piece.rows && lane() % 4 == 0 && L::warp_col() == 0; }

    // `scores` are of the keys from `first` on.
    INLINE void hide(Strip<L::STREAMED>& scores, int first) const {
        hide_unselected(problem, scores, [&](int row, int col) {
            return problem.mask.selected.has(piece.first + L::warp_row() + row, first + col);
        });
    }

    INLINE void fetch_queries(typename L::Kept tile, const u16* all) const {
        fetch_vectors<L::BLOCK>(tile, all, problem.head_dim, vector(0), problem.heads, piece.rows);
    }

    INLINE void fetch_keys(typename L::Streamed tile, const u16* all, int first) const {
        i64 vector = problem.key_vector(sequence.first_key + first, kv_head);
        fetch_vectors<L::BLOCK>(tile, all, problem.head_dim, vector, problem.kv_heads, keys.end - first);
    }

    INLINE void add_to(Output out, const Strip<L::COLS>& strip) const {
        int size = problem.head_dim, row = L::warp_row(), col = L::warp_col();
        strip.add_to(out, vector(row) * size + col, problem.heads * size, piece.rows - row, size - col);
    }
};

// Online softmax: each row keeps its largest score so far, and sums relative to it. A row's window may start after the
// first tile.
template <class L>
INLINE void forward(const Attention& problem, const u16* q, const u16* k, const u16* v, Output out, float* logsumexp) {
    QueryBlock<L> block(problem);
    typename L::Kept queries{shared_chunks};
    typename L::Streamed keys{queries.end()}, values{keys.end()};
    block.fetch_queries(queries, q);
    block.fetch_keys(keys, k, block.keys.start);

    Strip<L::COLS> sums;
    float row_max[] = {LOWEST, LOWEST}, total[] = {0.0f, 0.0f}, to_exponent = problem.scale * LOG2_E;
    Interval visible[] = {block.visible(L::warp_row() + sums.row(0)), block.visible(L::warp_row() + sums.row(2))};
    ROLLED for (int first = block.keys.start; first < block.keys.end; first += L::STREAMED) {
        await_copies<0>();
        block.fetch_keys(values, v, first);
        Strip<L::STREAMED> p = dots<L>(queries, keys);
        await_copies<0>();
        block.fetch_keys(keys, k, first + L::STREAMED);
        block.hide(p, first);

        float new_max[] = {row_max[0], row_max[1]}, rescale[2];
        FOR_LANE(p, f, i) {
            p.values[f][i] = visible[i / 2].contains(first + p.col(f, i)) ? p.values[f][i] * to_exponent : -INFINITE;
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
        add_weighted(sums, p, values, L::warp_col());
    }

    float inverse_total[2];
    UNROLL for (int r = 0; r < 2; ++r) {
        total[r] = across_lanes<4>(total[r], Plus());
        inverse_total[r] = 1.0f / total[r];
        int row = L::warp_row() + sums.row(2 * r);
        if (block.owns(row)) logsumexp[block.vector(row)] = row_max[r] / LOG2_E + logf(total[r]);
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

template <class L>
INLINE void query_gradient(const Attention& problem, const Backward& in, Input out, Output dq) {
    QueryBlock<L> block(problem);
    typename L::Kept queries{shared_chunks}, d_outs{queries.end()};
    typename L::Streamed keys{d_outs.end()}, values{keys.end()};
    block.fetch_queries(queries, in.q);
    block.fetch_queries(d_outs, in.d_out);
    block.fetch_keys(values, in.v, block.keys.start);

    Strip<L::COLS> sums;
    float row_lse[2], mean[2], to_exponent = problem.scale * LOG2_E;
    Interval visible[2];
    UNROLL for (int r = 0; r < 2; ++r) {
        int row = min(L::warp_row() + sums.row(2 * r), block.piece.rows - 1);
        row_lse[r] = in.logsumexp[block.vector(row)] * LOG2_E;
        mean[r] = output_dot(problem, in, out, block.vector(row));
        if (block.owns(L::warp_row() + sums.row(2 * r))) in.means[block.vector(row)] = mean[r];
        visible[r] = block.visible(row);
    }
    ROLLED for (int first = block.keys.start; first < block.keys.end; first += L::STREAMED) {
        await_copies<0>();
        block.fetch_keys(keys, in.k, first);
        Strip<L::STREAMED> ds = dots<L>(d_outs, values);
        await_copies<0>();
        block.fetch_keys(values, in.v, first + L::STREAMED);
        Strip<L::STREAMED> scores = dots<L>(queries, keys);
        block.hide(scores, first);
        FOR_LANE(ds, f, i) {
            float p = power_of_two(scores.values[f][i] * to_exponent - row_lse[i / 2]);
            bool seen = visible[i / 2].contains(first + ds.col(f, i));
            ds.values[f][i] = seen ? p * (ds.values[f][i] - mean[i / 2]) * problem.scale : 0.0f;
        }
        add_weighted(sums, ds, keys, L::warp_col());
    }
    block.add_to(dq, sums);
}

// The queries that see a block's keys, a tile at a time, through all the heads that share those keys.
template <class L>
struct QueryStream {
    const Attention& problem;
    int first_query;
    Interval viewers;
    int end_head, head, first = viewers.start;

    // Not above zero once the stream has ended.
    INLINE int count() const { return head < end_head ? viewers.end - first : 0; }
    INLINE i64 vector(int row) const { return problem.query_vector(first_query + first + row, head); }

    INLINE void advance() {
        first += L::STREAMED;
        if (first >= viewers.end) first = viewers.start, ++head;
    }

    INLINE void fetch(typename L::Streamed tile, const u16* all) const {
        fetch_vectors<L::BLOCK>(tile, all, problem.head_dim, vector(0), problem.heads, count());
    }

    // Starts to copy one float for each query. The copy is committed with the next batch.
    INLINE void fetch(float* numbers, const float* all) const {
        int row = threadIdx.x;
        if (row < L::STREAMED && count() > 0) copy_async(numbers + row, all + vector(min(row, count() - 1)), true);
    }
};

// Here the strips are transposed: a row for each key, a column for each query.
template <class L>
INLINE void key_gradients(const Attention& problem, const Backward& in, Output dk, Output dv) {
    constexpr int BLOCK_COLS = L::SPLIT * L::COLS, BLOCKS = L::D / BLOCK_COLS;
    int number = blockIdx.x / BLOCKS, first_col = blockIdx.x % BLOCKS * BLOCK_COLS + L::warp_col();
    __shared__ float logsumexp[L::STREAMED], means[L::STREAMED];
    typename L::Kept keys{shared_chunks}, values{keys.end()};
    typename L::Streamed queries{values.end()}, d_outs{queries.end()};

    Piece piece = problem.keys.find<L::KEPT>(number / problem.kv_heads);
    Sequence sequence = problem.sequence(piece.group);
    int kv_head = number % problem.kv_heads, first_key = piece.first - sequence.first_key;
    int first_head = kv_head * problem.sharing();
    Interval all_viewers{sequence.viewers(first_key).start, sequence.viewers(first_key + piece.rows - 1).end};
    QueryStream<L> stream{problem, sequence.first_query, all_viewers, first_head + problem.sharing(), first_head};
    i64 first_vector = problem.key_vector(piece.first, kv_head);
    fetch_vectors<L::BLOCK>(keys, in.k, problem.head_dim, first_vector, problem.kv_heads, piece.rows);
    fetch_vectors<L::BLOCK>(values, in.v, problem.head_dim, first_vector, problem.kv_heads, piece.rows);
    stream.fetch(d_outs, in.d_out);

    Strip<L::COLS> key_sums, value_sums;
    float to_exponent = problem.scale * LOG2_E;
    int lane_key = first_key + L::warp_row() + key_sums.row(0);
    Interval viewers[] = {sequence.viewers(lane_key), sequence.viewers(lane_key + 8)};
    ROLLED while (stream.count() > 0) {
        await_copies<0>();
        stream.fetch(logsumexp, in.logsumexp);
        stream.fetch(means, in.means);
        stream.fetch(queries, in.q);
        Strip<L::STREAMED> ds = dots<L>(values, d_outs);
        await_copies<0>();
        Strip<L::STREAMED> p = dots<L>(keys, queries);
        hide_unselected(problem, p, [&](int row, int col) {
            return problem.mask.selected.has(stream.first_query + stream.first + col, first_key + L::warp_row() + row);
        });
        FOR_LANE(p, f, i) {
            int col = p.col(f, i);
            float weight = power_of_two(p.values[f][i] * to_exponent - logsumexp[col] * LOG2_E);
            p.values[f][i] = viewers[i / 2].contains(stream.first + col) ? weight : 0.0f;
            ds.values[f][i] = p.values[f][i] * (ds.values[f][i] - means[col]) * problem.scale;
        }
        add_weighted(value_sums, p, d_outs, first_col);
        __syncthreads();
        stream.advance();
        stream.fetch(d_outs, in.d_out);
        add_weighted(key_sums, ds, queries, first_col);
    }
    await_copies<0>();

    int size = problem.head_dim, rows = piece.rows - L::warp_row();
    i64 corner = problem.key_vector(piece.first + L::warp_row(), kv_head) * size + first_col;
    key_sums.add_to(dk, corner, problem.kv_heads * size, rows, size - first_col);
    value_sums.add_to(dv, corner, problem.kv_heads * size, rows, size - first_col);
}

// Declares a kernel with the layout L. The bounds leave each thread 255 registers.
#define TILED(name, L, kept_tiles)                                                         \
    TILING(name, L::BLOCK, L::KEPT, L::SPLIT * L::COLS, 1, 1, L::shared_bytes(kept_tiles)) \
    KERNEL __launch_bounds__(L::BLOCK, THREADS / L::BLOCK) name

// For even head sizes up to D.
#define ATTENTION(D)                                                                                          \
    TILED(attention_##D##_forward, Layouts<D>::Forward, 1)                                                    \
    (Attention problem, const u16* q, const u16* k, const u16* v, Output out, float* logsumexp) {             \
        forward<Layouts<D>::Forward>(problem, q, k, v, out, logsumexp);                                       \
    }                                                                                                         \
    TILED(attention_##D##_backward_q, Layouts<D>::Queries, 2)                                                 \
    (Attention problem, Backward in, Input out, Output dq) {                                                  \
        query_gradient<Layouts<D>::Queries>(problem, in, out, dq);                                            \
    }                                                                                                         \
    TILED(attention_##D##_backward_kv, Layouts<D>::Keys, 2)                                                   \
    (Attention problem, Backward in, Output dk, Output dv) {                                                  \
        key_gradients<Layouts<D>::Keys>(problem, in, dk, dv);                                                 \
    }

ATTENTION(64)
ATTENTION(80)
ATTENTION(128)
ATTENTION(256)
ATTENTION(512)
