/* An LD_PRELOAD library that blocks a process inside a write transaction. If $TEST_TRANSACTION/PID exists, its size is
   the number of writes to the write-ahead log after which the process deletes that file and blocks. It continues when
   $TEST_TRANSACTION/continue exists. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_write_ahead_log(int file) {
    char path[PATH_MAX], name[PATH_MAX] = {0};
    snprintf(path, PATH_MAX, "/proc/self/fd/%d", file);
    return readlink(path, name, PATH_MAX - 1) > 0 && strstr(name, ".db-wal") != NULL;
}

ssize_t pwrite(int file, const void *data, size_t size, off_t offset) {
    static int write_count;
    char path[PATH_MAX];
    struct stat trigger;
    ssize_t result = syscall(SYS_pwrite64, file, data, size, offset);
    snprintf(path, PATH_MAX, "%s/%d", getenv("TEST_TRANSACTION"), getpid());
    if (result > 0 && stat(path, &trigger) == 0 && is_write_ahead_log(file) && ++write_count >= trigger.st_size) {
        unlink(path);
        snprintf(path, PATH_MAX, "%s/continue", getenv("TEST_TRANSACTION"));
        while (access(path, F_OK) != 0) usleep(10000);
    }
    return result;
}

ssize_t pwrite64(int file, const void *data, size_t size, off_t offset) {
    return pwrite(file, data, size, offset);
}
