// The accumulators of a block's 128 x 128 outputs, to which the LoRA update, bias and residual are added in registers.
#pragma once

#include "product.cuh"
#include "tensor_core.cuh"

constexpr int SIDE = 128;
constexpr int WARP_ROWS = 64, WARP_COLS = 64;
constexpr int BLOCK = SIDE / WARP_ROWS * (SIDE / WARP_COLS) * WARP;

// Hides from the compiler that `value` is the same in each iteration of a loop. It would otherwise compute all that
// depends on the value before the loop, and keep it in registers that the product needs.
INLINE int recomputed(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

// One warp's share of the outputs.
struct Accumulator {
    static constexpr int STRIPS = WARP_ROWS / 16, ACROSS = SIDE / WARP_COLS, DOWN = SIDE / WARP_ROWS;
    using WarpStrip = Strip<WARP_COLS>;

    Piece piece;
    // The block's first column, and the product's number of columns.
    int first_output, width;
    WarpStrip strips[STRIPS];

    // Offsets within the block. Strips alternate between warps, so that all have equal work in a partly empty tile.
    static INLINE int first_row(int strip) { return (strip * DOWN + warp() / ACROSS) * 16; }
    static INLINE int first_col() { return warp() % ACROSS * WARP_COLS; }

    // Adds the LoRA update, 16 ranks at a time.
    INLINE void add_update(const Addends& addends) {
        if (!addends.narrow) return;
        u32 kept[STRIPS];
        UNROLL for (int s = 0; s < STRIPS; ++s) {
            kept[s] = addends.dropout.row_keys && first_row(s) < piece.rows ? mask(addends.dropout, s) : ~0u;
        }
        ROLLED for (int first = 0; first < addends.rank; first += 16) {
            piece = {piece.group, recomputed(piece.first), recomputed(piece.rows)};
            first_output = recomputed(first_output), width = recomputed(width);
            add_ranks(addends, first, kept);
        }
    }

    // Writes the columns before `end` to `out`, whose rows lie `stride` apart. The residual is added last: it is large,
    // and tensor cores would truncate the smaller terms beside it.
    INLINE void finish(const Addends& addends, Output out, int stride, int end) {
        int col = first_output + first_col();
        UNROLL for (int s = 0; s < STRIPS; ++s) {
            int rows = piece.rows - first_row(s);
            if (rows <= 0) break;
            i64 corner = i64(piece.first + first_row(s)) * stride + col;
            if (addends.bias) strips[s].add(addends.bias + col, 0, rows, end - col);
            if (addends.residual) strips[s].add(addends.residual + corner, stride, rows, end - col);
            strips[s].add_to(out, corner, stride, rows, end - col);
        }
    }

private:
    // The product's row that holds this lane's values `2 * half` and `2 * half + 1`, clamped to the last row.
    INLINE i64 lane_row(int strip, int half) const {
        return piece.first + min(first_row(strip) + WarpStrip::row(2 * half), piece.rows - 1);
    }

    INLINE void add_ranks(const Addends& addends, int first, const u32 (&kept)[STRIPS]) {
        int rank = addends.rank, k = first + lane() % 4 * 2;
        auto pair = [&](const float* line, int stride, int k) {
            return bf16_pair(k < rank ? line[k * stride] : 0.0f, k + 1 < rank ? line[(k + 1) * stride] : 0.0f);
        };
        const float* factor = addends.factors + i64(piece.group) * rank * width;
        Square right[WARP_COLS / 16];
        UNROLL for (int i = 0; i < 4; ++i) {
            UNROLL for (int n = 0; n < WARP_COLS; n += 16) {
                int col = min(first_output + first_col() + n + i / 2 * 8 + lane() / 4, width - 1);
                right[n / 16].pairs[i] = pair(factor + col, width, k + i % 2 * 8);
            }
        }
        float scale = addends.dropout.scale;
        UNROLL for (int s = 0; s < STRIPS; ++s) {
            if (first_row(s) >= piece.rows) break;
            Square left;
            UNROLL for (int i = 0; i < 4; ++i) {
                left.pairs[i] = pair(addends.narrow + lane_row(s, i % 2) * rank, 1, k + i / 2 * 8);
            }
            UNROLL for (int n = 0; n < WARP_COLS / 16; ++n) {
                Strip<16> update;
                update.add_product(0, left, right[n]);
                FOR_LANE(update, f, i) {
                    bool is_kept = kept[s] >> 4 * (2 * n + f) + i & 1;
                    strips[s].values[2 * n + f][i] += is_kept ? update.values[f][i] * scale : 0.0f;
                }
            }
        }
    }

    // A bit for each of this lane's values in a strip, set if dropout keeps it. The loop stays rolled and small.
    INLINE u32 mask(const Dropout& dropout, int strip) const {
        static_assert(WarpStrip::FRAGMENTS * 4 <= 32);
        u64 keys[] = {dropout.key(lane_row(strip, 0)), dropout.key(lane_row(strip, 1))};
        u32 kept = 0;
        ROLLED for (int f = 0; f < WarpStrip::FRAGMENTS; ++f) {
            UNROLL for (int i = 0; i < 4; ++i) {
                kept |= u32(dropout.keeps(keys[i / 2], first_output + first_col() + WarpStrip::col(f, i))) << 4 * f + i;
            }
        }
        return kept;
    }
};
