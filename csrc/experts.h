// Routed experts: choosing them, and mixing their results. Their products are those of any matrix: see Rows.

// Takes the row's largest logits one by one. Whatever they hold, NaN included, the experts are real and distinct.
INLINE void choose_experts(const Route& op, Int row) {
    const Int count = op.routes.count, chosen = op.routes.chosen;
    const float* logits = op.product.out + row * count;
    int32_t* experts = op.routes.experts + row * chosen;
    float* shares = op.routes.shares + row * chosen;
    float *chances = op.chances + row * count, mass = 0;
    std::fill_n(chances, count, 0.f);
    for (Int place = 0; place < chosen; ++place) {
        Int best = -1;
        for (Int i = 0; i < count; ++i)
            if (!chances[i] && (best < 0 || logits[i] > logits[best])) best = i;
        chances[experts[place] = best] = 1;
    }
    const float top = op.abstains ? std::max(logits[experts[0]], 0.f) : logits[experts[0]];
    for (Int i = 0; i < count; ++i)
        if (chances[i] || !op.normalise) mass += chances[i] = std::exp(logits[i] - top);
    if (op.abstains) mass += std::exp(-top);
    for (Int i = 0; i < count; ++i) chances[i] /= mass;
    for (Int place = 0; place < chosen; ++place) shares[place] = chances[experts[place]];
    if (op.positions && op.positions[row] < 0) std::fill_n(experts, chosen, -1);
}

void route(const Route& op, Worker& worker) {
    project(op.product, Rows(op.product), worker);
    worker.barrier();
    for (Int row; (row = worker.claim(op.product.rows)) >= 0;) choose_experts(op, row);
    worker.barrier();
    if (worker.id) return;
    // A counting sort. `starts` first holds each expert's end, and is counted down.
    const Routes& routes = op.routes;
    const Int pairs = op.product.rows * routes.chosen;
    std::fill_n(routes.starts, routes.count + 1, 0);
    for (Int pair = 0; pair < pairs; ++pair)
        if (routes.experts[pair] >= 0) ++routes.starts[routes.experts[pair]];
    std::partial_sum(routes.starts, routes.starts + routes.count + 1, routes.starts);
    for (Int pair = pairs; pair--;)
        if (routes.experts[pair] >= 0) routes.order[--routes.starts[routes.experts[pair]]] = pair;
}

void routed(const Routed& op, Worker& worker) {
    const Rows rows(op.routes, op.repeat);
    if (op.way == Routed::Way::plain) project(op.product, rows, worker);
    else if (op.way == Routed::Way::back) back_project(op.product, rows, worker);
    else gated(op.product, op.way == Routed::Way::gelu, rows, worker);
}

void mix(const Mix& op, Worker& worker) {
    for (Int row; (row = worker.claim(op.rows)) >= 0;) {
        float* out = op.out + row * op.hidden;
        if (op.onto) std::copy_n(op.onto + row * op.hidden, op.hidden, out);
        else std::fill_n(out, op.hidden, 0.f);
        for (Int pair = row * op.routes.chosen; pair < (row + 1) * op.routes.chosen; ++pair) {
            if (op.routes.experts[pair] < 0) continue;
            const float share = op.routes.shares[pair], *x = op.x + pair * op.hidden;
            for (Int i = 0; i < op.hidden; ++i) out[i] += share * x[i];
        }
    }
}

void back_route(const BackRoute& op, Worker& worker) {
    for (Int row; (row = worker.claim(op.rows)) >= 0;) {
        float *out = op.out + row * op.routes.count, mean = 0;
        std::fill_n(out, op.routes.count, 0.f);
        for (Int pair = row * op.routes.chosen; pair < (row + 1) * op.routes.chosen; ++pair) {
            if (op.routes.experts[pair] < 0) continue;
            const float *gradient = op.gradient + row * op.hidden, *x = op.x + pair * op.hidden;
            Floats sum{};
            for (Int i = 0; i < op.hidden; i += LANES)
                sum = fused(load_some(gradient + i, op.hidden - i, 0), load_some(x + i, op.hidden - i, 0), sum);
            mean += op.routes.shares[pair] * (out[op.routes.experts[pair]] = total(sum));
        }
        for (Int i = 0; i < op.routes.count; ++i) out[i] = op.chances[row * op.routes.count + i] * (out[i] - mean);
    }
}
