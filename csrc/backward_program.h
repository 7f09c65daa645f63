// The records of the ops that gradients need, which cpu_backward.py packs. program.h includes it.

// `both` is [rows, 2 * inner]. With a `gradient` [rows, inner] at the result, `out` is the gradient at `both`.
struct Activate {
    const float *both, *gradient;
    Int rows, inner, gelu;
    float* out;
};

struct Join {
    const float *delta, *residual;
    Norm before_add, norm;
    Int rows, hidden;
    float *stream, *out;
};

struct BackNorm {
    const float *gradient, *x, *passing;  // `passing` may be null
    Norm norm;
    Int rows, hidden;
    float* out;
};

struct BackAttention {
    const float *gradient, *q;
    Cache cache;
    const int32_t *positions, *starts, *table;
    Int rows, window, longest;
    double scale;
    // Scratch, [rows, heads, longest, 2]: a query's share of the key that far behind it, and that score's gradient.
    float* recent;
    float* out;  // [rows, heads + 2 * kv_heads, head_dim]
};

struct BackRotate {
    const float *gradient, *projected;  // `projected` is null if there are no norms
    Norm q_norm, k_norm;
    const float* rotation;
    const int32_t* positions;
    Int rows, heads, kv_heads, head_dim, rotated, norms_whole_projection;
    float* out;
};

struct Backward {
    enum class Kind : Int { activate, join, norm, attention, rotate, project } kind;
    union {
        Activate activate;
        Join join;
        BackNorm norm;
        BackAttention attention;
        BackRotate rotate;
        Product project;  // x @ weight[inputs, outputs]
    };
};
