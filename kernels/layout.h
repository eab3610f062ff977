/* How a tensor's arrays are laid out. Shared by the CPU kernels and the CUDA kernels. */
#pragma once

#include <overspill/overspill.h>

#ifdef __CUDACC__
#define FORMULA static __host__ __device__ __forceinline__
#else
#define FORMULA static inline __attribute__((always_inline))
#endif

enum {
    /* Checksums and sums of squares are taken per grain, whatever the size of a transfer. */
    GRAIN_ELEMENTS = 16384,
    /* Element i's square goes to running sum i % BLOCK_ELEMENTS of its grain. The sums are then
     * folded in halves (sum[i] += sum[i + half]), so the order is the same on all hardware. */
    BLOCK_ELEMENTS = 256,
    /* The elements that one CUDA block updates. */
    CUDA_ADAM_TILE = 4 * BLOCK_ELEMENTS,
    /* Compact state sees a block as a square. A column is a vector's lane, or a CUDA thread. */
    COMPACT_COLUMNS = 16,
    COMPACT_ROWS = BLOCK_ELEMENTS / COMPACT_COLUMNS,
    CUDA_COMPACT_TILE = COMPACT_ROWS * BLOCK_ELEMENTS,
};

FORMULA size_t dtype_bytes(osp_dtype dtype) {
    return dtype == OSP_FP32 ? 4 : dtype == OSP_BYTES ? 1 : 2;
}

FORMULA uint64_t whole_blocks(uint64_t elements) {
    return (elements + BLOCK_ELEMENTS - 1) / BLOCK_ELEMENTS * BLOCK_ELEMENTS;
}

FORMULA uint64_t grain_count(uint64_t elements) {
    return (elements + GRAIN_ELEMENTS - 1) / GRAIN_ELEMENTS;
}

/* The elements in one grain of an array: only the last is short. */
FORMULA size_t grain_length(uint64_t elements, uint64_t grain) {
    uint64_t rest = elements - grain * GRAIN_ELEMENTS;
    return rest < GRAIN_ELEMENTS ? rest : (size_t)GRAIN_ELEMENTS;
}

/* The elements of an array in the block that starts at `first`. */
FORMULA size_t block_length(uint64_t elements, uint64_t first) {
    uint64_t rest = elements > first ? elements - first : 0;
    return rest < BLOCK_ELEMENTS ? rest : (size_t)BLOCK_ELEMENTS;
}

typedef enum {
    STATE_EXACT,
    STATE_INT8,
} state_format;

typedef struct {
    state_format format;
    osp_dtype dtype; /* of the weights */
} state_layout;

/* An element's remainder is what its master exceeds its 16-bit weight by. */
FORMULA size_t remainder_bytes(state_layout layout) {
    if (layout.dtype != OSP_BF16 && layout.dtype != OSP_FP16)
        return 0;
    return layout.format == STATE_INT8 ? 1 : layout.dtype == OSP_BF16 ? 2 : 4;
}

/* Compact moments are a row of these. A word of codes holds four rows of one column. */
typedef struct {
    uint32_t grids[COMPACT_COLUMNS];
    uint32_t exp_avg[BLOCK_ELEMENTS / 4], exp_avg_sq[BLOCK_ELEMENTS / 4];
} compact_block;

/* Both moments of `elements` elements. All zeros is what they are before the first update. A whole
 * grain's take a multiple of 4096 bytes in either format, as direct I/O needs. */
FORMULA uint64_t moments_bytes(state_format format, uint64_t elements) {
    size_t block =
        format == STATE_INT8 ? sizeof(compact_block) : 2 * sizeof(float) * BLOCK_ELEMENTS;
    return whole_blocks(elements) / BLOCK_ELEMENTS * block;
}

/* `first` is the block's first element. */
FORMULA compact_block *compact_block_at(const void *moments, uint64_t first) {
    return (compact_block *)moments + first / BLOCK_ELEMENTS;
}

typedef struct {
    float *exp_avg, *exp_avg_sq;
} exact_moments;

/* A grain's two arrays lie together, each padded to whole blocks, so any run of grains is one
 * transfer. `moments` holds `elements` elements. */
FORMULA exact_moments moments_of_grain(const void *moments, uint64_t elements, uint64_t grain) {
    float *start = (float *)moments + 2 * grain * GRAIN_ELEMENTS;
    exact_moments arrays = {start, start + whole_blocks(grain_length(elements, grain))};
    return arrays;
}

/* One tensor's hyperparameters for one update, as the formula uses them. */
typedef struct {
    float gradient_scale; /* undoes the loss scale, and clips */
    float l2, decay;      /* one of them is neutral: 0 and 1 */
    float one_minus_beta1, beta2, one_minus_beta2;
    float step_size, root_correction, eps;
    uint32_t seed; /* of compact state's rounding */
} adam_factors;

/* The arrays start at a grain. */
typedef struct {
    osp_dtype dtype;
    osp_dtype gradient_dtype; /* `dtype` or OSP_FP32 */
    void *weights;
    const void *gradient;
    void *remainder; /* unused with fp32 weights */
    void *moments;
    uint64_t elements;
    adam_factors factors;
    state_format format;
} adam_task;

/* An update of arrays that lie apart, as a caller's own do. There is no remainder. */
typedef struct {
    osp_dtype dtype; /* of weights and gradient */
    void *weights;
    const void *gradient;
    float *exp_avg, *exp_avg_sq;
    uint64_t elements;
    adam_factors factors;
} adam_apart_task;

/* sum = add ? sum + source : source, and squares[g] = the sum of squares of its grain g. */
typedef struct {
    osp_dtype source_dtype;
    osp_dtype sum_dtype; /* `source_dtype` or OSP_FP32; always OSP_FP32 with `add` */
    bool add;
    const void *source;
    void *sum; /* NULL takes only the squares of `source` */
    double *squares;
    uint64_t elements;
} accumulate_task;

/* How values travel between ranks. The first three are the dtypes. A quantised block is an fp32
 * scale followed by its signed codes; 4-bit codes i and i + BLOCK_ELEMENTS / 2 share a byte. */
typedef enum {
    WIRE_FP32 = OSP_FP32,
    WIRE_BF16 = OSP_BF16,
    WIRE_FP16 = OSP_FP16,
    WIRE_INT8,
    WIRE_INT4,
} wire_format;

/* `elements` is a whole number of blocks. */
FORMULA uint64_t wire_bytes(wire_format format, uint64_t elements) {
    if (format < WIRE_INT8)
        return elements * dtype_bytes((osp_dtype)format);
    return elements / BLOCK_ELEMENTS * sizeof(float) +
           (format == WIRE_INT8 ? elements : elements / 2);
}

/* out = scale * (part 0 + part 1 + ...), in fp32 and in that order. With one part it converts, and
 * with none it writes zeros. The parts lie one after another, each `elements` long. */
typedef struct {
    wire_format in_format, out_format;
    const void *in;
    void *out;
    uint32_t parts;
    uint64_t elements;       /* a whole number of blocks */
    uint64_t valid_elements; /* those after these are not read, and count as zeros */
    float scale;
} combine_task;
