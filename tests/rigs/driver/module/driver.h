/* A stand-in for nvidia.ko, loaded into every process. This is what its parts share. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "abi.h"

#define STATE "/run/real-nvml"
#define PRINTF(n) __attribute__((format(printf, n, n + 1)))
enum { MAX_GPUS = 8, NONE = -1, VENDOR = 0x10de, H100 = 0x2330 };

/* state.c: files under STATE, named by a format. A missing file reads as "" or 0. */
PRINTF(3) bool read_text(char *text, size_t room, const char *name, ...);
PRINTF(1) long read_number(const char *name, ...);
PRINTF(1) bool exists(const char *name, ...);
PRINTF(2) void write_text(const char *text, const char *name, ...);
PRINTF(2) void write_number(long number, const char *name, ...);
PRINTF(1) void make_folder(const char *name, ...);
PRINTF(1) void erase(const char *name, ...);
PRINTF(2) int open_state(int flags, const char *name, ...);
PRINTF(1) void note(const char *format, ...);
int lock_state(void);
void unlock_state(int lock);

/* gpu.c: a GPU is known by its index, which is also its minor number. */
int gpu_count(void);
u8 gpu_bus(int gpu);
u32 gpu_id(int gpu);
int gpu_with_id(u32 id);
bool gpu_is_lost(int gpu);
bool gpu_is_running(int gpu);
void *gpu_hold(int gpu);
void gpu_release(void *hold);
bool gpu_await(int gpu);
void uuid_bytes(const char *text, u8 bytes[16]);

/* files.c: this process's descriptors of NVIDIA's device nodes. */
struct listener {
    int gpu;
    u32 handle;
    long offset;
};

struct device_file {
    enum { CLOSED, CONTROL, GPU, MODESET, OTHER } kind;
    int gpu;
    void *holds[MAX_GPUS];
    struct listener listeners[MAX_GPUS];
    int listener_count;
};

struct device_file *device_file(int descriptor);
bool has_open(int gpu);

/* requests.c */
struct object {
    u32 client, handle, parent, class;
    int gpu, gi, ci;
};

int answer_request(struct device_file *file, unsigned number, size_t size, void *argument);
const struct object *find_object(u32 client, u32 handle);
int gi_chosen_by(const struct object *gpu);

/* controls.c and mig.c */
enum status control(const struct object *target, u32 command, void *data);
enum status mig_control(const struct object *target, u32 command, void *data);
bool instance_exists(const struct object *instance);

/* events.c */
enum status listen_for_xids(const struct object *event, const struct new_event *wish);
int watch_xids(void);
bool has_event(struct device_file *file);
enum status next_event(struct device_file *file, struct event_request *request);
