// Prints the most that this machine's cores can do together: f32 operations per second, and bytes read per second.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif

typedef float vector __attribute__((vector_size(BYTES)));
enum { CHAINS = 12, STEPS = 20000000, STREAMS = 8, TRIES = 9 };
static const size_t BUFFER = 1 << 30;
static volatile float sink = 0.5f;

static double multiply(void) {
#pragma omp parallel
    {
        vector sums[CHAINS], factor = (vector){0} + sink;
        for (int chain = 0; chain < CHAINS; chain++) sums[chain] = factor + (float)chain;
        for (int step = 0; step < STEPS; step++)
#pragma GCC unroll 12
            for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sums[chain] * factor + factor;
        for (int chain = 1; chain < CHAINS; chain++) sums[0] += sums[chain];
        if (sums[0][0] < 0) sink = 0;
    }
    return 2.0 * CHAINS * STEPS * (BYTES / 4) * omp_get_max_threads();
}

// One core reads fastest from several places at once.
static double read_all(const vector *data) {
    size_t length = BUFFER / BYTES / STREAMS - 1024 / BYTES;
#pragma omp parallel
    {
        vector sums[STREAMS] = {0};
#pragma omp for schedule(static)
        for (size_t at = 0; at < length; at++)
#pragma GCC unroll 8
            for (int stream = 0; stream < STREAMS; stream++) sums[stream] += data[stream * length + at];
        for (int stream = 1; stream < STREAMS; stream++) sums[0] += sums[stream];
        if (sums[0][0] < 0) sink = 0;
    }
    return (double)length * STREAMS * BYTES;
}

int main(void) {
    vector *data = aligned_alloc(2 << 20, BUFFER);
    if (!data) return 1;
    madvise(data, BUFFER, MADV_HUGEPAGE);
#pragma omp parallel for
    for (size_t at = 0; at < BUFFER / BYTES; at++) data[at] = (vector){0} + sink;
    for (int kind = 0; kind < 2; kind++) {
        double best = 0;
        for (int try = 0; try < TRIES; try++) {
            double start = omp_get_wtime(), work = kind ? read_all(data) : multiply();
            double rate = work / (omp_get_wtime() - start);
            best = rate > best ? rate : best;
        }
        printf("%g\n", best);
    }
}
