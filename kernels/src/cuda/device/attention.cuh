// An attention problem, as both the fused and the plain kernels see it.
//
// With P = softmax(scale · Q Kᵀ) and O = P V, the gradients are dV = Pᵀ dO, dQ = dS K and dK = dSᵀ Q, where
// dS = scale · P ∘ (dO Vᵀ - mean) and a query's mean is dO · O. One kernel sums dQ over the keys and another sums
// dK and dV over the queries, so that each value has one writer and the order of every sum is fixed.
#pragma once

#include "common.cuh"

// One packed sequence. It has `keys` positions, of which the last `queries` have a query.
struct Sequence {
    int first_query, queries, first_key, keys;
    bool causal;

    // How many keys the `query`-th query sees.
    INLINE int visible(int query) const { return causal ? min(keys - queries + query + 1, keys) : keys; }

    // The first query that sees the `key`-th key.
    INLINE int first_viewer(int key) const { return causal ? max(key - (keys - queries), 0) : 0; }
};

struct Attention {
    Groups queries, keys;
    FIELD int heads;
    FIELD int kv_heads;
    FIELD int head_dim;
    FIELD int causal;
    FIELD float scale;

    // How many query heads share a head of keys.
    INLINE int sharing() const { return heads / kv_heads; }

    INLINE Sequence sequence(int index) const {
        int query = queries.start(index), key = keys.start(index);
        return {query, queries.start(index + 1) - query, key, keys.start(index + 1) - key, causal != 0};
    }

    // The index of one head's vector among all the vectors in q, or in k and v.
    INLINE i64 query_vector(int row, int head) const { return i64(row) * heads + head; }
    INLINE i64 key_vector(int row, int kv_head) const { return i64(row) * kv_heads + kv_head; }
};
