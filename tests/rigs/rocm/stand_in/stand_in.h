// Takes the place of ROCm's libraries: eight MI355Xs that check and log what they are asked to do, and compute nothing.
#pragma once
#include <hip/hip_runtime_api.h>  // Triton's wheel has it
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICES = 8, HOST = -1, NOWHERE = -2, LDS_BYTES = 160 << 10, WAVE_SIZE = 64, MOST_IN_Y_OR_Z = 65536 };

struct ihipGraph {
  size_t nodes;
};
struct ihipStream_t {
  int device;
  hipGraph_t capture;
};

extern __thread int current_device;

// Each writes a line to $STAND_IN_LOG, which names the function that called it. They return what that should.
#define NOTE(kind, ...) note(current_device, kind, __func__, __VA_ARGS__)
#define FAULT(...) (NOTE("fault", __VA_ARGS__), hipErrorInvalidValue)
#define QUEUE(stream, ...) note(stream_device(stream), enqueue(stream), __func__, __VA_ARGS__)
hipError_t note(int device, const char *kind, const char *call, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

// Gives the caller its answer, and succeeds.
#define ANSWER(place, value) (*(place) = (value), hipSuccess)

// For a call that needs no more than to succeed.
#define SUCCEEDS(name)                      \
  int name##_stand_in(void) __asm__(#name); \
  int name##_stand_in(void) { return 0; }

size_t device_bytes(void);
int stream_device(hipStream_t stream);
const char *enqueue(hipStream_t stream);
hipError_t allocate(void **pointer, size_t bytes, int device);
int owner_of(const void *pointer);
hipError_t check_launch(hipFunction_t kernel, int device, dim3 grid, dim3 block, unsigned lds_bytes, void **arguments);
const char *kernel_name(hipFunction_t kernel);

// A value in a code object's metadata, which is MessagePack.
typedef const unsigned char *Packed;
Packed field(Packed map, const char *key);
Packed item(Packed list, size_t index);
size_t number(Packed value);
bool is_text(Packed value, const char *text);
