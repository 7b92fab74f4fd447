/* An LD_PRELOAD library that adds the number of seconds in the file $TEST_CLOCK to the wall clock. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    char offset[32] = {0};
    int result = syscall(SYS_clock_gettime, clock, time);
    int file = clock == CLOCK_REALTIME ? open(getenv("TEST_CLOCK"), O_RDONLY) : -1;
    if (file < 0) return result;
    read(file, offset, sizeof offset - 1);
    close(file);
    time->tv_sec += atol(offset);
    return result;
}
