// A program is an array of Op records, which cpu.py packs field by field in the order given here.
// Every field takes 8 bytes. Tensors are contiguous, and activations are fp32.
#pragma once
#include <cstdint>

using Int = int64_t;
enum class Dtype : Int { fp32, bf16, fp16 };

struct Typed {
    void* data;  // null where the tensor is optional and absent
    Dtype dtype;
};

struct Norm {
    Typed weight;
    double eps, offset;  // a negative eps only scales
};

// How a matrix lies in panels. See `PackedMatrix` in matrix.py.
struct Packing {
    Int part;      // the rows of each part; 0 for a matrix that is not packed
    float* units;  // null unless it is int8
};

// out[rows, outputs] = x[rows, inputs] @ weight[outputs, inputs].T * scale
struct Product {
    const float* x;
    Typed weight;
    Packing packing;
    Int rows, inputs, outputs;
    void* packed;  // scratch, for x as the kernel reads it
    float* out;
    double scale;
};

struct Pack {
    Typed source;
    Packing packing;
    Int rows, columns;
    void* out;
};

struct Cache {
    Typed kv;  // [2, kv_heads, slots, head_dim]
    Int heads, kv_heads, slots, head_dim;
};

struct Embed {
    const int32_t* tokens;
    Typed table;
    Packing packing;
    Typed vectors;
    Int rows, hidden;
    double table_scale, scale;
    float* out;
};

struct Pick {
    const float* x;
    const int32_t* picks;
    Int rows, width;
    float* out;
};

struct Normalise {
    const float* x;
    Norm norm;
    Int rows, hidden;
    float* out;
};

struct Rotate {
    float* projected;
    Int rows;
    Typed bias;
    Norm q_norm, k_norm;
    Int norms_whole_projection;
    const float* rotation;
    Int rotated;  // elements of a head
    Cache cache;
    const int32_t *positions, *slots;
    float* q;
};

struct Attention {
    const float* q;
    Cache cache;
    const int32_t *positions, *starts, *shared, *table;
    Int rows, window;
    double scale;
    float* partials;  // scratch
    Int partial_floats;
    float* out;
};

struct Gated {
    Product product;  // the weight has 2 * outputs rows
    Int gelu;
};

struct AddNorm {
    Product product;
    Norm before_add, norm;
    float* residual;
};

struct AddBranch {
    Norm before_add, norm;
    Int rows, hidden;
    float *delta, *residual;  // `delta` becomes the new residual's norm
};

struct Logits {
    Product product;
    const int32_t* picks;  // the rows of x
};

// See Ops.tap. `copy` is null unless the stream is read.
struct Tap {
    float* stream;
    const int32_t* codes;
    const float* vectors;
    Norm norm;
    Int rows, hidden;
    float *x, *copy;
};

// See Routes in arguments.py.
struct Routes {
    int32_t *experts, *order, *starts;
    float* shares;
    Int count, chosen;  // the layer's experts, and each row's
};

struct Route {
    Product product;  // the router's logits
    Routes routes;
    const int32_t* positions;  // may be null
    Int normalise, abstains;
    float* chances;
};

struct Routed {
    Product product;  // its rows are pairs, and its weight holds a matrix for each expert
    Routes routes;
    Int repeat;  // pairs that read each row of x
    enum class Way : Int { plain, silu, gelu, back } way;
};

struct Mix {
    const float *x, *onto;  // `onto` may be null
    Routes routes;
    Int rows, hidden;
    float* out;
};

struct BackRoute {
    const float *gradient, *x, *chances;
    Routes routes;
    Int rows, hidden;
    float* out;
};

#include "backward_program.h"
#include "hybrid_program.h"

struct TopK {
    const float* logits;
    Int rows, vocabulary, k;
    float* logprobs;
    int32_t* ids;
};

struct Softmax {
    const float* logits;
    Int rows, vocabulary;
    double coldness, floor;  // 1 / temperature, and reference.py's SOFTMAX_FLOOR
    float *shares, *entropy;
};

struct Sample {
    const float* logits;
    Int rows, vocabulary;
    const Int* keys;
    const int32_t* counters;
    const float* temperature;
    const int32_t* top_k;
    const float* top_p;
    int32_t* tokens;
};

// With weights, one sum over the samples' noise. Without, a perturbed copy for each sample.
struct Noise {
    const float *latents, *weights;
    Int size, samples, key, step;
    double sigma;
    float* out;
};

// A check: low <= values[i] < high.
struct Bounds {
    const int32_t* values;
    Int count, low, high;
};

// A check: each live row's part of the table lies inside it, and holds slots of the cache.
struct Spans {
    const int32_t *positions, *starts, *table;
    Int rows, entries, slots;
};

enum class Kind : Int {
    embed, norm, rotate, attention, gated, add_norm, logits, tap, add_branch, route, routed, mix, back_route, back,
    pack, pick, top_k, softmax, sample, noise, backward, delta, gates, bounds, spans, walks
};

struct Op {
    Kind kind;
    union {
        Embed embed;
        Normalise norm;
        Rotate rotate;
        Attention attention;
        Gated gated;
        AddNorm add_norm;
        Logits logits;
        Tap tap;
        AddBranch add_branch;
        Route route;
        Routed routed;
        Mix mix;
        BackRoute back_route;
        Product back;  // x @ weight[inputs, outputs]
        Pack pack;
        Pick pick;
        TopK top_k;
        Softmax softmax;
        Sample sample;
        Noise noise;
        Backward backward;
        Delta delta;
        Gates gates;
        Bounds bounds;
        Spans spans;
        Walks walks;
    };
};
