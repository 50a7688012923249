// Adding, moving and masking rows.
#include "dropout.cuh"

KERNEL add_scaled(Input x, float scale, i64 length, Output out) {
    FOR_EACH_QUAD(at, length) {
        Quad xs = x.quad(at, length - at);
        out.add(at, length - at, QUAD_OF(i, scale * xs[i]));
    }
}

// Either term may be null.
KERNEL add_bias(const float* bias, const float* residual, i64 rows, int width, Output out) {
    if (team_row() >= rows) return;
    FOR_QUADS(col, width) {
        i64 at = team_row() * width + col;
        Quad first = bias ? in_f32(bias).quad(col, width - col) : Quad{};
        Quad second = residual ? in_f32(residual).quad(at, width - col) : Quad{};
        out.add(at, width - col, QUAD_OF(i, first[i] + second[i]));
    }
}

KERNEL gather_rows(Input x, Index index, i64 rows, int width, Output out) {
    if (team_row() >= rows) return;
    x = x + index(team_row()) * width;
    FOR_QUADS(col, width) out.add(team_row() * width + col, width - col, x.quad(col, width - col));
}

// `index` names no row twice.
KERNEL scatter_rows(Input x, Index index, i64 rows, int width, Output out) {
    if (team_row() >= rows) return;
    i64 to = index(team_row()) * width;
    FOR_QUADS(col, width) out.add(to + col, width - col, x.quad(team_row() * width + col, width - col));
}

KERNEL dropout(Input x, Dropout dropout, i64 rows, int width, Output out) {
    if (team_row() >= rows) return;
    u64 key = dropout.key(team_row());
    auto factor = [&](int col) { return dropout.keeps(key, col) ? dropout.scale : 0.0f; };
    FOR_QUADS(col, width) {
        i64 at = team_row() * width + col;
        Quad xs = x.quad(at, width - col);
        out.add(at, width - col, QUAD_OF(i, __fmul_rn(factor(col + i), xs[i])));
    }
}
