// A mixture of experts' bookkeeping: choosing, sorting the choices by expert, and summing each token's results.
#include "common.cuh"

// Integers in the order of IEEE's totalOrder, so that even NaN logits give exactly top_k choices.
INLINE int total_order(float value) {
    int bits = __float_as_int(value);
    return bits < 0 ? bits ^ 0x7fffffff : bits;
}

// How many of the lanes that voted come before this one.
INLINE int votes_before(u32 votes) { return __popc(votes & ((1u << lane()) - 1)); }

// A warp has a token. An expert is chosen if fewer than top_k beat it, and ties go to the first.
KERNEL route_forward(const float* logits, int tokens, int experts, int top_k, u32* choices, float* weights) {
    if (team_row() >= tokens) return;
    logits += team_row() * experts, choices += team_row() * top_k, weights += team_row() * top_k;
    int taken = 0;
    for (int base = 0; base < experts; base += WARP) {
        int expert = base + lane(), own = total_order(logits[min(expert, experts - 1)]), better = 0;
        for (int other = 0; other < experts; ++other) {
            int rival = total_order(logits[other]);
            better += rival > own || (rival == own && other < expert);
        }
        bool chosen = expert < experts && better < top_k;
        u32 votes = __ballot_sync(ALL_LANES, chosen);
        if (chosen) choices[taken + votes_before(votes)] = expert;
        taken += __popc(votes);
    }
    __syncwarp();

    float peak = -INFINITE, total = 0.0f;
    FOR_COLS(i, top_k) peak = fmaxf(peak, logits[choices[i]]);
    peak = across_lanes(peak, Larger());
    FOR_COLS(i, top_k) total += weights[i] = expf(logits[choices[i]] - peak);
    total = across_lanes(total, Plus());
    FOR_COLS(i, top_k) weights[i] /= total;
}

// The softmax's backward, w ∘ (dw - w · dw), at the chosen logits. `d_sorted` is dw in the order of `rows`.
KERNEL route_backward(const u32* choices, const float* weights, Index rows, const float* d_sorted, int tokens,
                      int experts, int top_k, Sum d_logits) {
    if (team_row() >= tokens) return;
    i64 first = team_row() * top_k;
    float mean = 0.0f;
    FOR_COLS(i, top_k) mean += weights[first + i] * d_sorted[rows(first + i)];
    mean = across_team(mean, Plus());
    FOR_COLS(expert, experts) {
        int chosen = -1;
        for (int i = 0; i < top_k; ++i) chosen = choices[first + i] == expert ? i : chosen;
        float slope = chosen < 0 ? 0.0f : weights[first + chosen] * (d_sorted[rows(first + chosen)] - mean);
        d_logits.add(team_row() * experts + expert, slope);
    }
}

// A stable counting sort without atomics. A block has an expert, and each of its warps a stretch of the choices.
// A warp's first sorted row follows all choices of earlier experts, and its expert's in earlier stretches.
KERNEL sort_choices(Index choices, const float* weights, int count, int top_k, u32* offsets, u32* tokens, u32* rows,
                    float* sorted_weights) {
    constexpr int WARPS = THREADS / WARP;
    __shared__ int earlier_in[WARPS], own_in[WARPS];
    int expert = blockIdx.x, stretch = pieces(count, THREADS) * WARP;
    int first = warp() * stretch, end = min(first + stretch, count);

    int earlier = 0, own = 0;
    for (int at = first + lane(); at < end; at += WARP) {
        int choice = choices(at);
        earlier += choice < expert;
        own += choice == expert;
    }
    earlier = running_total(earlier), own = running_total(own);
    if (lane() == WARP - 1) earlier_in[warp()] = earlier, own_in[warp()] = own;
    __syncthreads();

    int row = 0;
    for (int other = 0; other < WARPS; ++other) row += earlier_in[other] + (other < warp() ? own_in[other] : 0);
    if (threadIdx.x == 0) offsets[expert] = row;
    if (threadIdx.x == 0 && expert == 0) offsets[gridDim.x] = count;
    for (int base = first; base < end; base += WARP) {
        int at = base + lane();
        bool mine = at < end && choices(at) == expert;
        u32 votes = __ballot_sync(ALL_LANES, mine);
        if (mine) {
            rows[at] = row + votes_before(votes);
            tokens[row + votes_before(votes)] = at / top_k;
            sorted_weights[row + votes_before(votes)] = weights[at];
        }
        row += __popc(votes);
    }
}

// out[token] += its `residual`, if any, and its choices' rows of `product`, in the order of the choices.
KERNEL combine_choices(Reals product, Index rows, const float* residual, int tokens, int top_k, int width, Sum out) {
    if (team_row() >= tokens) return;
    FOR_QUADS(col, width) {
        Quad sum = residual ? in_f32(residual).quad(team_row() * width + col, width - col) : Quad{};
        ROLLED for (int choice = 0; choice < top_k; ++choice) {
            Quad term = product.quad(rows(team_row() * top_k + choice) * width + col, width - col);
            sum = QUAD_OF(i, sum[i] + term[i]);
        }
        out.add(team_row() * width + col, width - col, sum);
    }
}
