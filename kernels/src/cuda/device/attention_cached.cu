// Attention of one new query for each sequence, to the keys and values that a cache holds for it.
//
// A block has one head of one query, and its warps share out the keys, 32 at a time: first a lane for each, to find
// their weights, then a lane for four dimensions, to add them up. Last, the warps' partial softmaxes are joined.
#include "common.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int LARGEST_HEAD = THREADS;

// `spans`: [queries, 2], the first row of each query's keys, and their number.
KERNEL cached_attention(Reals q, Reals k, Reals v, const u32* spans, u32 rows, int heads, int kv_heads, int size,
                        float scale, Sum out) {
    __shared__ float query[LARGEST_HEAD], sums[WARPS][LARGEST_HEAD], weights[WARPS][WARP], peaks[WARPS], totals[WARPS];
    u32 first = spans[blockIdx.x / heads * 2], count = spans[blockIdx.x / heads * 2 + 1];
    if (first > rows || count > rows - first) __trap();
    i64 own = i64(blockIdx.x) * size, stride = i64(kv_heads) * size;
    i64 start = first * stride + blockIdx.x % heads / (heads / kv_heads) * size;
    query[threadIdx.x] = threadIdx.x < size ? q[own + threadIdx.x] * scale : 0.0f;
    ROLLED for (int i = lane(); i < LARGEST_HEAD; i += WARP) sums[warp()][i] = 0.0f;
    __syncthreads();

    float peak = -INFINITE, total = 0.0f;
    ROLLED for (int base = warp() * WARP; base < count; base += THREADS) {
        int keys = min(int(count) - base, WARP);
        Reals key = k + (start + (base + lane()) * stride), values = v + (start + base * stride);
        float score = lane() < keys ? 0.0f : -INFINITE;
        if (lane() < keys) {
            ROLLED for (int col = 0; col < size; col += QUAD) {
                Quad own = key.quad(col, size - col);
                UNROLL for (int i = 0; i < QUAD; ++i) score += query[col + i] * own[i];
            }
        }
        float new_peak = fmaxf(peak, across_lanes(score, Larger()));
        float fade = expf(peak - new_peak), weight = expf(score - new_peak);
        peak = new_peak, total = fade * total + across_lanes(weight, Plus());
        weights[warp()][lane()] = weight;
        __syncwarp();
        ROLLED for (int col = lane() * QUAD; col < size; col += WARP * QUAD) {
            float* own = &sums[warp()][col];
            Quad sum = QUAD_OF(i, fade * own[i]);
            ROLLED for (int j = 0; j < keys; ++j) {
                Quad value = values.quad(j * stride + col, size - col);
                sum = QUAD_OF(i, sum[i] + weights[warp()][j] * value[i]);
            }
            UNROLL for (int i = 0; i < QUAD; ++i) own[i] = sum[i];
        }
        __syncwarp();
    }
    if (lane() == 0) peaks[warp()] = peak, totals[warp()] = total;
    __syncthreads();

    if (threadIdx.x >= size) return;
    float sum = 0.0f;
    total = 0.0f;
    UNROLL for (int other = 0; other < WARPS; ++other) peak = fmaxf(peak, peaks[other]);
    UNROLL for (int other = 0; other < WARPS; ++other) {
        float fade = expf(peaks[other] - peak);
        sum += fade * sums[other][threadIdx.x], total += fade * totals[other];
    }
    out.add(own + threadIdx.x, sum / total);
}
