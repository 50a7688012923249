// The arguments that Gated DeltaNet's token-by-token and chunked kernels share.
#pragma once

#include "common.cuh"

// As in `delta_net.rs`.
constexpr int CHUNK = 16;

struct DeltaNet {
    Groups sequences;
    FIELD int key_heads;
    FIELD int value_heads;
    FIELD int key_dim;
    FIELD int value_dim;
    FIELD int taps;
    FIELD float query_length;
    FIELD float epsilon;
    // Where each channel has a decay: the bound on its logarithm, and the sums of those, [rows, value_heads, key_dim].
    // A sum runs from the start of the chunk, or token by token has one term. The heads' own decays are then one.
    FIELD float lowest;
    const float* channel_sums;

    INLINE int keys() const { return key_heads * key_dim; }
    INLINE int channels() const { return 2 * keys() + value_heads * value_dim; }
    INLINE int sharing() const { return value_heads / key_heads; }

    // Where a value head's vectors start in a row of channels.
    INLINE int query(int head) const { return head / sharing() * key_dim; }
    INLINE int key(int head) const { return keys() + query(head); }
    INLINE int value(int head) const { return 2 * keys() + head * value_dim; }
};

// `recent` and `states` are null where nothing is carried.
struct Carried {
    Index slots;
    float *recent, *states;
    FIELD int advances;
};

// What the backward kernels read. `du` is the gradient of u = β w. `d_out`, `w` and `du` are shaped like the output.
struct Backward {
    const float* prepared;
    const float2* gates;
    const float *d_out, *w, *du;
};
