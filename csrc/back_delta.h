// The gradient of gated DeltaNet, with no state kept for each row. A head takes a walk three times:
//   forward, for each row's error e = v - S'k, and the gradients at its output, z and q;
//   in reverse with D, the gradient at the state, for those at v, b and a, and the part of k's that writes;
//   forward again, for the part of k's that recalls.
// S' is the state after its decay. The gradient at a row's log decay is the sum, from that row on, of q.dq - v.dv.

struct BackDeltaHead : DeltaHead {
    // A row's line of `parts`: the gradients at q, k and v, the error, and the gradient at the output.
    float* line(Int row) const { return op.parts + (row * op.heads + head) * (C + 2 * V); }

    // matrix = scale * matrix + weight * left right^T
    void update(float* matrix, float scale, const float* left, float weight, const float* right) const {
        for (Int i = 0; i < K; ++i, matrix += V) {
            const Floats factor = splat(left[i] * weight);
            for (Int j = 0; j < V; j += LANES)
                store(matrix + j, fused(factor, load(right + j), load(matrix + j) * scale));
        }
    }

    void read(const float* matrix, const float* key, float* out) const {
        for (Int column = 0; column < V; column += 8 * LANES)
            with_count<8>((V - column) / LANES, [&](auto count) {
                constexpr int N = count;
                Floats sums[N] = {};
                for (Int i = 0; i < K; ++i)
                    UNROLL for (int n = 0; n < N; ++n)
                        sums[n] = fused(load(matrix + i * V + column + n * LANES), splat(key[i]), sums[n]);
                std::memcpy(out + column, sums, sizeof sums);
            });
    }

    // out += weight * matrix x
    void add_product(const float* matrix, const float* x, float weight, float* out) const {
        for (Int i = 0; i < K; i += 4) {
            Floats rows[4] = {};
            for (Int j = 0; j < V; j += LANES)
                UNROLL for (int n = 0; n < 4; ++n)
                    rows[n] = fused(load(matrix + (i + n) * V + j), load(x + j), rows[n]);
            store(out + i, load<Four>(out + i) + sums(rows[0], rows[1], rows[2], rows[3]) * weight);
        }
    }

    // Where silu(x) is a factor, the slope that stands in its place.
    static INLINE Floats silu_slope(Floats x) { return sigmoid(x) * fused(x, sigmoid(-x), splat(1)); }

    void walk_back(Int index, const int32_t* rows, Int count) const {
        const float *initial = start(index), *q = vectors, *k = q + K, *v = k + K;
        float *matrix = matrices, *recent = inputs + WINDOW * C, *output = outputs, *normed = outputs + V;
        auto prepare_row = [&](Int i) {
            for (Int tap = 0, from = i - WINDOW; tap <= WINDOW; ++tap, ++from)
                if (from >= 0) gather(rows[from], recent + tap * C);
                else std::copy_n(inputs + (WINDOW + from) * C, C, recent + tap * C);
            return prepare(recent, vectors);
        };

        std::copy_n(initial, K * V, matrix);
        for (Int i = 0; i < count; ++i) {
            const Int row = rows[i], z = row * width + z_column();
            float *dq = line(row), *error = dq + C, *at_output = error + V, kept = decay(row);
            prepare_row(i);
            read(matrix, k, error);
            for (Int j = 0; j < V; ++j) error[j] = v[j] - kept * error[j];
            update(matrix, kept, k, strength(row), error);
            read(matrix, q, output);
            rms_norm(output, V, op.norm, normed);
            for (Int j = 0; j < V; j += LANES) {
                const Floats x = load(op.projected + z + j);
                const Floats gradient = load(op.gradient + (row * op.heads + head) * V + j);
                store(op.out + z + j, gradient * load(normed + j) * silu_slope(x));
                store(at_output + j, gradient * x * sigmoid(x));
            }
            back_rms_norm(at_output, output, V, op.norm, at_output);
            std::fill_n(dq, 2 * K, 0.f);
            add_product(matrix, at_output, 1, dq);
        }

        std::fill_n(matrix, K * V, 0.f);
        float at_log_decay = 0;
        for (Int i = count; i--;) {
            const Int row = rows[i], a = row * width + a_column();
            float *dq = line(row), *dk = dq + K, *dv = dk + K, *error = dq + C, kept = decay(row), beta = strength(row);
            prepare_row(i);
            update(matrix, 1, q, 1, error + V);
            read(matrix, k, dv);
            op.out[row * width + b_column()] = dot(dv, error, V) * beta * (1 - beta);
            for (Int j = 0; j < V; ++j) dv[j] *= beta;
            add_product(matrix, error, beta, dk);
            update(matrix, kept, k, -kept, dv);
            at_log_decay += dot(q, dq, K) - dot(v, dv, V);
            op.out[a] = at_log_decay * -rate * sigmoid(splat(op.projected[a] + bias))[0];
        }

        std::copy_n(initial, K * V, matrix);
        for (Int i = 0; i < count; ++i) {
            float *dq = line(rows[i]), kept = decay(rows[i]);
            const Two factors = prepare_row(i);
            add_product(matrix, dq + 2 * K, -kept, dq + K);
            update(matrix, kept, k, strength(rows[i]), dq + C);
            for (int part = 0; part < 2; ++part) {  // through the scaling to its length
                const float *x = vectors + part * K, along = dot(x, dq + part * K, K) * (part ? 1 : K);
                for (Int j = 0; j < K; ++j) dq[part * K + j] = (dq[part * K + j] - x[j] * along) * factors[part];
            }
            for (Int at = 0; at < C; at += LANES) store(dq + at, load(dq + at) * silu_slope(convolved(recent, at)));
        }
    }

    // Through the convolution. The heads that share a q and a k come in order, and add to the first one's.
    void spread(const int32_t* rows, Int count) const {
        const bool first = head % (op.heads / op.key_heads) == 0;
        for (Int i = 0; i < count; ++i)
            each_part([&](Int at, Int column, Int size) {
                float* out = op.out + rows[i] * width + column;
                for (Int j = 0; j < size; j += LANES) {
                    Floats sum = first || at == 2 * K ? Floats{} : load(out + j);
                    for (Int later = 0; later <= WINDOW && i + later < count; ++later)
                        sum += load(taps + (WINDOW - later) * C + at + j) * load(line(rows[i + later]) + at + j);
                    store(out + j, sum);
                }
            });
    }
};

void back_delta(const Delta& op, Worker& worker) {
    BackDeltaHead head{{op}};
    const Int groups = op.walks[0], repeat = op.heads / op.key_heads;
    for (Int task; (task = worker.claim(op.key_heads * groups)) >= 0;)
        for (Int sharer = 0; sharer < repeat; ++sharer) {
            head.select(task / groups * repeat + sharer);
            each_walk(op.walks, task % groups, [&](Int index, Int, const int32_t* rows, Int count) {
                head.walk_back(index, rows, count);
                head.spread(rows, count);
            });
        }
}
