// Attention's scores where the instruction set multiplies bf16 in pairs. A block's keys are put into panels, so that
// many heads' scores are one tile of panels.h. One head alone goes the same way, and so gets the same bits.

static_assert(KEYS == 2 * RUN && KEYS == 2 * SPAN);

template <class W>
struct KeyPanels {
    char* const lines;  // [KEYS / HEIGHT, width / 2]
    const W* plane = nullptr;  // the head that it holds
    int32_t slots[KEYS] = {};  // and its keys

    // Takes in the panels that differ from those that it holds. Drafts and candidates differ in the last alone.
    void hold(const Keys<W>& keys, KeyFetcher<W>& fetcher) {
        if (std::exchange(plane, keys.k) != keys.k) std::fill_n(slots, KEYS, -1);
        for (Int first = 0; first < keys.count; first += HEIGHT) {
            int32_t wanted[HEIGHT];
            if (first + HEIGHT <= keys.count) std::memcpy(wanted, keys.slots + first, sizeof wanted);
            else for (Int i = 0; i < HEIGHT; ++i) wanted[i] = keys.slots[std::min(first + i, keys.count - 1)];
            if (!std::memcmp(wanted, slots + first, sizeof wanted)) continue;
            std::memcpy(slots + first, wanted, sizeof wanted);
            for (Int at = 0; at < keys.width; at += STEP) {
                Floats block[LANES];
                UNROLL for (int i = 0; i < LANES; ++i) block[i] = load(keys.k + wanted[i] * keys.width + at);
                fetcher.advance();
                transpose(block);
                char* out = lines + (first / HEIGHT * keys.width + at) / 2 * LINE;
                UNROLL for (int i = 0; i < LANES; ++i) store(out + i * LINE, block[i]);
                fetcher.advance();
            }
        }
    }

    // The scores of M heads, whose queries are `q`, with the first `count` keys that are held.
    template <int M>
    __attribute__((noinline)) void score(const float* const* q, Int width, Int count, float scale,
                                         float (*scores)[KEYS + LANES], KeyFetcher<W>& fetcher) const {
        alignas(LINE) W x[M][KEYS];
        alignas(LINE) float totals[2][M][SPAN];
        const Quantum none[M] = {};
        UNROLL for (int i = 0; i < M * KEYS; i += LANES) store((float*)totals + i, Floats{});
        for (Int at = 0; at < width; at += KEYS) {
            const Int length = std::min<Int>(width - at, KEYS), last = (count - 1) / HEIGHT;
            for (int m = 0; m < M; ++m) pack_row<W>(q[m] + at, length, 1, x[m]);
            for (Int first = 0; first <= last; first += STRIPS) {
                auto panel = [&](Int i) { return lines + (std::min(first + i, last) * width + at) / 2 * LINE; };
                add_tile<Halves, M>(x[0], none, {panel(0), panel(1), panel(2), panel(3)}, length / 2,
                                    totals[first / STRIPS][0], [&, word = 0]() mutable __attribute__((always_inline)) {
                                        if (word++ % 8 == 0) fetcher.advance();
                                    });
            }
        }
        for (int m = 0; m < M; ++m)
            UNROLL for (int i = 0; i < KEYS; i += LANES)
                store(scores[m] + i, load(totals[i / SPAN][m] + i % SPAN) * scale);
    }
};
