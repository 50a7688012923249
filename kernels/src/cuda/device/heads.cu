// Between attention's projections and its scores: takes heads out of a matrix's rows, with RMSNorm and RoPE on each.
#include "common.cuh"

// As in `heads.rs`: the lanes that share a head.
constexpr int HEAD_LANES = 8;

// `count` heads in each row of a matrix of `width` columns, from column `first_col` on.
struct Heads {
    FIELD int rows;
    FIELD int width;
    FIELD int first_col;
    FIELD int count;
    FIELD int size;
    // Null for no norm.
    const float* norm_weight;
    FIELD float eps;
    // [rows, pairs]. Without RoPE, `pairs` is zero.
    const float *cos, *sin;
    FIELD int pairs;
    // The pairs in each section of a head, which is also the distance within a pair.
    FIELD int half;
};

// The head that this lane works on. Lanes past the last head work on it too, but write nothing.
struct Head {
    const Heads& heads;
    bool is_idle;
    i64 row, number, start;

    INLINE Head(const Heads& heads, u32 block) : heads(heads) {
        u32 index = block * (THREADS / HEAD_LANES) + threadIdx.x / HEAD_LANES, last = heads.rows * heads.count - 1;
        is_idle = index > last;
        row = min(index, last) / heads.count, number = min(index, last) % heads.count;
        start = row * heads.width + heads.first_col + number * heads.size;
    }

    // Where the head starts in row `at` of a matrix that has only these heads.
    INLINE i64 packed_start(i64 at) const { return (at * heads.count + number) * heads.size; }

    INLINE Quad norm_weight(int col, int count) const {
        return heads.norm_weight ? in_f32(heads.norm_weight).quad(col, count) : Quad{1.0f, 1.0f, 1.0f, 1.0f};
    }

    // Rotates the head, which `read(col, count)` gives a quad at a time, and calls `use(col, count, quad)` for this
    // lane's quads of the result. `direction` is 1, or -1 for the inverse.
    template <class Read, class Use>
    INLINE void rotate(float direction, Read read, Use use) const {
        int first = threadIdx.x % HEAD_LANES * QUAD, pairs = heads.pairs, half = heads.half;
        ROLLED for (int earlier = 0; earlier < pairs; earlier += half) {
            ROLLED for (int pair = first; pair < half; pair += HEAD_LANES * QUAD) {
                int col = 2 * earlier + pair, count = half - pair;
                Quad a = read(col, count), b = read(col + half, count);
                Quad c = in_f32(heads.cos).quad(row * pairs + earlier + pair, count);
                Quad s = in_f32(heads.sin).quad(row * pairs + earlier + pair, count);
                use(col, count, QUAD_OF(i, a[i] * c[i] - b[i] * (s[i] * direction)));
                use(col + half, count, QUAD_OF(i, b[i] * c[i] + a[i] * (s[i] * direction)));
            }
        }
        ROLLED for (int col = 2 * pairs + first; col < heads.size; col += HEAD_LANES * QUAD) {
            use(col, heads.size - col, read(col, heads.size - col));
        }
    }

    // The factor that gives the head of `x` unit variance. Call it with the whole warp.
    INLINE float scale(Input x) const {
        if (!heads.norm_weight) return 1.0f;
        float squares = 0.0f;
        ROLLED for (int col = threadIdx.x % HEAD_LANES * QUAD; col < heads.size; col += HEAD_LANES * QUAD) {
            Quad values = x.quad(start + col, heads.size - col);
            squares += dot(values, values);
        }
        return 1.0f / sqrtf(across_lanes<HEAD_LANES>(squares, Plus()) / heads.size + heads.eps);
    }
};

// Overwrites the rows of `out` that `to` names.
struct Forward {
    Heads heads;
    Input x;
    Index to;
    Output out;
};

KERNEL prepare_heads_forward(INDEXED Batch<Forward, 3> batch) {
    const Forward& job = batch.job();
    if (i64(batch.block()) * (THREADS / HEAD_LANES) >= i64(job.heads.rows) * job.heads.count) return;
    Head head(job.heads, batch.block());
    float scale = head.scale(job.x);
    if (head.is_idle) return;
    i64 to = head.packed_start(job.to(head.row));
    auto normalized = [&](int col, int count) {
        Quad values = job.x.quad(head.start + col, count), weight = head.norm_weight(col, count);
        return QUAD_OF(i, values[i] * scale * weight[i]);
    };
    Output out = job.out.overwritten();
    head.rotate(1.0f, normalized, [&](int col, int count, Quad quad) { out.add(to + col, count, quad); });
}

// Adds to the heads' columns of `dx`. Only a norm needs `x`.
struct Backward {
    Heads heads;
    Input x, dy;
    Output dx;
};

// With g = weight ∘ the unrotated dy, and n the normalized head: dx += scale · (g - n · mean(g ∘ n)).
KERNEL prepare_heads_backward(INDEXED Batch<Backward, 3> batch) {
    const Backward& job = batch.job();
    if (i64(batch.block()) * (THREADS / HEAD_LANES) >= i64(job.heads.rows) * job.heads.count) return;
    Head head(job.heads, batch.block());
    float scale = head.scale(job.x), projection = 0.0f;
    auto dy = [&](int col, int count) { return job.dy.quad(head.packed_start(head.row) + col, count); };
    auto x = [&](int col, int count) { return job.heads.norm_weight ? job.x.quad(head.start + col, count) : Quad{}; };
    if (job.heads.norm_weight) {
        head.rotate(-1.0f, dy, [&](int col, int count, Quad quad) {
            projection += dot(times(quad, head.norm_weight(col, count)), x(col, count));
        });
        projection = across_lanes<HEAD_LANES>(projection, Plus()) * scale * scale / job.heads.size;
    }
    if (head.is_idle) return;
    head.rotate(-1.0f, dy, [&](int col, int count, Quad quad) {
        Quad g = times(quad, head.norm_weight(col, count)), values = x(col, count);
        job.dx.add(head.start + col, count, QUAD_OF(i, scale * (g[i] - values[i] * projection)));
    });
}
