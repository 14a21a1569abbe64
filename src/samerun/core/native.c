/* The two passes over memory that NumPy cannot make in one go: measuring a pair of tensors, and
 * sketching one. core/native.py loads this where it was built; nothing depends on it for a result.
 *
 * Tensors are float32, bfloat16 or float16. Sums are kept in float32 for short strips, and in
 * double between them. The callers check that no sum can have overflowed. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__) && __GNUC__ >= 12
#define FOR_EACH_CPU __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define FOR_EACH_CPU
#endif
#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,fma,f16c")))
#endif
#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif

enum { SINGLE, BRAIN, HALF };
#define EACH_PAIR_OF_FORMATS \
    CASE(SINGLE, SINGLE) CASE(SINGLE, BRAIN) CASE(SINGLE, HALF) \
    CASE(BRAIN, SINGLE) CASE(BRAIN, BRAIN) CASE(BRAIN, HALF) \
    CASE(HALF, SINGLE) CASE(HALF, BRAIN) CASE(HALF, HALF)
enum { STRIP = 2048, INFINITE = 0x7F800000, MAGNITUDE = 0x7FFFFFFF, COLUMNS = 61, ROWS = 256 };

INLINE float as_float(int32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
INLINE int32_t as_bits(float x) { int32_t bits; memcpy(&bits, &x, 4); return bits; }

/* By memcpy, since a file may hold a tensor at any offset. */
INLINE float load(const void *data, Py_ssize_t at, int format) {
    int32_t single;
    uint16_t narrow;
    if (format == SINGLE) return memcpy(&single, (const char *)data + 4 * at, 4), as_float(single);
    memcpy(&narrow, (const char *)data + 2 * at, 2);
    uint32_t word = narrow;
    if (format == BRAIN) return as_float((int32_t)(word << 16));
    /* With masks in place of branches, so that it vectorises. */
    int32_t size = (int32_t)(word & 0x7FFF) << 13, tiny = -(size < 0x00800000);
    int32_t bits = size + 0x38000000 + (-(size >= 0x0F800000) & 0x38000000) + (tiny & 0x00800000);
    bits = as_bits(as_float(bits) - as_float(tiny & 0x38800000));
    return as_float(bits | (int32_t)((word & 0x8000) << 16));
}

typedef struct { double dd, rr, cc, rc, rd; int32_t worst, peak; int64_t suspects; } Sums;
typedef struct {
    const void *reference, *candidate;
    Py_ssize_t size, width, worst_strip;
    float atol, rtol;
    int has_avx2;
    double *rows; /* dd, rr and rd for each row */
    Sums total;
} Job;

/* Maxima are taken over bits, which order as magnitudes do. Without `careful` there are no bounds,
 * and a NaN or an infinity shows in the maxima. With it, matching ones count as zeros. */
INLINE Sums strip(const Job *job, Py_ssize_t start, Py_ssize_t end, int one, int other, int careful) {
    float dd = 0, rr = 0, cc = 0, rc = 0, rd = 0, atol = job->atol, rtol = job->rtol;
    int32_t worst = 0, peak = 0, suspects = 0;
    const void *reference = job->reference, *candidate = job->candidate;
#pragma omp simd reduction(+ : dd, rr, cc, rc, rd, suspects) reduction(max : worst, peak)
    for (Py_ssize_t at = start; at < end; at++) {
        float r = load(reference, at, one), c = load(candidate, at, other);
        if (careful) {
            int32_t keep = -(((as_bits(r) & MAGNITUDE) < INFINITE) | (as_bits(r) != as_bits(c)));
            r = as_float(as_bits(r) & keep), c = as_float(as_bits(c) & keep);
        }
        float d = c - r;
        int32_t gap = as_bits(d) & MAGNITUDE, size = as_bits(r) & MAGNITUDE;
        dd += d * d, rr += r * r, cc += c * c, rc += r * c, rd += r * d;
        worst = gap > worst ? gap : worst, peak = size > peak ? size : peak;
        suspects += careful ? gap > as_bits(atol + rtol * as_float(size)) : gap > 0;
    }
    return (Sums){dd, rr, cc, rc, rd, worst, peak, suspects};
}

#ifdef AVX2
/* `strip` again, 16 elements at a time. Compilers use neither the CPU's conversion of float16 nor
 * all its registers there, which leaves 16-bit tensors two to four times slower than memory. */
AVX2 INLINE __m256 load_8(const void *data, Py_ssize_t at, int format) {
    if (format == SINGLE) return _mm256_loadu_ps((const float *)data + at);
    __m128i words = _mm_loadu_si128((const __m128i *)((const uint16_t *)data + at));
    if (format == HALF) return _mm256_cvtph_ps(words);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(words), 16));
}

/* The even or the odd ones of 16 bfloat16s, which need not be moved to be widened. */
AVX2 INLINE __m256 load_alternate(const void *data, Py_ssize_t at, int odd) {
    __m256i words = _mm256_loadu_si256((const __m256i *)((const uint16_t *)data + at));
    return _mm256_castsi256_ps(
        odd ? _mm256_and_si256(words, _mm256_set1_epi32(-0x10000)) : _mm256_slli_epi32(words, 16));
}

AVX2 INLINE float sum_of(__m256 x) {
    __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

AVX2 INLINE int32_t max_of(__m256i x) {
    __m128i half = _mm_max_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    half = _mm_max_epi32(half, _mm_srli_si128(half, 8));
    return _mm_cvtsi128_si32(_mm_max_epi32(half, _mm_srli_si128(half, 4)));
}

AVX2 INLINE Sums wide_strip_as(const Job *job, Py_ssize_t start, Py_ssize_t end, int one, int other, int careful) {
    __m256 dd = {0}, rr = {0}, cc = {0}, rc = {0}, rd = {0};
    __m256 atol = _mm256_set1_ps(job->atol), rtol = _mm256_set1_ps(job->rtol);
    __m256i worst = {0}, peak = {0}, suspects = {0}, magnitude = _mm256_set1_epi32(MAGNITUDE);
    const void *reference = job->reference, *candidate = job->candidate;
    int alternate = one == BRAIN && other == BRAIN;
    for (Py_ssize_t at = start; at < end; at += 16) {
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            __m256 r = alternate ? load_alternate(reference, at, half) : load_8(reference, at + 8 * half, one);
            __m256 c = alternate ? load_alternate(candidate, at, half) : load_8(candidate, at + 8 * half, other);
            if (careful) {
                __m256i nonfinite = _mm256_cmpgt_epi32((__m256i)r & magnitude, _mm256_set1_epi32(INFINITE - 1));
                __m256 matched = (__m256)(nonfinite & _mm256_cmpeq_epi32((__m256i)r, (__m256i)c));
                r = _mm256_andnot_ps(matched, r), c = _mm256_andnot_ps(matched, c);
            }
            __m256 d = c - r;
            __m256i gap = (__m256i)d & magnitude, size = (__m256i)r & magnitude, allowed = {0};
            if (careful) allowed = (__m256i)_mm256_fmadd_ps(rtol, (__m256)size, atol);
            dd = _mm256_fmadd_ps(d, d, dd), rr = _mm256_fmadd_ps(r, r, rr), cc = _mm256_fmadd_ps(c, c, cc);
            rc = _mm256_fmadd_ps(r, c, rc), rd = _mm256_fmadd_ps(r, d, rd);
            worst = _mm256_max_epi32(worst, gap), peak = _mm256_max_epi32(peak, size);
            suspects = _mm256_sub_epi32(suspects, _mm256_cmpgt_epi32(gap, allowed));
        }
    }
    return (Sums){sum_of(dd), sum_of(rr), sum_of(cc), sum_of(rc), sum_of(rd), max_of(worst), max_of(peak),
                  (int64_t)sum_of(_mm256_cvtepi32_ps(suspects))};
}

AVX2 static Sums wide_strip(const Job *job, Py_ssize_t start, Py_ssize_t end, int one, int other, int careful) {
#define CASE(a, b) if (one == a && other == b) \
    return careful ? wide_strip_as(job, start, end, a, b, 1) : wide_strip_as(job, start, end, a, b, 0);
    EACH_PAIR_OF_FORMATS
#undef CASE
    return (Sums){0};
}
#endif

/* Measure from `start` towards `*end`, and move `*end` back to where it has stopped. */
INLINE Sums next_strip(const Job *job, Py_ssize_t start, Py_ssize_t *end, int one, int other, int careful) {
#ifdef AVX2
    if (job->has_avx2 && *end - start >= 16) {
        *end -= (*end - start) % 16;
        return wide_strip(job, start, *end, one, other, careful);
    }
#endif
    return careful ? strip(job, start, *end, one, other, 1) : strip(job, start, *end, one, other, 0);
}

INLINE void scan_as(Job *job, int one, int other) {
    Sums *total = &job->total;
    int careful = job->atol != 0 || job->rtol != 0;
    for (Py_ssize_t start = 0, row = 0; start < job->size;) {
        Py_ssize_t row_end = (row + 1) * job->width;
        Py_ssize_t end = row_end - start > STRIP ? start + STRIP : row_end;
        Sums s = next_strip(job, start, &end, one, other, careful);
        if (!careful && (s.worst >= INFINITE || s.peak >= INFINITE)) { careful = 1; continue; }
        total->dd += s.dd, total->rr += s.rr, total->cc += s.cc, total->rc += s.rc;
        total->suspects += s.suspects;
        if (s.worst > total->worst) total->worst = s.worst, job->worst_strip = start;
        if (s.peak > total->peak) total->peak = s.peak;
        job->rows[3 * row] += s.dd, job->rows[3 * row + 1] += s.rr, job->rows[3 * row + 2] += s.rd;
        row += (start = end) == row_end;
    }
}

FOR_EACH_CPU static void scan(Job *job, int one, int other) {
#ifdef AVX2
    job->has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); /* and so F16C */
#endif
#define CASE(a, b) if (one == a && other == b) scan_as(job, a, b);
    EACH_PAIR_OF_FORMATS
#undef CASE
}

/* Quickselect. The pivot's place is scrambled, so that no ordering of rows makes it slow. */
static double upper_median(double *values, Py_ssize_t count) {
    Py_ssize_t low = 0, high = count - 1, wanted = count / 2;
    for (uint64_t state = 1; low < high;) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        double pivot = values[low + (Py_ssize_t)((state >> 33) % (uint64_t)(high - low + 1))];
        Py_ssize_t left = low, right = high;
        while (left <= right) {
            while (values[left] < pivot) left++;
            while (values[right] > pivot) right--;
            if (left <= right) {
                double kept = values[left];
                values[left++] = values[right], values[right--] = kept;
            }
        }
        if (wanted <= right) high = right; else if (wanted >= left) low = left; else break;
    }
    return count ? values[wanted] : 0;
}

static int is_format(int format) { return format >= SINGLE && format <= HALF; }
static Py_ssize_t count_of(const Py_buffer *data, int format) { return data->len / (format == SINGLE ? 4 : 2); }

/* measure(reference, candidate, format, format, width, atol, rtol)
 *   -> (dd, rr, cc, rc, worst, peak, suspects), the worst element, the fields of RowErrors */
static PyObject *measure(PyObject *self, PyObject *arguments) {
    Py_buffer reference, candidate;
    int one, other;
    Job job = {0};
    PyObject *result = NULL;
    if (!PyArg_ParseTuple(arguments, "y*y*iinff", &reference, &candidate, &one, &other, &job.width,
                          &job.atol, &job.rtol))
        return NULL;
    job.reference = reference.buf, job.candidate = candidate.buf, job.size = count_of(&reference, one);
    Py_ssize_t count = job.width > 0 ? job.size / job.width : 0;
    if (!is_format(one) || !is_format(other) || !count || job.size % job.width ||
        job.size != count_of(&candidate, other)) {
        PyErr_SetString(PyExc_ValueError, "the tensors must be whole rows, and of one size");
    } else if (!(job.rows = calloc(4 * count, sizeof(double)))) {
        PyErr_NoMemory();
    } else {
        double *sorted = job.rows + 3 * count, worst = 0, scaled = 0, dd = 0, rr = 0, rd = 0;
        Py_ssize_t used = 0, worst_row = 0, index;
        Py_BEGIN_ALLOW_THREADS
        scan(&job, one, other);
        for (index = job.worst_strip; index < job.size - 1 && job.total.worst; index++) {
            float d = load(job.candidate, index, other) - load(job.reference, index, one);
            if ((as_bits(d) & MAGNITUDE) == job.total.worst) break;
        }
        for (Py_ssize_t row = 0; row < count; row++)
            if (job.rows[3 * row + 1] > 0) sorted[used++] = job.rows[3 * row + 1];
        double floor = upper_median(sorted, used);
        for (Py_ssize_t row = 0; row < count && floor > 0; row++) {
            double *own = job.rows + 3 * row, weight = 1 / (own[1] > floor ? own[1] : floor);
            dd += own[0] * weight, rr += own[1] * weight, rd += own[2] * weight;
            if (own[0] * weight > worst) worst = own[0] * weight, worst_row = row;
            if (2 * own[2] * own[2] > own[0] * own[1] && fabs(own[2]) * weight > scaled)
                scaled = fabs(own[2]) * weight;
        }
        Py_END_ALLOW_THREADS
        Sums *t = &job.total;
        result = Py_BuildValue(
            "(ddddddL)n(dndddd)", t->dd, t->rr, t->cc, t->rc,
            (double)as_float(t->worst < INFINITE ? t->worst : INFINITE),
            (double)as_float(t->peak < INFINITE ? t->peak : INFINITE), (long long)t->suspects, index,
            sqrt(worst), worst_row, scaled, dd, rr, rd);
        free(job.rows);
    }
    PyBuffer_Release(&reference), PyBuffer_Release(&candidate);
    return result;
}

/* One block of 256 rows of 61: its extremes, its sum of squares, and four weighted sums of rows. */
INLINE void sketch_as(const void *data, Py_ssize_t start, Py_ssize_t size, int format,
                      const float *weights, float *sums, double *figures) {
    float block[ROWS * COLUMNS + 3];
    for (Py_ssize_t from = 0; from < size; from += STRIP) {
        Py_ssize_t to = size - from > STRIP ? from + STRIP : size;
        int32_t low = INT32_MAX, high = INT32_MIN;
        float squares = 0;
#pragma omp simd reduction(+ : squares) reduction(min : low) reduction(max : high)
        for (Py_ssize_t at = from; at < to; at++) {
            float x = block[at] = load(data, start + at, format);
            int32_t rank = as_bits(x) ^ ((as_bits(x) >> 31) & MAGNITUDE); /* orders as x does */
            low = rank < low ? rank : low, high = rank > high ? rank : high, squares += x * x;
        }
        figures[0] = fmin(figures[0], as_float(low ^ ((low >> 31) & MAGNITUDE)));
        figures[1] = fmax(figures[1], as_float(high ^ ((high >> 31) & MAGNITUDE)));
        figures[2] += squares;
    }
    Py_ssize_t rows = (size + COLUMNS - 1) / COLUMNS;
    memset(block + size, 0, (rows * COLUMNS + 3 - size) * sizeof(float));
    for (int first = 0; first < COLUMNS; first += 16) {
        float a[16] = {0}, b[16] = {0}, c[16] = {0}, d[16] = {0};
        for (Py_ssize_t row = 0; row < rows; row++) {
            const float *x = block + row * COLUMNS + first, *w = weights + row;
#pragma omp simd simdlen(8)
            for (int n = 0; n < 16; n++)
                a[n] += w[0] * x[n], b[n] += w[ROWS] * x[n], c[n] += w[2 * ROWS] * x[n],
                    d[n] += w[3 * ROWS] * x[n];
        }
        size_t bytes = (COLUMNS - first < 16 ? COLUMNS - first : 16) * sizeof(float);
        memcpy(sums + first, a, bytes), memcpy(sums + COLUMNS + first, b, bytes);
        memcpy(sums + 2 * COLUMNS + first, c, bytes), memcpy(sums + 3 * COLUMNS + first, d, bytes);
    }
}

FOR_EACH_CPU static void sketch_all(const void *data, Py_ssize_t size, int format,
                                    const float *weights, float *sums, double *figures) {
    for (Py_ssize_t start = 0; start < size; start += ROWS * COLUMNS, sums += 4 * COLUMNS) {
        Py_ssize_t length = size - start < ROWS * COLUMNS ? size - start : ROWS * COLUMNS;
        if (format == SINGLE) sketch_as(data, start, length, SINGLE, weights, sums, figures);
        if (format == BRAIN) sketch_as(data, start, length, BRAIN, weights, sums, figures);
        if (format == HALF) sketch_as(data, start, length, HALF, weights, sums, figures);
    }
}

/* sketch(data, format, weights[4, 256], sums[blocks, 4, 61]) -> low, high, sum of squares */
static PyObject *sketch(PyObject *self, PyObject *arguments) {
    Py_buffer data, weights, sums;
    int format;
    PyObject *result = NULL;
    if (!PyArg_ParseTuple(arguments, "y*iy*w*", &data, &format, &weights, &sums)) return NULL;
    Py_ssize_t size = count_of(&data, format), blocks = (size + ROWS * COLUMNS - 1) / (ROWS * COLUMNS);
    if (!is_format(format) || weights.len != 16 * ROWS || sums.len != 16 * COLUMNS * blocks) {
        PyErr_SetString(PyExc_ValueError, "the weights or the sums have the wrong size");
    } else {
        double figures[3] = {INFINITY, -INFINITY, 0};
        Py_BEGIN_ALLOW_THREADS
        sketch_all(data.buf, size, format, weights.buf, sums.buf, figures);
        Py_END_ALLOW_THREADS
        result = Py_BuildValue("ddd", figures[0], figures[1], figures[2]);
    }
    PyBuffer_Release(&data), PyBuffer_Release(&weights), PyBuffer_Release(&sums);
    return result;
}

static PyMethodDef functions[] = {
    {"measure", measure, METH_VARARGS, NULL}, {"sketch", sketch, METH_VARARGS, NULL}, {NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, functions};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
