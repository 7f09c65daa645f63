// Attention's gradient, at the queries and at the keys and values of the step's own rows. Earlier keys are constants.
// Every sum runs over one sequence's keys or rows in their order, so no other row and no thread changes its bits.

// The counterpart of `load_some`.
INLINE void store_some(float* p, Int left, Floats values) {
    if (left >= LANES) store(p, values);
    else std::memcpy(p, &values, left * sizeof(float));
}

// Turns a query's products with the keys into its shares, and the gradient at the shares into that at the products.
// `scale` is positive.
INLINE void back_softmax(float* scores, float* gradient, Int count, float scale) {
    Floats tops = splat(-INFINITY), masses{}, means{};
    store(scores + count, tops);
    store(gradient + count, Floats{});
    for (Int key = 0; key < count; key += LANES) tops = larger(load(scores + key), tops);
    const float top = largest(tops);
    for (Int key = 0; key < count; key += LANES) {
        const Floats weight = exponential((load(scores + key) - top) * scale);
        store(scores + key, weight);
        masses += weight;
        means = fused(weight, load(gradient + key), means);
    }
    const float inverse = 1 / total(masses), mean = total(means) * inverse;
    for (Int key = 0; key < count; key += LANES) {
        const Floats shares = load(scores + key) * inverse;
        store(scores + key, shares);
        store(gradient + key, shares * (load(gradient + key) - mean) * scale);
    }
}

// The next two are not inlined, or GCC would keep their sums in memory. Each head's line of numbers is `room` long.

// lines [G, count] = G packed heads' products with the keys.
template <class W, int G>
__attribute__((noinline)) void score_keys(const Packed<W>* heads, const Keys<W> keys, float* lines, Int room) {
    for (Int key = 0; key < keys.count; key += 4) {
        const W* k[4];
        UNROLL for (int n = 0; n < 4; ++n) k[n] = keys.k + keys.slots[std::min(key + n, keys.count - 1)] * keys.width;
        Four products[G];
        dots<W, G, 4>(heads, k, keys.width / STEP, products, [](Int) {});
        UNROLL for (int g = 0; g < G; ++g) store(lines + g * room + key, products[g]);
    }
}

// sums [G, STEP] = one step of the keys, weighted by each of the lines.
template <class W, int G>
__attribute__((noinline)) void mix_keys(const float* lines, Int room, const Keys<W> keys, Int at, float* sums) {
    Floats sum[G][2];
    UNROLL for (int i = 0; i < 2 * G; ++i) sum[i / 2][i % 2] = Floats{};
    for (Int key = 0; key < keys.count; ++key) {
        const W* k = keys.k + keys.slots[key] * keys.width + at;
        add_weighted<W, G, 1>(sum, k, [&](int g) { return lines[g * room + key]; });
    }
    UNROLL for (int i = 0; i < 2 * G; ++i) store(sums + i * LANES, sum[i / 2][i % 2]);
}

// For a row's G heads from `lead` on, which all read the KV head `head`.
template <class W, int G>
void back_to_queries(const BackAttention& op, const W* kv, Int row, Int head, Int lead) {
    const Cache& cache = op.cache;
    const Int size = cache.head_dim, width = round_up(size, STEP), end = op.positions[row] + 1;
    const Int count = std::min(end, op.window), room = round_up(count, LANES) + LANES, plane = cache.slots * size;
    float* const shares = Worker::scratch(G * (2 * room + width) + (width == size ? 0 : (2 * width + 1) * count));
    float *const slopes = shares + G * room, *const spare = slopes + G * room;
    const int32_t* slots = op.table + op.starts[row] + end - count;
    Keys<W> keys{kv + head * plane, kv + (cache.kv_heads + head) * plane, slots, count, size};
    if (width != size) {  // copy them, filled up to whole steps
        W* const padded = reinterpret_cast<W*>(spare + G * width);
        auto* const in_order = reinterpret_cast<int32_t*>(padded + 2 * count * width);
        for (Int i = 0; i < 2 * count; ++i) {
            const W* stored = (i < count ? keys.k : keys.v) + slots[i % count] * size;
            std::fill_n(std::copy_n(stored, size, padded + i * width), width - size, W{});
        }
        std::iota(in_order, in_order + count, 0);
        keys = {padded, padded + count * width, in_order, count, width};
    }
    auto score = [&](const float* heads, const W* against, float* lines) {
        auto* packed = reinterpret_cast<Packed<W>*>(spare);
        for (int g = 0; g < G; ++g)
            pack_row<W>(heads + (row * cache.heads + lead + g) * size, size, G, packed + g * STEP);
        score_keys<W, G>(packed, {against, nullptr, keys.slots, count, width}, lines, room);
    };
    score(op.q, keys.k, shares);
    score(op.gradient, keys.v, slopes);
    for (int g = 0; g < G; ++g) {
        back_softmax(shares + g * room, slopes + g * room, count, op.scale);
        float* recent = op.recent + (row * cache.heads + lead + g) * op.longest * 2;
        for (Int key = count - 1; key >= std::max<Int>(count - op.longest, 0); --key, recent += 2)
            recent[0] = shares[g * room + key], recent[1] = slopes[g * room + key];
    }
    float* out = op.out + (row * (cache.heads + 2 * cache.kv_heads) + lead) * size;
    for (Int at = 0; at < size; at += STEP) {
        mix_keys<W, G>(slopes, room, keys, at, spare);
        for (int g = 0; g < G; ++g)
            store_in_order<W>(spare + g * STEP, std::min<Int>(STEP, size - at), 1, out + g * size + at);
    }
}

// For a row's key and value in one KV head, from that row and the later ones of its sequence.
INLINE void back_to_key(const BackAttention& op, Int row, Int head) {
    const Int size = op.cache.head_dim, heads = op.cache.heads, group = heads / op.cache.kv_heads;
    float* out = op.out + (row * (heads + 2 * op.cache.kv_heads) + heads + head) * size;
    Int rows = 0;
    while (op.positions[row] >= 0 && rows < std::min({op.longest, op.window, op.rows - row}) &&
           op.starts[row + rows] == op.starts[row] && op.positions[row + rows] == op.positions[row] + rows)
        ++rows;
    for (Int at = 0; at < size; at += LANES) {
        Floats k{}, v{};
        for (Int far = 0; far < rows; ++far)
            for (Int query = (row + far) * heads + head * group, end = query + group; query < end; ++query) {
                const float* pair = op.recent + (query * op.longest + far) * 2;
                v = fused(splat(pair[0]), load_some(op.gradient + query * size + at, size - at, 0), v);
                k = fused(splat(pair[1]), load_some(op.q + query * size + at, size - at, 0), k);
            }
        store_some(out + at, size - at, k);
        store_some(out + op.cache.kv_heads * size + at, size - at, v);
    }
}

template <class W>
void back_attention(const BackAttention& op, const W* kv, Worker& worker) {
    const Int tasks = op.cache.kv_heads * op.rows, group = op.cache.heads / op.cache.kv_heads;
    const Groups tiles(group, TILE_HEADS);
    for (Int task; (task = worker.claim(tasks)) >= 0;)
        for (Int tile = 0, head = task / op.rows; tile < tiles.groups; ++tile)
            with_count<TILE_HEADS>(tiles.size(tile), [&](auto heads) {
                back_to_queries<W, heads>(op, kv, task % op.rows, head, head * group + tiles.first(tile));
            });
    worker.barrier();
    for (Int task; (task = worker.claim(tasks)) >= 0;) back_to_key(op, task % op.rows, task / op.rows);
}
