/* Takes over the libc calls by which programs reach NVIDIA's device nodes.

   A node counts by its device number, as it does for the kernel, so one that is missing or covered
   by a mount is out of reach. It is opened with O_PATH, which asks no driver, and yet shows in
   /proc/PID/fd as the real thing would. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "driver.h"

#define EXPORT __attribute__((visibility("default")))
/* The function that ours hides. */
#define LIBC(name)                                                                                 \
    ({                                                                                             \
        static __typeof__(name) *found;                                                            \
        found ? found : (found = dlsym(RTLD_NEXT, #name));                                         \
    })

enum { MAJOR_GPU = 195, MAJOR_CAPS = 509, MAJOR_UVM = 510 };
enum { MINOR_MODESET = 254, MINOR_CONTROL = 255 };
enum { MAX_FILES = 1024 };

static struct device_file files[MAX_FILES];
static pid_t owner; /* A child of vfork shares `files` with its parent, and must not change it. */

static void take_ownership(void)
{
    owner = getpid();
}

__attribute__((constructor)) static void load(void)
{
    take_ownership();
    pthread_atfork(NULL, NULL, take_ownership);
}

static int fail(int error)
{
    errno = error;
    return -1;
}

struct device_file *device_file(int descriptor)
{
    bool ours = descriptor >= 0 && descriptor < MAX_FILES && files[descriptor].kind != CLOSED;
    return ours ? &files[descriptor] : NULL;
}

bool has_open(int gpu)
{
    for (int descriptor = 0; descriptor < MAX_FILES; descriptor++)
        if (files[descriptor].kind == GPU && files[descriptor].gpu == gpu)
            return true;
    return false;
}

static void forget(int descriptor)
{
    struct device_file *file = device_file(descriptor);
    if (!file || getpid() != owner)
        return;
    for (int gpu = 0; gpu < MAX_GPUS; gpu++)
        if (file->holds[gpu])
            gpu_release(file->holds[gpu]);
    *file = (struct device_file){CLOSED};
}

static struct device_file identify(dev_t number)
{
    if (major(number) == MAJOR_CAPS || major(number) == MAJOR_UVM)
        return (struct device_file){.kind = OTHER};
    if (major(number) != MAJOR_GPU)
        return (struct device_file){.kind = CLOSED};
    if (minor(number) == MINOR_CONTROL)
        return (struct device_file){.kind = CONTROL};
    if (minor(number) == MINOR_MODESET)
        return (struct device_file){.kind = MODESET};
    return (struct device_file){.kind = GPU, .gpu = minor(number)};
}

static int open_device(const char *path, int flags, struct device_file file)
{
    struct statvfs mount;
    if (access(path, R_OK) || statvfs(path, &mount) || mount.f_flag & ST_NODEV)
        return fail(EACCES);
    if (file.kind == GPU && file.gpu >= gpu_count())
        return fail(ENODEV);
    int descriptor = LIBC(open)(path, O_PATH | (flags & O_CLOEXEC));
    if (descriptor < 0)
        return -1;
    if (descriptor >= MAX_FILES) {
        close(descriptor);
        return fail(EMFILE);
    }
    if (file.kind == GPU) {
        note("open gpu%d%s", file.gpu, flags & O_NONBLOCK ? " nonblocking" : "");
        file.holds[file.gpu] = gpu_hold(file.gpu);
    }
    files[descriptor] = file;
    /* After a nonblocking open the program waits later, with REQUEST_AWAIT_OPEN. */
    if (file.kind == GPU && !(flags & O_NONBLOCK) && !gpu_await(file.gpu)) {
        close(descriptor);
        return fail(EIO);
    }
    return descriptor;
}

EXPORT int open(const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    int mode = va_arg(arguments, int);
    va_end(arguments);

    struct stat node;
    if (!(flags & O_PATH) && strstr(path, "nvidia") && !stat(path, &node) &&
        S_ISCHR(node.st_mode)) {
        struct device_file file = identify(node.st_rdev);
        if (file.kind != CLOSED)
            return open_device(path, flags, file);
    }
    return LIBC(open)(path, flags, mode);
}

EXPORT int open64(const char *path, int flags, ...) __attribute__((alias("open")));

EXPORT int close(int descriptor)
{
    forget(descriptor);
    return LIBC(close)(descriptor);
}

/* NVML clears O_NONBLOCK after an open, which an O_PATH descriptor would refuse. */
EXPORT int fcntl(int descriptor, int command, ...)
{
    va_list arguments;
    va_start(arguments, command);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);

    if (command == F_SETFL && device_file(descriptor))
        return 0;
    return LIBC(fcntl)(descriptor, command, argument);
}

EXPORT int ioctl(int descriptor, unsigned long request, ...)
{
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);

    struct device_file *file = device_file(descriptor);
    if (!file)
        return LIBC(ioctl)(descriptor, request, argument);
    return answer_request(file, _IOC_NR(request), _IOC_SIZE(request), argument);
}

static int count_ready(struct pollfd *wanted, nfds_t count)
{
    int ready = 0;
    for (nfds_t i = 0; i < count; i++) {
        struct device_file *file = device_file(wanted[i].fd);
        wanted[i].revents = file && has_event(file) ? wanted[i].events & (POLLIN | POLLPRI) : 0;
        ready += wanted[i].revents != 0;
    }
    return ready;
}

/* NVIDIA's programs never wait for a device and another file in one call. A wait costs no CPU, as
   on the real module. Each change of an `xids` file starts its timeout anew. */
EXPORT int poll(struct pollfd *wanted, nfds_t count, int timeout_ms)
{
    if (count == 0 || !device_file(wanted[0].fd))
        return LIBC(poll)(wanted, count, timeout_ms);
    struct pollfd changes = {.fd = watch_xids(), .events = POLLIN};
    char drained[4096];
    int ready;
    while (!(ready = count_ready(wanted, count)) && LIBC(poll)(&changes, 1, timeout_ms) > 0)
        (void)!read(changes.fd, drained, sizeof drained);
    close(changes.fd);
    return ready;
}
