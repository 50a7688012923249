// The norms by themselves.
#include "norm.cuh"

KERNEL norm_forward(Norm norm, Input x, i64 rows, Output out) {
    if (team_row() >= rows) return;
    i64 start = team_row() * norm.width;
    Normalized(norm, x + start).write(out, start);
}

// out = scale · (residual + norm(x))
KERNEL norm_add(Norm norm, Input x, Input residual, float scale, i64 rows, Output out) {
    if (team_row() >= rows) return;
    i64 start = team_row() * norm.width;
    Normalized row(norm, x + start);
    FOR_QUADS(col, norm.width) {
        Quad before = norm.quad(residual + start, col), term = norm.affine(row.quad(col), col);
        out.add(start + col, norm.width - col, QUAD_OF(i, scale * (before[i] + term[i])));
    }
}

KERNEL norm_backward(Norm norm, Input x, Input dy, i64 rows, Output dx, Output rounded) {
    if (team_row() >= rows) return;
    i64 start = team_row() * norm.width;
    Normalized(norm, x + start).backward([&](int col) { return norm.quad(dy + start, col); }, dx, rounded, start);
}
