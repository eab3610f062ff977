/* Trains a small language model from NVMe, on the public header and OpenBLAS alone.
 *
 *     cc -O2 train_bytes.c -o train_bytes $(pkg-config --cflags --libs overspill openblas) -lm
 *     [mpirun -n 2] ./train_bytes train_bytes.json TEXT CHECKPOINTS STEPS
 *
 * The model predicts a byte from the few before it. Their embeddings, side by side, go through
 * residual blocks, x += relu(x UP) DOWN, and then through a classifier. The program holds the
 * activations and one matrix's gradient. Overspill holds everything else. */
#include <cblas.h>
#include <math.h>
#include <overspill/overspill.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    BYTES = 256,
    CONTEXT = 8,
    EMBEDDING = 32,
    WIDTH = CONTEXT * EMBEDDING,
    INNER = 4 * WIDTH,
    BLOCKS = 6,
    ROWS = 128,
    MOST_TEXT_BYTES = 1 << 24,
};

typedef struct {
    osp_tensor id;
    int inputs, outputs;
} matrix;

static osp_engine *engine;
static matrix table, up[BLOCKS], down[BLOCKS], head;

static unsigned char text[MOST_TEXT_BYTES];
static const unsigned char *rows[ROWS]; /* each is CONTEXT bytes and the one to predict */
static float x[BLOCKS + 1][ROWS * WIDTH], inner[BLOCKS][ROWS * INNER], logits[ROWS * BYTES];
static float gradient[WIDTH * INNER];

static void fail(const char *cause) {
    fprintf(stderr, "train_bytes: %s\n", cause);
    exit(EXIT_FAILURE);
}

static void check(osp_status status) {
    if (status != OSP_OK)
        fail(osp_last_error());
}

static uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 32);
}

/* ---- Building. No more than one matrix is ever in this program's memory. ---- */

static matrix add_matrix(const char *kind, int block, int inputs, int outputs, float spread) {
    char name[32];
    snprintf(name, sizeof name, "%s.%d", kind, block);
    /* The matrices of a block are a unit, so they are fetched together. */
    osp_role role = {.name = name, .unit = (uint32_t)block};
    matrix made = {.inputs = inputs, .outputs = outputs};
    check(osp_tensor_add(engine, OSP_FP32, (int64_t[]){inputs, outputs}, 2, &role, &made.id));
    uint64_t random = made.id;
    for (int i = 0; i < inputs * outputs; i++)
        gradient[i] = spread * ((float)next_random(&random) * 0x1p-31F - 1);
    check(osp_write(engine, made.id, OSP_WEIGHTS, 0, (uint64_t)inputs * outputs, gradient));
    return made;
}

static void build_model(void) {
    table = add_matrix("table", 0, BYTES, EMBEDDING, 1);
    for (int b = 0; b < BLOCKS; b++) {
        up[b] = add_matrix("up", b + 1, WIDTH, INNER, 0.06F);
        down[b] = add_matrix("down", b + 1, INNER, WIDTH, 0.01F);
    }
    head = add_matrix("head", 0, WIDTH, BYTES, 0.01F);
    check(osp_commit(engine));
}

/* ---- Layers. Each leases its weights only while it computes. ---- */

static const float *lease(matrix m) {
    const void *weights;
    check(osp_acquire(engine, &m.id, 1, NULL, &weights));
    return weights;
}

static void release(matrix m) {
    check(osp_release(engine, &m.id, 1, NULL));
}

/* out = in M + keep * out */
static void linear(matrix m, const float *in, float keep, float *out) {
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, ROWS, m.outputs, m.inputs, 1, in,
                m.inputs, lease(m), m.outputs, keep, out, m.outputs);
    release(m);
}

/* d_in = d_out M' + keep * d_in, and M's own gradient goes to the engine. */
static void linear_backward(matrix m, const float *in, const float *d_out, float keep,
                            float *d_in) {
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, ROWS, m.inputs, m.outputs, 1, d_out,
                m.outputs, lease(m), m.outputs, keep, d_in, m.inputs);
    release(m);
    cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, m.inputs, m.outputs, ROWS, 1, in, m.inputs,
                d_out, m.outputs, 0, gradient, m.outputs);
    check(osp_grad_add(engine, m.id, gradient, NULL));
}

/* Returns the mean loss, and turns the logits into its gradient. */
static double cross_entropy(void) {
    double loss = 0;
    for (int r = 0; r < ROWS; r++) {
        float *row = &logits[r * BYTES], most = row[0], sum = 0;
        for (int i = 0; i < BYTES; i++)
            most = fmaxf(most, row[i]);
        for (int i = 0; i < BYTES; i++)
            sum += row[i] = expf(row[i] - most);
        loss -= logf(row[rows[r][CONTEXT]] / sum);
        for (int i = 0; i < BYTES; i++)
            row[i] = (row[i] / sum - (float)(i == rows[r][CONTEXT])) / ROWS;
    }
    return loss / ROWS;
}

static double forward(void) {
    const float *embeddings = lease(table);
    for (int i = 0; i < ROWS * CONTEXT; i++)
        memcpy(&x[0][i * EMBEDDING], &embeddings[rows[i / CONTEXT][i % CONTEXT] * EMBEDDING],
               EMBEDDING * sizeof(float));
    release(table);
    for (int b = 0; b < BLOCKS; b++) {
        linear(up[b], x[b], 0, inner[b]);
        for (int i = 0; i < ROWS * INNER; i++)
            inner[b][i] = fmaxf(inner[b][i], 0);
        memcpy(x[b + 1], x[b], sizeof x[b]);
        linear(down[b], inner[b], 1, x[b + 1]);
    }
    linear(head, x[BLOCKS], 0, logits);
    return cross_entropy();
}

static void backward(void) {
    static float d_x[ROWS * WIDTH], d_inner[ROWS * INNER];
    linear_backward(head, x[BLOCKS], logits, 0, d_x);
    for (int b = BLOCKS - 1; b >= 0; b--) {
        linear_backward(down[b], inner[b], d_x, 0, d_inner);
        for (int i = 0; i < ROWS * INNER; i++)
            d_inner[i] = inner[b][i] > 0 ? d_inner[i] : 0;
        linear_backward(up[b], x[b], d_inner, 1, d_x);
    }
    memset(gradient, 0, sizeof(float[BYTES][EMBEDDING]));
    for (int i = 0; i < ROWS * CONTEXT; i++)
        cblas_saxpy(EMBEDDING, 1, &d_x[i * EMBEDDING], 1,
                    &gradient[rows[i / CONTEXT][i % CONTEXT] * EMBEDDING], 1);
    check(osp_grad_add(engine, table.id, gradient, NULL));
}

/* ---- The job ---- */

static size_t read_text(const char *path) {
    FILE *file = fopen(path, "rb");
    size_t length = file ? fread(text, 1, sizeof text, file) : 0;
    if (length <= CONTEXT)
        fail("TEXT cannot be read, or has fewer than 9 bytes");
    fclose(file);
    return length;
}

static void open_engine(const char *config_path, const osp_communicator *ranks) {
    osp_config *config;
    osp_training training;
    check(osp_config_load(config_path, &config));
    check(osp_config_training(config, ranks ? ranks->size : 1, &training));
    if (training.dtype != OSP_FP32 || training.accumulation_steps != 1)
        fail("this example trains in fp32, with one micro-batch a step");
    check(osp_open(config, &(osp_options){.communicator = ranks}, &engine));
    osp_config_free(config);
}

/* Returns the steps that the checkpoint has taken, if there is one. */
static uint64_t resume(const char *checkpoints) {
    char latest[4096];
    snprintf(latest, sizeof latest, "%s/latest", checkpoints);
    if (access(latest, F_OK) == 0)
        check(osp_load(engine, checkpoints, NULL, NULL));
    osp_statistics statistics;
    check(osp_stats(engine, &statistics));
    return statistics.applied_steps + statistics.skipped_steps;
}

int main(int argc, char **argv) {
    long steps = argc == 5 ? strtol(argv[4], NULL, 10) : 0;
    if (steps < 1)
        fail("usage: train_bytes CONFIG TEXT CHECKPOINTS STEPS");
    size_t length = read_text(argv[2]);

    osp_communicator world = {.size = 1};
    if (getenv("OMPI_COMM_WORLD_SIZE"))
        check(osp_mpi_communicator(NULL, &world));
    open_engine(argv[1], world.size > 1 ? &world : NULL);
    if (world.close)
        world.close(world.context);
    build_model();

    for (long step = (long)resume(argv[3]) + 1; step <= steps; step++) {
        /* The rows depend only on the step and the rank, so a resumed run is an unbroken one. */
        uint64_t random = (uint64_t)step << 20 | (uint64_t)world.rank;
        for (int r = 0; r < ROWS; r++)
            rows[r] = &text[next_random(&random) % (length - CONTEXT)];
        double loss = forward();
        backward();
        /* This returns at once. The update streams from the disk, ahead of the next pass. */
        check(osp_step(engine, NULL, 0, NULL));
        if (world.rank == 0 && (step == 1 || step % 10 == 0))
            printf("step %ld: loss %.6f\n", step, loss);
    }
    check(osp_save(engine, argv[3], "model", NULL));

    osp_statistics statistics;
    check(osp_stats(engine, &statistics));
    if (world.rank == 0)
        printf("read %.0f MB from disk\n", (double)statistics.disk_read_bytes / 1e6);
    osp_close(engine);
    return EXIT_SUCCESS;
}
