// Loads code objects, and checks each launch against what its kernel was built for.
#include <elf.h>

#include "stand_in.h"

enum {
  ELF_FLAG_GFX950 = 0x4f,
  NOTE_NAME_BYTES = sizeof "AMDGPU\0",
  TRITON_SCRATCH_POINTERS = 2,
  MOST_ARGUMENTS = 4096
};

struct ihipModule_t {
  int device;
  unsigned char image[];
};

struct ihipModuleSymbol_t {
  const char *name;
  int device;  // NOWHERE for a kernel inside the plugin, whose metadata is not read
  bool ours;
  size_t threads, wave_size, lds_bytes, arguments;
  bool is_pointer[MOST_ARGUMENTS];
};

static struct ihipModuleSymbol_t inside_the_plugin = {.name = "plugin", .device = NOWHERE};

static Elf64_Shdr *section(hipModule_t module, int index) {
  return (Elf64_Shdr *)(module->image + ((Elf64_Ehdr *)module->image)->e_shoff) + index;
}

static Elf64_Shdr *section_of_type(hipModule_t module, unsigned type) {
  int index = 0;
  while (section(module, index)->sh_type != type) index++;
  return section(module, index);
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
  const Elf64_Ehdr *header = image;
  if (memcmp(image, ELFMAG, SELFMAG) || (header->e_flags & 0xff) != ELF_FLAG_GFX950)
    return FAULT("not built for gfx950");
  size_t bytes = header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr);
  *module = malloc(sizeof **module + bytes);
  (*module)->device = current_device;
  memcpy((*module)->image, image, bytes);
  return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  Packed metadata = module->image + section_of_type(module, SHT_NOTE)->sh_offset + sizeof(Elf64_Nhdr) + NOTE_NAME_BYTES;
  Packed entry, argument;
  for (int index = 0; (entry = item(field(metadata, "amdhsa.kernels"), index)); index++)
    if (is_text(field(entry, ".name"), name)) break;
  if (!entry) return FAULT("the code object has no kernel %s", name);

  hipFunction_t kernel = *function = calloc(1, sizeof *kernel);
  kernel->name = strdup(name);
  kernel->device = module->device;
  kernel->ours = !strcmp(strrchr(name, '_') ?: "", "_kernel");
  kernel->threads = number(field(entry, ".max_flat_workgroup_size"));
  kernel->wave_size = number(field(entry, ".wavefront_size"));
  kernel->lds_bytes = number(field(entry, ".group_segment_fixed_size"));
  for (int index = 0; (argument = item(field(entry, ".args"), index)); index++) {
    Packed kind = field(argument, ".value_kind");
    if (is_text(kind, "global_buffer") || is_text(kind, "by_value"))  // the runtime adds the others
      kernel->is_pointer[kernel->arguments++] = is_text(kind, "global_buffer");
  }
  return hipSuccess;
}

hipError_t hipModuleGetGlobal(hipDeviceptr_t *pointer, size_t *bytes, hipModule_t module, const char *name) {
  Elf64_Shdr *table = section_of_type(module, SHT_DYNSYM);
  Elf64_Sym *symbols = (Elf64_Sym *)(module->image + table->sh_offset);
  const char *names = (char *)module->image + section(module, table->sh_link)->sh_offset;
  for (size_t index = 0; index < table->sh_size / sizeof *symbols; index++)
    if (!strcmp(names + symbols[index].st_name, name))
      return allocate(pointer, *bytes = symbols[index].st_size, module->device);
  return hipErrorNotFound;
}

hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attribute, hipFunction_t kernel) {
  return ANSWER(value, attribute == HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? kernel->lds_bytes : 0);
}

hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int *n, hipFunction_t kernel, int threads, size_t lds) {
  return ANSWER(n, 1);
}

SUCCEEDS(hipFuncSetAttribute)
SUCCEEDS(hipModuleUnload)

const char *kernel_name(hipFunction_t kernel) { return kernel->name; }

hipError_t check_launch(hipFunction_t kernel, int device, dim3 grid, dim3 block, unsigned lds_bytes, void **arguments) {
  const char *name = kernel->name;
  size_t threads = block.x * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z || grid.y > MOST_IN_Y_OR_Z || grid.z > MOST_IN_Y_OR_Z ||
      (size_t)grid.x * block.x > UINT32_MAX)
    return FAULT("%s has a grid of %u x %u x %u", name, grid.x, grid.y, grid.z);
  if (kernel->device == NOWHERE) return hipSuccess;
  if (kernel->device != device) return FAULT("%s of device %d runs on %d", name, kernel->device, device);
  if (kernel->wave_size != WAVE_SIZE) return FAULT("%s has waves of %zu", name, kernel->wave_size);
  // XLA gives a bound. Triton lays a kernel's data out over exactly that many.
  if (kernel->ours ? threads != kernel->threads : threads > kernel->threads)
    return FAULT("%s has %zu threads, and was built for %zu", name, threads, kernel->threads);
  if (lds_bytes + kernel->lds_bytes > LDS_BYTES)
    return FAULT("%s takes %zu bytes of LDS", name, lds_bytes + kernel->lds_bytes);

  for (size_t index = 0; index < kernel->arguments; index++) {
    if (!kernel->is_pointer[index]) continue;
    void *pointer = *(void **)arguments[index];
    // Ours use no scratch memory. XLA's all-reduce reads other devices' buffers.
    bool is_scratch = kernel->ours && index >= kernel->arguments - TRITON_SCRATCH_POINTERS;
    bool right = is_scratch ? !pointer : kernel->ours ? owner_of(pointer) == device : owner_of(pointer) != NOWHERE;
    if (!right) return FAULT("%s has %p as argument %zu of %zu", name, pointer, index, kernel->arguments);
  }
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned lds_bytes,
                                 hipStream_t stream, void **arguments, void **extra) {
  dim3 grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
  return check_launch(kernel, stream_device(stream), grid, block, lds_bytes, arguments)
             ?: QUEUE(stream, "%s", kernel->name);
}

// The plugin's own kernels: hipcc's code registers them as it loads, and passes a launch's stream through these.
static __thread hipStream_t configured_stream;

void *__hipRegisterFatBinary(void *binary) { return binary; }
hipError_t hipGetFuncBySymbol(hipFunction_t *kernel, const void *symbol) { return ANSWER(kernel, &inside_the_plugin); }
SUCCEEDS(__hipRegisterFunction)
SUCCEEDS(__hipRegisterVar)
SUCCEEDS(__hipUnregisterFatBinary)

hipError_t __hipPushCallConfiguration(dim3 grid, dim3 block, size_t lds_bytes, hipStream_t stream) {
  return ANSWER(&configured_stream, stream);
}

hipError_t __hipPopCallConfiguration(dim3 *grid, dim3 *block, size_t *lds_bytes, hipStream_t *stream) {
  return ANSWER(stream, configured_stream);
}

hipError_t hipLaunchKernel(const void *symbol, dim3 grid, dim3 block, void **arguments, size_t lds,
                           hipStream_t stream) {
  return QUEUE(stream, "%s", inside_the_plugin.name);
}
