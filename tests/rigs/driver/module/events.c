/* XID events. Each line added to a GPU's `xids` file goes to every listener that it then has. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "driver.h"

enum status listen_for_xids(const struct object *event, const struct new_event *wish)
{
    struct device_file *file = device_file(wish->descriptor);
    if (!file || event->gpu == NONE)
        return BAD_ARGUMENT;
    if ((u16)wish->kind != EVENT_XID) /* The upper bits are options. */
        return OK;
    if (file->listener_count == MAX_GPUS)
        return NO_ROOM;
    int xids = open_state(O_RDONLY, "gpu%d/xids", event->gpu);
    file->listeners[file->listener_count++] = (struct listener){
        .gpu = event->gpu, .handle = event->handle, .offset = lseek(xids, 0, SEEK_END)};
    close(xids);
    note("listen gpu%d", event->gpu);
    return OK;
}

/* The length of the listener's next line, or 0 if there is none yet. */
static int peek(const struct listener *listener, u32 *xid)
{
    char line[16] = "";
    int xids = open_state(O_RDONLY, "gpu%d/xids", listener->gpu);
    ssize_t length = pread(xids, line, sizeof line - 1, listener->offset);
    close(xids);
    char *end = length > 0 ? strchr(line, '\n') : NULL;
    *xid = atoi(line);
    return end ? end - line + 1 : 0;
}

/* A descriptor that is readable once any GPU has had an XID. */
int watch_xids(void)
{
    char path[64];
    int changes = inotify_init1(IN_CLOEXEC);
    for (int gpu = gpu_count(); gpu--;) {
        snprintf(path, sizeof path, STATE "/gpu%d/xids", gpu);
        inotify_add_watch(changes, path, IN_MODIFY);
    }
    return changes;
}

bool has_event(struct device_file *file)
{
    u32 xid;
    for (int i = 0; i < file->listener_count; i++)
        if (peek(&file->listeners[i], &xid))
            return true;
    return false;
}

enum status next_event(struct device_file *file, struct event_request *request)
{
    for (int i = 0; i < file->listener_count; i++) {
        struct listener *listener = &file->listeners[i];
        u32 xid;
        int length = peek(listener, &xid);
        if (length) {
            listener->offset += length;
            *request->event =
                (struct event){.handle = listener->handle, .kind = EVENT_XID, .xid = xid};
            request->more = has_event(file);
            note("deliver gpu%d xid %u", listener->gpu, xid);
            return OK;
        }
    }
    return NOT_FOUND;
}
