// Device memory is addresses without pages, so a full card costs nothing. Copies and fills are checked, not done.
#include <pthread.h>
#include <search.h>
#include <sys/mman.h>

#include "stand_in.h"

typedef struct {
  char *start;
  size_t bytes;
  int device;
} Block;

static void *blocks;
static size_t bytes_in_use[DEVICES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Blocks that overlap are equal, so a search for one byte finds the block that holds it.
static int compare(const void *first, const void *second) {
  const Block *a = first, *b = second;
  return a->start + a->bytes <= b->start ? -1 : b->start + b->bytes <= a->start;
}

static Block block_at(const void *pointer) {
  pthread_mutex_lock(&lock);
  Block **found = tfind(&(Block){(char *)pointer, 1, NOWHERE}, &blocks, compare);
  Block block = found ? **found : (Block){.device = NOWHERE};
  pthread_mutex_unlock(&lock);
  return block;
}

int owner_of(const void *pointer) { return block_at(pointer).device; }

hipError_t allocate(void **pointer, size_t bytes, int device) {
  if (device != HOST && bytes_in_use[device] + bytes > device_bytes()) return hipErrorOutOfMemory;
  int access = device == HOST ? PROT_READ | PROT_WRITE : PROT_NONE;
  *pointer = mmap(NULL, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return FAULT("no addresses for %zu bytes", bytes);
  Block *block = malloc(sizeof(Block));
  *block = (Block){*pointer, bytes, device};
  pthread_mutex_lock(&lock);
  tsearch(block, &blocks, compare);
  if (device != HOST) bytes_in_use[device] += bytes;
  pthread_mutex_unlock(&lock);
  return note(device, "memory", __func__, "%zu bytes", bytes);
}

hipError_t hipFree(void *pointer) {
  Block block = block_at(pointer);
  if (block.start != pointer) return FAULT("%p starts no allocation", pointer);
  pthread_mutex_lock(&lock);
  tdelete(&block, &blocks, compare);
  if (block.device >= 0) bytes_in_use[block.device] -= block.bytes;
  pthread_mutex_unlock(&lock);
  munmap(pointer, block.bytes);
  return note(block.device, "memory", __func__, "%zu bytes", block.bytes);
}

hipError_t hipMalloc(void **pointer, size_t bytes) { return allocate(pointer, bytes, current_device); }
hipError_t hipHostMalloc(void **pointer, size_t bytes, unsigned flags) { return allocate(pointer, bytes, HOST); }
hipError_t hipHostFree(void *pointer) { return hipFree(pointer); }

hipError_t hipMemGetInfo(size_t *free, size_t *total) {
  *total = device_bytes();
  *free = *total - bytes_in_use[current_device];
  return hipSuccess;
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t *start, size_t *bytes, hipDeviceptr_t pointer) {
  Block block = block_at(pointer);
  if (start) *start = block.start;
  if (bytes) *bytes = block.bytes;
  return block.device == NOWHERE ? hipErrorNotFound : hipSuccess;
}

hipError_t hipPointerGetAttribute(void *value, hipPointer_attribute attribute, hipDeviceptr_t pointer) {
  int owner = owner_of(pointer), type = owner == HOST ? hipMemoryTypeHost : hipMemoryTypeDevice;
  if (owner == NOWHERE) return hipErrorInvalidValue;
  switch (attribute) {
    case HIP_POINTER_ATTRIBUTE_MEMORY_TYPE: *(int *)value = type; return hipSuccess;
    case HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = owner; return hipSuccess;
    default: return FAULT("unknown attribute %d", attribute);
  }
}

SUCCEEDS(hipDrvPointerGetAttributes)

static hipError_t check_range(const void *start, size_t bytes) {
  Block block = block_at(start);
  bool overruns = block.device != NOWHERE && (char *)start + bytes > block.start + block.bytes;
  return overruns ? FAULT("%zu bytes at %p run past their allocation", bytes, start) : hipSuccess;
}

// The host reads 1 in every 32-bit word, so each step yields one token. A lone byte is a loop's condition: false.
static hipError_t copy(void *to, const void *from, size_t bytes) {
  if (check_range(to, bytes) || check_range(from, bytes)) return hipErrorInvalidValue;
  if (owner_of(to) >= 0) return hipSuccess;
  for (size_t at = 0; at < bytes; at++) ((char *)to)[at] = bytes > 1 && at % 4 == 0;
  return hipSuccess;
}

#define COPIES(stream)                                                 \
  {                                                                    \
    return copy(to, from, bytes) ?: QUEUE(stream, "%zu bytes", bytes); \
  }
hipError_t hipMemcpyHtoD(hipDeviceptr_t to, const void *from, size_t bytes) COPIES(NULL);
hipError_t hipMemcpyDtoH(void *to, hipDeviceptr_t from, size_t bytes) COPIES(NULL);
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, const void *from, size_t bytes, hipStream_t on) COPIES(on);
hipError_t hipMemcpyDtoHAsync(void *to, hipDeviceptr_t from, size_t bytes, hipStream_t on) COPIES(on);
hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, size_t bytes, hipStream_t on) COPIES(on);
hipError_t hipMemcpyAsync(void *to, const void *from, size_t bytes, hipMemcpyKind way, hipStream_t on) COPIES(on);
hipError_t hipMemcpyWithStream(void *to, const void *from, size_t bytes, hipMemcpyKind way, hipStream_t on) COPIES(on);

#define FILLS(bytes)                                                   \
  {                                                                    \
    return check_range(start, bytes) ?: QUEUE(on, "%zu bytes", bytes); \
  }
hipError_t hipMemsetAsync(void *start, int value, size_t bytes, hipStream_t on) FILLS(bytes);
hipError_t hipMemsetD8Async(hipDeviceptr_t start, unsigned char value, size_t bytes, hipStream_t on) FILLS(bytes);
hipError_t hipMemsetD32Async(hipDeviceptr_t start, int value, size_t words, hipStream_t on) FILLS(4 * words);
