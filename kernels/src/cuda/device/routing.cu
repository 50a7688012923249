// A mixture of experts' routing: choosing experts, sorting the choices by expert, and summing each token's results.
#include "activation.cuh"
#include "norm.cuh"

// How many of the lanes that voted come before this one.
INLINE int votes_before(u32 votes) { return __popc(votes & ((1u << lane()) - 1)); }

// A warp's choices for one token. An expert is chosen if fewer than top_k others beat it. A tie goes to the lower one.
INLINE void choose(const float* ranked, int experts, int top_k, u32* choices) {
    int taken = 0;
    for (int base = 0; base < experts; base += WARP) {
        int expert = base + lane(), own = total_order(ranked[min(expert, experts - 1)]), better = 0;
        for (int other = 0; other < experts; ++other) {
            int rival = total_order(ranked[other]);
            better += rival > own || (rival == own && other < expert);
        }
        bool chosen = expert < experts && better < top_k;
        u32 votes = __ballot_sync(ALL_LANES, chosen);
        if (chosen) choices[taken + votes_before(votes)] = expert;
        taken += __popc(votes);
    }
    __syncwarp();
}

// The softmax over the chosen logits, or their sigmoids over their sum.
INLINE void weigh(const float* logits, bool by_sigmoid, int top_k, const u32* choices, float* weights) {
    float row_max = -INFINITE, total = 0.0f;
    FOR_COLS(i, top_k) row_max = fmaxf(row_max, logits[choices[i]]);
    row_max = across_lanes(row_max, Larger());
    FOR_COLS(i, top_k) {
        float logit = logits[choices[i]];
        total += weights[i] = by_sigmoid ? fmaxf(sigmoid(logit).value, 1e-26f) : expf(logit - row_max);
    }
    total = across_lanes(total, Plus());
    FOR_COLS(i, top_k) weights[i] /= total;
}

// logits = norm(x) · matrixᵀ, all in f32, since rounding would flip choices.
struct Router {
    Norm norm;
    Input x;
    // [experts, norm.width]
    const float* matrix;
    FIELD int tokens;
    FIELD int experts;
    FIELD int top_k;
    // If not null, experts are ranked by sigmoid(logit) + bias.
    const float* biases;

    INLINE Quad quad(int expert, int col) const { return norm.quad(in_f32(matrix) + i64(expert) * norm.width, col); }
};

// A block takes a token for each warp. A warp normalizes its token, then computes some experts' logits for all of the
// block's tokens, so that the block reads the matrix once. Last it chooses its token's experts.
KERNEL route_forward(Router router, Output normalized, Output logits, float* ranked, u32* choices, float* weights) {
    constexpr int TOKENS = THREADS / WARP, AT_ONCE = 4;
    static_assert(TOKENS * AT_ONCE == WARP);
    __shared__ float centres[TOKENS], scales[TOKENS];
    const Norm& norm = router.norm;
    i64 first_token = i64(blockIdx.x) * TOKENS, token = team_row();
    int tokens = min(router.tokens - first_token, i64(TOKENS));
    if (token < router.tokens) {
        Normalized row(norm, router.x + token * norm.width);
        row.write(normalized, token * norm.width);
        if (lane() == 0) centres[threadIdx.y] = row.centre, scales[threadIdx.y] = row.scale;
    }
    __syncthreads();

    ROLLED for (int first = threadIdx.y * AT_ONCE; first < router.experts; first += TOKENS * AT_ONCE) {
        float sums[TOKENS][AT_ONCE] = {};
        FOR_QUADS(col, norm.width) {
            Quad lines[AT_ONCE];
            UNROLL for (int e = 0; e < AT_ONCE; ++e) lines[e] = router.quad(min(first + e, router.experts - 1), col);
            UNROLL for (int t = 0; t < TOKENS; ++t) {
                if (t >= tokens) break;
                Quad values = norm.quad(router.x + (first_token + t) * norm.width, col);
                Quad input = norm.affine(QUAD_OF(i, (values[i] - centres[t]) * scales[t]), col);
                UNROLL for (int e = 0; e < AT_ONCE; ++e) sums[t][e] += dot(input, lines[e]);
            }
        }
        float of_lane = 0.0f;
        UNROLL for (int i = 0; i < WARP; ++i) {
            float sum = across_lanes(sums[i / AT_ONCE][i % AT_ONCE], Plus());
            if (lane() == i) of_lane = sum;
        }
        int t = lane() / AT_ONCE, expert = first + lane() % AT_ONCE;
        if (t >= tokens || expert >= router.experts) continue;
        i64 at = (first_token + t) * router.experts + expert;
        if (router.biases) logits.values[at] = of_lane;
        ranked[at] = router.biases ? sigmoid(of_lane).value + router.biases[expert] : of_lane;
    }
    __syncthreads();
    if (token >= router.tokens) return;
    i64 first = token * router.top_k;
    choose(ranked + token * router.experts, router.experts, router.top_k, choices + first);
    const float* own_logits = (router.biases ? logits.values : ranked) + token * router.experts;
    weigh(own_logits, router.biases, router.top_k, choices + first, weights + first);
}

// The backward pass of the softmax, w ∘ (dw - w · dw), of the router, and of the norm. `d_sorted` is dw in the order of
// `rows`. Only the chosen logits have a gradient, so only their experts' rows of the matrix are read.
KERNEL route_backward(Router router, const float* logits, Index choices, const float* weights, Index rows,
                      const float* d_sorted, Input d_normalized, Output dx, Output rounded) {
    // Holds the whole gradient of each team's normalized row. A thread reads only what it has written.
    extern __shared__ float4 gradients[];
    if (team_row() >= router.tokens) return;
    const Norm& norm = router.norm;
    i64 first = team_row() * router.top_k, start = team_row() * norm.width;
    float mean = 0.0f;
    FOR_COLS(i, router.top_k) mean += weights[first + i] * d_sorted[rows(first + i)];
    mean = across_team(mean, Plus());
    float4* dy = gradients + threadIdx.y * pieces(norm.width, QUAD);
    FOR_QUADS(col, norm.width) {
        Quad sum = norm.quad(d_normalized + start, col);
        _Pragma("unroll 4") for (int choice = 0; choice < router.top_k; ++choice) {
            float slope = weights[first + choice] * (d_sorted[rows(first + choice)] - mean);
            if (logits) slope *= sigmoid(-logits[team_row() * router.experts + choices(first + choice)]).value;
            Quad line = router.quad(choices(first + choice), col);
            sum = QUAD_OF(i, sum[i] + slope * line[i]);
        }
        dy[col / QUAD] = {sum[0], sum[1], sum[2], sum[3]};
    }
    auto stored = [&](int col) {
        float4 four = dy[col / QUAD];
        return Quad{four.x, four.y, four.z, four.w};
    };
    Normalized(norm, router.x + start).backward(stored, dx, rounded, start);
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
