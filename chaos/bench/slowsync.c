/* Preloaded into a broker, this makes each of its syncs take 2 ms longer, as on a network disk. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

static int slowly(long call, int descriptor) {
    usleep(2000);
    return syscall(call, descriptor);
}

int fsync(int descriptor) { return slowly(SYS_fsync, descriptor); }
int fdatasync(int descriptor) { return slowly(SYS_fdatasync, descriptor); }
