// From logits to tokens, and seeded noise. Nothing here sorts a vocabulary.

// Philox4x32-10 for LANES blocks from `first`, as philox.py's uniform numbers: [block, word].
INLINE void uniforms(uint64_t key, uint32_t first, uint32_t counter, uint32_t sample, float (&out)[4 * LANES]) {
    for (uint32_t block = 0; block < LANES; ++block) {
        uint32_t a = first + block, b = counter, c = sample, d = 0, low = key, high = key >> 32;
        UNROLL for (int round = 0; round < 10; ++round, low += 0x9E3779B9, high += 0xBB67AE85) {
            const uint64_t one = uint64_t(a) * 0xD2511F53, two = uint64_t(c) * 0xCD9E8D57;
            a = uint32_t(two >> 32) ^ b ^ low, b = two, c = uint32_t(one >> 32) ^ d ^ high, d = one;
        }
        const uint32_t words[4] = {a, b, c, d};
        UNROLL for (int i = 0; i < 4; ++i) out[4 * block + i] = (int(words[i] >> 9) + 0.5f) * 0x1p-23f;
    }
}

void noise(const Noise& op, Worker& worker) {
    for (Int task; (task = worker.claim(ceil_div(op.size, LANES))) >= 0;) {
        const Int first = task * LANES, count = std::min<Int>(LANES, op.size - first);
        float words[4 * LANES], sum[LANES] = {};
        for (Int sample = 0; sample < op.samples; ++sample) {
            uniforms(op.key, first, op.step, sample, words);
            for (Int i = 0; i < count; ++i) {
                const float normal = std::sqrt(-2 * std::log(words[4 * i])) * std::cos(6.28318531f * words[4 * i + 1]);
                if (op.weights) sum[i] += op.weights[sample] * normal;
                else op.out[sample * op.size + first + i] = op.latents[first + i] + float(op.sigma) * normal;
            }
        }
        for (Int i = 0; op.weights && i < count; ++i) op.out[first + i] = op.latents[first + i] + sum[i];
    }
}

float maximum(const float* x, Int size) {
    Floats even = splat(-INFINITY), odd = even;
    for (Int i = 0; i < size; i += STEP) {
        even = larger(load_some(x + i, size - i, -INFINITY), even);
        odd = larger(load_some(x + i + LANES, size - i - LANES, -INFINITY), odd);
    }
    return largest(larger(even, odd));
}

// The sum of e^(x - top) over the x that are not below `floor`. NaN if one is NaN, or if `top` is infinite.
double mass(const float* x, Int size, float top, float floor) {
    double sum = 0;
    for (Int first = 0; first < size; first += 64 * LANES) {
        Floats some{};
        for (Int i = first; i < std::min<Int>(first + 64 * LANES, size); i += LANES) {
            const Floats values = load_some(x + i, size - i, -INFINITY);
            some += choose(values < floor, Floats{}, exponential(values - top));
        }
        sum += total(some);
    }
    return sum;
}

// (value, -id), so that the larger pair is the better token.
using Ranked = std::pair<float, int32_t>;

// A heap of the k best of x, with the worst of them first.
void select_best(const float* x, Int size, Int k, Ranked* heap) {
    for (Int i = 0; i < k; ++i) heap[i] = {x[i], -i};
    std::make_heap(heap, heap + k, std::greater<>());
    for (Int first = k; first < size; first += LANES) {
        if (!any(load_some(x + first, size - first, -INFINITY) > heap[0].first)) continue;
        for (Int i = first; i < std::min<Int>(first + LANES, size); ++i) {
            if (x[i] <= heap[0].first) continue;
            std::pop_heap(heap, heap + k, std::greater<>());
            heap[k - 1] = {x[i], -i};
            std::push_heap(heap, heap + k, std::greater<>());
        }
    }
}

void top_k(const TopK& op, Worker& worker) {
    auto* heap = reinterpret_cast<Ranked*>(Worker::scratch(2 * op.k));
    for (Int row; (row = worker.claim(op.k ? op.rows : 0)) >= 0;) {
        const float* logits = op.logits + row * op.vocabulary;
        select_best(logits, op.vocabulary, op.k, heap);
        std::sort_heap(heap, heap + op.k, std::greater<>());
        const float top = heap[0].first, normaliser = std::log(mass(logits, op.vocabulary, top, -INFINITY));
        const bool sound = std::isfinite(normaliser);
        for (Int i = 0; i < op.k; ++i) {
            op.logprobs[row * op.k + i] = sound ? heap[i].first - top - normaliser : NAN;
            op.ids[row * op.k + i] = sound ? -heap[i].second : -1;
        }
    }
}

void softmax(const Softmax& op, Worker& worker) {
    const Int size = op.vocabulary;
    const float coldness = op.coldness, floor = op.floor;
    for (Int row; (row = worker.claim(op.rows)) >= 0;) {
        const float *logits = op.logits + row * size, top = maximum(logits, size);
        float* powers = Worker::scratch(round_up(size, LANES));
        double sum = 0, moment = 0;  // of e^x and of x e^x, where x is a logit's distance from the best
        for (Int first = 0; first < size; first += 64 * LANES) {
            Floats sums{}, moments{};
            for (Int i = first; i < std::min<Int>(first + 64 * LANES, size); i += LANES) {
                const Floats x = (load_some(logits + i, size - i, -INFINITY) - top) * coldness;
                const Floats kept = choose(x < floor, Floats{}, x);
                const Floats power = choose(x < floor, Floats{}, exponential(kept));
                store(powers + i, power);
                sums += power, moments += power * kept;
            }
            sum += total(sums), moment += total(moments);
        }
        const float scale = 1 / sum;
        for (Int i = 0; i < size; ++i) op.shares[row * size + i] = powers[i] * scale;
        op.entropy[row] = std::log(sum) - moment / sum;
    }
}

// The token not below `floor` with the largest x + gumbel. x is padded with -inf to a multiple of 4 * LANES.
Int gumbel_argmax(const float* x, Int size, float top, float floor, uint64_t key, uint32_t counter) {
    // A draw from 23 bits lies in (-3, 17), and below -log(1 - u). So few tokens need a draw, and fewer its logs.
    float best = std::nextafter(top - 3, -INFINITY), words[4 * LANES];
    Int token = -1;
    for (Int first = 0; first < size; first += 4 * LANES) {
        const float* some = x + first;
        Floats high = load(some);
        UNROLL for (int i = 1; i < 4; ++i) high = larger(high, load(some + i * LANES));
        if (!any((high >= floor) & (high + 17.f > best))) continue;
        uniforms(key, first / 4, counter, 0, words);
        for (Int at = 0; at < 4 * LANES; at += LANES) {
            const Floats lead = load(some + at) - best;
            if (!any((lead > 0.f) | (1.f - load(words + at) < 1.01f * exponential(lead)))) continue;
            for (Int i = at; i < at + LANES; ++i) {
                if (some[i] < floor) continue;
                const float noisy = some[i] - std::log(-std::log(words[i]));
                if (noisy > best) best = noisy, token = first + i;
            }
        }
    }
    return token;
}

void sample(const Sample& op, Worker& worker) {
    const Int size = op.vocabulary, padded = round_up(size, 4 * LANES);
    for (Int row; (row = worker.claim(op.rows)) >= 0;) {
        const Int k = op.top_k[row] > 0 && op.top_k[row] < size ? op.top_k[row] : 0;
        float* x = Worker::scratch(padded + 2 * k);
        const float temperature = op.temperature[row], top_p = op.top_p[row];
        for (Int i = 0; i < size; ++i) x[i] = op.logits[row * size + i] / temperature;
        std::fill(x + size, x + padded, -INFINITY);
        float top = maximum(x, padded), floor = -INFINITY;
        if (k) {
            auto* heap = reinterpret_cast<Ranked*>(x + padded);
            select_best(x, size, k, heap);
            floor = heap[0].first;
        }
        const double kept = mass(x, padded, top, floor);
        Int token = -1;
        // A winner outside the nucleus rules out every token that is no likelier, and the rest compete again.
        while (std::isfinite(kept)) {
            token = gumbel_argmax(x, padded, top, floor, op.keys[row], op.counters[row]);
            if (top_p >= 1 || x[token] == top) break;
            floor = std::nextafter(x[token], INFINITY);
            if (mass(x, padded, top, floor) < top_p * kept) break;
        }
        op.tokens[row] = token;
    }
}
