// Rounding activations and unpacking weights, for the matmuls and attention to read.
#include "weights.cuh"

// Writes rows of bf16, padded with zeros to `padded` values.
KERNEL round_rows(Input x, i64 rows, int width, int padded, Output out) {
    if (team_row() >= rows) return;
    FOR_QUADS(col, padded) {
        out.add(team_row() * padded + col, padded - col, x.quad(team_row() * width + col, width - col));
    }
}

// Rounds to bf16, and stores the result in f32.
KERNEL round_values(Input x, i64 length, float* out) {
    FOR_EACH(at, length) out[at] = rounded_to_bf16(x[at]);
}

// Decodes `rows` stored rows of one matrix, from row `first` on.
KERNEL unpack_f32(Weights weights, int matrix, int first, int rows, float* out) {
    if (team_row() >= rows) return;
    FOR_COLS(col, weights.cols) out[team_row() * weights.cols + col] = weights.get(matrix, first + team_row(), col);
}

KERNEL unpack_bf16(Weights weights, int matrix, int first, int rows, u16* out) {
    if (team_row() >= rows) return;
    FOR_COLS(col, weights.cols) {
        out[team_row() * weights.cols + col] = bf16_pair(weights.get(matrix, first + team_row(), col), 0.0f);
    }
}
