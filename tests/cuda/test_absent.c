/* Stands in for test_cuda.c in a build without the CUDA toolkit. */
#include "tests/support/caller.h"

Test(cuda, back_end) {
    cr_skip_test("built without nvcc");
}

Test(cuda, a_build_without_it_says_so) {
    osp_config *config = config_of(&(setup){0});
    osp_engine *engine;
    EXPECT_ERROR(osp_open(config, &(osp_options){.device = OSP_DEVICE_CUDA}, &engine),
                 OSP_ERROR_UNSUPPORTED, "built without CUDA");
    osp_config_free(config);
}
