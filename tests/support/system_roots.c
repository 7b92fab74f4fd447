/* An LD_PRELOAD library that replaces the system's bundle of root certificates with the file $TEST_SYSTEM_ROOTS. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char *redirect_path(const char *path) {
    return path && strcmp(path, "/etc/ssl/certs/ca-certificates.crt") == 0 ? getenv("TEST_SYSTEM_ROOTS") : path;
}

int open64(const char *path, int flags, mode_t mode) {
    return syscall(SYS_openat, AT_FDCWD, redirect_path(path), flags, mode);
}

int statx(int directory, const char *path, int flags, unsigned mask, void *result) {
    return syscall(SYS_statx, directory, redirect_path(path), flags, mask, result);
}
