// Activations, plain and gated.
#include "activation.cuh"

KERNEL activate_forward(Activation activation, Reals x, i64 length, Sum out) {
    FOR_EACH(at, length) out.add(at, apply(activation, x[at]).value);
}

KERNEL activate_backward(Activation activation, Reals x, Reals dy, i64 length, Sum dx) {
    FOR_EACH(at, length) dx.add(at, dy[at] * apply(activation, x[at]).slope);
}

KERNEL glu_forward(Activation activation, Reals gate, Reals up, i64 length, Sum out) {
    FOR_EACH(at, length) out.add(at, apply(activation, gate[at]).value * up[at]);
}

KERNEL glu_gate_backward(Activation activation, Reals gate, Reals up, Reals dy, i64 length, Sum d_gate) {
    FOR_EACH(at, length) d_gate.add(at, dy[at] * up[at] * apply(activation, gate[at]).slope);
}

// The experts' form: a row of `gate_up` is the gate and then up, and has its routing weight.
KERNEL weighted_swiglu_forward(Reals gate_up, const float* weights, i64 rows, int width, Sum out) {
    if (team_row() >= rows) return;
    Reals gate = gate_up + team_row() * 2 * width, up = gate + width;
    float weight = weights[team_row()];
    FOR_COLS(col, width) out.add(team_row() * width + col, silu(gate[col]).value * up[col] * weight);
}

KERNEL weighted_swiglu_backward(Reals gate_up, const float* weights, Reals dy, i64 rows, int width, Sum d_gate_up,
                                Sum d_weights) {
    if (team_row() >= rows) return;
    i64 gate = team_row() * 2 * width, up = gate + width;
    float weight = weights[team_row()], d_weight = 0.0f;
    FOR_COLS(col, width) {
        Point point = silu(gate_up[gate + col]);
        float own_dy = dy[team_row() * width + col], own_up = gate_up[up + col];
        d_gate_up.add(gate + col, own_dy * weight * own_up * point.slope);
        d_gate_up.add(up + col, own_dy * weight * point.value);
        d_weight += own_dy * own_up * point.value;
    }
    d_weight = across_team(d_weight, Plus());
    if (threadIdx.x == 0) d_weights.add(team_row(), d_weight);
}
