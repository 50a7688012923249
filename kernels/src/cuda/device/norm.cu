// RMSNorm, and LayerNorm where there is a bias. A row is read several times, all but the first from the cache.
#include "common.cuh"

struct Norm {
    const float* weight;
    const float* bias;
    FIELD int width;
    FIELD float eps;

    INLINE Quad quad(Input row, int col) const { return row.quad(col, width - col); }

    // The mean over a row, where `terms(col)` returns the four terms from `col` on.
    template <class Terms>
    INLINE float mean(Terms terms) const {
        float sum = 0.0f;
        FOR_QUADS(col, width) {
            Quad values = terms(col);
            UNROLL for (int i = 0; i < QUAD; ++i) sum += col + i < width ? values[i] : 0.0f;
        }
        return across_team(sum, Plus()) / width;
    }
};

INLINE Quad times(Quad a, Quad b) { return QUAD_OF(i, a[i] * b[i]); }

// A row, scaled to unit variance as it is read.
struct Normalized {
    const Norm& norm;
    Input x;
    float centre = 0.0f, scale = 1.0f;

    INLINE Normalized(const Norm& norm, Input x) : norm(norm), x(x) {
        if (norm.bias) centre = norm.mean([&](int col) { return norm.quad(x, col); });
        float variance = norm.mean([&](int col) {
            Quad centred = quad(col);
            return times(centred, centred);
        });
        scale = 1.0f / sqrtf(variance + norm.eps);
    }

    INLINE Quad quad(int col) const {
        Quad values = norm.quad(x, col);
        return QUAD_OF(i, (values[i] - centre) * scale);
    }
};

KERNEL norm_forward(Norm norm, Input x, i64 rows, Output out) {
    if (team_row() >= rows) return;
    i64 start = team_row() * norm.width;
    Normalized row(norm, x + start);
    FOR_QUADS(col, norm.width) {
        Quad n = row.quad(col), weight = norm.quad(in_f32(norm.weight), col);
        Quad bias = norm.bias ? norm.quad(in_f32(norm.bias), col) : Quad{};
        out.add(start + col, norm.width - col, QUAD_OF(i, n[i] * weight[i] + bias[i]));
    }
}

// With g = weight ∘ dy: dx += scale · (g - mean(g) - n · mean(g ∘ n)). RMSNorm has no mean(g).
KERNEL norm_backward(Norm norm, Input x, Input dy, i64 rows, Output dx) {
    if (team_row() >= rows) return;
    i64 start = team_row() * norm.width;
    Normalized row(norm, x + start);
    auto weighted = [&](int col) { return times(norm.quad(dy + start, col), norm.quad(in_f32(norm.weight), col)); };
    float shift = norm.bias ? norm.mean(weighted) : 0.0f;
    float projection = norm.mean([&](int col) { return times(weighted(col), row.quad(col)); });
    FOR_QUADS(col, norm.width) {
        Quad g = weighted(col), n = row.quad(col);
        dx.add(start + col, norm.width - col, QUAD_OF(i, row.scale * (g[i] - shift - n[i] * projection)));
    }
}
