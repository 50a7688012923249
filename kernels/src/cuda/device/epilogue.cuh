// Element-wise work on the outputs that a matmul's block has just written, while they are still in L2.
//
// All values are bf16, and rows are whole octets long. The results equal those of the kernels in activation.cu.
#pragma once

#include "accumulator.cuh"
#include "activation.cuh"

struct Epilogue {
    enum Kind {
        NONE,
        // Replaces the product by its activation.
        ACTIVATE,
        // The product is [gate, up], and a block computes a tile of both. `result` = activation(gate) ∘ up · weight.
        GLU,
        // The product is the gradient of GLU's output. It goes to the first half of the output's rows, which then
        // become [d_gate, d_up]. `result`, [rows, column tiles] in f32, gets each tile's term of a weight's gradient.
        GLU_BACKWARD,
    };

    FIELD Kind kind;
    Activation activation;
    // One for each row.
    const float* weights;
    // Only in the backward pass.
    const u16* gate_up;
    void* result;

    // A row of `out` has `width` values, or for GLU two halves of that many.
    INLINE void run(u16* out, int width, Piece piece, int first_output) const {
        constexpr int LANES = SIDE / OCTET, ROWS_AT_ONCE = BLOCK / LANES, TURNS = 4;
        int col = first_output + threadIdx.x % LANES * OCTET, stride = kind == ACTIVATE ? width : 2 * width;
        // Operands are staged in shared memory, so that many loads are in flight though the arithmetic is rolled.
        auto staged = [](int operand, int turn) {
            return shared_chunks + (operand * TURNS + turn) * BLOCK + threadIdx.x;
        };
        ROLLED for (int first = 0; first < piece.rows; first += TURNS * ROWS_AT_ONCE) {
            auto row = [&](int turn) { return i64(piece.first + first + turn * ROWS_AT_ONCE + threadIdx.x / LANES); };
            auto is_inside = [&](int turn) { return row(turn) < piece.first + piece.rows && col < width; };
            __syncthreads();
            UNROLL for (int turn = 0; turn < TURNS; ++turn) {
                i64 at = row(turn) * stride + col;
                copy_async(staged(0, turn), out + at, is_inside(turn));
                if (kind != ACTIVATE) {
                    copy_async(staged(1, turn), (gate_up ? gate_up : out) + at + width, is_inside(turn));
                }
                if (gate_up) copy_async(staged(2, turn), gate_up + at, is_inside(turn));
            }
            commit_copies();
            await_copies<0>();
            ROLLED for (int turn = 0; turn < TURNS; ++turn) {
                Octet product = Octet::at(staged(0, turn));
                u16* to = out + row(turn) * stride + col;
                if (kind == ACTIVATE) {
                    Octet activated = Octet::rounding([&](int i) { return apply(activation, product[i]).value; });
                    if (is_inside(turn)) activated.store(to);
                    continue;
                }
                Octet ups = Octet::at(staged(1, turn));
                auto up = [&](int i) { return apply_to_up(activation, ups[i]); };
                float weight = is_inside(turn) ? weights[row(turn)] : 0.0f;
                if (kind == GLU) {
                    auto gate = [&](int i) { return apply(activation, product[i]).value; };
                    Octet hidden = Octet::rounding([&](int i) { return gate(i) * up(i).value * weight; });
                    if (is_inside(turn)) hidden.store(static_cast<u16*>(result) + row(turn) * width + col);
                    continue;
                }
                Octet gate = Octet::at(staged(2, turn));
                Point points[OCTET];
                float d_weight = 0.0f;
                UNROLL for (int i = 0; i < OCTET; ++i) {
                    points[i] = apply(activation, gate[i]);
                    d_weight += product[i] * up(i).value * points[i].value;
                }
                d_weight = across_lanes<LANES>(d_weight, Plus());
                if (!is_inside(turn)) continue;
                Octet::rounding([&](int i) { return product[i] * weight * up(i).value * points[i].slope; }).store(to);
                auto d_up = [&](int i) { return product[i] * weight * points[i].value * up(i).slope; };
                Octet::rounding(d_up).store(to + width);
                i64 term = row(turn) * pieces(width, SIDE) + first_output / SIDE;
                if (col == first_output) static_cast<float*>(result)[term] = d_weight;
            }
        }
    }
};
