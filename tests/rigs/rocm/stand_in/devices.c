// What the devices say of themselves, through HIP and through amd_smi.
#include "stand_in.h"

enum { ROCM_VERSION = 71400000, COMPUTE_UNITS = 256, REGISTERS = 128 << 10, PCI_BUS_STEP = 0x10 };

__thread int current_device;
static __thread int pushed_devices[16], pushed;

static const hipDeviceProp_t MI355X = {
    .name = "AMD Instinct MI355X",
    .gcnArchName = "gfx950:sramecc+:xnack-",
    .major = 9,
    .minor = 5,
    .multiProcessorCount = COMPUTE_UNITS,
    .warpSize = WAVE_SIZE,
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .maxThreadsDim = {1024, 1024, 1024},
    .maxGridSize = {INT32_MAX, MOST_IN_Y_OR_Z, MOST_IN_Y_OR_Z},
    .regsPerBlock = REGISTERS,
    .regsPerMultiprocessor = REGISTERS,
    .sharedMemPerBlock = LDS_BYTES,
    .sharedMemPerBlockOptin = LDS_BYTES,
    .sharedMemPerMultiprocessor = LDS_BYTES,
    .maxSharedMemoryPerMultiProcessor = LDS_BYTES,
    .l2CacheSize = 4 << 20,
    .clockRate = 2400000,
    .memoryClockRate = 2000000,
    .memoryBusWidth = 8192,
};

size_t device_bytes(void) { return (size_t)atoi(getenv("STAND_IN_GIB")) << 30; }

hipError_t hipRuntimeGetVersion(int *version) { return ANSWER(version, ROCM_VERSION); }
hipError_t hipDriverGetVersion(int *version) { return ANSWER(version, ROCM_VERSION); }
const char *hipGetErrorString(hipError_t error) { return "see the stand-in's log"; }
hipError_t hipGetDeviceCount(int *count) { return ANSWER(count, DEVICES); }
hipError_t hipDeviceGet(hipDevice_t *device, int ordinal) { return ANSWER(device, ordinal); }
hipError_t hipDeviceTotalMem(size_t *bytes, hipDevice_t device) { return ANSWER(bytes, device_bytes()); }
hipError_t hipDeviceCanAccessPeer(int *can, int device, int peer) { return ANSWER(can, true); }
SUCCEEDS(hipInit)
SUCCEEDS(hipGetLastError)
SUCCEEDS(hipDeviceEnablePeerAccess)

hipError_t hipSetDevice(int device) { return ANSWER(&current_device, device); }
hipError_t hipGetDevice(int *device) { return ANSWER(device, current_device); }
hipError_t hipCtxGetDevice(hipDevice_t *device) { return ANSWER(device, current_device); }
hipError_t hipDevicePrimaryCtxRetain(hipCtx_t *context, hipDevice_t device) {
  return ANSWER(context, (hipCtx_t)(device + 1L));
}
hipError_t hipCtxPushCurrent(hipCtx_t context) {
  pushed_devices[pushed++] = current_device;
  return hipSetDevice((long)context - 1);
}
hipError_t hipCtxPopCurrent(hipCtx_t *context) { return hipSetDevice(pushed_devices[--pushed]); }

hipError_t hipDeviceGetName(char *name, int room, hipDevice_t device) {
  snprintf(name, room, "%s", MI355X.name);
  return hipSuccess;
}

hipError_t hipDeviceGetPCIBusId(char *address, int room, int device) {
  snprintf(address, room, "0000:%02x:00.0", PCI_BUS_STEP * (device + 1));
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
  *properties = MI355X;
  properties->totalGlobalMem = device_bytes();
  properties->pciBusID = PCI_BUS_STEP * (device + 1);
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
  switch (attribute) {
    case hipDeviceAttributeComputeCapabilityMajor: return ANSWER(value, MI355X.major);
    case hipDeviceAttributeComputeCapabilityMinor: return ANSWER(value, MI355X.minor);
    case hipDeviceAttributeMultiprocessorCount: return ANSWER(value, COMPUTE_UNITS);
    case hipDeviceAttributeWarpSize: return ANSWER(value, WAVE_SIZE);
    case hipDeviceAttributeMaxThreadsPerBlock: return ANSWER(value, MI355X.maxThreadsPerBlock);
    case hipDeviceAttributeMaxThreadsPerMultiProcessor: return ANSWER(value, MI355X.maxThreadsPerMultiProcessor);
    case hipDeviceAttributeMaxGridDimX: return ANSWER(value, MI355X.maxGridSize[0]);
    case hipDeviceAttributeMaxGridDimY:
    case hipDeviceAttributeMaxGridDimZ: return ANSWER(value, MOST_IN_Y_OR_Z);
    case hipDeviceAttributeMaxRegistersPerBlock:
    case hipDeviceAttributeMaxRegistersPerMultiprocessor: return ANSWER(value, REGISTERS);
    case hipDeviceAttributeMaxSharedMemoryPerBlock:
    case hipDeviceAttributeSharedMemPerBlockOptin:
    case hipDeviceAttributeMaxSharedMemoryPerMultiprocessor: return ANSWER(value, LDS_BYTES);
    case hipDeviceAttributeMaxBlocksPerMultiProcessor: return ANSWER(value, 2);
    case hipDeviceAttributeEccEnabled: return ANSWER(value, true);
    case hipDeviceAttributeWallClockRate: return ANSWER(value, 100000);
    default: return FAULT("unknown attribute %d", attribute);
  }
}

// One hive, with an xGMI link between any two GPUs. Without links XLA would leave every all-reduce to RCCL.
// A socket's handle, and its GPU's, is the device's number plus one.
enum { PROCESSOR_IS_GPU = 1, LINK_IS_XGMI = 2 };

int amdsmi_get_socket_handles(unsigned *count, long *sockets) {
  for (int device = 0; sockets && device < DEVICES; device++) sockets[device] = device + 1;
  return ANSWER(count, DEVICES);
}

int amdsmi_get_processor_handles(long socket, unsigned *count, long *gpus) {
  if (gpus) *gpus = socket;
  return ANSWER(count, 1);
}

int amdsmi_get_processor_type(long gpu, int *type) { return ANSWER(type, PROCESSOR_IS_GPU); }
int amdsmi_get_processor_handle_from_bdf(size_t bdf, long *gpu) { return ANSWER(gpu, (bdf >> 8) / PCI_BUS_STEP); }

int amdsmi_get_xgmi_info(long gpu, size_t *lanes_and_hive) {
  lanes_and_hive[0] = 16;
  return ANSWER(lanes_and_hive + 1, 1);
}

int amdsmi_topo_get_link_type(long gpu, long peer, size_t *hops, int *type) {
  *hops = 1;
  return ANSWER(type, LINK_IS_XGMI);
}

SUCCEEDS(amdsmi_init)
SUCCEEDS(amdsmi_get_pcie_info)
SUCCEEDS(amdsmi_get_gpu_metrics_info)
