// RMSNorm, and LayerNorm where there is a bias. A row is read several times, all but the first from the cache.
#pragma once

#include "common.cuh"

struct Norm {
    const float* weight;
    const float* bias;
    FIELD int width;
    FIELD float eps;

    INLINE Quad quad(Input row, int col) const { return row.quad(col, width - col); }

    INLINE Quad affine(Quad n, int col) const {
        Quad factors = quad(in_f32(weight), col), terms = bias ? quad(in_f32(bias), col) : Quad{};
        return QUAD_OF(i, n[i] * factors[i] + terms[i]);
    }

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

    // Writes the norm's output for this row, which starts at `start` in `out`.
    INLINE void write(Output out, i64 start) const {
        FOR_QUADS(col, norm.width) out.add(start + col, norm.width - col, norm.affine(quad(col), col));
    }

    // With g = weight ∘ dy: dx += scale · (g - mean(g) - n · mean(g ∘ n)). RMSNorm has no mean(g).
    // Unless it is null, `rounded` gets a copy of the new dx, for the matmul that reads it next.
    template <class Gradient>
    INLINE void backward(Gradient dy, Output dx, Output rounded, i64 start) const {
        auto weighted = [&](int col) { return times(dy(col), norm.quad(in_f32(norm.weight), col)); };
        float shift = norm.bias ? norm.mean(weighted) : 0.0f;
        float projection = norm.mean([&](int col) { return times(weighted(col), quad(col)); });
        FOR_QUADS(col, norm.width) {
            Quad g = weighted(col), n = quad(col);
            Quad before = dx.blank ? Quad{} : norm.quad(Input{dx.values, dx.in_bf16} + start, col);
            Quad sum = QUAD_OF(i, before[i] + scale * (g[i] - shift - n[i] * projection));
            dx.overwritten().add(start + col, norm.width - col, sum);
            if (rounded.values) rounded.overwritten().add(start + col, norm.width - col, sum);
        }
    }
};
