// Adding, moving, masking and rotating rows.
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

// A team takes all heads of one row, and a thread four pairs at a time. `direction` is 1, or -1 for the inverse.
KERNEL rotate(Input x, const float* cos, const float* sin, float direction, i64 rows, int heads, int head_dim,
              int pairs, Output out) {
    if (team_row() >= rows) return;
    auto visit = [&](int length, auto visitor) {
        u32 quads = pieces(length, QUAD);
        ROLLED FOR_COLS(number, heads * quads) {
            int col = number % quads * QUAD;
            visitor((team_row() * heads + number / quads) * head_dim + col, col, length - col);
        }
    };
    visit(pairs, [&](i64 at, int col, int count) {
        i64 angle = team_row() * pairs + col;
        Quad a = x.quad(at, count), b = x.quad(at + pairs, count);
        Quad c = in_f32(cos).quad(angle, count), s = in_f32(sin).quad(angle, count);
        out.add(at, count, QUAD_OF(i, a[i] * c[i] - b[i] * (s[i] * direction)));
        out.add(at + pairs, count, QUAD_OF(i, b[i] * c[i] + a[i] * (s[i] * direction)));
    });
    visit(head_dim - 2 * pairs, [&](i64 at, int, int count) {
        out.add(at + 2 * pairs, count, x.quad(at + 2 * pairs, count));
    });
}
