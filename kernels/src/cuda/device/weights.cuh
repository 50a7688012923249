// A stack of stored matrices, and what the bits of each format mean.
#pragma once

#include "common.cuh"

enum Format { F32, BF16, F16, FP8, NF4, INT4, INT8, FP4 };
// As in `format/affine.rs`.
enum Coding { ZERO_POINT, BF16_BIAS, F16_BIAS, WIDE_ZERO_POINT, WIDE_BIAS };

constexpr int NF4_BLOCK = 64;
constexpr int NF4_BLOCK_BYTES = 32;
constexpr int NF4_LEVELS = 16;
constexpr int FP4_BLOCK = 16;

INLINE float f16_value(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Moving an e4m3 code's exponent and mantissa into an f32 gives the code's value divided by 2^120, even for subnormals.
INLINE float fp8_value(u32 code) {
    if ((code & 0x7f) == 0x7f) return __int_as_float(0x7fc00000);
    return __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120f;
}

// Decodes the e2m1 code in the four low bits as `fp8_value` does. Here the factor is 2^126.
INLINE float fp4_value(u32 code) { return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f; }

// Decodes two FP8 codes, the one in the low byte first.
INLINE float2 fp8_pair(u16 codes) {
#if __CUDA_ARCH__ >= 890
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
    return {f16_value(halves), f16_value(halves >> 16)};
#else
    return {fp8_value(codes), fp8_value(codes >> 8)};
#endif
}

// Maps a group's integer codes to their values.
struct Line {
    float scale, zero, bias;

    // Decodes a line whose coding takes one word.
    static INLINE Line of(Coding coding, u32 word) {
        if (coding == ZERO_POINT) return {__uint_as_float(word & ~0x1ff), float(word & 0x1ff), 0.0f};
        if (coding == BF16_BIAS) return {bf16_value(word), 0.0f, bf16_value(word >> 16)};
        return {f16_value(word), 0.0f, f16_value(word >> 16)};
    }

    // The product is rounded before the sum, as on the CPU.
    INLINE float at(u32 code) const { return __fmul_rn(float(code) - zero, scale) + bias; }
};

// The byte that holds the `at`-th NF4 code, and the code's first bit in it.
INLINE u64 nf4_byte(u64 at) { return at / NF4_BLOCK * NF4_BLOCK_BYTES + at % NF4_BLOCK_BYTES; }
INLINE int nf4_shift(u64 at) { return at % NF4_BLOCK < NF4_BLOCK_BYTES ? 0 : 4; }

// Matrices of `rows` x `cols` as stored, end to end.
struct Weights {
    const u8* data;
    // The scales of FP8 or NF4, the groups' lines of integer formats, or the rows' factors of FP4.
    const float* scales;
    const float* nf4_levels;
    FIELD Format format;
    FIELD int rows;
    FIELD int cols;
    // The tile that shares an FP8 scale. Each matrix has `scale_rows` x `scale_cols` scales.
    // For integers: the rows that are shuffled alike, and a group's columns.
    FIELD u32 block_rows;
    FIELD u32 block_cols;
    FIELD int scale_rows;
    FIELD int scale_cols;
    // FP4's scales, or the groups of shuffled columns, or null.
    const u8* extra;
    FIELD Coding coding;
    // The padded length of a row of integer or FP4 codes.
    FIELD int row_bytes;

    INLINE i64 position(int matrix, int row, int col) const { return (i64(matrix) * rows + row) * cols + col; }

    INLINE float fp8_scale(int matrix, int row, int col) const {
        return scales[(i64(matrix) * scale_rows + row / block_rows) * scale_cols + col / block_cols];
    }

    // The grouped formats count rows through the whole stack.
    INLINE u32 stack_row(int matrix, int row) const { return matrix * rows + row; }

    INLINE const u16* shuffled_groups(u32 stack_row) const {
        return reinterpret_cast<const u16*>(extra) + u64(stack_row / block_rows) * cols;
    }

    INLINE float get_grouped(u32 stack_row, int col) const {
        const u8* codes = data + u64(stack_row) * row_bytes;
        u32 code = format == INT8 ? codes[col] : codes[col / 2] >> col % 2 * 4 & 15;
        u64 first = u64(stack_row) * scale_cols;
        if (format == FP4) return fp4_value(code) * (fp8_value(extra[first + col / FP4_BLOCK]) * scales[stack_row]);
        u64 group = first + (extra ? shuffled_groups(stack_row)[col] : col / block_cols);
        if (coding == WIDE_ZERO_POINT) return Line{scales[2 * group], scales[2 * group + 1], 0.0f}.at(code);
        if (coding == WIDE_BIAS) return Line{scales[2 * group], 0.0f, scales[2 * group + 1]}.at(code);
        return Line::of(coding, __float_as_uint(scales[group])).at(code);
    }

    // Decodes one value in any format, without any optimization.
    INLINE float get(int matrix, int row, int col) const {
        if (format >= INT4) return get_grouped(stack_row(matrix, row), col);
        u64 at = position(matrix, row, col);
        const u16* halves = reinterpret_cast<const u16*>(data);
        if (format == F32) return reinterpret_cast<const float*>(data)[at];
        if (format == BF16) return bf16_value(halves[at]);
        if (format == F16) return f16_value(halves[at]);
        if (format == FP8) return fp8_value(data[at]) * fp8_scale(matrix, row, col);
        return nf4_levels[data[nf4_byte(at)] >> nf4_shift(at) & 15] * scales[at / NF4_BLOCK];
    }
};
