// RMSNorm, and LayerNorm where there is a bias. A row is read several times, but from memory only once.
#include "common.cuh"

struct Norm {
    const float* gain;
    const float* bias;
    FIELD int width;
    FIELD float eps;

    INLINE Quad quad(Reals row, int col) const { return row.quad(col, width - col); }

    // `terms(col)` is a quad.
    template <class Terms>
    INLINE float mean(Terms terms) const {
        float sum = 0.0f;
        FOR_QUADS(col, width) {
            Quad own = terms(col);
            UNROLL for (int i = 0; i < QUAD; ++i) sum += col + i < width ? own[i] : 0.0f;
        }
        return across_team(sum, Plus()) / width;
    }
};

INLINE Quad times(Quad a, Quad b) { return QUAD_OF(i, a[i] * b[i]); }

// A row at unit deviation.
struct Normalized {
    const Norm& norm;
    Reals x;
    float centre = 0.0f, scale = 1.0f;

    INLINE Normalized(const Norm& norm, Reals x) : norm(norm), x(x) {
        if (norm.bias) centre = norm.mean([&](int col) { return norm.quad(x, col); });
        float variance = norm.mean([&](int col) {
            Quad centred = quad(col);
            return times(centred, centred);
        });
        scale = 1.0f / sqrtf(variance + norm.eps);
    }

    INLINE Quad quad(int col) const {
        Quad own = norm.quad(x, col);
        return QUAD_OF(i, (own[i] - centre) * scale);
    }
};

KERNEL norm_forward(Norm norm, Reals x, i64 rows, Sum out) {
    if (team_row() >= rows) return;
    i64 start = team_row() * norm.width;
    Normalized row(norm, x + start);
    FOR_QUADS(col, norm.width) {
        Quad n = row.quad(col), gain = norm.quad(in_f32(norm.gain), col);
        Quad bias = norm.bias ? norm.quad(in_f32(norm.bias), col) : Quad{};
        out.add(start + col, norm.width - col, QUAD_OF(i, n[i] * gain[i] + bias[i]));
    }
}

// With g = gain ∘ dy: dx += scale · (g - mean(g) - n · mean(g ∘ n)). RMSNorm has no mean(g).
KERNEL norm_backward(Norm norm, Reals x, Reals dy, i64 rows, Sum dx) {
    if (team_row() >= rows) return;
    i64 start = team_row() * norm.width;
    Normalized row(norm, x + start);
    auto gained = [&](int col) { return times(norm.quad(dy + start, col), norm.quad(in_f32(norm.gain), col)); };
    float shift = norm.bias ? norm.mean(gained) : 0.0f;
    float along = norm.mean([&](int col) { return times(gained(col), row.quad(col)); });
    FOR_QUADS(col, norm.width) {
        Quad g = gained(col), n = row.quad(col);
        dx.add(start + col, norm.width - col, QUAD_OF(i, row.scale * (g[i] - shift - n[i] * along)));
    }
}
