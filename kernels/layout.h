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
};

FORMULA size_t dtype_bytes(osp_dtype dtype) {
    return dtype == OSP_FP32 ? 4 : dtype == OSP_BYTES ? 1 : 2;
}

/* The remainder is what the fp32 master's bits exceed the widened weight's bits by. */
FORMULA size_t remainder_bytes(osp_dtype dtype) {
    return dtype == OSP_BF16 ? 2 : dtype == OSP_FP16 ? 4 : 0;
}

/* Optimizer state per element. All zeros is the state before the first update. */
FORMULA size_t state_bytes(osp_dtype dtype) {
    return 2 * sizeof(float) + remainder_bytes(dtype);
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

typedef struct {
    float *exp_avg, *exp_avg_sq;
    void *remainder;
} grain_state;

/* A grain's three arrays lie together, each padded to whole blocks, so any run of grains is one
 * transfer. `state` holds `elements` elements. */
FORMULA grain_state state_of_grain(void *state, osp_dtype dtype, uint64_t elements,
                                   uint64_t grain) {
    float *start = (float *)((char *)state + grain * GRAIN_ELEMENTS * state_bytes(dtype));
    size_t stride = whole_blocks(grain_length(elements, grain));
    grain_state arrays = {start, start + stride, start + 2 * stride};
    return arrays;
}

/* One tensor's hyperparameters for one update, as the formula uses them. */
typedef struct {
    float gradient_scale; /* undoes the loss scale, and clips */
    float l2, decay;      /* one of them is neutral: 0 and 1 */
    float one_minus_beta1, beta2, one_minus_beta2;
    float step_size, root_correction, eps;
} adam_factors;

/* The arrays start at a grain. */
typedef struct {
    osp_dtype dtype;
    osp_dtype gradient_dtype; /* `dtype` or OSP_FP32 */
    void *weights;
    const void *gradient;
    void *state;
    uint64_t elements;
    adam_factors factors;
} adam_task;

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
