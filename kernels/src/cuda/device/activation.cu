// Activations, plain and gated.
#include "activation.cuh"

KERNEL activate_forward(Activation activation, Reals x, i64 length, Sum out) {
    FOR_EACH_QUAD(at, length) {
        Quad own = x.quad(at, length - at);
        out.add(at, length - at, QUAD_OF(i, apply(activation, own[i]).value));
    }
}

KERNEL activate_backward(Activation activation, Reals x, Reals dy, i64 length, Sum dx) {
    FOR_EACH_QUAD(at, length) {
        Quad own = x.quad(at, length - at), own_dy = dy.quad(at, length - at);
        dx.add(at, length - at, QUAD_OF(i, own_dy[i] * apply(activation, own[i]).slope));
    }
}

KERNEL glu_forward(Activation activation, Reals gates, Reals ups, i64 length, Sum out) {
    FOR_EACH_QUAD(at, length) {
        Quad gate = gates.quad(at, length - at), up = ups.quad(at, length - at);
        out.add(at, length - at, QUAD_OF(i, apply(activation, gate[i]).value * up[i]));
    }
}

KERNEL glu_gate_backward(Activation activation, Reals gates, Reals ups, Reals dy, i64 length, Sum d_gate) {
    FOR_EACH_QUAD(at, length) {
        Quad gate = gates.quad(at, length - at), up = ups.quad(at, length - at), own_dy = dy.quad(at, length - at);
        d_gate.add(at, length - at, QUAD_OF(i, own_dy[i] * up[i] * apply(activation, gate[i]).slope));
    }
}

// The experts' form: a row of `gate_up` is the gate and then up, and has its routing weight.
KERNEL weighted_swiglu_forward(Reals gate_up, const float* weights, i64 rows, int width, Sum out) {
    if (team_row() >= rows) return;
    Reals own = gate_up + team_row() * 2 * width;
    float weight = weights[team_row()];
    FOR_QUADS(col, width) {
        Quad gate = own.quad(col, width - col), up = own.quad(width + col, width - col);
        out.add(team_row() * width + col, width - col, QUAD_OF(i, silu(gate[i]).value * up[i] * weight));
    }
}

KERNEL weighted_swiglu_backward(Reals gate_up, const float* weights, Reals dy, i64 rows, int width, Sum d_gate_up,
                                Sum d_weights) {
    if (team_row() >= rows) return;
    float weight = weights[team_row()], d_weight = 0.0f;
    FOR_QUADS(col, width) {
        i64 at = team_row() * 2 * width + col, count = width - col;
        Quad gate = gate_up.quad(at, count), up = gate_up.quad(at + width, count);
        Quad own_dy = dy.quad(team_row() * width + col, count);
        Point points[] = {silu(gate[0]), silu(gate[1]), silu(gate[2]), silu(gate[3])};
        d_gate_up.add(at, count, QUAD_OF(i, own_dy[i] * weight * up[i] * points[i].slope));
        d_gate_up.add(at + width, count, QUAD_OF(i, own_dy[i] * weight * points[i].value));
        UNROLL for (int i = 0; i < QUAD; ++i) d_weight += own_dy[i] * up[i] * points[i].value;
    }
    d_weight = across_team(d_weight, Plus());
    if (threadIdx.x == 0) d_weights.add(team_row(), d_weight);
}
