// Activation functions, with their slopes.
#pragma once

#include "common.cuh"

enum Activation { SILU, GELU, GELU_TANH, SIGMOID };

// An activation's value and derivative at one input. The compiler drops whichever is not used.
struct Point {
    float value, slope;
};

INLINE Point sigmoid(float x) {
    float value = 1.0f / (1.0f + expf(-x));
    return {value, value * (1.0f - value)};
}

// x · sigmoid(z), where z has the slope `dz`.
INLINE Point gated(float x, float z, float dz) {
    float gate = sigmoid(z).value;
    return {x * gate, gate * (1.0f + x * (1.0f - gate) * dz)};
}

INLINE Point silu(float x) { return gated(x, x, 1.0f); }

// GELU's tanh form, written with a sigmoid: (1 + tanh z) / 2 = sigmoid(2 z).
INLINE Point gelu_tanh(float x) {
    constexpr float A = 1.5957692f, B = A * 0.044715f;
    return gated(x, x * (A + B * x * x), A + 3.0f * B * x * x);
}

INLINE Point gelu(float x) {
    constexpr float ROOT_HALF = 0.70710678f, DENSITY_AT_ZERO = 0.39894228f;
    float gate = 0.5f * (1.0f + erff(x * ROOT_HALF));
    return {x * gate, gate + x * DENSITY_AT_ZERO * expf(-0.5f * x * x)};
}

INLINE Point apply(Activation activation, float x) {
    if (activation == SIGMOID) return sigmoid(x);
    return activation == SILU ? silu(x) : activation == GELU ? gelu(x) : gelu_tanh(x);
}
