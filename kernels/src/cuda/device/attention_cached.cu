// Attention of one new query for each sequence, to the keys and values that a cache holds for it.
//
// A block computes one head of one query, and each warp takes 32 keys at a time. Each lane finds one key's weight,
// and then sums four dimensions of the weighted values. Last, the warps' partial softmaxes are merged.
#include "attention.cuh"

constexpr int WARPS = THREADS / WARP;
// As in `attention.rs`.
constexpr int LARGEST_HEAD = 512;

// `spans`: [queries, 2], the first row of each query's keys, and their number.
KERNEL cached_attention(Input q, Input k, Input v, const u32* spans, SelectedKeys selected, u32 rows, int heads,
                        int kv_heads, int size, float scale, Output out) {
    __shared__ float query[LARGEST_HEAD], sums[WARPS][LARGEST_HEAD], weights[WARPS][WARP];
    __shared__ float warp_max[WARPS], totals[WARPS];
    u32 first = spans[blockIdx.x / heads * 2], count = spans[blockIdx.x / heads * 2 + 1];
    if (first > rows || count > rows - first) __trap();
    i64 offset = i64(blockIdx.x) * size, stride = i64(kv_heads) * size;
    i64 start = first * stride + blockIdx.x % heads / (heads / kv_heads) * size;
    FOR_COLS(col, LARGEST_HEAD) query[col] = col < size ? q[offset + col] * scale : 0.0f;
    ROLLED for (int i = lane(); i < LARGEST_HEAD; i += WARP) sums[warp()][i] = 0.0f;
    __syncthreads();

    float row_max = LOWEST, total = 0.0f;
    ROLLED for (int base = warp() * WARP; base < count; base += THREADS) {
        int keys = min(int(count) - base, WARP);
        Input key = k + (start + (base + lane()) * stride), values = v + (start + base * stride);
        bool is_seen = lane() < keys && selected.has(blockIdx.x / heads, base + lane());
        float score = is_seen ? 0.0f : -INFINITE;
        if (is_seen) {
            ROLLED for (int col = 0; col < size; col += QUAD) {
                Quad part = key.quad(col, size - col);
                UNROLL for (int i = 0; i < QUAD; ++i) score += query[col + i] * part[i];
            }
        }
        float new_max = fmaxf(row_max, across_lanes(score, Larger()));
        float rescale = expf(row_max - new_max), weight = expf(score - new_max);
        row_max = new_max, total = rescale * total + across_lanes(weight, Plus());
        weights[warp()][lane()] = weight;
        __syncwarp();
        ROLLED for (int col = lane() * QUAD; col < size; col += WARP * QUAD) {
            float* partial = &sums[warp()][col];
            Quad sum = QUAD_OF(i, rescale * partial[i]);
            ROLLED for (int j = 0; j < keys; ++j) {
                Quad value = values.quad(j * stride + col, size - col);
                sum = QUAD_OF(i, sum[i] + weights[warp()][j] * value[i]);
            }
            UNROLL for (int i = 0; i < QUAD; ++i) partial[i] = sum[i];
        }
        __syncwarp();
    }
    if (lane() == 0) warp_max[warp()] = row_max, totals[warp()] = total;
    __syncthreads();

    UNROLL for (int other = 0; other < WARPS; ++other) row_max = fmaxf(row_max, warp_max[other]);
    ROLLED FOR_COLS(col, size) {
        float sum = 0.0f;
        total = 0.0f;
        UNROLL for (int other = 0; other < WARPS; ++other) {
            float rescale = expf(warp_max[other] - row_max);
            sum += rescale * sums[other][col], total += rescale * totals[other];
        }
        out.add(offset + col, sum / total);
    }
}
