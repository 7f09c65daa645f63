// The products that ops use, for a matrix in any format.

template <class Combine>
INLINE void multiply(const Product& p, const Rows& rows, Int matrices, Worker& worker, Combine combine) {
    if (rows.blocks.empty()) return;
    if (p.packing.part)
        with_format(p.packing, [&](auto it) { multiply_panels<decltype(it)>(p, rows, matrices, worker, combine); });
    else with_type(p.weight, [&](auto* weight) { multiply_rows(p, weight, rows, matrices, worker, combine); });
}

void project(const Product& p, const Rows& rows, Worker& worker) {
    multiply(p, rows, 1, worker, [scale = float(p.scale)](float* values, Int count) {
        if (scale != 1)
            for (Int i = 0; i < count; ++i) values[i] *= scale;
    });
}

void gated(const Product& p, bool gelu, const Rows& rows, Worker& worker) {
    multiply(p, rows, 2, worker, [&](float* values, Int count) {
        for (Int i = 0; i < count; i += LANES) {
            // Both activations are gate * sigmoid(z).
            const Floats gate = load(values + i), up = load(values + count + i);
            const Floats z = gelu ? gate * fused(gate * gate, splat(0.0713548163f), splat(1.59576912f)) : gate;
            const Floats decay = exponential(choose(z < 0.f, z, -z));
            store(values + i, gate * choose(z < 0.f, decay, splat(1)) / (decay + 1.f) * up);
        }
    });
}

void back_project(const Product& p, const Rows& rows, Worker& worker) {
    if (p.packing.part) with_format(p.packing, [&](auto format) { back_panels<decltype(format)>(p, rows, worker); });
    else with_type(p.weight, [&](auto* weight) { back_project(p, weight, rows, worker); });
}
