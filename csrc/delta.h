// Gated DeltaNet: a short convolution, the delta rule and a gated norm, for one head along one walk at a time.
//
// A walk goes in chunks of rows, and each strip of the state's columns stays in L1 for a whole chunk. A row's
// arithmetic is the same in any chunk, so prefill and steps give the same bits. The matrix form of a chunk would
// round differently, and would save no multiplications on vector units.

constexpr int WINDOW = 3, DELTA_CHUNK = 32, STRIP_VECTORS = REGISTERS / 8;

INLINE Floats sigmoid(Floats x) {
    const Floats decay = exponential(choose(x < 0.f, x, -x));
    return choose(x < 0.f, decay, splat(1)) / (decay + 1.f);
}

// `size` is a multiple of LANES, here and below.
INLINE float dot(const float* a, const float* b, Int size) {
    Floats sum{};
    for (Int i = 0; i < size; i += LANES) sum = fused(load(a + i), load(b + i), sum);
    return total(sum);
}

INLINE float element_of(Typed tensor, Int index) {
    float value;
    with_type(tensor, [&](auto* data) { value = to_float(data[index]); });
    return value;
}

// One head's view of the op. Its C channels are those of its q, k and v.
struct DeltaHead {
    const Delta& op;
    const Int K = op.key_dim, V = op.value_dim, C = 2 * K + V, state_size = WINDOW * C + K * V;
    const Int channels = 2 * op.key_heads * K + op.heads * V, width = channels + op.heads * (V + 2);
    float* const taps = Worker::scratch((WINDOW + 1 + WINDOW + 2 * DELTA_CHUNK) * C + DELTA_CHUNK * V + 2 * K * V);
    float* const inputs = taps + (WINDOW + 1) * C;               // [WINDOW + chunk, C], before the convolution
    float* const vectors = inputs + (WINDOW + DELTA_CHUNK) * C;  // [chunk, C], after it
    float* const outputs = vectors + DELTA_CHUNK * C;            // [chunk, V]
    float* const matrices = outputs + DELTA_CHUNK * V;           // room for two
    Int head = -1;
    float rate = 0, bias = 0;

    // Calls `use(place among the head's channels, column of the projection, size)` for its q, k and v.
    template <class Use>
    INLINE void each_part(Use use) const {
        const Int key = head / (op.heads / op.key_heads) * K, keys = op.key_heads * K;
        use(0, key, K), use(K, keys + key, K), use(2 * K, 2 * keys + head * V, V);
    }
    Int z_column() const { return channels + head * V; }
    Int b_column() const { return channels + op.heads * V + head; }
    Int a_column() const { return b_column() + op.heads; }
    float* snapshot(Int index, Int head) const { return op.snapshots + (index * op.heads + head) * state_size; }

    void select(Int chosen) {
        if (std::exchange(head, chosen) == chosen) return;
        rate = std::exp(element_of(op.log_rates, head)), bias = element_of(op.step_bias, head);
        with_type(op.convolution, [&](auto* weight) {
            each_part([&](Int at, Int column, Int size) {
                for (Int i = 0; i < size; ++i)
                    UNROLL for (int tap = 0; tap <= WINDOW; ++tap)
                        taps[tap * C + at + i] = to_float(weight[(column + i) * (WINDOW + 1) + tap]);
            });
        });
    }

    void gather(Int row, float* to) const {
        const float* from = op.projected + row * width;
        each_part([&](Int at, Int column, Int size) {
            for (Int i = 0; i < size; i += LANES) store(to + at + i, load(from + column + i));
        });
    }

    // Of channels from `at`, for the row whose inputs end WINDOW lines after `oldest`.
    INLINE Floats convolved(const float* oldest, Int at) const {
        Floats sum{};
        UNROLL for (int tap = 0; tap <= WINDOW; ++tap)
            sum = fused(load(taps + tap * C + at), load(oldest + tap * C + at), sum);
        return sum;
    }

    // A row's q, k and v. Returns the factors that brought q and k to their lengths.
    Two prepare(const float* oldest, float* qkv) const {
        for (Int at = 0; at < C; at += LANES) {
            const Floats x = convolved(oldest, at);
            store(qkv + at, x * sigmoid(x));
        }
        Two factors;
        for (int part = 0; part < 2; ++part) {
            float* x = qkv + part * K;
            const float factor = factors[part] = 1 / std::sqrt((dot(x, x, K) + 1e-6f) * (part ? 1 : K));
            for (Int i = 0; i < K; i += LANES) store(x + i, load(x + i) * factor);
        }
        return factors;
    }

    float decay(Int row) const {
        const float a = op.projected[row * width + a_column()] + bias;
        return exponential(splat(-rate * (a > 20 ? a : std::log1p(std::exp(a)))))[0];
    }
    float strength(Int row) const { return sigmoid(splat(op.projected[row * width + b_column()]))[0]; }

    struct Strip {
        float* data;
        Int stride;
    };

    // Takes N vectors of the matrix's columns through a chunk: from `from`, by way of `between`, to `to`.
    // Each pass writes a row's correction, and reads the result with that row's q and the next row's k.
    template <int N>
    __attribute__((noinline)) void advance(Int column, Int rows, const float* decays, const float* strengths,
                                           Strip from, Strip between, Strip to, const char*& ahead) const {
        const Int K = this->K;
        const char* next = ahead;
        auto fetch = [&]() __attribute__((always_inline)) {
            UNROLL for (int i = 0; i < N * LANES * 2; i += LINE) __builtin_prefetch(next + i, 1, 2);
            next += N * LANES * 2;
        };
        Floats recalled[N] = {};
        for (Int i = 0; i < K; ++i) {
            const Floats key = splat(vectors[K + i]);
            UNROLL for (int n = 0; n < N; ++n)
                recalled[n] = fused(load(from.data + i * from.stride + n * LANES), key, recalled[n]);
            if (next) fetch();
        }
        for (Int row = 0; row < rows; ++row) {
            const float *q = vectors + row * C, *k = q + K, *following = row + 1 < rows ? k + C : k;
            const Floats decay = splat(decays[row]);
            const Strip target = row + 1 < rows ? between : to;
            Floats correction[N], read[N] = {};
            UNROLL for (int n = 0; n < N; ++n) {
                correction[n] = (load(k + K + column + n * LANES) - decay * recalled[n]) * strengths[row];
                recalled[n] = Floats{};
            }
            const bool fetches = next && !row;
            for (Int i = 0; i < K; ++i) {
                const Floats key = splat(k[i]), query = splat(q[i]), next_key = splat(following[i]);
                UNROLL for (int n = 0; n < N; ++n) {
                    const Floats before = load(from.data + i * from.stride + n * LANES);
                    const Floats line = fused(key, correction[n], decay * before);
                    store(target.data + i * target.stride + n * LANES, line);
                    read[n] = fused(line, query, read[n]);
                    recalled[n] = fused(line, next_key, recalled[n]);
                }
                if (fetches) fetch();
            }
            UNROLL for (int n = 0; n < N; ++n) store(outputs + row * V + column + n * LANES, read[n]);
            from = target;
        }
        ahead = next;
    }

    // The state that a walk starts from: its window goes to `inputs`, and its matrix is returned.
    float* start(Int index) const {
        if (index < 0) {
            std::fill_n(inputs, WINDOW * C, 0.f);
            std::fill_n(matrices + K * V, K * V, 0.f);
            return matrices + K * V;
        }
        std::copy_n(snapshot(index, head), WINDOW * C, inputs);
        return snapshot(index, head) + WINDOW * C;
    }

    // `ahead` is the state that this thread will probably read next, or null. It is fetched meanwhile.
    void walk(Int index, Int save, const int32_t* rows, Int count, const char* ahead) const {
        float* const initial = start(index);
        for (Int i = 0; ahead && i < WINDOW * C * 4; i += LINE, ahead += LINE) __builtin_prefetch(ahead, 1, 2);
        for (Int first = 0; first < count; first += DELTA_CHUNK, ahead = nullptr) {
            const Int size = std::min<Int>(DELTA_CHUNK, count - first);
            float decays[DELTA_CHUNK], strengths[DELTA_CHUNK];
            for (Int i = 0; i < size; ++i) {
                const float* own = op.projected + rows[first + i] * width;
                gather(rows[first + i], inputs + (WINDOW + i) * C);
                __builtin_prefetch(own + a_column()), __builtin_prefetch(own + b_column());
                for (Int at = 0; at < V; at += LINE / 4) __builtin_prefetch(own + z_column() + at, 0, 2);
            }
            for (Int i = 0; i < size; ++i) {
                prepare(inputs + i * C, vectors + i * C);
                decays[i] = decay(rows[first + i]), strengths[i] = strength(rows[first + i]);
            }
            const bool saves = save >= 0 && first + size == count;
            for (Int column = 0; column < V; column += STRIP_VECTORS * LANES)
                with_count<STRIP_VECTORS>((V - column) / LANES, [&](auto n) {
                    const Strip own{matrices + column * K, n * LANES}, from = first ? own : Strip{initial + column, V};
                    const Strip to = saves ? Strip{snapshot(save, head) + WINDOW * C + column, V} : own;
                    advance<n>(column, size, decays, strengths, from, own, to, ahead);
                });
            std::memmove(saves ? snapshot(save, head) : inputs, inputs + size * C, WINDOW * C * sizeof(float));
            for (Int i = 0; i < size; ++i) {
                const float* z = op.projected + rows[first + i] * width + z_column();
                float* out = op.out + (rows[first + i] * op.heads + head) * V;
                rms_norm(outputs + i * V, V, op.norm, outputs + i * V);
                for (Int at = 0; at < V; at += LANES)
                    store(out + at, load(outputs + i * V + at) * (load(z + at) * sigmoid(load(z + at))));
            }
        }
    }
};

// Calls `use(load, save, rows, count)` for each walk of a group.
template <class Use>
INLINE void each_walk(const int32_t* walks, Int group, Use use) {
    for (const int32_t* at = walks + walks[1 + group]; at < walks + walks[2 + group]; at += 3 + at[2])
        use(at[0], at[1], at + 3, at[2]);
}

void delta(const Delta& op, Worker& worker) {
    DeltaHead head{op};
    const Int groups = op.walks[0], tasks = op.heads * groups;
    auto state_of = [&](Int task) -> const char* {
        const Int index = task < tasks ? op.walks[op.walks[1 + task % groups]] : -1;
        return index < 0 ? nullptr : reinterpret_cast<const char*>(head.snapshot(index, task / groups));
    };
    for (Int task; (task = worker.claim(tasks)) >= 0;) {
        const char* ahead = state_of(task + 1) == state_of(task) ? nullptr : state_of(task + 1);
        head.select(task / groups);
        each_walk(op.walks, task % groups, [&](auto... walk) { head.walk(walk..., std::exchange(ahead, nullptr)); });
    }
}
