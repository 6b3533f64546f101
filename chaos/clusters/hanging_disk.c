/* Preloaded into a node, this makes calls on the files of its data directory hang on demand.
 *
 * CHAOS_DISK_DIRECTORY names the directory, without symbolic links. CHAOS_DISK_FILE names a file
 * that holds a `struct control`, which is mapped into memory and shared with the drill. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { HEALTHY, BACKGROUND_SYNCS_HANG, ALL_CALLS_HANG };
enum { SLOW_SYNC_US = 50000, POLL_US = 10000 };

struct control {
    _Atomic int64_t mode;
    _Atomic int64_t hung_on_main_thread; /* How many calls are hanging now. */
    _Atomic int64_t hung_on_other_threads;
};

static struct control *control;
static const char *directory;

__attribute__((constructor)) static void map_control(void) {
    const char *path = getenv("CHAOS_DISK_FILE");
    directory = getenv("CHAOS_DISK_DIRECTORY");
    int descriptor = path && directory ? open(path, O_RDWR) : -1;
    void *mapped = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (mapped == MAP_FAILED) {
        perror("cannot map CHAOS_DISK_FILE");
        abort();
    }
    close(descriptor);
    control = mapped;
}

static int is_healthy(void) { return !control || control->mode == HEALTHY; }

static int is_in_directory(const char *path) {
    char absolute[2 * PATH_MAX] = "";
    if (path[0] != '/' && getcwd(absolute, PATH_MAX)) strcat(absolute, "/");
    strncat(absolute, path, PATH_MAX - 1);
    size_t size = strlen(directory);
    return strncmp(absolute, directory, size) == 0 && (!absolute[size] || absolute[size] == '/');
}

static void wait_for_path(const char *path, int is_sync) {
    if (is_healthy() || !is_in_directory(path)) return;
    int is_main_thread = syscall(SYS_gettid) == getpid();
    if (control->mode == BACKGROUND_SYNCS_HANG && (is_main_thread || !is_sync)) {
        /* A node syncs on its event loop only while that is quick, so this moves its syncs away. */
        if (is_sync) usleep(SLOW_SYNC_US);
        return;
    }
    _Atomic int64_t *hung =
        is_main_thread ? &control->hung_on_main_thread : &control->hung_on_other_threads;
    ++*hung;
    while (!is_healthy()) usleep(POLL_US); /* As with a real disk, a signal does not end it. */
    --*hung;
}

static void wait_for_descriptor(int descriptor, int is_sync) {
    if (is_healthy()) return;
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) > 0) wait_for_path(path, is_sync);
}

/* Defines `name` so that it first does `wait`, and then calls the C library's own function. */
#define WRAP(result, name, parameters, arguments, wait) \
    result name parameters {                            \
        static result(*real) parameters;                \
        if (!real) real = dlsym(RTLD_NEXT, #name);      \
        wait;                                           \
        return real arguments;                          \
    }

WRAP(int, fsync, (int file), (file), wait_for_descriptor(file, 1))
WRAP(int, fdatasync, (int file), (file), wait_for_descriptor(file, 1))
WRAP(int, ftruncate64, (int file, off64_t size), (file, size), wait_for_descriptor(file, 0))
WRAP(ssize_t, pread64, (int file, void *buffer, size_t size, off64_t at), (file, buffer, size, at),
     wait_for_descriptor(file, 0))
WRAP(ssize_t, pwritev64, (int file, const struct iovec *parts, int count, off64_t at),
     (file, parts, count, at), wait_for_descriptor(file, 0))
WRAP(ssize_t, pwritev64v2, (int file, const struct iovec *parts, int count, off64_t at, int flags),
     (file, parts, count, at, flags), wait_for_descriptor(file, 0))
WRAP(int, statvfs64, (const char *path, struct statvfs64 *found), (path, found),
     wait_for_path(path, 0))
WRAP(int, rename, (const char *from, const char *to), (from, to), wait_for_path(from, 0))
WRAP(int, unlink, (const char *path), (path), wait_for_path(path, 0))

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    wait_for_path(path, 0);
    return openat64(AT_FDCWD, path, flags, mode);
}

/* The kernel cannot end a thread that waits for a disk, and that thread keeps all of the process's
 * sockets open. So a process that exits during a hang only falls silent, until it gets SIGCONT. */
__attribute__((destructor)) static void linger(void) {
    if (!is_healthy() && control->hung_on_main_thread + control->hung_on_other_threads > 0)
        raise(SIGSTOP);
}

void _exit(int status) {
    linger();
    for (;;) syscall(SYS_exit_group, status);
}
