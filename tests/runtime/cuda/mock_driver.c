// A libcuda with the real one's symbols and prototypes, which hands each call to mock_driver.py.
// To check the prototypes against NVIDIA's: gcc -fsyntax-only -include cuda.h mock_driver.c
#include <stddef.h>

#ifndef CUDA_VERSION
typedef int CUresult, CUdevice, CUdevice_attribute, CUstreamCaptureMode, CUstreamCaptureStatus;
typedef int CUfunction_attribute;
typedef unsigned long long CUdeviceptr;
typedef void *CUcontext, *CUmodule, *CUfunction, *CUstream, *CUevent, *CUgraph, *CUgraphExec;
typedef void *CUgraphNode, CUlaunchConfig, CUDA_KERNEL_NODE_PARAMS;
#endif

int (*mock_handler)(const char* name, const long long* values);

#define V(x) (long long)(x)
#define API(name, parameters, ...) \
  CUresult name parameters { return mock_handler(#name, (long long[]){__VA_ARGS__}); }

API(cuInit, (unsigned flags), flags)
API(cuGetErrorName, (CUresult status, const char** name), status, V(name))
API(cuDriverGetVersion, (int* version), V(version))
API(cuDeviceGetCount, (int* count), V(count))
API(cuDeviceGet, (CUdevice* device, int ordinal), V(device), ordinal)
API(cuDeviceGetName, (char* name, int length, CUdevice device), V(name), length, device)
API(cuDeviceGetAttribute, (int* value, CUdevice_attribute which, CUdevice device),
    V(value), which, device)
API(cuDevicePrimaryCtxRetain, (CUcontext* context, CUdevice device), V(context), device)
API(cuCtxGetCurrent, (CUcontext* context), V(context))
API(cuCtxGetDevice, (CUdevice* device), V(device))
API(cuCtxPushCurrent_v2, (CUcontext context), V(context))
API(cuCtxPopCurrent_v2, (CUcontext* context), V(context))
API(cuModuleLoadData, (CUmodule* module, const void* image), V(module), V(image))
API(cuModuleGetFunction, (CUfunction* function, CUmodule module, const char* name),
    V(function), V(module), V(name))
API(cuFuncSetAttribute, (CUfunction function, CUfunction_attribute which, int value),
    V(function), which, value)
API(cuLaunchKernelEx,
    (const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra),
    V(config), V(function), V(parameters), V(extra))
API(cuMemAlloc_v2, (CUdeviceptr* address, size_t bytes), V(address), bytes)
API(cuMemFree_v2, (CUdeviceptr address), address)
API(cuMemcpyHtoDAsync_v2, (CUdeviceptr to, const void* from, size_t bytes, CUstream stream),
    to, V(from), bytes, V(stream))
API(cuMemcpyDtoHAsync_v2, (void* to, CUdeviceptr from, size_t bytes, CUstream stream),
    V(to), from, bytes, V(stream))
API(cuMemsetD32Async, (CUdeviceptr to, unsigned value, size_t count, CUstream stream),
    to, value, count, V(stream))
API(cuStreamCreate, (CUstream* stream, unsigned flags), V(stream), flags)
API(cuStreamDestroy_v2, (CUstream stream), V(stream))
API(cuStreamSynchronize, (CUstream stream), V(stream))
API(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus* status), V(stream), V(status))
API(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode* mode), V(mode))
API(cuStreamBeginCapture_v2, (CUstream stream, CUstreamCaptureMode mode), V(stream), mode)
API(cuStreamEndCapture, (CUstream stream, CUgraph* graph), V(stream), V(graph))
API(cuGraphCreate, (CUgraph* graph, unsigned flags), V(graph), flags)
API(cuGraphAddKernelNode,
    (CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
     const CUDA_KERNEL_NODE_PARAMS* kernel),
    V(node), V(graph), V(after), count, V(kernel))
API(cuGraphInstantiateWithFlags, (CUgraphExec* ready, CUgraph graph, unsigned long long flags),
    V(ready), V(graph), flags)
API(cuGraphLaunch, (CUgraphExec ready, CUstream stream), V(ready), V(stream))
API(cuGraphDestroy, (CUgraph graph), V(graph))
API(cuGraphExecDestroy, (CUgraphExec ready), V(ready))
API(cuEventCreate, (CUevent* event, unsigned flags), V(event), flags)
API(cuEventRecord, (CUevent event, CUstream stream), V(event), V(stream))
API(cuEventElapsedTime, (float* milliseconds, CUevent start, CUevent stop),
    V(milliseconds), V(start), V(stop))
API(cuEventDestroy_v2, (CUevent event), V(event))
