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
};

// Fetches the next keys and values that are not in cache, as four streams.
template <class W>
struct KeyFetcher {
    Keys<W> keys{};
    Int done = 0, half = (keys.count + 1) / 2;

    // False if nothing was left.
    INLINE bool advance() {
        if (done == half) return false;
        const Int low = keys.slots[done] * keys.width, high = keys.slots[keys.count - half + done] * keys.width;
        for (Int at = 0; at < keys.width; at += LINE / sizeof(W))
            UNROLL for (int i = 0; i < 4; ++i)
                __builtin_prefetch((i % 2 ? keys.v : keys.k) + (i / 2 ? high : low) + at, 0, 2);
        ++done;
        return true;
    }
};

// Steps [at, at + C * STEP) of the values, summed with each of G heads' weights.
template <class W, int G, int C>
INLINE void mix(const Keys<W>& keys, const float (&weights)[G][KEYS + LANES], Int at, float* partials,
                KeyFetcher<W>& fetcher) {
    Floats sum[G][2 * C];
    UNROLL for (int i = 0; i < G * 2 * C; ++i) sum[i / (2 * C)][i % (2 * C)] = Floats{};
    auto add = [&](Int key) __attribute__((always_inline)) {
        const W* v = keys.v + keys.slots[key] * keys.width + at;
        Floats weight[G];
        UNROLL for (int g = 0; g < G; ++g) weight[g] = splat(weights[g][key]);
        UNROLL for (int i = 0; i < 2 * C; ++i) {
            const Floats value = part_of(v + i / 2 * STEP, i % 2);
            UNROLL for (int g = 0; g < G; ++g) accumulate(sum[g][i], weight[g], value);
            asm volatile("" ::: "memory");  // as in `dots`
        }
    };
    Int key = 0;
    while (key + 4 <= keys.count && fetcher.advance())
        UNROLL for (int i = 0; i < 4; ++i) add(key++);
    while (key < keys.count) add(key++);
    UNROLL for (int g = 0; g < G; ++g)
        UNROLL for (int i = 0; i < 2 * C; ++i)
            store(partials + g * partial_size(keys.width) + at + i * LANES, sum[g][i]);
}

// The partial softmaxes of G packed heads over one block.
template <class W, int G>
__attribute__((noinline)) void attend_block(const Packed<W>* q, const Keys<W> keys, float scale, float* partials,
                                            KeyFetcher<W>& fetcher) {
    alignas(LINE) float scores[G][KEYS + LANES];
    for (Int key = 0; key < keys.count; key += 4) {
        const W* k[4];
        UNROLL for (int n = 0; n < 4; ++n) k[n] = keys.k + keys.slots[std::min(key + n, keys.count - 1)] * keys.width;
        fetcher.advance();
        Four products[G];
        dots<W, G, 4>(q, k, keys.width / STEP, products, [](Int) {});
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
    for (; at + WIDE * STEP <= keys.width; at += WIDE * STEP) mix<W, G, WIDE>(keys, scores, at, partials, fetcher);
    if constexpr (WIDE > 2)
        for (; at + 2 * STEP <= keys.width; at += 2 * STEP) mix<W, G, 2>(keys, scores, at, partials, fetcher);
    if (at < keys.width) mix<W, G, 1>(keys, scores, at, partials, fetcher);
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

    // Whether the task's m-th row is the first to read its keys of a block.
    bool misses(Int row, Int m, Int block) const {
        return sees(row, block) && (!m || op.shared[row] < std::min<Int>(block * KEYS + KEYS, op.positions[row]) - 8);
    }

    Keys<W> keys_of(Int row, Int head, Int block) const {
        if (!sees(row, block)) return {};
        const Int first = std::max(first_key(row), block * KEYS), plane = op.cache.slots * head_dim;
        return {kv + head * plane, kv + (op.cache.kv_heads + head) * plane, op.table + op.starts[row] + first,
                std::min<Int>(op.positions[row] + 1, block * KEYS + KEYS) - first, head_dim};
    }

    // The group's partials for the task's m-th row.
    void attend(Keys<W> keys, Int m, float* partials, KeyFetcher<W>& fetcher) const {
        const Int count = keys.count;
        if (width != head_dim) {
            std::memset(padded, 0, 2 * KEYS * width * sizeof(W));
            for (Int key = 0; key < count; ++key) {
                std::memcpy(padded + key * width, keys.k + keys.slots[key] * head_dim, head_dim * sizeof(W));
                std::memcpy(padded + (KEYS + key) * width, keys.v + keys.slots[key] * head_dim, head_dim * sizeof(W));
                padded_slots[key] = key;
            }
            keys = {padded, padded + KEYS * width, padded_slots, count, width};
        }
        for (Int tile = 0; tile < tiles.groups; ++tile)
            with_count<TILE_HEADS>(tiles.size(tile), [&](auto heads) {
                const Int lead = tiles.first(tile);
                const Packed<W>* q = queries + (m * group + lead) * width;
                attend_block<W, heads>(q, keys, op.scale, partials + lead * size, fetcher);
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

    // Rows from `first` over blocks [block, end) of a KV head.
    struct Task {
        Int head, first, rows, block, end;
    };

    // Calls `use(m, keys, fetcher)` for each row's part of each block. `next` is the likely next task.
    template <class Use>
    INLINE void walk(const Task& task, const Task& next, Use use) const {
        auto next_miss = [&](Int block, Int m) -> Keys<W> {
            for (++m; block < task.end; ++block, m = 0)
                for (; m < task.rows; ++m)
                    if (misses(task.first + m, m, block)) return keys_of(task.first + m, task.head, block);
            if (next.head == op.cache.kv_heads) return {};
            return keys_of(next.first, next.head, std::max(next.block, first_block(next.first)));
        };
        KeyFetcher<W> fetcher;
        for (Int block = task.block; block < task.end; ++block)
            for (Int m = 0; m < task.rows; ++m) {
                if (misses(task.first + m, m, block)) fetcher = {next_miss(block, m)};
                if (sees(task.first + m, block)) use(m, keys_of(task.first + m, task.head, block), fetcher);
            }
    }

    // A task is a KV head and a run of rows.
    void by_rows(Worker& worker, Int end) const {
        const Groups runs(op.rows, std::clamp<Int>(op.rows * op.cache.kv_heads / (4 * worker.count), 1, TASK_ROWS));
        auto task_at = [&](Int i) {
            return Task{i / runs.groups, runs.first(i % runs.groups), runs.size(i % runs.groups), 0, end};
        };
        for (Int i; (i = worker.claim(op.cache.kv_heads * runs.groups)) >= 0;) {
            const Task task = task_at(i);
            pack(task.first, task.rows, task.head);
            for (Int m = 0; m < task.rows; ++m) clear(m);
            walk(task, task_at(i + 1), [&](Int m, Keys<W> keys, KeyFetcher<W>& fetcher) {
                attend(keys, m, fresh, fetcher);
                merge(m, fresh);
            });
            for (Int m = 0; m < task.rows; ++m) finish(task.first + m, m, task.head);
        }
    }

    // For few rows, a task is a KV head and a block, and merging is a phase of its own.
    void by_blocks(Worker& worker, Int end) const {
        auto partials = [&](Int task, Int row) { return op.partials + (task * op.rows + row) * group * size; };
        auto task_at = [&](Int i) { return Task{i / end, 0, op.rows, i % end, i % end + 1}; };
        Int packed_head = -1;
        for (Int i; (i = worker.claim(op.cache.kv_heads * end)) >= 0;) {
            if (std::exchange(packed_head, i / end) != i / end) pack(0, op.rows, packed_head);
            walk(task_at(i), task_at(i + 1), [&](Int m, Keys<W> keys, KeyFetcher<W>& fetcher) {
                attend(keys, m, partials(i, m), fetcher);
            });
        }
        worker.barrier();
        for (Int task; (task = worker.claim(op.cache.kv_heads * op.rows)) >= 0;) {
            const Int head = task / op.rows, row = task % op.rows;
            clear(0);
            for (Int block = first_block(row); block < end_block(row); ++block)
                merge(0, partials(head * end + block, row));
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
