/* Answers the ioctls, and keeps the objects that this process has allocated. */
#include <errno.h>
#include <pthread.h>
#include <string.h>

#include "driver.h"

enum { MAX_OBJECTS = 4096 };

static struct object objects[MAX_OBJECTS]; /* A handle of 0 marks a free slot. */
static u32 next_handle = 0xc1d00001;
static pthread_mutex_t objects_lock = PTHREAD_MUTEX_INITIALIZER;

const struct object *find_object(u32 client, u32 handle)
{
    for (int i = 0; i < MAX_OBJECTS; i++)
        if (objects[i].client == client && objects[i].handle == handle)
            return &objects[i];
    return NULL;
}

/* A program chooses a GPU instance by allocating it under its object for the GPU. */
int gi_chosen_by(const struct object *gpu)
{
    for (const struct object *o = objects; o < objects + MAX_OBJECTS; o++)
        if (o->client == gpu->client && o->parent == gpu->handle && o->class == CLASS_GPU_INSTANCE)
            return o->gi;
    return NONE;
}

/* An object belongs to the GPU and the instances of its parent, unless it names one itself. */
static enum status bind_object(struct object *object, const void *data)
{
    switch (object->class) {
    case CLASS_DEVICE:
        object->gpu = ((const struct new_device *)data)->index;
        return has_open(object->gpu) ? OK : NOT_ALLOWED;
    case CLASS_GPU_INSTANCE:
        object->gi = ((const struct new_instance *)data)->id;
        return instance_exists(object) ? OK : BAD_ARGUMENT;
    case CLASS_COMPUTE_INSTANCE:
        object->ci = ((const struct new_instance *)data)->id;
        return instance_exists(object) ? OK : BAD_ARGUMENT;
    case CLASS_EVENT:
        return listen_for_xids(object, data);
    default:
        return OK;
    }
}

static enum status allocate(struct allocate_request *request)
{
    struct object *slot = (struct object *)find_object(0, 0);
    if (!slot)
        return NO_ROOM;
    const struct object *parent =
        request->client ? find_object(request->client, request->parent) : NULL;
    struct object object = parent ? *parent : (struct object){.gpu = NONE, .gi = NONE, .ci = NONE};
    if (!request->handle)
        request->handle = next_handle++;
    object.handle = request->handle;
    object.client = parent ? request->client : request->handle;
    object.parent = request->parent;
    object.class = request->class;

    enum status status = bind_object(&object, request->data);
    if (status == OK && object.gpu != NONE && gpu_is_lost(object.gpu))
        status = GPU_LOST;
    if (status == OK)
        *slot = object;
    if (exists("trace"))
        note("allocate class %#x on gpu%d: status %#x", object.class, object.gpu, status);
    return status;
}

static void free_object(u32 client, u32 handle)
{
    struct object *object = (struct object *)find_object(client, handle);
    if (!object || !handle)
        return;
    *object = (struct object){0};
    for (int i = 0; i < MAX_OBJECTS; i++)
        if (objects[i].client == client && objects[i].parent == handle)
            free_object(client, objects[i].handle);
}

static enum status send_control(const struct control_request *request)
{
    const struct object *target = find_object(request->client, request->handle);
    if (!target)
        return NOT_FOUND;
    enum status status = control(target, request->command, request->data);
    if (exists("trace"))
        note("control %#x of %u bytes on gpu%d: status %#x", request->command, request->size,
             target->gpu, status);
    return status;
}

static void answer_about_objects(unsigned number, size_t size, void *argument)
{
    pthread_mutex_lock(&objects_lock);
    if (number == REQUEST_ALLOCATE) {
        struct allocate_request *request = argument;
        u32 *status = size == sizeof *request ? &request->full.status : &request->brief.status;
        *status = allocate(request);
    } else if (number == REQUEST_FREE) {
        struct free_request *request = argument;
        /* NVML frees a client twice, and loses count of its clients if both succeed. */
        request->status = find_object(request->client, request->handle) ? OK : NOT_FOUND;
        free_object(request->client, request->handle);
    } else {
        struct control_request *request = argument;
        request->status = send_control(request);
    }
    pthread_mutex_unlock(&objects_lock);
}

static void list_cards(struct card *cards, size_t size)
{
    memset(cards, 0, size);
    for (int gpu = gpu_count(); gpu--;)
        cards[gpu] = (struct card){.present = true,
                                   .bus = gpu_bus(gpu),
                                   .vendor = VENDOR,
                                   .device = H100,
                                   .id = gpu_id(gpu),
                                   .minor = gpu};
}

/* The control node can hold GPUs too, with no need of their own nodes. */
static int hold_gpus(struct device_file *file, const u32 *ids, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        int gpu = gpu_with_id(ids[i]);
        if (gpu == NONE || file->holds[gpu])
            continue;
        note("open gpu%d through nvidiactl", gpu);
        file->holds[gpu] = gpu_hold(gpu);
        if (!gpu_await(gpu)) {
            errno = EINVAL;
            return -1;
        }
    }
    return 0;
}

static void answer_modeset(struct modeset_request *request)
{
    if (request->command == 0) {
        request->data->status = 0;
        request->data->handle = 1;
    }
}

int answer_request(struct device_file *file, unsigned number, size_t size, void *argument)
{
    if (file->kind == MODESET)
        answer_modeset(argument);
    if (file->kind != CONTROL && file->kind != GPU)
        return 0;

    switch (number) {
    case REQUEST_INDIRECT: {
        struct indirect *inner = argument;
        return answer_request(file, inner->request, inner->size, inner->argument);
    }
    case REQUEST_VERSION: {
        struct version_check *check = argument;
        check->accepted = true;
        read_text(check->version, sizeof check->version, "version");
        return 0;
    }
    case REQUEST_AWAIT_OPEN: {
        bool started = file->kind != GPU || gpu_await(file->gpu);
        *(struct open_result *)argument =
            (struct open_result){started ? 0 : -EIO, started ? OK : GPU_LOST};
        return 0;
    }
    case REQUEST_GPU_STATUS: {
        struct gpu_status *query = argument;
        query->status = gpu_is_lost(gpu_with_id(query->bus << 8)) ? GPU_LOST : OK;
        return 0;
    }
    case REQUEST_NEXT_EVENT: {
        struct event_request *request = argument;
        request->status = next_event(file, request);
        return 0;
    }
    case REQUEST_CARDS:
        list_cards(argument, size);
        return 0;
    case REQUEST_HOLD_GPUS:
        return hold_gpus(file, argument, size / sizeof(u32));
    case REQUEST_ALLOCATE:
    case REQUEST_FREE:
    case REQUEST_CONTROL:
        answer_about_objects(number, size, argument);
        return 0;
    default: /* The rest need only succeed. */
        if (exists("trace"))
            note("ioctl %u of %zu bytes", number, size);
        return 0;
    }
}
