/* The formulas on a GPU. Launch each with BLOCK_ELEMENTS threads in a block. */
#include "kernels/compact.h"

static __device__ __forceinline__ void adam_tile(osp_dtype dtype, osp_dtype gradient_dtype,
                                                 const adam_task *task) {
    uint64_t first = (uint64_t)blockIdx.x * CUDA_ADAM_TILE, grain = first / GRAIN_ELEMENTS;
    uint64_t start = grain * GRAIN_ELEMENTS;
    adam_arrays at = arrays_from({STATE_EXACT, dtype}, gradient_dtype, task, start);
    exact_moments moments = moments_of_grain(task->moments, task->elements, grain);
    size_t length = grain_length(task->elements, grain);
    for (size_t done = 0; done < CUDA_ADAM_TILE; done += BLOCK_ELEMENTS) {
        size_t i = first - start + done + threadIdx.x;
        if (i < length)
            adam_element(dtype, gradient_dtype, task->factors, at, moments, i);
    }
}

/* One block for each CUDA_ADAM_TILE elements. */
extern "C" __global__ void overspill_adam(adam_task task) {
    WITH_ADAM_DTYPES(adam_tile, &task);
}

static __device__ __forceinline__ void adam_column(osp_dtype dtype, osp_dtype gradient_dtype,
                                                   const adam_task *task) {
    uint64_t first =
        (uint64_t)blockIdx.x * CUDA_COMPACT_TILE + threadIdx.x / COMPACT_COLUMNS * BLOCK_ELEMENTS;
    uint32_t column = threadIdx.x % COMPACT_COLUMNS;
    size_t length = block_length(task->elements, first);
    if (length == 0)
        return;
    adam_arrays at = arrays_from({STATE_INT8, dtype}, gradient_dtype, task, first);
    compact_block *block = compact_block_at(task->moments, first);
    float m[COMPACT_ROWS], v[COMPACT_ROWS];
    column_unpack(block, column, m, v, 1);
    UNROLLED
    for (uint32_t row = 0; row < COMPACT_ROWS; row++) {
        uint32_t i = row * COMPACT_COLUMNS + column;
        if (i < length)
            compact_adam_element(dtype, gradient_dtype, task->factors, at, i, &m[row], &v[row]);
    }
    column_pack(block, column, true, task->factors.seed, m, v, 1);
}

/* One block for each CUDA_COMPACT_TILE elements. Each thread holds one column in registers. */
extern "C" __global__ void overspill_compact_adam(adam_task task) {
    WITH_ADAM_DTYPES(adam_column, &task);
}

static __device__ __forceinline__ double accumulate_column(osp_dtype dtype,
                                                           const accumulate_task &task) {
    uint64_t first = (uint64_t)blockIdx.x * GRAIN_ELEMENTS;
    uint64_t end = first + grain_length(task.elements, blockIdx.x);
    sum_mode mode = sum_mode_of(&task);
    double squares = 0;
    for (uint64_t i = first + threadIdx.x; i < end; i += BLOCK_ELEMENTS)
        squares += accumulate_element(dtype, mode, task.source, task.sum, i);
    return squares;
}

/* One block for each grain. Each thread holds one of the running sums of kernels/layout.h. */
extern "C" __global__ void overspill_accumulate(accumulate_task task) {
    __shared__ double squares[BLOCK_ELEMENTS];
    squares[threadIdx.x] = WITH_DTYPE(task.source_dtype, accumulate_column, task);
    for (unsigned half = BLOCK_ELEMENTS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half)
            squares[threadIdx.x] += squares[threadIdx.x + half];
    }
    if (threadIdx.x == 0)
        task.squares[blockIdx.x] = squares[0];
}

/* One block for each BLOCK_ELEMENTS elements. */
extern "C" __global__ void overspill_combine(combine_task task) {
    __shared__ float values[BLOCK_ELEMENTS];
    __shared__ uint32_t largest[BLOCK_ELEMENTS];
    uint64_t first = (uint64_t)blockIdx.x * BLOCK_ELEMENTS;
    unsigned i = threadIdx.x;
    float sum = 0;
    size_t length = block_length(task.valid_elements, first);
    for (uint32_t part = 0; part < task.parts && i < length; part++)
        sum += wire_load(task.in_format, block_of_part(&task, part, first), i);
    sum *= task.scale;
    void *block = (char *)task.out + wire_bytes(task.out_format, first);
    if (task.out_format < WIRE_INT8) {
        wire_store((osp_dtype)task.out_format, block, i, sum);
        return;
    }
    values[i] = sum;
    largest[i] = magnitude_bits(sum);
    for (unsigned half = BLOCK_ELEMENTS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (i < half && largest[i + half] > largest[i])
            largest[i] = largest[i + half];
    }
    __syncthreads();
    float scale = block_scale(task.out_format, largest[0]);
    if (i == 0)
        *(float *)block = scale;
    if (i < BLOCK_ELEMENTS / 2)
        quantize_pair(task.out_format, block, i, values, scale);
}
