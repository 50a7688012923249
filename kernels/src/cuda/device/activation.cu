// Activations, plain and gated.
#include "activation.cuh"

KERNEL activate_forward(Activation activation, Input x, i64 length, Output out) {
    FOR_EACH_QUAD(at, length) {
        Quad xs = x.quad(at, length - at);
        out.add(at, length - at, QUAD_OF(i, apply(activation, xs[i]).value));
    }
}

KERNEL activate_backward(Activation activation, Input x, Input dy, i64 length, Output dx) {
    FOR_EACH_QUAD(at, length) {
        Quad xs = x.quad(at, length - at), dys = dy.quad(at, length - at);
        dx.add(at, length - at, QUAD_OF(i, dys[i] * apply(activation, xs[i]).slope));
    }
}

KERNEL glu_forward(Activation activation, Input gates, Input ups, i64 length, Output out) {
    FOR_EACH_QUAD(at, length) {
        Quad gate = gates.quad(at, length - at), up = ups.quad(at, length - at);
        out.add(at, length - at, QUAD_OF(i, apply(activation, gate[i]).value * up[i]));
    }
}

KERNEL glu_gate_backward(Activation activation, Input gates, Input ups, Input dy, i64 length, Output d_gate) {
    FOR_EACH_QUAD(at, length) {
        Quad gate = gates.quad(at, length - at), up = ups.quad(at, length - at), dys = dy.quad(at, length - at);
        d_gate.add(at, length - at, QUAD_OF(i, dys[i] * up[i] * apply(activation, gate[i]).slope));
    }
}

// The experts' GLU: out = activation(gate) ∘ up · weight. A row of `gate_up` is [gate, up], with one routing weight.
KERNEL weighted_glu_forward(Activation kind, Input gate_up, const float* weights, i64 rows, int width, Output out) {
    if (team_row() >= rows) return;
    Input row = gate_up + team_row() * 2 * width;
    float weight = weights[team_row()];
    FOR_QUADS(col, width) {
        Quad gate = row.quad(col, width - col), up = row.quad(width + col, width - col);
        Quad products = QUAD_OF(i, apply(kind, gate[i]).value * apply_to_up(kind, up[i]).value * weight);
        out.add(team_row() * width + col, width - col, products);
    }
}

KERNEL weighted_glu_backward(Activation kind, Input gate_up, const float* weights, Input dy, i64 rows, int width,
                             Output d_gate_up, Output d_weights) {
    if (team_row() >= rows) return;
    float weight = weights[team_row()], d_weight = 0.0f;
    FOR_QUADS(col, width) {
        i64 at = team_row() * 2 * width + col, count = width - col;
        Quad gate = gate_up.quad(at, count), up = gate_up.quad(at + width, count);
        Quad dys = dy.quad(team_row() * width + col, count);
        Point points[] = {apply(kind, gate[0]), apply(kind, gate[1]), apply(kind, gate[2]), apply(kind, gate[3])};
        auto of_up = [&](int i) { return apply_to_up(kind, up[i]); };
        d_gate_up.add(at, count, QUAD_OF(i, dys[i] * weight * of_up(i).value * points[i].slope));
        d_gate_up.add(at + width, count, QUAD_OF(i, dys[i] * weight * points[i].value * of_up(i).slope));
        UNROLL for (int i = 0; i < QUAD; ++i) d_weight += dys[i] * of_up(i).value * points[i].value;
    }
    d_weight = across_team(d_weight, Plus());
    if (threadIdx.x == 0) d_weights.add(team_row(), d_weight);
}
