// Streams, events and graphs. All work is over as soon as it is queued, and a graph only counts its nodes.
#include "stand_in.h"

int stream_device(hipStream_t stream) { return stream ? stream->device : current_device; }
int hipGetStreamDeviceId(hipStream_t stream) { return stream_device(stream); }

// Returns the call's kind, for the log.
const char *enqueue(hipStream_t stream) {
  if (!stream || !stream->capture) return "queue";
  stream->capture->nodes++;
  return "graph";
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
  *stream = calloc(1, sizeof **stream);
  (*stream)->device = current_device;
  return hipSuccess;
}

hipError_t hipStreamCreateWithPriority(hipStream_t *stream, unsigned flags, int priority) {
  return hipStreamCreateWithFlags(stream, flags);
}

hipError_t hipDeviceGetStreamPriorityRange(int *lowest, int *highest) {
  *lowest = 1;
  return ANSWER(highest, -1);
}

hipError_t hipStreamGetFlags(hipStream_t stream, unsigned *flags) { return ANSWER(flags, hipStreamNonBlocking); }
hipError_t hipStreamGetPriority(hipStream_t stream, int *priority) { return ANSWER(priority, 0); }
hipError_t hipStreamSynchronize(hipStream_t stream) { return QUEUE(stream, "-"); }
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) { return QUEUE(stream, "-"); }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) { return QUEUE(stream, "-"); }
hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) { return ANSWER(event, (hipEvent_t)1); }
hipError_t hipEventElapsedTime(float *ms, hipEvent_t start, hipEvent_t end) { return ANSWER(ms, 0.01); }
SUCCEEDS(hipStreamQuery)
SUCCEEDS(hipStreamDestroy)
SUCCEEDS(hipEventQuery)
SUCCEEDS(hipEventSynchronize)
SUCCEEDS(hipEventDestroy)
SUCCEEDS(hipDeviceSynchronize)

hipError_t hipLaunchHostFunc(hipStream_t stream, hipHostFn_t function, void *data) {
  QUEUE(stream, "-");
  function(data);
  return hipSuccess;
}

hipError_t hipGraphCreate(hipGraph_t *graph, unsigned flags) { return ANSWER(graph, calloc(1, sizeof **graph)); }
hipError_t hipGraphGetNodes(hipGraph_t graph, hipGraphNode_t *nodes, size_t *n) { return ANSWER(n, graph->nodes); }
hipError_t hipGraphGetRootNodes(hipGraph_t graph, hipGraphNode_t *roots, size_t *n) {
  return ANSWER(n, !!graph->nodes);
}
hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t on) { return QUEUE(on, "%zu", ((hipGraph_t)graph)->nodes); }
SUCCEEDS(hipGraphDestroy)
SUCCEEDS(hipGraphExecDestroy)

hipError_t hipGraphInstantiate(hipGraphExec_t *runnable, hipGraph_t graph, hipGraphNode_t *bad, char *log, size_t n) {
  *runnable = (hipGraphExec_t)graph;
  return NOTE("graph", "%zu", graph->nodes);
}

hipError_t hipStreamBeginCapture(hipStream_t on, hipStreamCaptureMode mode) { return hipGraphCreate(&on->capture, 0); }

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
  *graph = stream->capture;
  return ANSWER(&stream->capture, NULL);
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) {
  return ANSWER(status, stream && stream->capture ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone);
}

hipError_t hipStreamGetCaptureInfo(hipStream_t stream, hipStreamCaptureStatus *status, unsigned long long *id) {
  return hipStreamIsCapturing(stream, status);
}

// The arguments that every call to add a node, or to update one, begins with.
#define ADD hipGraphNode_t *node, hipGraph_t graph, const hipGraphNode_t *after, size_t after_count
#define UPDATE hipGraphExec_t graph, hipGraphNode_t node

static hipError_t add(hipGraphNode_t *node, hipGraph_t graph, size_t count, const char *what) {
  *node = malloc(1);
  graph->nodes += count;
  return NOTE("graph", "%s", what);
}

static hipError_t check_node(const hipKernelNodeParams *p) {
  return check_launch(p->func, current_device, p->gridDim, p->blockDim, p->sharedMemBytes, p->kernelParams);
}

hipError_t hipGraphAddEmptyNode(ADD) { return add(node, graph, 0, "nothing"); }
hipError_t hipGraphAddChildGraphNode(ADD, hipGraph_t child) { return add(node, graph, child->nodes, "graph"); }
hipError_t hipGraphAddMemsetNode(ADD, const hipMemsetParams *fill) { return add(node, graph, 1, "fill"); }
hipError_t hipGraphAddMemcpyNode1D(ADD, void *to, const void *from, size_t bytes, hipMemcpyKind way) {
  return add(node, graph, 1, "copy");
}
hipError_t hipGraphAddKernelNode(ADD, const hipKernelNodeParams *launch) {
  return check_node(launch) ?: add(node, graph, 1, kernel_name(launch->func));
}

hipError_t hipGraphExecChildGraphNodeSetParams(UPDATE, hipGraph_t child) { return NOTE("graph", "graph"); }
hipError_t hipGraphExecMemsetNodeSetParams(UPDATE, const hipMemsetParams *fill) { return NOTE("graph", "fill"); }
hipError_t hipGraphExecMemcpyNodeSetParams1D(UPDATE, void *to, const void *from, size_t bytes, hipMemcpyKind way) {
  return NOTE("graph", "copy");
}
hipError_t hipGraphExecKernelNodeSetParams(UPDATE, const hipKernelNodeParams *launch) {
  return check_node(launch) ?: NOTE("graph", "%s", kernel_name(launch->func));
}
