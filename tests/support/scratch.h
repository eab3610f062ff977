#pragma once

/* A folder of this test's own, on a real disk: empty at first, and removed when the test ends. */
const char *scratch_folder(void);

/* A count that rises and falls with the descriptors of this process. */
int open_files(void);
