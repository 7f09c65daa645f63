// Partial softmaxes: some query heads' attention over one block of keys.

constexpr int KEYS = 128;
// Whether the heads of rows that read the same keys can form one tile. With 32 registers, see key_panels.h.
constexpr bool ACROSS_ROWS = REGISTERS == 16;
constexpr int TILE_HEADS = REGISTERS == 32 ? 4 : 3;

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
    store_in_order<W>(partial, head_dim, scale, out);
}

// One row's keys in one block.
template <class W>
struct Keys {
    const W *k, *v;  // [slots, width]
    const int32_t* slots;
    Int count, width;
};

// A queue of the keys and values that are due and not in cache. The arithmetic calls `advance` now and then, and each
// call fetches as many keys as have been read for a call so far. Memory is so kept busy evenly, whatever the shapes.
template <class W>
class KeyFetcher {
  public:
    KeyFetcher(Int width, Int to_values) : width(width), to_values(to_values) {}

    bool is_short() const { return queued < read + 2 * KEYS; }
    void drop_queue() { read = fetched = queued; }

    void queue(const Keys<W>& keys) {
        for (Int key = 0; key < keys.count; ++key) ring[queued++ % RING] = keys.k + keys.slots[key] * width;
    }

    // The next `count` keys of the queue are about to be read.
    void will_read(Int count) {
        fetch_until(std::min(read += count, queued));
        pace = calls ? std::min((ONE + ONE / 64) * read / calls, 8 * ONE) + 1 : 2 * ONE;
    }

    INLINE void advance() {
        ++calls, credit += pace;
        fetch_until(std::min(fetched + credit / ONE, queued));
        credit %= ONE;
    }

  private:
    static constexpr size_t RING = 4 * KEYS, ONE = 256;  // `pace` and `credit` count a key as ONE
    const Int width, to_values;
    const W* ring[RING];
    size_t queued = 0, fetched = 0, read = 0, calls = 0, pace = 0, credit = 0;

    INLINE void fetch_until(size_t end) {
        for (size_t key = fetched; key < end; ++key)
            for (const W *k = ring[key % RING], *last = k + width; k < last; k += LINE / sizeof(W))
                __builtin_prefetch(k), __builtin_prefetch(k + to_values);
        fetched = std::max(fetched, end);
    }
};

// Steps [at, at + C * STEP) of the values, summed with each of G heads' weights.
template <class W, int G, int C>
INLINE void mix(const Keys<W>& keys, const float (*weights)[KEYS + LANES], Int at, float* partials,
                KeyFetcher<W>& fetcher) {
    Floats sum[G][2 * C];
    UNROLL for (int i = 0; i < G * 2 * C; ++i) sum[i / (2 * C)][i % (2 * C)] = Floats{};
    auto add = [&](Int key) __attribute__((always_inline)) {
        add_weighted<W, G, C>(sum, keys.v + keys.slots[key] * keys.width + at, [&](int g) { return weights[g][key]; });
    };
    Int key = 0;
    while (key + 4 <= keys.count) {
        fetcher.advance();
        UNROLL for (int i = 0; i < 4; ++i) add(key++);
    }
    while (key < keys.count) add(key++);
    UNROLL for (int g = 0; g < G; ++g)
        UNROLL for (int i = 0; i < 2 * C; ++i)
            store(partials + g * partial_size(keys.width) + at + i * LANES, sum[g][i]);
}

// From G heads' scores to their partial softmaxes.
template <class W, int G>
__attribute__((noinline)) void weigh(float (*scores)[KEYS + LANES], const Keys<W> keys, float* partials,
                                     KeyFetcher<W>& fetcher) {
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
    constexpr int WIDE = G == 1 ? 4 : G <= TILE_HEADS || REGISTERS == 32 ? 2 : 1;
    Int at = 0;
    for (; at + WIDE * STEP <= keys.width; at += WIDE * STEP) mix<W, G, WIDE>(keys, scores, at, partials, fetcher);
    if constexpr (WIDE > 2)
        for (; at + 2 * STEP <= keys.width; at += 2 * STEP) mix<W, G, 2>(keys, scores, at, partials, fetcher);
    if (WIDE > 1 && at < keys.width) mix<W, G, 1>(keys, scores, at, partials, fetcher);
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
    weigh<W, G>(scores, keys, partials, fetcher);
}

// Many heads over one whole block. With a key in each lane, no lanes are left to add up, which for heads of 64 takes
// `dots` nearly as long as the products. The lanes of `dots` are summed in turn instead, so the bits are the same.

constexpr int ACROSS_STEPS = 2;  // unrolled, so a head must be a multiple of them

// The lane of a turn, in the order in which `sums` adds them: (0 + 2) + (1 + 3).
constexpr int lane_in(int turn) { return (turn & ~3) | (turn & 1) << 1 | (turn & 2) >> 1; }

// bf16 is transposed in pairs, and widened when it is used.
template <class W>
using Transposed = std::conditional_t<std::is_same_v<W, Bf16>, Bf16, float>;

// [KEYS / STEP, turn, step, 2, STEP]: each innermost step has one of LANES keys in each lane.
template <class W>
INLINE void transpose_keys(const Keys<W>& keys, Transposed<W>* out) {
    for (Int key = 0, steps = keys.width / STEP; key < KEYS; key += LANES)
        for (Int step = 0; step < steps; ++step)
            UNROLL for (int part = 0; part < int(sizeof *out) / 2; ++part) {
                Floats block[LANES];
                UNROLL for (int n = 0; n < LANES; ++n) {
                    const W* k = keys.k + keys.slots[key + n] * keys.width + step * STEP;
                    block[n] = sizeof *out == 2 ? load(k) : part_of(k, part);
                }
                transpose(block);
                Transposed<W>* first = out + key / STEP * STEP * keys.width + key / LANES % 2 * STEP + part * LANES;
                UNROLL for (int turn = 0; turn < LANES; ++turn)
                    store(first + (turn * steps + step) * 2 * STEP, block[lane_in(turn)]);
            }
}

// sum[G, 2] = the sums of TURNS lanes from `turn` on, of G packed heads' products with STEP transposed keys.
template <class T, int G, int TURNS>
INLINE void cross(const float* q, const T* k, Int steps, int turn, Floats (&sum)[2 * G]) {
    if constexpr (TURNS > 1) {
        Floats first[2 * G];
        cross<T, G, TURNS / 2>(q, k, steps, turn, first);
        cross<T, G, TURNS / 2>(q, k, steps, turn + TURNS / 2, sum);
        UNROLL for (int i = 0; i < 2 * G; ++i) sum[i] += first[i];
    } else {
        UNROLL for (auto& one : sum) one = Floats{};
        q += lane_in(turn), k += turn * steps * 2 * STEP;
        do {
            UNROLL for (int i = 0; i < 2 * ACROSS_STEPS; ++i) {
                const Floats left = part_of(k + i / 2 * 2 * STEP, i % 2), right = part_of(k + (i | 1) * STEP, i % 2);
                UNROLL for (int g = 0; g < G; ++g) {
                    const Floats x = splat(q[(i / 2 * G + g) * STEP + i % 2 * LANES]);
                    accumulate(sum[2 * g], left, x);
                    accumulate(sum[2 * g + 1], right, x);
                }
                asm volatile("" ::: "memory");  // as in `dots`
            }
            q += ACROSS_STEPS * G * STEP, k += ACROSS_STEPS * 2 * STEP;
        } while (steps -= ACROSS_STEPS);
    }
}

template <class T, int G>
__attribute__((noinline)) void score_transposed(const float* q, const T* k, Int width, float scale,
                                                float (*scores)[KEYS + LANES]) {
    for (Int key = 0; key < KEYS; key += STEP, k += STEP * width) {
        Floats sum[2 * G];
        cross<T, G, LANES>(q, k, width / STEP, 0, sum);
        UNROLL for (int i = 0; i < 2 * G; ++i) store(scores[i / 2] + key + i % 2 * LANES, sum[i] * scale);
    }
}

// The partial softmaxes of `count` heads, whose queries are `head(i)`. `spare` has room for the block's K and V.
template <class W, class Head>
INLINE void attend_across(Head head, Int count, const Keys<W>& keys, float scale, float* spare, float* partials,
                          KeyFetcher<W>& fetcher) {
    auto* transposed = reinterpret_cast<Transposed<W>*>(spare);
    float* q = spare + KEYS * keys.width;
    transpose_keys(keys, transposed);
    const Groups tiles(count, TILE_ROWS);
    for (Int tile = 0; tile < tiles.groups; ++tile) {
        alignas(LINE) float scores[TILE_ROWS][KEYS + LANES];
        const Int first = tiles.first(tile), heads = tiles.size(tile);
        // Scores come in smaller tiles than values do, since half of the registers hold an earlier turn's sums.
        for (Int lead = 0; lead < heads; lead += TILE_HEADS)
            with_count<TILE_HEADS>(heads - lead, [&](auto some) {
                for (int g = 0; g < some; ++g) pack_row<W>(head(first + lead + g), keys.width, some, q + g * STEP);
                score_transposed<Transposed<W>, some>(q, transposed, keys.width, scale, scores + lead);
            });
        with_count<TILE_ROWS>(heads, [&](auto all) {
            weigh<W, all>(scores, keys, partials + first * partial_size(keys.width), fetcher);
        });
    }
}
