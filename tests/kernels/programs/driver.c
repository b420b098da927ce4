/* Stands for libcuda.so.1. It shows two cards that cannot compute, and notes each process that starts to use it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int note(void) {
    FILE *log = fopen(getenv("DRIVER_LOG"), "a");
    fprintf(log, "%d %s\n", getpid(), getenv("RANK") ? getenv("RANK") : "none");
    return fclose(log);
}

static int has_started;

int cuInit(unsigned flags) {
    has_started = 1;
    return note();
}

/* CUDA's runtime asks this as it starts, and gives up on so old a driver. */
int cuDriverGetVersion(int *version) {
    *version = 1000;
    return note();
}

int cuDeviceGetCount(int *count) {
    *count = 2;
    return has_started ? 0 : 3; /* CUDA_ERROR_NOT_INITIALIZED */
}

int cuDeviceGet(int *device, int index) {
    *device = index;
    return 0;
}

int cuDeviceGetName(char *name, int length, int device) {
    strncpy(name, "No card", length);
    return 0;
}
