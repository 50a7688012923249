// out += x · W and x · Wᵀ where each matrix has only a few rows to multiply, as in generation.
//
// The time is that of reading the weights. The tensor-core kernel would read them with a block for each 128 outputs,
// which leaves most of the GPU idle; here a block has 8 or 32. A warp's lanes always lie along a stored row.
#include "weights.cuh"

constexpr int ROWS = 4;
constexpr int WARPS = THREADS / WARP;

// The rows of x are bf16, and padded to an even length.
template <Format FORMAT, bool TRANSPOSED>
INLINE void few_rows(const u16* x, Weights weights, Groups groups, Index gather, Sum out) {
    // Outputs in a block, and the threads that share out the terms of each.
    constexpr int OUTPUTS = TRANSPOSED ? WARPS : WARP, SHARING = THREADS / OUTPUTS;
    __shared__ float partial[ROWS][OUTPUTS][SHARING + 1];
    weights.format = FORMAT;  // Known at compile time, it leaves `get` one branch.
    int width = TRANSPOSED ? weights.rows : weights.cols, depth = TRANSPOSED ? weights.cols : weights.rows;
    u32 strips = pieces(width, OUTPUTS);
    Piece piece = groups.find<ROWS>(blockIdx.x / strips);
    if (piece.rows == 0) return;
    int first_output = blockIdx.x % strips * OUTPUTS;
    int own = TRANSPOSED ? warp() : lane(), share = TRANSPOSED ? lane() : warp();
    int col = min(first_output + own, width - 1);

    const u16* inputs[ROWS];
    UNROLL for (int r = 0; r < ROWS; ++r) {
        inputs[r] = x + gather(piece.first + min(r, piece.rows - 1)) * (depth + depth % 2);
    }
    float sums[ROWS] = {};
    _Pragma("unroll 4") for (int k = share; k < depth; k += SHARING) {
        float weight = rounded_to_bf16(weights.get(piece.group, TRANSPOSED ? col : k, TRANSPOSED ? k : col));
        UNROLL for (int r = 0; r < ROWS; ++r) sums[r] += bf16_value(inputs[r][k]) * weight;
    }
    UNROLL for (int r = 0; r < ROWS; ++r) partial[r][own][share] = sums[r];
    __syncthreads();

    int row = threadIdx.x / OUTPUTS, output = threadIdx.x % OUTPUTS;
    if (row >= piece.rows || first_output + output >= width) return;
    float sum = 0.0f;
    UNROLL for (int i = 0; i < SHARING; ++i) sum += partial[row][output][i];
    out.add(i64(piece.first + row) * width + first_output + output, sum);
}

#define FEW_ROWS(name, FORMAT)                                                                        \
    KERNEL few_rows_##name##_n(const u16* x, Weights weights, Groups groups, Index gather, Sum out) { \
        few_rows<FORMAT, false>(x, weights, groups, gather, out);                                     \
    }                                                                                                 \
    KERNEL few_rows_##name##_t(const u16* x, Weights weights, Groups groups, Index gather, Sum out) { \
        few_rows<FORMAT, true>(x, weights, groups, gather, out);                                      \
    }

FEW_ROWS(f32, F32)
FEW_ROWS(bf16, BF16)
FEW_ROWS(f16, F16)
FEW_ROWS(fp8, FP8)
FEW_ROWS(nf4, NF4)
FEW_ROWS(int4, INT4)
FEW_ROWS(int8, INT8)
FEW_ROWS(nvfp4, FP4)
