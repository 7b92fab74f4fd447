/* An LD_PRELOAD library that replaces fsync. It copies the file's dirty pages into $TEST_DISK, which therefore holds
   what would survive a power loss. It blocks while $TEST_DISK/stall exists. While $TEST_DISK/fail exists, it fails
   with EIO and marks the pages as clean, as Linux does. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define PAGE 4096

static char *format_disk_path(char *path, const char *name) {
    snprintf(path, PATH_MAX, "%s/%s", getenv("TEST_DISK"), name);
    return path;
}

int fsync(int file) {
    char path[PATH_MAX], name[PATH_MAX] = {0}, page[PAGE], clean_page[PAGE];
    while (access(format_disk_path(path, "stall"), F_OK) == 0) usleep(1000);
    int should_fail = access(format_disk_path(path, "fail"), F_OK) == 0;
    snprintf(path, PATH_MAX, "/proc/self/fd/%d", file);
    if (readlink(path, name, PATH_MAX - 1) < 0) return -1;
    int synced_copy = open(format_disk_path(path, strrchr(name, '/') + 1), O_RDWR | O_CREAT, 0600);
    int clean_copy = open(strcat(path, ".clean"), O_RDWR | O_CREAT, 0600);
    flock(clean_copy, LOCK_EX);

    /* Reads the descriptor of the caller, because closing a second one would release SQLite's locks. */
    ssize_t size;
    off_t offset = 0;
    for (; (size = pread(file, page, PAGE, offset)) > 0; offset += size) {
        if (pread(clean_copy, clean_page, PAGE, offset) == size && memcmp(page, clean_page, size) == 0) continue;
        pwrite(clean_copy, page, size, offset);
        if (!should_fail) pwrite(synced_copy, page, size, offset);
    }
    ftruncate(clean_copy, offset);
    if (!should_fail) ftruncate(synced_copy, offset);
    close(synced_copy);
    close(clean_copy);
    errno = EIO;
    return -should_fail;
}

int fdatasync(int file) {
    return fsync(file);
}
