/* Assertions on statuses. Each ends the test if it fails. */
#pragma once

#include <criterion/criterion.h>
#include <overspill/overspill.h>
#include <string.h>

#define EXPECT_OK(call)                                                                            \
    do {                                                                                           \
        osp_status got_ = (call);                                                                  \
        if (got_ != OSP_OK)                                                                        \
            cr_assert_fail("%s gave status %d: %s", #call, got_, osp_last_error());                \
    } while (0)

#define EXPECT_ERROR(call, status, text)                                                           \
    do {                                                                                           \
        osp_status got_ = (call);                                                                  \
        if (got_ != (status) || !strstr(osp_last_error(), text))                                   \
            cr_assert_fail("%s gave status %d (\"%s\"), not %s (\"%s\")", #call, got_,             \
                           got_ == OSP_OK ? "" : osp_last_error(), #status, text);                 \
    } while (0)
