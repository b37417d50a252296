// RCCL and the BLAS libraries, which move no data here. A communicator is the number of its ranks.
#include "stand_in.h"

typedef struct {
  char bytes[128];
} UniqueId;

int ncclGetVersion(int *version) { return ANSWER(version, 22803); }
int ncclCommInitRankConfig(long *communicator, int ranks) { return ANSWER(communicator, ranks); }
int ncclCommInitRankScalable(long *communicator, int ranks) { return ANSWER(communicator, ranks); }
int ncclCommSplit(long whole, int color, int key, long *part) { return ANSWER(part, whole); }
int ncclCommCount(long communicator, int *ranks) { return ANSWER(ranks, communicator); }
int ncclCommGetAsyncError(long communicator, int *error) { return ANSWER(error, 0); }
int ncclMemAlloc(void **pointer, size_t bytes) { return hipMalloc(pointer, bytes); }
int ncclMemFree(void *pointer) { return hipFree(pointer); }
SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclGroupEnd)
SUCCEEDS(ncclCommDestroy)
SUCCEEDS(ncclCommAbort)

int ncclGetUniqueId(UniqueId *id) {
  static _Atomic char made;
  return ANSWER(id, (UniqueId){{++made}});
}

static const int BYTES_OF_TYPE[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // by ncclDataType_t
#define COMMUNICATES                                                \
  {                                                                 \
    return QUEUE(stream, "%zu bytes", count * BYTES_OF_TYPE[type]); \
  }
int ncclAllReduce(void *from, void *to, size_t count, int type, int op, long group, hipStream_t stream) COMMUNICATES;
int ncclReduceScatter(void *from, void *to, size_t count, int type, int op, long group,
                      hipStream_t stream) COMMUNICATES;
int ncclAllGather(void *from, void *to, size_t count, int type, long group, hipStream_t stream) COMMUNICATES;
int ncclSend(void *from, size_t count, int type, int peer, long group, hipStream_t stream) COMMUNICATES;
int ncclRecv(void *to, size_t count, int type, int peer, long group, hipStream_t stream) COMMUNICATES;

#define MAKES_A_HANDLE(name) \
  int name(long *handle) { return ANSWER(handle, 1); }
MAKES_A_HANDLE(rocblas_create_handle)
MAKES_A_HANDLE(miopenCreateWithStream)
MAKES_A_HANDLE(hipblasLtCreate)
MAKES_A_HANDLE(hipblasLtMatmulDescCreate)
MAKES_A_HANDLE(hipblasLtMatmulPreferenceCreate)
MAKES_A_HANDLE(hipblasLtMatrixLayoutCreate)
SUCCEEDS(hipblasLtMatmulDescSetAttribute)
SUCCEEDS(hipblasLtMatmulPreferenceSetAttribute)
SUCCEEDS(hipblasLtMatrixLayoutSetAttribute)
SUCCEEDS(hipblasLtMatmulDescDestroy)
SUCCEEDS(hipblasLtMatmulPreferenceDestroy)
SUCCEEDS(hipblasLtMatrixLayoutDestroy)
SUCCEEDS(rocprofiler_force_configure)

static const char ROCBLAS_VERSION[] = "5.3.0";
int rocblas_get_version_string_size(size_t *bytes) { return ANSWER(bytes, sizeof ROCBLAS_VERSION); }
int rocblas_get_version_string(char *text, size_t bytes) { return !strcpy(text, ROCBLAS_VERSION); }

int hipblasLtMatmulAlgoGetHeuristic(long handle, long product, long a, long b, long c, long d, long preference,
                                    int most, void *algorithms, int *count) {
  enum { BYTES_OF_ONE = 56 };
  memset(algorithms, 0, BYTES_OF_ONE);
  return ANSWER(count, 1);
}

int hipblasLtMatmul(long handle, long product, void *alpha, void *a, long a_layout, void *b, long b_layout, void *beta,
                    void *c, long c_layout, void *d, long d_layout, void *algorithm, void *workspace, size_t bytes,
                    hipStream_t stream) {
  return QUEUE(stream, "-");
}
