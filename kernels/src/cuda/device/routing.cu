// A mixture of experts' routing: choosing experts, sorting the choices by expert, and summing each token's results.
#include "common.cuh"

// Maps floats to integers that sort as IEEE's totalOrder does, so that even NaN logits give exactly top_k choices.
INLINE int total_order(float value) {
    int bits = __float_as_int(value);
    return bits < 0 ? bits ^ 0x7fffffff : bits;
}

// How many of the lanes that voted come before this one.
INLINE int votes_before(u32 votes) { return __popc(votes & ((1u << lane()) - 1)); }

// A warp takes one token. An expert is chosen if fewer than top_k others beat it, and a tie goes to the lower expert.
KERNEL route_forward(const float* logits, int tokens, int experts, int top_k, u32* choices, float* weights) {
    if (team_row() >= tokens) return;
    logits += team_row() * experts, choices += team_row() * top_k, weights += team_row() * top_k;
    int taken = 0;
    for (int base = 0; base < experts; base += WARP) {
        int expert = base + lane(), logit = total_order(logits[min(expert, experts - 1)]), better = 0;
        for (int other = 0; other < experts; ++other) {
            int rival = total_order(logits[other]);
            better += rival > logit || (rival == logit && other < expert);
        }
        bool chosen = expert < experts && better < top_k;
        u32 votes = __ballot_sync(ALL_LANES, chosen);
        if (chosen) choices[taken + votes_before(votes)] = expert;
        taken += __popc(votes);
    }
    __syncwarp();

    float row_max = -INFINITE, total = 0.0f;
    FOR_COLS(i, top_k) row_max = fmaxf(row_max, logits[choices[i]]);
    row_max = across_lanes(row_max, Larger());
    FOR_COLS(i, top_k) total += weights[i] = expf(logits[choices[i]] - row_max);
    total = across_lanes(total, Plus());
    FOR_COLS(i, top_k) weights[i] /= total;
}

// The softmax's backward, w ∘ (dw - w · dw), at the chosen logits. `d_sorted` is dw in the order of `rows`.
KERNEL route_backward(const u32* choices, const float* weights, Index rows, const float* d_sorted, int tokens,
                      int experts, int top_k, Output d_logits) {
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

// A stable counting sort without atomics. A block takes one expert, and each of its warps a stretch of the choices.
// A warp's rows come after all choices of lower experts, and after this expert's choices in earlier stretches.
KERNEL sort_choices(Index choices, const float* weights, int count, int top_k, u32* offsets, u32* tokens, u32* rows,
                    float* sorted_weights) {
    constexpr int WARPS = THREADS / WARP;
    __shared__ int earlier_in[WARPS], matching_in[WARPS];
    int expert = blockIdx.x, stretch = pieces(count, THREADS) * WARP;
    int first = warp() * stretch, end = min(first + stretch, count);

    int earlier = 0, matching = 0;
    for (int at = first + lane(); at < end; at += WARP) {
        int choice = choices(at);
        earlier += choice < expert;
        matching += choice == expert;
    }
    earlier = running_total(earlier), matching = running_total(matching);
    if (lane() == WARP - 1) earlier_in[warp()] = earlier, matching_in[warp()] = matching;
    __syncthreads();

    int row = 0;
    for (int other = 0; other < WARPS; ++other) row += earlier_in[other] + (other < warp() ? matching_in[other] : 0);
    if (threadIdx.x == 0) offsets[expert] = row;
    if (threadIdx.x == 0 && expert == 0) offsets[gridDim.x] = count;
    for (int base = first; base < end; base += WARP) {
        int at = base + lane();
        bool matches = at < end && choices(at) == expert;
        u32 votes = __ballot_sync(ALL_LANES, matches);
        if (matches) {
            rows[at] = row + votes_before(votes);
            tokens[row + votes_before(votes)] = at / top_k;
            sorted_weights[row + votes_before(votes)] = weights[at];
        }
        row += __popc(votes);
    }
}

// Adds to each token's row of `out` its `residual`, if any, and the row of `product` for each of its choices, in order.
KERNEL combine_choices(Input product, Index rows, const float* residual, int tokens, int top_k, int width, Output out) {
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
