// The records of the ops of hybrid models, which cpu_hybrid.py packs. program.h includes it.

// See DeltaNet in arguments.py, and Layout.walks. With a `gradient` at its result, `out` is that at `projected`.
struct Delta {
    const float* projected;
    Typed convolution, log_rates, step_bias;
    Norm norm;
    Int rows, key_heads, heads, key_dim, value_dim;
    const int32_t* walks;
    float *snapshots, *out;
    const float* gradient;
    float* parts;  // scratch for a gradient: [rows, heads, 2 * key_dim + 3 * value_dim]
};

// `both` is a gated attention's projection: each head's q and then its gates, followed by `rest` numbers of k and v.
struct Gates {
    enum class Way : Int { drop, apply, back } way;
    const float *both, *x, *at_qkv, *at_gated;  // see the ops for which of these each way reads
    Int rows, heads, head_dim, rest;
    float* out;
};

// A check: the walks lie inside their words, and name real rows and snapshots.
struct Walks {
    const int32_t* words;
    Int size, rows, snapshots;
};
