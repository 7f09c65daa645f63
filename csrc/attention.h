// Attention over the slot table.
//
// A row's keys are cut into blocks at multiples of KEYS positions. Each block gives a partial softmax of its own,
// and these are merged in order, so the result is the same whichever thread takes a block and whatever rows are near.
// A tile of a group's heads reads K and V together. Neighbouring rows take turns at a block while it is in cache.

constexpr int KEYS = 128;
constexpr int TILE_HEADS = REGISTERS == 32 ? 4 : 3;
constexpr int TASK_ROWS = 16;

// A partial softmax is `width` weighted values in `part_of`'s order, the largest score, and the sum of weights.
constexpr Int partial_size(Int width) { return width + LANES; }

INLINE void clear_partial(float* partial, Int width) {
    std::memset(partial, 0, partial_size(width) * sizeof(float));
    partial[width] = -INFINITY;
}

INLINE void merge_partial(float* into, const float* from, Int width) {
    const bool rises = from[width] > into[width];
    const float* high = rises ? from : into;
    const float* low = rises ? into : from;
    const Floats decay = exponential(splat(low[width] - high[width]));
    for (Int i = 0; i < width; i += LANES) store(into + i, fused(load(low + i), decay, load(high + i)));
    into[width + 1] = low[width + 1] * decay[0] + high[width + 1];
    into[width] = high[width];
}

template <class W>
INLINE void finish_partial(const float* partial, Int width, Int head_dim, float* out) {
    const float scale = partial[width + 1] == 0 ? 0 : 1 / partial[width + 1];  // a padding row has no keys
    for (Int at = 0; at < head_dim; at += STEP) {
        float ordered[STEP];
        for (int lane = 0; lane < LANES; ++lane)
            UNROLL for (int part = 0; part < 2; ++part)
                ordered[element<W>(part, lane)] = partial[at + part * LANES + lane] * scale;
        if (at + STEP <= head_dim) std::memcpy(out + at, ordered, sizeof ordered);
        else std::memcpy(out + at, ordered, (head_dim - at) * sizeof(float));
    }
}

// One row's keys in one block.
template <class W>
struct Keys {
    const W *k, *v;  // [slots, width]
    const int32_t* slots;
    Int count, width;
    Int ahead;  // the table's entries from `slots` that are worth fetching; 0 if they are in cache

    INLINE void fetch(const W* base, Int key) const {
        if (key >= ahead) return;
        for (Int at = 0; at < width; at += LINE / sizeof(W)) __builtin_prefetch(base + slots[key] * width + at);
    }
};

// Steps [at, at + C * STEP) of the values, summed with each of G heads' weights.
template <class W, int G, int C>
INLINE void mix(const Keys<W>& keys, const float (&weights)[G][KEYS + LANES], Int at, float* partials) {
    Floats sum[G][2 * C];
    UNROLL for (int i = 0; i < G * 2 * C; ++i) sum[i / (2 * C)][i % (2 * C)] = Floats{};
    for (Int key = 0; key < keys.count; ++key) {
        if (!at) keys.fetch(keys.k, keys.count + key);
        const W* v = keys.v + keys.slots[key] * keys.width + at;
        Floats weight[G];
        UNROLL for (int g = 0; g < G; ++g) weight[g] = splat(weights[g][key]);
        UNROLL for (int i = 0; i < 2 * C; ++i) {
            const Floats value = part_of(v + i / 2 * STEP, i % 2);
            UNROLL for (int g = 0; g < G; ++g) sum[g][i] = fused(weight[g], value, sum[g][i]);
            asm volatile("" ::: "memory");  // as in `dots`
        }
    }
    UNROLL for (int g = 0; g < G; ++g)
        UNROLL for (int i = 0; i < 2 * C; ++i) store(partials + g * partial_size(keys.width) + at + i * LANES, sum[g][i]);
}

// The partial softmaxes of G packed heads over one block.
template <class W, int G>
__attribute__((noinline)) void attend_block(const Packed<W>* q, const Keys<W> keys, float scale, float* partials) {
    alignas(LINE) float scores[G][KEYS + LANES];
    for (Int key = 0; key < keys.count; key += 4) {
        const W* k[4];
        UNROLL for (int n = 0; n < 4; ++n) k[n] = keys.k + keys.slots[std::min(key + n, keys.count - 1)] * keys.width;
        if (keys.ahead) UNROLL for (int n = 0; n < 4; ++n) keys.fetch(keys.v, key + n);
        Four products[G];
        dots<W, G, 4>(q, k, keys.width / STEP, products, [] {});
        UNROLL for (int g = 0; g < G; ++g) store(scores[g] + key, products[g] * scale);
    }
    for (int g = 0; g < G; ++g) {
        Floats tops = splat(-INFINITY), mass{};
        store(scores[g] + keys.count, tops);
        for (Int key = 0; key < keys.count; key += LANES) tops = larger(load(scores[g] + key), tops);
        const float top = largest(tops);
        for (Int key = 0; key < keys.count; key += LANES) {
            const Floats weight = exponential(load(scores[g] + key) - top);
            store(scores[g] + key, weight);
            mass += weight;
        }
        float* ending = partials + g * partial_size(keys.width) + keys.width;
        ending[0] = top;
        ending[1] = total(mass);
    }
    constexpr int WIDE = G == 1 ? 4 : 2;
    Int at = 0;
    for (; at + WIDE * STEP <= keys.width; at += WIDE * STEP) mix<W, G, WIDE>(keys, scores, at, partials);
    if constexpr (WIDE > 2)
        for (; at + 2 * STEP <= keys.width; at += 2 * STEP) mix<W, G, 2>(keys, scores, at, partials);
    if (at < keys.width) mix<W, G, 1>(keys, scores, at, partials);
}

template <class W>
struct Attender {
    const Attention& op;
    const W* kv;
    const Int head_dim = op.cache.head_dim, width = round_up(head_dim, STEP), size = partial_size(width);
    const Int group = op.cache.heads / op.cache.kv_heads;
    const Groups tiles{group, TILE_HEADS};
    // The thread's scratch. The last two hold a block's K and V where heads are not whole steps.
    float* const merged = Worker::scratch((2 * TASK_ROWS + 1) * group * size + 2 * KEYS * width + KEYS);
    float* const fresh = merged + TASK_ROWS * group * size;
    Packed<W>* const queries = reinterpret_cast<Packed<W>*>(fresh + group * size);
    W* const padded = reinterpret_cast<W*>(fresh + (TASK_ROWS + 1) * group * size);
    int32_t* const padded_slots = reinterpret_cast<int32_t*>(padded + 2 * KEYS * width);

    Int first_key(Int row) const { return std::max<Int>(op.positions[row] + 1 - op.window, 0); }
    Int first_block(Int row) const { return first_key(row) / KEYS; }
    Int end_block(Int row) const { return ceil_div(op.positions[row] + 1, KEYS); }
    bool sees(Int row, Int block) const { return first_block(row) <= block && block < end_block(row); }

    void pack(Int first, Int rows, Int head) const {
        for (Int m = 0; m < rows; ++m)
            for (Int tile = 0; tile < tiles.groups; ++tile)
                for (Int g = 0, lead = tiles.first(tile); g < tiles.size(tile); ++g) {
                    const float* q = op.q + ((first + m) * op.cache.heads + head * group + lead + g) * head_dim;
                    pack_row<W>(q, head_dim, tiles.size(tile), queries + (m * group + lead) * width + g * STEP);
                }
    }

    // The group's partials for the task's m-th row.
    void attend(Int row, Int m, Int head, Int block, float* partials) const {
        const Int first = std::max(first_key(row), block * KEYS), left = op.positions[row] + 1 - first;
        const Int count = std::min(left, (block + 1) * KEYS - first), plane = op.cache.slots * head_dim;
        const bool cached = m && op.shared[row] > first + count / 2;
        Keys<W> keys{kv + head * plane, kv + (op.cache.kv_heads + head) * plane, op.table + op.starts[row] + first,
                     count, width, cached ? 0 : left};
        if (width != head_dim) {
            std::memset(padded, 0, 2 * KEYS * width * sizeof(W));
            for (Int key = 0; key < count; ++key) {
                std::memcpy(padded + key * width, keys.k + keys.slots[key] * head_dim, head_dim * sizeof(W));
                std::memcpy(padded + (KEYS + key) * width, keys.v + keys.slots[key] * head_dim, head_dim * sizeof(W));
                padded_slots[key] = key;
            }
            keys = {padded, padded + KEYS * width, padded_slots, count, width, 0};
        }
        for (Int tile = 0; tile < tiles.groups; ++tile, keys.ahead = 0)
            with_count<TILE_HEADS>(tiles.size(tile), [&](auto heads) {
                const Int lead = tiles.first(tile);
                attend_block<W, heads>(queries + (m * group + lead) * width, keys, op.scale, partials + lead * size);
            });
    }

    void clear(Int m) const {
        for (Int g = 0; g < group; ++g) clear_partial(merged + (m * group + g) * size, width);
    }

    void merge(Int m, const float* partials) const {
        for (Int g = 0; g < group; ++g) merge_partial(merged + (m * group + g) * size, partials + g * size, width);
    }

    void finish(Int row, Int m, Int head) const {
        float* out = op.out + (row * op.cache.heads + head * group) * head_dim;
        for (Int g = 0; g < group; ++g)
            finish_partial<W>(merged + (m * group + g) * size, width, head_dim, out + g * head_dim);
    }

    // A task is a KV head and a run of rows.
    void by_rows(Worker& worker, Int end) const {
        const Groups runs(op.rows, std::clamp<Int>(op.rows * op.cache.kv_heads / (4 * worker.count), 1, TASK_ROWS));
        for (Int task; (task = worker.claim(op.cache.kv_heads * runs.groups)) >= 0;) {
            const Int head = task / runs.groups, first = runs.first(task % runs.groups);
            const Int rows = runs.size(task % runs.groups);
            pack(first, rows, head);
            for (Int m = 0; m < rows; ++m) clear(m);
            for (Int block = 0; block < end; ++block)
                for (Int m = 0; m < rows; ++m) {
                    if (!sees(first + m, block)) continue;
                    attend(first + m, m, head, block, fresh);
                    merge(m, fresh);
                }
            for (Int m = 0; m < rows; ++m) finish(first + m, m, head);
        }
    }

    // For few rows, a task is a KV head and a block, and merging is a phase of its own.
    void by_blocks(Worker& worker, Int end) const {
        auto partials = [&](Int task, Int row) { return op.partials + (task * op.rows + row) * group * size; };
        Int packed_head = -1;
        for (Int task; (task = worker.claim(op.cache.kv_heads * end)) >= 0;) {
            const Int head = task / end, block = task % end;
            if (std::exchange(packed_head, head) != head) pack(0, op.rows, head);
            for (Int row = 0; row < op.rows; ++row)
                if (sees(row, block)) attend(row, row, head, block, partials(task, row));
        }
        worker.barrier();
        for (Int task; (task = worker.claim(op.cache.kv_heads * op.rows)) >= 0;) {
            const Int head = task / op.rows, row = task % op.rows;
            clear(0);
            for (Int block = first_block(row); block < end_block(row); ++block) merge(0, partials(head * end + block, row));
            finish(row, 0, head);
        }
    }

    void run(Worker& worker) const {
        Int end = 0;
        for (Int row = 0; row < op.rows; ++row) end = std::max(end, end_block(row));
        const bool few = op.rows <= TASK_ROWS && op.rows * op.cache.kv_heads < 64 * worker.count;
        if (few && end > 1 && op.rows * op.cache.heads * end * size <= op.partial_floats) by_blocks(worker, end);
        else by_rows(worker, end);
    }
};

template <class W>
void attention(const Attention& op, const W* kv, Worker& worker) {
    Attender<W>{op, kv}.run(worker);
}
