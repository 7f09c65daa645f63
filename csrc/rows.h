// The work on one row at a time around the products: embedding, norms, taps, rotation and the KV write.

// `out` may be `x`.
void rms_norm(const float* x, Int size, const Norm& norm, float* out) {
    Floats squares{};
    for (Int i = 0; i < size; i += LANES) {
        const Floats some = load_some(x + i, size - i, 0);
        squares = fused(some, some, squares);
    }
    const float scale = norm.eps < 0 ? 1 : 1 / std::sqrt(total(squares) / size + float(norm.eps)), offset = norm.offset;
    with_type(norm.weight, [&](auto* weight) {
        for (Int i = 0; i < size; ++i) out[i] = x[i] * scale * (offset + to_float(weight[i]));
    });
}

void normalise(const Normalise& op, Worker& worker) {
    for (Int row; (row = worker.claim(op.rows)) >= 0;)
        rms_norm(op.x + row * op.hidden, op.hidden, op.norm, op.out + row * op.hidden);
}

void pick(const Pick& op, Worker& worker) {
    for (Int row; (row = worker.claim(op.rows)) >= 0;)
        std::copy_n(op.x + op.picks[row] * op.width, op.width, op.out + row * op.width);
}

template <class W>
void embed(const Embed& op, const W* table, Worker& worker) {
    for (Int row; (row = worker.claim(op.rows)) >= 0;) {
        auto write = [&](const auto* source, Int index, float scale) {
            for (Int i = 0; i < op.hidden; ++i) {
                const W value = rounded<W>(to_float(source[index * op.hidden + i]) * scale);
                op.out[row * op.hidden + i] = to_float(value) * float(op.scale);
            }
        };
        const Int token = op.tokens[row];
        if (token < 0) {
            with_type(op.vectors, [&](auto* vectors) { write(vectors, -1 - token, 1); });
        } else if (op.packing.part) {
            float* values = Worker::scratch(op.hidden + TURN);
            unpack_row(table, op.packing, token, op.hidden, values);
            write(values, 0, op.table_scale);
        } else {
            write(table, token, op.table_scale);
        }
    }
}

// Adds a branch's `delta` to a row of the residual stream, and puts that row's norm in its place.
INLINE void join(float* delta, Int hidden, const Norm& before_add, float* residual, const Norm& norm) {
    if (before_add.weight.data) rms_norm(delta, hidden, before_add, delta);
    for (Int i = 0; i < hidden; ++i) residual[i] += delta[i];
    rms_norm(residual, hidden, norm, delta);
}

void add_branch(const AddBranch& op, Worker& worker) {
    for (Int row; (row = worker.claim(op.rows)) >= 0;)
        join(op.delta + row * op.hidden, op.hidden, op.before_add, op.residual + row * op.hidden, op.norm);
}

void add_norm(const AddNorm& op, Worker& worker) {
    project(op.product, Rows(op.product), worker);
    worker.barrier();
    add_branch({op.before_add, op.norm, op.product.rows, op.product.outputs, op.product.out, op.residual}, worker);
}

void tap(const Tap& op, Worker& worker) {
    for (Int row; (row = worker.claim(op.rows)) >= 0;) {
        float* stream = op.stream + row * op.hidden;
        if (const Int code = op.codes[row]) {
            const float* vector = op.vectors + (std::abs(code) - 1) * op.hidden;
            for (Int i = 0; i < op.hidden; ++i) stream[i] = code > 0 ? stream[i] + vector[i] : vector[i];
            if (op.norm.weight.data) rms_norm(stream, op.hidden, op.norm, op.x + row * op.hidden);
        }
        if (op.copy) std::copy_n(stream, op.hidden, op.copy + row * op.hidden);
    }
}

INLINE void rotate(const Rotate& op, float* head, const Norm& norm, const float* rotation, float* out) {
    if (norm.weight.data && !op.norms_whole_projection) rms_norm(head, op.cache.head_dim, norm, head);
    std::copy(head + op.rotated, head + op.cache.head_dim, out + op.rotated);
    for (Int i = 0, half = op.rotated / 2; i < half; ++i) {
        const float low = head[i], high = head[half + i], cos = rotation[i], sin = rotation[half + i];
        out[i] = low * cos - high * sin;
        out[half + i] = high * cos + low * sin;
    }
}

template <class W>
void rotate_rows(const Rotate& op, W* kv, Worker& worker) {
    const Cache& cache = op.cache;
    const Int head_dim = cache.head_dim, outputs = (cache.heads + 2 * cache.kv_heads) * head_dim;
    float* turned = Worker::scratch(head_dim);
    for (Int row; (row = worker.claim(op.rows)) >= 0;) {
        float* projected = op.projected + row * outputs;
        const float* rotation = op.rotation + std::max(op.positions[row], 0) * op.rotated;
        const Int slot = op.slots[row];
        // The row's slot is a cache miss in every plane: start them all before the first is needed.
        for (Int plane = 0; slot >= 0 && plane < 2 * cache.kv_heads; ++plane)
            for (Int i = 0; i < head_dim; i += LINE / sizeof(W))
                __builtin_prefetch(kv + (plane * cache.slots + slot) * head_dim + i, 1);
        if (const W* bias = static_cast<const W*>(op.bias.data))
            for (Int i = 0; i < outputs; ++i) projected[i] += to_float(bias[i]);
        if (op.norms_whole_projection) {
            float* keys = projected + cache.heads * head_dim;
            rms_norm(projected, cache.heads * head_dim, op.q_norm, projected);
            rms_norm(keys, cache.kv_heads * head_dim, op.k_norm, keys);
        }
        for (Int head = 0; head < cache.heads; ++head, projected += head_dim)
            rotate(op, projected, op.q_norm, rotation, op.q + (row * cache.heads + head) * head_dim);
        for (Int plane = 0; slot >= 0 && plane < 2 * cache.kv_heads; ++plane, projected += head_dim) {
            const bool is_key = plane < cache.kv_heads;
            if (is_key) rotate(op, projected, op.k_norm, rotation, turned);
            const float* source = is_key ? turned : projected;
            W* target = kv + (plane * cache.slots + slot) * head_dim;
            for (Int i = 0; i < head_dim; ++i) target[i] = rounded<W>(source[i]);
        }
    }
}
