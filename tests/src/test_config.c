#include "src/config.h"

#include "base/size.h"
#include "src/config/values.h"

#include <criterion/criterion.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* JSON without the backslashes. */
#define JSON(...) #__VA_ARGS__

static osp_config *latest;
static char logged[OSP_LOG_WARNING + 1][4096];

static void keep_line(void *context, osp_log_level level, const char *line) {
    (void)context;
    size_t used = strlen(logged[level]);
    snprintf(logged[level] + used, sizeof logged[level] - used, "%s\n", line);
}

static void reset(void) {
    osp_config_free(latest);
    latest = NULL;
    memset(logged, 0, sizeof logged);
    osp_set_logger(keep_line, NULL);
}

TestSuite(config, .fini = reset);

/* The result is valid until the next parse. */
static const osp_config *accepted(const char *text) {
    reset();
    cr_assert_eq(osp_config_parse(text, &latest), OSP_OK, "%s: %s", text, osp_last_error());
    return latest;
}

static void expect_part(const char *text, const char *part) {
    cr_expect_not_null(strstr(text, part), "<%s> lacks <%s>", text, part);
}

static void expect_failure(const char *text, osp_status status, const char *cause) {
    reset();
    cr_expect_eq(osp_config_parse(text, &latest), status, "%.200s", text);
    cr_expect_null(latest);
    expect_part(osp_last_error(), cause);
}

static void expect_invalid(const char *text, const char *cause) {
    expect_failure(text, OSP_ERROR_INPUT, cause);
}

static void expect_refused(const char *text, const char *cause) {
    expect_failure(text, OSP_ERROR_UNSUPPORTED, cause);
}

static void expect_no_warning(const char *text) {
    accepted(text);
    cr_expect_str_empty(logged[OSP_LOG_WARNING]);
}

/* ---- Text ---- */

static osp_training for_ranks(const osp_config *config, int ranks) {
    osp_training training;
    cr_assert_eq(osp_config_training(config, ranks, &training), OSP_OK, "%s", osp_last_error());
    return training;
}

Test(config, reads_comments_trailing_commas_bom_and_crlf) {
    const osp_config *config = accepted("\xEF\xBB\xBF{ // \"one\r\n"
                                        "# two }\r\n"
                                        "\"_url\": \"a//b#c/*\\\",}\", /* three\r\n */\r\n"
                                        "\"optimizer\": {\"type\": \"Adam\", \"params\": {\r\n"
                                        "\"betas\": [0.5, 0.75, /**/ ], \"lr\": 2e-4# four\r\n"
                                        "},},} // five");
    cr_expect_eq(config->training.adam.beta2, 0.75);
    cr_expect_eq(config->training.adam.lr, 2e-4);
}

Test(config, reads_strings_as_numbers_and_flags_in_any_case) {
    const osp_config *config = accepted(JSON({
        "train_batch_size" : " 1.6e1 ",
        "gradient_clipping" : "0.5",
        "bf16" : {"enabled" : "TRUE"},
        "zero_optimization" : {"stage" : 3.0, "offload_param" : {"device" : "CPU"}}
    }));
    cr_expect_eq(for_ranks(config, 1).micro_batch_size, 16);
    cr_expect_eq(config->training.gradient_clipping, 0.5);
    cr_expect_eq(config->training.dtype, OSP_BF16);
    cr_expect_eq(config->swap.weights.floor, OSP_TIER_HOST);
}

Test(config, reads_pythons_literals) {
    expect_no_warning(
        JSON({"steps_per_print" : Infinity, "fp16" : {"enabled" : True}, "aio" : None}));
    cr_expect_eq(latest->training.dtype, OSP_FP16);
    expect_invalid(JSON({"gradient_clipping" : Infinity}), "must be a finite number");
}

Test(config, reads_single_quotes_and_line_breaks_for_commas) {
    accepted("{'gradient_clipping': 2 // one\r\n'optimizer': {\"type\": 'Adam'\n"
             "'params': {'betas': '(0.5, 0.75)'\n}}\n\n\"bf16\"\n: {'enabled':\nTrue}}\n");
    cr_expect(latest->training.gradient_clipping == 2 && latest->training.dtype == OSP_BF16);
    cr_expect(latest->training.adam.beta1 == 0.5 && latest->training.adam.beta2 == 0.75);
    expect_invalid("{'a': '\", \"bf16\": \"'}", "column 7: put this string in double quotes");
}

Test(config, broken_json_gives_its_place_in_the_original_text) {
    expect_invalid("\xEF\xBB\xBF{/* é\r\n é */ \"a\": 1 \"b\": 2}",
                   "line 2, column 14: broken JSON");
    expect_invalid("{\n  stage: 3}", "line 2, column 3: stage is not JSON");
    expect_invalid("{\"a\": \"b\n}", "line 1, column 7: this string is not closed");
    expect_invalid("{\"a\": 8GiB}", "line 1, column 7: 8GiB is not JSON");
    expect_invalid("{\"a\": \"C:\\swap\"}", "line 1, column 10: bad escape");
    expect_invalid("{\"a\": \"b\\u0000c\"}", "bad escape");
    expect_invalid("{} /* ", "line 1, column 4: this comment is never closed");
    expect_invalid("{\"a\": {}\n", "line 2, column 1: the text ends");
    expect_invalid("{} {}", "line 1, column 4");
    expect_invalid("{,}", "broken JSON");
    expect_invalid(" // nothing", "empty");
    expect_invalid("[]", "must be a JSON object");
}

Test(config, every_truncation_is_an_error) {
    char text[] =
        "{\"a\\\\\": [1e3, true, \"\\u00e9\"], /* b */ \"aio\": {\"block_size\": \"1m\",}}";
    accepted(text);
    for (size_t length = strlen(text); length-- > 0;) {
        text[length] = '\0';
        expect_invalid(text, "");
    }
}

Test(config, duplicate_key_is_an_error_at_any_depth) {
    expect_invalid(JSON({"a" : [ {"b" : 1, "c" : 2, "b" : 1} ]}), "duplicate key a.b");
}

Test(config, size_nesting_and_key_count_are_limited) {
    static char text[MIB + 2];
    memset(text, '[', MIB);
    expect_invalid(text, "nested over 32 deep");
    memset(text, ':', MIB);
    expect_invalid(text, "more than 4096 keys");
    memset(text, ' ', MIB + 1);
    expect_invalid(text, "over 1MiB");
}

Test(config, numbers_ignore_the_locale) {
    if (!setlocale(LC_ALL, "de_DE.UTF-8"))
        cr_skip_test("the locale de_DE.UTF-8 is not installed");
    const osp_config *config =
        accepted(JSON({"gradient_clipping" : 0.5, "overspill" : {"host_memory" : "1.5k"}}));
    cr_expect_eq(config->training.gradient_clipping, 0.5);
    cr_expect_eq(config->swap.host_bytes, 1536);
    cr_expect_str_eq(localeconv()->decimal_point, ",");
}

/* ---- Files ---- */

static osp_status load_bytes(const char *bytes, size_t count) {
    char path[] = "/tmp/config_test_XXXXXX";
    int fd = mkstemp(path);
    cr_assert_eq(write(fd, bytes, count), (ssize_t)count);
    close(fd);
    reset();
    osp_status status = osp_config_load(path, &latest);
    unlink(path);
    if (status != OSP_OK)
        expect_part(osp_last_error(), path);
    return status;
}

Test(config, loads_a_file) {
    const char *text = JSON({"train_batch_size" : 6});
    cr_assert_eq(load_bytes(text, strlen(text)), OSP_OK);
    cr_expect_eq(for_ranks(latest, 1).micro_batch_size, 6);
}

Test(config, utf16_and_binary_files_are_named_as_such) {
    cr_expect_eq(load_bytes("\xFF\xFE{\0}\0", 6), OSP_ERROR_INPUT);
    expect_part(osp_last_error(), "UTF-16");
    cr_expect_eq(load_bytes("{}\0{}", 5), OSP_ERROR_INPUT);
    expect_part(osp_last_error(), "binary");
}

Test(config, unreadable_file_gives_the_cause) {
    cr_expect_eq(osp_config_load("/nonexistent/ds.json", &latest), OSP_ERROR_INPUT);
    expect_part(osp_last_error(), "/nonexistent/ds.json: cannot open the config: No such file");
    cr_expect_eq(osp_config_load("/", &latest), OSP_ERROR_INPUT);
    expect_part(osp_last_error(), "Is a directory");
}

/* ---- Training settings ---- */

Test(config, empty_config_has_deepspeeds_defaults) {
    const osp_config *config = accepted("{}");
    const osp_training *training = &config->training;
    cr_expect(training->dtype == OSP_FP32 && training->stage == 0 && !training->has_optimizer);
    cr_expect_eq(training->gradient_clipping, 1);
    const osp_adam *adam = &training->adam;
    cr_expect(adam->lr == 1e-3 && adam->beta1 == 0.9 && adam->beta2 == 0.999 && adam->eps == 1e-8);
    cr_expect(adam->weight_decay == 0 && adam->decoupled_decay && adam->bias_correction);
    cr_expect(config->scaler.initial_scale == 1 && !config->scaler.dynamic);
    cr_expect(config->swap.block_bytes == 0 && config->swap.queue_depth == 0);
}

Test(config, negative_clipping_is_off) {
    cr_expect_eq(accepted(JSON({"gradient_clipping" : -1}))->training.gradient_clipping, 0);
}

static void expect_batch(const char *text, int64_t micro, int64_t steps) {
    osp_training training = for_ranks(accepted(text), 1);
    cr_expect(training.micro_batch_size == micro && training.accumulation_steps == steps, "%s",
              text);
}

Test(config, batch_keys_imply_each_other) {
    expect_batch("{}", 1, 1);
    expect_batch(JSON({"train_batch_size" : 8}), 8, 1);
    expect_batch(JSON({"train_micro_batch_size_per_gpu" : 8}), 8, 1);
    expect_batch(JSON({"gradient_accumulation_steps" : 8}), 1, 8);
    expect_batch(JSON({"train_batch_size" : 8, "gradient_accumulation_steps" : 2}), 4, 2);
    expect_batch(JSON({"train_batch_size" : 8, "train_micro_batch_size_per_gpu" : 2}), 2, 4);
}

Test(config, the_batch_is_shared_among_ranks) {
    accepted(JSON({"train_batch_size" : 24, "train_micro_batch_size_per_gpu" : 2}));
    cr_expect_eq(for_ranks(latest, 4).accumulation_steps, 3);
    cr_expect_eq(osp_config_training(latest, 5, &(osp_training){0}), OSP_ERROR_INPUT);
    cr_expect(strstr(osp_last_error(), "ranks (5)"), "%s", osp_last_error());
}

Test(config, batch_keys_must_agree) {
    expect_invalid(JSON({"train_batch_size" : 8, "train_micro_batch_size_per_gpu" : 3}),
                   "is 8, but");
    expect_invalid(JSON({"train_batch_size" : 2, "gradient_accumulation_steps" : 4}), "is 2, but");
}

Test(config, bad_value_is_named_with_what_would_do) {
    expect_invalid(JSON({"zero_optimization" : {"stage" : 4}}),
                   "zero_optimization.stage must be a whole number from 0 to 3, not 4");
    expect_invalid(JSON({"train_batch_size" : 1.5}), "not 1.5");
    expect_invalid(JSON({"gradient_clipping" : "1,5"}), "not \"1,5\"");
    expect_invalid(JSON({"gradient_clipping" : true}), "not true");
    expect_invalid(JSON({"gradient_clipping" : null}), "not null");
    expect_invalid(JSON({"zero_optimization" : {"offload_param" : {"device" : "ssd"}}}),
                   "one of none, cpu, nvme");
    expect_invalid(JSON({"bf16" : true}), "bf16 must be a section");
}

static osp_adam adam_of(const char *type, const char *params) {
    char text[256];
    snprintf(text, sizeof text, "{\"optimizer\": {\"type\": \"%s\", \"params\": %s}}", type,
             params);
    cr_expect(accepted(text)->training.has_optimizer);
    return latest->training.adam;
}

Test(config, reads_adams_parameters) {
    osp_adam adam = adam_of(
        "adamw", JSON({"lr" : 0.1, "betas" : [ 0.2, "0.3" ], "eps" : 0.4, "weight_decay" : 0.5}));
    cr_expect(adam.lr == 0.1 && adam.beta1 == 0.2 && adam.beta2 == 0.3);
    cr_expect(adam.eps == 0.4 && adam.weight_decay == 0.5);
    cr_expect_not(adam_of("Adam", JSON({"bias_correction" : false})).bias_correction);
}

Test(config, adam_is_decoupled_unless_told_otherwise) {
    cr_expect(adam_of("Adam", "{}").decoupled_decay);
    cr_expect_not(adam_of("Adam", JSON({"adam_w_mode" : false})).decoupled_decay);
    cr_expect(adam_of("AdamW", JSON({"adam_w_mode" : false})).decoupled_decay);
}

Test(config, torch_adam_brings_torchs_default_decay) {
    cr_expect_eq(adam_of("Adam", JSON({"torch_adam" : true})).weight_decay, 0.01);
    cr_expect_eq(adam_of("Adam", JSON({"torch_adam" : true, "adam_w_mode" : false})).weight_decay,
                 0);
}

Test(config, parameters_need_an_optimizer_type) {
    expect_invalid(JSON({"optimizer" : {"params" : {"lr" : 1}}}), "optimizer.type is not");
}

Test(config, adam_check_refuses_undefined_hyperparameters) {
    expect_invalid(JSON({"optimizer" : {"type" : "Adam", "params" : {"betas" : [ 0.9, 1 ]}}}),
                   "optimizer.params: betas[1] must be at least 0 and below 1, not 1");
    cr_expect_eq(adam_check(&(osp_adam){0}, "group 2"), OSP_OK);
    cr_expect_eq(adam_check(&(osp_adam){.lr = NAN}, "group 2"), OSP_ERROR_INPUT);
    expect_part(osp_last_error(), "group 2: lr");
}

Test(config, fp16_scales_dynamically_by_default) {
    const scaler_settings *scaler = &accepted(JSON({"fp16" : {"enabled" : true}}))->scaler;
    cr_expect(scaler->dynamic && scaler->initial_scale == 65536 && scaler->min_scale == 1);
    cr_expect(scaler->window == 1000 && scaler->hysteresis == 2 && !scaler->consecutive_hysteresis);
}

Test(config, only_dynamic_scaling_needs_a_minimum) {
    accepted(JSON({"fp16" : {"enabled" : true, "loss_scale" : 512, "min_loss_scale" : 0}}));
    cr_expect(!latest->scaler.dynamic && latest->scaler.initial_scale == 512);
    expect_invalid(JSON({"fp16" : {"enabled" : true, "min_loss_scale" : 0}}),
                   "fp16.min_loss_scale");
}

Test(config, disabled_fp16_has_no_effect) {
    accepted(JSON({"fp16" : {"enabled" : false, "loss_scale" : 512, "auto_cast" : true}}));
    cr_expect(latest->scaler.initial_scale == 1 && !latest->training.auto_cast);
}

Test(config, dtypes_must_agree) {
    expect_invalid(JSON({"fp16" : {"enabled" : true}, "bf16" : {"enabled" : true}}), "both true");
    expect_invalid(JSON({"data_types" : {"param_dtype" : "bf16"}}), "select fp32");
    accepted(JSON({"bf16" : {"enabled" : true}, "data_types" : {"param_dtype" : "bfloat16"}}));
}

/* ---- Schedules ---- */

Test(config, a_schedule_takes_only_its_own_parameters) {
    expect_invalid(JSON({"scheduler" : {"type" : "WarmupDecayLR"}}), "total_num_steps is not set");
    expect_invalid(JSON({"scheduler" : {"type" : "WarmupLR", "params" : {"total_num_steps" : 9}}}),
                   "\"WarmupLR\" does not take it");
    expect_invalid(JSON({"scheduler" : {"params" : {"warmup_num_steps" : 9}}}), "type is not");
    expect_invalid(JSON({"scheduler" : {"type" : "WarmupLR", "params" : {"warmup_steps" : 9}}}),
                   "warmup_num_steps");
    expect_invalid(JSON({"scheduler" : {"type" : "WarmupLR", "params" : {"warmup_max_lr" : []}}}),
                   "one for each parameter group");
}

/* With a constant gradient, Adam moves a weight by exactly the learning rate. */
Test(config, a_step_with_no_groups_follows_the_schedule_and_a_skipped_one_holds_it) {
    accepted(JSON({
        "optimizer" : {"type" : "Adam", "params" : {"lr" : 4, "eps" : 0}},
        "scheduler" :
            {"type" : "WarmupLR", "params" : {"warmup_num_steps" : 4, "warmup_type" : "linear"}}
    }));
    osp_engine *engine;
    osp_tensor id;
    cr_assert_eq(osp_open(latest, NULL, &engine), OSP_OK);
    cr_assert_eq(osp_tensor_add(engine, OSP_FP32, (int64_t[]){1}, 1, NULL, &id), OSP_OK);
    cr_assert_eq(osp_commit(engine), OSP_OK);
    static const float expected[] = {0, 0, 1, 1, 3, 6, 10, 14};
    for (size_t i = 0; i < LENGTH(expected); i++) {
        float gradient = i == 3 ? NAN : -1, weight;
        cr_assert_eq(osp_grad_add(engine, id, &gradient, NULL), OSP_OK);
        cr_assert_eq(osp_step(engine, NULL, 0, NULL), OSP_OK);
        cr_assert_eq(osp_read(engine, id, OSP_WEIGHTS, 0, 1, &weight), OSP_OK);
        cr_expect_float_eq(weight, expected[i], 1e-4, "step %zu", i);
    }
    osp_close(engine);
}

/* ---- Storage ---- */

static const char *with_nvme_path(const char *value) {
    static char text[1024];
    snprintf(text, sizeof text,
             "{\"zero_optimization\": {\"stage\": 1,"
             " \"offload_optimizer\": {\"device\": \"nvme\", \"nvme_path\": %s}}}",
             value);
    return text;
}

Test(config, folders_are_made_absolute) {
    setenv("HOME", "/home/me", 1);
    cr_assert_eq(chdir("/usr"), 0);
    const offload_settings *offload =
        &accepted(with_nvme_path(JSON([ "/a//b/", "~/c", "./d/../.e", "/" ])))->swap.optimizer;
    cr_assert(offload->floor == OSP_TIER_DISK && offload->folder_count == 4);
    cr_expect_str_eq(offload->folders[0], "/a/b");
    cr_expect_str_eq(offload->folders[1], "/home/me/c");
    cr_expect_str_eq(offload->folders[2], "/usr/d/../.e");
    cr_expect_str_eq(offload->folders[3], "/");
}

Test(config, nvme_needs_a_folder) {
    const char *values[] = {"null",         "[]", JSON(""), JSON("auto"), JSON([ "/a", "" ]),
                            JSON("$TMP/a"), "7"};
    for (size_t i = 0; i < LENGTH(values); i++)
        expect_invalid(with_nvme_path(values[i]), "zero_optimization.offload_optimizer.nvme_path");
}

Test(config, folder_count_is_limited) {
    char list[512] = "[";
    char *end = list + 1;
    for (int i = 0; i < VOLUME_MAX_FOLDERS; i++)
        end += sprintf(end, "\"/%d\",", i);
    sprintf(end, "]");
    cr_expect_eq(accepted(with_nvme_path(list))->swap.optimizer.folder_count, VOLUME_MAX_FOLDERS);
    sprintf(end, "\"/more\"]");
    expect_invalid(with_nvme_path(list), "lists 33 folders");
}

Test(config, folders_are_kept_only_for_the_disk) {
    accepted(JSON({
        "zero_optimization" :
            {"stage" : 3, "offload_param" : {"device" : "cpu", "nvme_path" : "/a"}}
    }));
    cr_expect_eq(latest->swap.weights.folder_count, 0);
}

Test(config, offload_below_its_stage_warns_and_does_nothing) {
    accepted(JSON({"zero_optimization" : {"stage" : 2, "offload_param" : {"device" : "nvme"}}}));
    cr_expect_eq(latest->swap.weights.floor, OSP_TIER_DEVICE);
    expect_part(logged[OSP_LOG_WARNING], "offload_param does nothing at stage 2");
    accepted(JSON({"zero_optimization" : {"offload_optimizer" : {"device" : "cpu"}}}));
    cr_expect_eq(latest->swap.optimizer.floor, OSP_TIER_DEVICE);
    expect_part(logged[OSP_LOG_WARNING], "offload_optimizer does nothing at stage 0");
}

Test(config, reads_old_spellings) {
    const osp_config *config = accepted(JSON({
        "bfloat16" : {"enabled" : true},
        "zero_optimization" : {"stage" : 3, "cpu_offload" : true, "cpu_offload_params" : true},
        "aio" : {"queue_depth" : 8, "thread_count" : 2}
    }));
    cr_expect_eq(config->training.dtype, OSP_BF16);
    cr_expect_eq(config->swap.weights.floor, OSP_TIER_HOST);
    cr_expect_eq(config->swap.optimizer.floor, OSP_TIER_HOST);
    cr_expect_eq(config->swap.queue_depth, 16);
    cr_expect_eq(accepted(JSON({"zero_optimization" : true}))->training.stage, 1);
}

Test(config, old_and_new_spellings_must_agree) {
    expect_no_warning(JSON({"bf16" : {"enabled" : true}, "bfloat16" : {"enabled" : true}}));
    expect_invalid(JSON({"bf16" : {"enabled" : false}, "bfloat16" : {"enabled" : true}}),
                   "other spelling");
    expect_invalid(JSON({
                       "zero_optimization" :
                           {"cpu_offload" : true, "offload_optimizer" : {"device" : "none"}}
                   }),
                   "cpu_offload is true, but");
}

Test(config, of_two_spellings_that_only_tune_the_newer_wins) {
    accepted(JSON({"aio" : {"queue_depth" : 2, "thread_count" : 2, "intra_op_parallelism" : 4}}));
    cr_expect_eq(latest->swap.queue_depth, 8);
    expect_part(logged[OSP_LOG_WARNING], "aio.thread_count is 2 and does nothing");
}

Test(config, a_folder_without_a_device_warns) {
    accepted(JSON({"zero_optimization" : {"stage" : 3, "offload_param" : {"nvme_path" : "/a"}}}));
    expect_part(logged[OSP_LOG_WARNING], "nvme_path does nothing unless");
}

Test(config, block_size_is_aligned) {
    cr_expect_eq(accepted(JSON({"aio" : {"block_size" : 512}}))->swap.block_bytes, 4096);
    cr_expect_eq(accepted(JSON({"aio" : {"block_size" : 1e6}}))->swap.block_bytes, 245 * 4096);
}

static const char *with_host_memory(const char *value) {
    static char text[128];
    snprintf(text, sizeof text, JSON({"overspill" : {"host_memory" : "%s"}}), value);
    return text;
}

Test(config, sizes_take_units) {
    const struct {
        const char *text;
        uint64_t bytes;
    } sizes[] = {
        {"8GiB", 8 * GIB}, {"8 GB", 8000000000}, {"1.5g", 1536 * MIB},   {"512m", 512 * MIB},
        {"2Gi", 2 * GIB},  {"2e8", 200000000},   {"4.35gb", 4350000000}, {"100 B", 100},
    };
    for (size_t i = 0; i < LENGTH(sizes); i++)
        cr_expect_eq(accepted(with_host_memory(sizes[i].text))->swap.host_bytes, sizes[i].bytes,
                     "%s", sizes[i].text);
}

Test(config, bad_sizes_are_errors) {
    const char *sizes[] = {"0", "-1GiB", "", "GiB", "1,5GB", "50%", "8 gigs", "1e30", "nan"};
    for (size_t i = 0; i < LENGTH(sizes); i++)
        expect_invalid(with_host_memory(sizes[i]), "overspill.host_memory must be a positive size");
}

Test(config, reads_the_overspill_section) {
    accepted(JSON({
        "overspill" : {"device_memory" : 4096, "threads" : 8, "io" : "Uring", "state" : "exact"}
    }));
    cr_expect(latest->swap.device_bytes == 4096 && latest->swap.threads == 8);
    cr_expect(latest->swap.io == IO_URING && latest->swap.state == STATE_EXACT);
    cr_expect_eq(accepted(JSON({"overspill" : {"state" : "int8"}}))->swap.state, STATE_INT8);
    cr_expect_eq(accepted(JSON({"overspill" : {"io" : "threads"}}))->swap.io, IO_THREADS);
}

/* ---- Keys that are not simply honoured ---- */

Test(config, auto_is_our_choice_or_says_whose_it_is) {
    accepted(JSON({
        "overspill" : {"host_memory" : "auto", "threads" : "AUTO", "state" : "auto"},
        "zero_optimization" : {"reduce_bucket_size" : "auto"}
    }));
    cr_expect(latest->swap.host_bytes == 0 && latest->swap.threads == 0);
    cr_expect_eq(osp_config_check_filled(latest), OSP_OK);
    expect_invalid(JSON({"dataloader_drop_last" : "auto"}), "neither Overspill nor");
}

Test(config, what_a_trainer_is_to_fill_in_opens_an_engine_but_cannot_commit) {
    osp_engine *engine;
    accepted(JSON({"gradient_clipping" : "Auto", "zero_optimization" : {"stage" : "auto"}}));
    cr_assert_eq(osp_open(latest, NULL, &engine), OSP_OK);
    cr_expect_eq(osp_commit(engine), OSP_ERROR_INPUT);
    expect_part(osp_last_error(), "none has; give a value for gradient_clipping, zero_optim");
    cr_expect_eq(osp_configure(engine, accepted("{}")), OSP_OK);
    cr_expect_eq(osp_commit(engine), OSP_OK);
    osp_close(engine);
}

Test(config, every_honoured_key_has_words_for_the_manual_and_a_default_that_it_takes) {
    for (key_slot slot = SLOT_NONE + 1; slot < SLOT_COUNT; slot++) {
        const config_key *key = key_for_slot(slot);
        cr_assert(key->path && key->about, "slot %d", slot);
        cJSON text = {.type = cJSON_String, .valuestring = (char *)key->fallback};
        cr_expect(!key->fallback || value_read(key, &text, &(setting){0}) == OSP_OK, "%s",
                  key->path);
    }
}

Test(config, needless_keys_share_one_line) {
    expect_no_warning(
        JSON({"zero_optimization" : {"overlap_comm" : true}, "aio" : {"single_submit" : false}}));
    cr_expect_str_eq(logged[OSP_LOG_INFO],
                     "config keys that Overspill does not need: overlap_comm, aio.single_submit\n");
}

Test(config, reports_that_are_not_built_share_one_warning) {
    accepted(JSON({"memory_breakdown" : 1, "wandb" : {"enabled" : true}, "dump_state" : false}));
    expect_part(logged[OSP_LOG_WARNING], ": memory_breakdown, wandb\n");
}

Test(config, what_is_not_built_is_refused_by_name) {
    expect_refused(JSON({"optimizer" : {"params" : {"momentum" : 0.9}, "type" : "SGD"}}),
                   "\"SGD\"");
    expect_refused(JSON({"optimizer" : {"params" : {"amsgrad" : true}}}), "params.amsgrad");
    expect_refused(JSON({"scheduler" : {"type" : "OneCycle"}}), "\"OneCycle\"");
    expect_refused(JSON({"scheduler" : {"type" : "LRRangeTest"}}), "\"LRRangeTest\"");
    expect_refused(JSON({"zero_optimization" : {"zenflow" : {}}}), "zero_optimization.zenflow");
    expect_refused(JSON({"amp" : {"enabled" : "True"}}), "amp");
    expect_refused(JSON({"tensor_parallel" : {"autotp_size" : 2}}), "tensor_parallel");
    expect_refused(JSON({"managed_gradient_accumulation" : false}),
                   "managed_gradient_accumulation");
    expect_refused(JSON({"compression_training" : {"a" : {"b" : {"enabled" : true}}}}),
                   "compression");
}

Test(config, what_is_not_built_may_be_switched_off) {
    expect_no_warning(JSON({
        "scheduler" : null,
        "amp" : {"enabled" : false, "opt_level" : "O1"},
        "tensor_parallel" : {"autotp_size" : 1},
        "managed_gradient_accumulation" : true,
        "activation_checkpointing" : {"cpu_checkpointing" : "false"},
        "data_efficiency" : {"enabled" : false, "data_routing" : {"enabled" : true}},
        "zero_optimization" : {"zenflow" : null, "offload_param" : null}
    }));
}

Test(config, misspelt_key_that_matters_is_an_error) {
    expect_invalid(JSON({"gradient_cliping" : 0.5}), "did you mean gradient_clipping?");
    expect_invalid(JSON({"gradient_clip" : 0.5}), "did you mean gradient_clipping?");
    expect_invalid(JSON({"BF16" : {"enabled" : true}}), "did you mean bf16?");
    expect_invalid(JSON({"fp16" : {"enable" : true}}), "did you mean fp16.enabled?");
    expect_invalid(JSON({"zero_optimisation" : {"stage" : 3}}), "did you mean zero_optimization?");
    expect_invalid(JSON({"zero_optimization" : {"satge" : 3}}), "mean zero_optimization.stage?");
    expect_invalid(JSON({"schedular" : {"type" : "WarmupLR"}}), "did you mean scheduler?");
}

Test(config, misplaced_key_that_matters_is_an_error) {
    expect_invalid(JSON({"offload_param" : {"device" : "cpu"}}),
                   "zero_optimization.offload_param?");
    expect_invalid(JSON({"optimizer" : {"type" : "Adam", "lr" : 0.1}}), "optimizer.params.lr?");
    expect_invalid(JSON({"zero_optimization" : {"gradient_clipping" : 2}}),
                   "mean gradient_clipping?");
    expect_invalid(JSON({"bf16.enabled" : true}), "bf16.enabled, written as nested sections?");
}

Test(config, optimizer_params_and_overspill_take_no_unknown_key) {
    expect_invalid(JSON({"optimizer" : {"type" : "Adam", "params" : {"momentum" : 0.9}}}),
                   "optimizer.params takes lr, betas");
    expect_invalid(JSON({"overspill" : {"thread" : 2}}), "did you mean overspill.threads?");
}

Test(config, harmless_unknown_key_is_a_warning) {
    accepted(JSON({"device" : "cuda", "aio" : {"queue_dept" : 8}, "fp16" : {"opt_level" : "O2"}}));
    expect_part(logged[OSP_LOG_WARNING], "aio.queue_dept (did you mean aio.queue_depth?)");
    expect_part(logged[OSP_LOG_WARNING], "fp16.opt_level");
}

Test(config, notes_and_other_tools_sections_are_left_alone) {
    expect_no_warning(JSON({
        "_gradient_clipping" : 5,
        "lora" : {"lr" : 1, "enabled" : true},
        "overspill" : {"comment" : "mine", "//" : "too"}
    }));
}
