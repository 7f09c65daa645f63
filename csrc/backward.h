// The ops that gradients need: the halves of forward ops whose middles are kept, and the backward ops.
#include "back_attention.h"
#include "back_pairs.h"

void activate(const Activate& op, Int row) {
    for (Int i = 0, left; (left = op.inner - i) > 0; i += LANES) {
        const Int at = row * op.inner + i, in_both = at + row * op.inner;
        auto write = [&](Int place, Floats values) { store_some(op.out + place, left, values); };
        // As in `gated`, both activations are gate * sigmoid(z).
        const float* both = op.both + in_both;
        const Floats gate = load_some(both, left, 0), up = load_some(both + op.inner, left, 0);
        const Floats cubic = splat(op.gelu ? 0.0713548163f : 0), linear = splat(op.gelu ? 1.59576912f : 1);
        const Floats z = gate * fused(gate * gate, cubic, linear), decay = exponential(choose(z < 0.f, z, -z));
        const Floats above = choose(z < 0.f, decay, splat(1)), below = decay + 1.f, activated = gate * above / below;
        if (!op.gradient) {
            write(at, activated * up);
            continue;
        }
        const Floats gradient = load_some(op.gradient + at, left, 0), steepness = fused(gate * gate, 3 * cubic, linear);
        write(in_both, gradient * up * ((above + gate * steepness * decay / below) / below));
        write(in_both + op.inner, gradient * activated);
    }
}

void join_copies(const Join& op, Int row) {
    const Int first = row * op.hidden;
    std::copy_n(op.delta + first, op.hidden, op.out + first);
    std::copy_n(op.residual + first, op.hidden, op.stream + first);
    join(op.out + first, op.hidden, op.before_add, op.stream + first, op.norm);
}

// The gradient at `x`, from that at its norm. `out` may be `gradient`.
void back_rms_norm(const float* gradient, const float* x, Int size, const Norm& norm, float* out) {
    with_type(norm.weight, [&, offset = float(norm.offset)](auto* weight) {
        for (Int i = 0; i < size; ++i) out[i] = gradient[i] * (offset + to_float(weight[i]));
    });
    if (norm.eps < 0) return;
    Floats squares{}, products{};
    for (Int i = 0; i < size; i += LANES) {
        const Floats some = load_some(x + i, size - i, 0);
        squares = fused(some, some, squares);
        products = fused(some, load_some(out + i, size - i, 0), products);
    }
    const float scale = 1 / std::sqrt(total(squares) / size + float(norm.eps)), along = total(products) / size * scale;
    for (Int i = 0; i < size; ++i) out[i] = (out[i] - x[i] * scale * along) * scale;
}

void back_norm(const BackNorm& op, Int row) {
    const Int first = row * op.hidden;
    back_rms_norm(op.gradient + first, op.x + first, op.hidden, op.norm, op.out + first);
    if (op.passing)
        for (Int i = first; i < first + op.hidden; ++i) op.out[i] += op.passing[i];
}

void back_rotate(const BackRotate& op, Int row) {
    const Int queries = op.heads * op.head_dim, keys = op.kv_heads * op.head_dim, width = queries + 2 * keys;
    const Int half = op.rotated / 2;
    const float *gradient = op.gradient + row * width, *cos = op.rotation + std::max(op.positions[row], 0) * op.rotated;
    float* out = op.out + row * width;
    std::copy_n(gradient, width, out);
    for (Int at = 0; at < queries + keys; at += op.head_dim)
        for (Int i = 0; i < half; ++i) {
            const float low = gradient[at + i], high = gradient[at + half + i], sin = cos[half + i];
            out[at + i] = low * cos[i] + high * sin;
            out[at + half + i] = high * cos[i] - low * sin;
        }
    for (Int at = 0, size; op.projected && at < queries + keys; at += size) {
        size = !op.norms_whole_projection ? op.head_dim : at ? keys : queries;
        back_rms_norm(out + at, op.projected + row * width + at, size, at < queries ? op.q_norm : op.k_norm, out + at);
    }
}

void backward(const Backward& op, Worker& worker) {
    auto by_rows = [&](const auto& record, auto kernel) {
        for (Int row; (row = worker.claim(record.rows)) >= 0;) kernel(record, row);
    };
    switch (op.kind) {
        case Backward::Kind::activate: return by_rows(op.activate, activate);
        case Backward::Kind::join: return by_rows(op.join, join_copies);
        case Backward::Kind::norm: return by_rows(op.norm, back_norm);
        case Backward::Kind::rotate: return by_rows(op.rotate, back_rotate);
        case Backward::Kind::project:
            return with_type(op.project.weight, [&](auto* weight) { carry_back(op.project, weight, worker); });
        case Backward::Kind::attention:
            return with_type(op.attention.cache.kv, [&](auto* kv) { back_attention(op.attention, kv, worker); });
    }
}
