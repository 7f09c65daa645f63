// Attention over the slot table.
//
// A row's keys are cut into blocks at multiples of KEYS positions. Each block gives a partial softmax of its own,
// and these are merged in order, so the result is the same whichever thread takes a block and whatever rows are near.
// A tile of a group's heads reads K and V together. Neighbouring rows that read the same block do so together.

constexpr int TASK_ROWS = 24;
constexpr int ACROSS_HEADS = 4;  // from here, transposing a block's keys pays

template <class W>
struct Attender {
    const Attention& op;
    const W* kv;
    const Int head_dim = op.cache.head_dim, width = round_up(head_dim, STEP), size = partial_size(width);
    const Int group = op.cache.heads / op.cache.kv_heads;
    const Groups tiles{group, TILE_HEADS};
    // The thread's scratch. `spare` holds a block's transposed keys, or its K and V where heads are not whole steps.
    float* const merged = Worker::scratch(3 * TASK_ROWS * group * size + 2 * KEYS * width + KEYS);
    float* const fresh = merged + TASK_ROWS * group * size;
    Packed<W>* const queries = reinterpret_cast<Packed<W>*>(fresh + TASK_ROWS * group * size);
    float* const spare = fresh + 2 * TASK_ROWS * group * size;
    static constexpr bool PAIRS = sizeof(Packed<W>) < sizeof(float);
    const bool paneled = PAIRS && head_dim == width;
    KeyPanels<W> panels{reinterpret_cast<char*>(spare)};
    KeyFetcher<W> fetcher{head_dim, op.cache.kv_heads * op.cache.slots * head_dim};

    const float* query(Int row, Int head, Int g) const {
        return op.q + (row * op.cache.heads + head * group + g) * head_dim;
    }
    Int first_key(Int row) const { return std::max<Int>(op.positions[row] + 1 - op.window, 0); }
    Int first_block(Int row) const { return first_key(row) / KEYS; }
    Int end_block(Int row) const { return ceil_div(op.positions[row] + 1, KEYS); }
    bool sees(Int row, Int block) const { return first_block(row) <= block && block < end_block(row); }

    void pack(Int first, Int rows, Int head) const {
        for (Int m = 0; m < rows && !paneled; ++m)
            for (Int tile = 0; tile < tiles.groups; ++tile)
                for (Int g = 0, lead = tiles.first(tile); g < tiles.size(tile); ++g)
                    pack_row<W>(query(first + m, head, lead + g), head_dim, tiles.size(tile),
                                queries + (m * group + lead) * width + g * STEP);
    }

    Keys<W> keys_of(Int row, Int head, Int block) const {
        if (!sees(row, block)) return {};
        const Int first = std::max(first_key(row), block * KEYS), plane = op.cache.slots * head_dim;
        return {kv + head * plane, kv + (op.cache.kv_heads + head) * plane, op.table + op.starts[row] + first,
                std::min<Int>(op.positions[row] + 1, block * KEYS + KEYS) - first, head_dim};
    }

    // The group's partials for the task's m-th row.
    void attend(Keys<W> keys, Int m, float* partials) {
        const Int count = keys.count;
        if (width != head_dim) {
            W* padded = reinterpret_cast<W*>(spare);
            auto* padded_slots = reinterpret_cast<int32_t*>(padded + 2 * KEYS * width);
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

    // The keys of a block that the task's m-th row is the first to read.
    Keys<W> new_keys(const Task& task, Int block, Int m) const {
        const Int row = task.first + m, shared = m ? op.shared[row] - std::max(first_key(row), block * KEYS) : 0;
        Keys<W> keys = keys_of(row, task.head, block);
        const Int old = std::clamp<Int>(shared, 0, keys.count);
        keys.slots += old, keys.count -= old;
        return keys;
    }

    // How far the fetcher's queue reaches: to the m-th row of this task's first block.
    struct Reach {
        Task task;
        Int m;
        bool in_next_task;
    } reach{};

    void fill_queue(const Task& next) {
        while (fetcher.is_short()) {
            if (reach.task.block == reach.task.end) {
                if (reach.in_next_task || next.head == op.cache.kv_heads) return;
                reach = {next, 0, true};
            }
            fetcher.queue(new_keys(reach.task, reach.task.block, reach.m));
            if (++reach.m == reach.task.rows) reach.m = 0, ++reach.task.block;
        }
    }

    // The partials of up to `most` rows from `first`, as long as each one's keys begin with those of the one before.
    Int attend_paneled(Int first, Int most, Int head, Int block, float* partials) {
        Keys<W> keys = keys_of(first, head, block);
        Int rows = 1, seen[TASK_ROWS] = {keys.count};
        for (; rows < most; seen[rows++] = keys.count) {
            const Keys<W> next = keys_of(first + rows, head, block);
            if (next.count < keys.count) break;
            if (next.slots != keys.slots && !std::equal(keys.slots, keys.slots + keys.count, next.slots)) break;
            keys = next;
        }
        panels.hold(keys, fetcher);
        const Groups all(rows * group, TILE_ROWS);
        for (Int tile = 0, lead = 0, row = 0, g = 0; tile < all.groups; ++tile)
            with_count<TILE_ROWS>(all.first(tile + 1) - lead, [&](auto heads) {
                alignas(LINE) float scores[heads][KEYS + LANES];
                const float* q[heads];
                Int counts[heads];
                for (int i = 0; i < heads; ++i) {
                    q[i] = query(first + row, head, g), keys.count = counts[i] = seen[row];
                    if (++g == group) g = 0, ++row;
                }
                panels.template score<heads>(q, width, keys.count, op.scale, scores, fetcher);
                for (int i = 0; i < heads; ++i) std::fill(scores[i] + counts[i], scores[i] + keys.count, -INFINITY);
                weigh<W, heads>(scores, keys, partials + lead * size, fetcher);
                lead += heads;
            });
        // A row gives later rows' values no weight, but zero times NaN is NaN. So such rows go again, one at a time.
        Mask broken{};
        for (Int i = 0; seen[0] < keys.count && i < rows * group; ++i)
            for (Int at = 0; at < width; at += LANES) broken |= load(partials + i * size + at) * 0.f != 0.f;
        return any(broken) ? attend_paneled(first, 1, head, block, partials) : rows;
    }

    // Computes the block for the task's m-th row, or for all from there that read the same keys. Returns their count.
    Int attend_from(const Task& task, Int block, Int m, float* partials) {
        const Int first = task.first + m;
        if constexpr (PAIRS)
            if (paneled) return attend_paneled(first, task.rows - m, task.head, block, partials);
        const Keys<W> keys = keys_of(first, task.head, block);
        if constexpr (ACROSS_ROWS) {
            auto same = [&](auto it) { return it.count == KEYS && std::equal(it.slots, it.slots + KEYS, keys.slots); };
            Int rows = keys.count == KEYS && head_dim % (ACROSS_STEPS * STEP) == 0;
            while (rows && m + rows < task.rows && same(keys_of(first + rows, task.head, block))) ++rows;
            if (rows > 1 && rows * group >= ACROSS_HEADS) {
                auto head = [&](Int i) { return query(first + i / group, task.head, i % group); };
                attend_across(head, rows * group, keys, op.scale, spare, partials, fetcher);
                return rows;
            }
        }
        attend(keys, m, partials);
        return 1;
    }

    // Writes the rows' partials of each block from `partials` on, and calls `done(m)`. `next` is the likely next task.
    template <class Done>
    INLINE void walk(const Task& task, const Task& next, float* partials, Done done) {
        const Task& guess = reach.task;
        if (!reach.in_next_task || guess.head != task.head || guess.first != task.first || guess.end != task.end)
            reach = {task, 0, false}, fetcher.drop_queue();
        reach.in_next_task = false;
        for (Int block = task.block; block < task.end; ++block)
            for (Int m = 0, computed = 0; m < task.rows; ++m) {
                if (!sees(task.first + m, block)) continue;
                fill_queue(next);
                fetcher.will_read(new_keys(task, block, m).count);
                if (m >= computed) computed = m + attend_from(task, block, m, partials + m * group * size);
                done(m);
            }
    }

    // A task is a KV head and a run of rows.
    void by_rows(Worker& worker, Int end) {
        const Groups runs(op.rows, std::clamp<Int>(op.rows * op.cache.kv_heads / (4 * worker.count), 1, TASK_ROWS));
        auto task_at = [&](Int i) {
            return Task{i / runs.groups, runs.first(i % runs.groups), runs.size(i % runs.groups), 0, end};
        };
        for (Int i; (i = worker.claim(op.cache.kv_heads * runs.groups)) >= 0;) {
            const Task task = task_at(i);
            pack(task.first, task.rows, task.head);
            for (Int m = 0; m < task.rows; ++m) clear(m);
            walk(task, task_at(i + 1), fresh, [&](Int m) { merge(m, fresh + m * group * size); });
            for (Int m = 0; m < task.rows; ++m) finish(task.first + m, m, task.head);
        }
    }

    // For few rows, a task is a KV head and a block, and merging is a phase of its own.
    void by_blocks(Worker& worker, Int end) {
        auto partials = [&](Int task, Int row) { return op.partials + (task * op.rows + row) * group * size; };
        auto task_at = [&](Int i) { return Task{i / end, 0, op.rows, i % end, i % end + 1}; };
        Int packed_head = -1;
        for (Int i; (i = worker.claim(op.cache.kv_heads * end)) >= 0;) {
            if (std::exchange(packed_head, i / end) != i / end) pack(0, op.rows, packed_head);
            walk(task_at(i), task_at(i + 1), partials(i, 0), [](Int) {});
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

    void run(Worker& worker) {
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
