// Activation functions, with their slopes.
#pragma once

#include "common.cuh"

struct Activation {
    enum Kind { SILU, GELU, GELU_TANH, SIGMOID, CLAMP, SOFT_CAP, CLAMPED_SILU };

    FIELD Kind kind;
    // The bounds of a clamp or a soft cap.
    FIELD float min;
    FIELD float max;
};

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

// NaN stays NaN.
INLINE Point clamp(float x, float min, float max) {
    float raised = x < min ? min : x, value = raised > max ? max : raised;
    return {value, value == x ? 1.0f : 0.0f};
}

// cap · tanh(x / cap)
INLINE Point soft_cap(float x, float cap) {
    float tanh = 2.0f * sigmoid(2.0f * x / cap).value - 1.0f;
    return {cap * tanh, 1.0f - tanh * tanh};
}

// What a weighted GLU applies to `up`.
INLINE Point apply_to_up(const Activation& activation, float up) {
    return activation.kind == Activation::CLAMPED_SILU ? clamp(up, activation.min, activation.max) : Point{up, 1.0f};
}

INLINE Point apply(const Activation& activation, float x) {
    if (activation.kind == Activation::SILU || activation.kind == Activation::CLAMPED_SILU) {
        bool is_clamped = activation.kind == Activation::CLAMPED_SILU && x > activation.max;
        Point point = silu(is_clamped ? activation.max : x);
        return {point.value, is_clamped ? 0.0f : point.slope};
    }
    if (activation.kind == Activation::GELU_TANH) return gelu_tanh(x);
    if (activation.kind == Activation::CLAMP) return clamp(x, activation.min, activation.max);
    if (activation.kind == Activation::GELU) return gelu(x);
    return activation.kind == Activation::SIGMOID ? sigmoid(x) : soft_cap(x, activation.max);
}
