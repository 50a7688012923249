// The arguments of a matrix product, as both the tensor-core and the few-rows kernels take them.
#pragma once

#include "dropout.cuh"
#include "weights.cuh"

// residual + bias + dropout(narrow · factors[group]). Any of the three may be null.
struct Addends {
    // [rows, width], [width], [rows, rank] and [groups, rank, width]
    const float *residual, *bias, *narrow, *factors;
    FIELD int rank;
    Dropout dropout;
};

// out += addends + x · weights. The rows of x are bf16, and are padded with zeros to whole octets.
struct Part {
    const u16* x;
    Weights weights;
    Addends addends;
    Output out;

    template <bool TRANSPOSED>
    INLINE int depth() const {
        return TRANSPOSED ? weights.cols : weights.rows;
    }

    template <bool TRANSPOSED>
    INLINE int width() const {
        return TRANSPOSED ? weights.rows : weights.cols;
    }
};

// Products with the same rows, format and orientation, such as the projections to q, k and v.
using Parts = Batch<Part, 3>;

// The parts' outputs are cut into tiles of `cols` columns, which are numbered on from part to part.
struct ColumnTile {
    int part, first_output;

    template <bool TRANSPOSED>
    static INLINE ColumnTile of(const Parts& parts, int number, int cols) {
        int part = 0;
        ROLLED for (; part + 1 < parts.count; ++part) {
            int tiles = pieces(parts.jobs[part].width<TRANSPOSED>(), cols);
            if (number < tiles) break;
            number -= tiles;
        }
        return {part, number * cols};
    }
};

constexpr int OCTET = 8;

// Eight consecutive bf16 values.
struct alignas(16) Octet {
    u32 pairs[OCTET / 2];

    INLINE float operator[](int i) const { return bf16_value(pairs[i / 2] >> i % 2 * 16); }

    static INLINE Octet at(const void* address) {
        uint4 words = *static_cast<const uint4*>(address);
        return {words.x, words.y, words.z, words.w};
    }

    INLINE void store(u16* address) const {
        *reinterpret_cast<uint4*>(address) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }

    template <class Value>
    static INLINE Octet rounding(Value value) {
        Octet octet;
        UNROLL for (int i = 0; i < OCTET; i += 2) octet.pairs[i / 2] = bf16_pair(value(i), value(i + 1));
        return octet;
    }
};
