// Attention's gradient, at the queries and at the keys and values of the step's own rows. Earlier keys are constants.
// Every sum runs over one sequence's keys or rows in their order, so no other row and no thread changes its bits.

// The counterpart of `load_some`.
INLINE void store_some(float* p, Int left, Floats values) {
    if (left >= LANES) store(p, values);
    else std::memcpy(p, &values, left * sizeof(float));
}

// Turns a query's scores into its shares, and the gradient at the shares into that at its products with the keys.
INLINE void back_softmax(float* scores, float* gradient, Int count, float scale) {
    Floats tops = splat(-INFINITY), masses{}, means{};
    store(scores + count, tops);
    store(gradient + count, Floats{});
    for (Int key = 0; key < count; key += LANES) tops = larger(load(scores + key), tops);
    const float top = largest(tops);
    for (Int key = 0; key < count; key += LANES) {
        const Floats weight = exponential(load(scores + key) - top);
        store(scores + key, weight);
        masses += weight;
        means = fused(weight, load(gradient + key), means);
    }
    const float inverse = 1 / total(masses), mean = total(means) * inverse;
    for (Int key = 0; key < count; ++key) gradient[key] = (scores[key] *= inverse) * (gradient[key] - mean) * scale;
}

// For a row's G heads from `lead` on, which all read the KV head `head`.
template <class W, int G>
__attribute__((noinline)) void back_to_queries(const BackAttention& op, const W* kv, Int row, Int head, Int lead) {
    const Cache& cache = op.cache;
    const Int size = cache.head_dim, width = round_up(size, STEP), end = op.positions[row] + 1;
    const Int count = std::min(end, op.window), room = round_up(count, LANES) + LANES;
    // Side 0 is the queries with the keys, and side 1 the gradient with the values.
    float* const products = Worker::scratch(2 * G * (room + width) + (width == size ? 0 : 2 * count * width));
    auto* const packed = reinterpret_cast<Packed<W>*>(products + 2 * G * room);
    W* const padded = reinterpret_cast<W*>(products + 2 * G * (room + width));
    const int32_t* slots = op.table + op.starts[row] + end - count;
    const W* const planes[2] = {kv + head * cache.slots * size, kv + (cache.kv_heads + head) * cache.slots * size};
    auto whole = [&](int side, Int key) {
        return width == size ? planes[side] + slots[key] * size : padded + (2 * key + side) * width;
    };
    for (Int i = 0; width != size && i < 2 * count; ++i)
        std::fill_n(std::copy_n(planes[i % 2] + slots[i / 2] * size, size, padded + i * width), width - size, W{});

    for (int side = 0; side < 2; ++side) {
        const float* heads = (side ? op.gradient : op.q) + (row * cache.heads + lead) * size;
        const float scale = side ? 1 : op.scale;
        for (int g = 0; g < G; ++g) pack_row<W>(heads + g * size, size, G, packed + g * STEP);
        for (Int key = 0; key < count; key += 4) {
            const W* four[4];
            UNROLL for (int n = 0; n < 4; ++n) four[n] = whole(side, std::min(key + n, count - 1));
            Four some[G];
            dots<W, G, 4>(packed, four, width / STEP, some, [](Int) {});
            UNROLL for (int g = 0; g < G; ++g) store(products + (side * G + g) * room + key, some[g] * scale);
        }
    }
    const float* const slopes = products + G * room;
    for (int g = 0; g < G; ++g) {
        back_softmax(products + g * room, products + (G + g) * room, count, op.scale);
        float* recent = op.recent + (row * cache.heads + lead + g) * op.longest * 2;
        for (Int key = count - 1; key >= std::max<Int>(count - op.longest, 0); --key, recent += 2)
            recent[0] = products[g * room + key], recent[1] = slopes[g * room + key];
    }
    float* out = op.out + (row * (cache.heads + 2 * cache.kv_heads) + lead) * size;
    for (Int at = 0; at < size; at += STEP) {
        Floats sum[G][2] = {};
        for (Int key = 0; key < count; ++key)
            add_weighted<W, G, 1>(sum, whole(0, key) + at, [&](int g) { return slopes[g * room + key]; });
        UNROLL for (int g = 0; g < G; ++g) {
            const Floats done[2] = {sum[g][0], sum[g][1]};
            store_in_order<W>((const float*)done, std::min<Int>(STEP, size - at), 1, out + g * size + at);
        }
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
