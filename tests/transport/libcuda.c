// Stands in for the calls to CUDA's driver that CudaIpc makes, with shared memory as the card.
// It is as strict as the driver: a thread needs the context, a handle is that of a whole
// allocation of another process, and a copy has not landed until its stream has been waited for.
// FAKE_CUDA_CARD names the card, and FAKE_CUDA_FAULT is what goes wrong with this process's
// allocations: "export", "open" or "garble".
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef CUDA_VERSION  // with `-include cuda.h` the compiler checks each signature
typedef int CUresult, CUdevice;
typedef unsigned long long CUdeviceptr;
typedef void *CUcontext, *CUstream;
typedef struct { char bytes[16]; } CUuuid;
typedef struct { char reserved[64]; } CUipcMemHandle;
#endif

enum { OK, INVALID_VALUE, INVALID_CONTEXT = 201 };

struct region { CUdeviceptr base; size_t size; int file, pid; };
static struct region regions[256];
static int count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static char context, stream;
static __thread int bound;
static __thread struct { CUdeviceptr target, source; size_t size; } queued[1024];
static __thread int waiting;

static CUresult add(CUdeviceptr *base, size_t size, int file, int pid, int flags) {
    void *at = mmap(0, size, PROT_READ | PROT_WRITE, flags, file, 0);
    if (at == MAP_FAILED) return INVALID_VALUE;
    pthread_mutex_lock(&lock);
    regions[count] = (struct region){*base = (CUdeviceptr)at, size, file, pid};
    count++;
    pthread_mutex_unlock(&lock);
    return OK;
}

static struct region *find(CUdeviceptr address) {
    for (struct region *r = regions; r < regions + count; r++)
        if (address - r->base < r->size) return r;
    return 0;
}

CUresult cuInit(unsigned flags) { return flags ? INVALID_VALUE : OK; }
CUresult cuDeviceGetCount(int *cards) { return *cards = 1, OK; }
CUresult cuDeviceGet(CUdevice *card, int index) { return *card = 7, index ? INVALID_VALUE : OK; }

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice card) {
    strncpy(uuid->bytes, getenv("FAKE_CUDA_CARD") ?: "first", sizeof uuid->bytes);
    return card == 7 ? OK : INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult status, const char **name) {
    *name = status == INVALID_CONTEXT ? "CUDA_ERROR_INVALID_CONTEXT" : "CUDA_ERROR_INVALID_VALUE";
    return OK;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *made, CUdevice card) {
    return *made = (CUcontext)&context, card == 7 ? OK : INVALID_VALUE;
}

CUresult cuCtxSetCurrent(CUcontext given) {
    return (bound = given == (CUcontext)&context) ? OK : INVALID_CONTEXT;
}

CUresult cuStreamCreate(CUstream *made, unsigned flags) {
    return *made = (CUstream)&stream, !bound ? INVALID_CONTEXT : flags == 1 ? OK : INVALID_VALUE;
}

CUresult cuMemAlloc_v2(CUdeviceptr *base, size_t size) {
    char name[32];
    snprintf(name, sizeof name, "card-%d-", getpid());
    int file = memfd_create(name, 0);
    return ftruncate(file, size) ? INVALID_VALUE : add(base, size, file, getpid(), MAP_SHARED);
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
    struct region *region = find(address);
    if (!bound) return INVALID_CONTEXT;
    return region ? *base = region->base, *size = region->size, OK : INVALID_VALUE;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr base) {
    struct region *region = find(base);
    if (!bound) return INVALID_CONTEXT;
    strcpy(handle->reserved, getenv("FAKE_CUDA_FAULT") ?: "");
    if (!region || region->base != base || !strcmp(handle->reserved, "export"))
        return INVALID_VALUE;
    memcpy(handle->reserved + sizeof *handle - sizeof *region, region, sizeof *region);
    return OK;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *base, CUipcMemHandle handle, unsigned flags) {
    struct region theirs;
    char path[64];
    memcpy(&theirs, handle.reserved + sizeof handle - sizeof theirs, sizeof theirs);
    if (!bound || theirs.pid == getpid() || !strcmp(handle.reserved, "open")) return INVALID_CONTEXT;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", theirs.pid, theirs.file);
    int file = open(path, O_RDWR);
    int how = strcmp(handle.reserved, "garble") ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
    if (file < 0 || flags != 1) return INVALID_VALUE;
    CUresult status = add(base, theirs.size, file, theirs.pid, how);
    return close(file), status;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr base) {
    struct region *region = find(base);
    if (!bound) return INVALID_CONTEXT;
    if (!region || region->base != base || region->pid == getpid()) return INVALID_VALUE;
    munmap((void *)base, region->size);
    return region->size = 0, OK;
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream on) {
    if (!bound) return INVALID_CONTEXT;
    if (on != (CUstream)&stream || waiting == 1024) return INVALID_VALUE;
    queued[waiting].target = target, queued[waiting].source = source;
    return queued[waiting++].size = size, OK;
}

CUresult cuStreamSynchronize(CUstream on) {
    if (!bound) return INVALID_CONTEXT;
    if (on != (CUstream)&stream) return INVALID_VALUE;
    for (int i = 0; i < waiting; i++)
        memcpy((void *)queued[i].target, (void *)queued[i].source, queued[i].size);
    return waiting = 0, OK;
}
