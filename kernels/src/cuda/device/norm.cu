// The norms by themselves.
#include "norm.cuh"

KERNEL norm_forward(Norm norm, Input x, i64 rows, Output out) {
    if (team_row() >= rows) return;
    i64 start = team_row() * norm.width;
    Normalized(norm, x + start).write(out, start);
}

KERNEL norm_backward(Norm norm, Input x, Input dy, i64 rows, Output dx, Output rounded) {
    if (team_row() >= rows) return;
    i64 start = team_row() * norm.width;
    Normalized(norm, x + start).backward([&](int col) { return norm.quad(dy + start, col); }, dx, rounded, start);
}
