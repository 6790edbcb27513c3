/* Gemmery's C ABI. One kernel's library and a whole release export the same functions. */
#ifndef GEMMERY_H
#define GEMMERY_H

#include <stdint.h>

#define GEMMERY_ABI_VERSION 1
#define GEMMERY_MAX_RANK 4          /* the axes that one gemmery_tensor holds */
#define GEMMERY_MAX_DECLARED_RANK 6 /* the axes of a declared operation's tensor */
#define GEMMERY_MAX_OPTIONS 256
#define GEMMERY_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum gemmery_status {
  GEMMERY_OK = 0,
  GEMMERY_UNSUPPORTED = 1, /* a sound call that this kernel or library declines */
  GEMMERY_INVALID = 2,     /* a call that no kernel could take */
  GEMMERY_DEVICE_ERROR = 3 /* the device is absent, unsuitable or has failed */
} gemmery_status;

/* Each dtype's constant, its value, its C++ type, its name, its bits and what stores it. E4M3 and
   E5M2 are the OCP encodings of fp8, which NVIDIA and gfx950 take, and FNUZ are gfx942's. A byte
   holds two elements of a 4-bit type. This list is generated from the Python runtime's table. */
/* clang-format off */
#define GEMMERY_DTYPES(X) \
  X(GEMMERY_FP16, 1, Fp16, "fp16", 16, uint16_t) \
  X(GEMMERY_BF16, 2, Bf16, "bf16", 16, uint16_t) \
  X(GEMMERY_FP32, 3, Fp32, "fp32", 32, float) \
  X(GEMMERY_E4M3, 4, E4m3, "e4m3", 8, uint8_t) \
  X(GEMMERY_E5M2, 5, E5m2, "e5m2", 8, uint8_t) \
  X(GEMMERY_E4M3FNUZ, 6, E4m3fnuz, "e4m3fnuz", 8, uint8_t) \
  X(GEMMERY_E5M2FNUZ, 7, E5m2fnuz, "e5m2fnuz", 8, uint8_t) \
  X(GEMMERY_INT32, 8, Int32, "int32", 32, int32_t) \
  X(GEMMERY_FP64, 9, Fp64, "fp64", 64, double) \
  X(GEMMERY_INT8, 10, Int8, "int8", 8, int8_t) \
  X(GEMMERY_UINT8, 11, Uint8, "uint8", 8, uint8_t) \
  X(GEMMERY_INT16, 12, Int16, "int16", 16, int16_t) \
  X(GEMMERY_INT64, 13, Int64, "int64", 64, int64_t) \
  X(GEMMERY_INT4, 14, Int4, "int4", 4, uint8_t) \
  X(GEMMERY_E2M1, 15, E2m1, "e2m1", 4, uint8_t) \
  X(GEMMERY_BOOL, 16, Bool, "bool", 8, uint8_t) \
  X(GEMMERY_UINT16, 17, Uint16, "uint16", 16, uint16_t) \
  X(GEMMERY_UINT32, 18, Uint32, "uint32", 32, uint32_t) \
  X(GEMMERY_UINT64, 19, Uint64, "uint64", 64, uint64_t)
/* clang-format on */

#define GEMMERY_CONSTANT_(constant, value, ...) constant = value,
typedef enum gemmery_dtype { GEMMERY_DTYPES(GEMMERY_CONSTANT_) } gemmery_dtype;
#undef GEMMERY_CONSTANT_

/* An optional operand that is absent is a gemmery_tensor of zeros. Those at the end of the list may
   also be left out of the count.

   An operand of rank 5 or 6 takes two of these. The first has its data, dtype, whole rank and axes
   0 to 3. Axes 4 and 5 are the first extents and strides of operands[operand_count + its index]. */
typedef struct gemmery_tensor {
  void* data;
  int32_t dtype; /* a gemmery_dtype */
  int32_t rank;
  int64_t extent[GEMMERY_MAX_RANK];
  int64_t stride[GEMMERY_MAX_RANK]; /* in elements */
} gemmery_tensor;

/* "gemm": C = alpha A B + beta C, with the operands A, B, C. C is not read when beta is 0. */
typedef struct gemmery_gemm_args {
  uint32_t size; /* sizeof(gemmery_gemm_args) */
  float alpha;
  float beta;
} gemmery_gemm_args;

typedef enum gemmery_activation {
  GEMMERY_NO_ACTIVATION = 0,
  GEMMERY_RELU = 1,
  GEMMERY_SILU = 2,
  GEMMERY_GELU = 3, /* the exact form */
  GEMMERY_GELU_TANH = 4
} gemmery_activation;

/* A variant's name, as in "gemm_batched", is in its kernels' traits. Its operands are the As, the
   Bs, the Ds, A's scales, B's scales and the output, as far as it has them. A grouped GEMM takes
   that list once for each group; or once, with a rank-3 B, and the groups' int32 ends before the
   output. Variants take gemmery_gemm_args, or these.

   Ends that decrease, are negative or pass the rows are GEMMERY_INVALID in host memory. In a GPU's
   memory they make the whole output NaN.

   "gemm_linear": C = activation(alpha A B + bias) + residual + beta C. Its Ds are the bias, which
   is one row, and the residual. Pass a 0x0 matrix for one that is absent. Without scales, a call
   may list the operands of up to four such layers, which must have the same A.
   "gemm_gated": C = activation(alpha A B0) * (alpha A B1) + beta C. */
typedef struct gemmery_variant_args {
  gemmery_gemm_args gemm; /* with the size sizeof(gemmery_variant_args) */
  float op_scale;         /* AddScale's; 1 with gemmery_gemm_args */

  /* Streamed input. The tile row at position t is m = (t + tile_idx_pivot_m) % tiles_m, and it
     waits until chunk_signals[(m / tiles_per_chunk_m) % num_chunks] is not zero. A wait that gives
     up writes 1 + its chunk to the status, and makes those rows of the output NaN. */
  const uint32_t* chunk_signals; /* on the device; NULL: nothing waits */
  uint32_t* status;              /* on the device, zeroed by the caller */
  uint32_t tiles_per_chunk_m;
  int32_t tile_idx_pivot_m;
  uint32_t num_chunks;
  uint32_t rows_per_chunk;       /* in place of tiles_per_chunk_m */
  uint32_t pivot_rows;           /* in place of tile_idx_pivot_m */
  uint32_t free_multiprocessors; /* left to the producer */
  uint32_t timeout_ms;           /* 0: 10,000 */

  int32_t activation; /* a gemmery_activation; only gemm_linear and gemm_gated read it */
} gemmery_variant_args;

/* Zero it, then fill it in. A struct that starts with its size may gain fields at its end, where
   zero means the default. So a library takes a shorter struct than it knows, and a longer one too,
   unless a field that it lacks is set. */
typedef struct gemmery_call {
  uint32_t size; /* sizeof(gemmery_call) */
  int32_t operand_count;
  const gemmery_tensor* operands;
  const char* operation; /* NULL: "gemm" */
  const void* args;      /* the operation's struct; NULL: its defaults */
  const char* kernel;    /* a kernel's name; NULL: the library chooses */
  const char* options;   /* run-time options, as in "split_k=4 pdl=1"; may be NULL */
  void* stream;
  void* workspace; /* the caller's; its contents are undefined on entry and on return */
  uint64_t workspace_bytes;
} gemmery_call;

typedef struct gemmery_choice {
  uint32_t size;      /* the caller sets sizeof(gemmery_choice) */
  float cost;         /* the kernel's own estimate of its time, in units of its own */
  const char* kernel; /* lives as long as the library */
  uint64_t workspace_bytes;
  char options[GEMMERY_MAX_OPTIONS];
} gemmery_choice;

GEMMERY_API int32_t gemmery_abi_version(void);
GEMMERY_API int32_t gemmery_kernel_count(void);
/* Both give NULL for an index out of range. The traits are a JSON object. */
GEMMERY_API const char* gemmery_kernel_name(int32_t index);
GEMMERY_API const char* gemmery_kernel_traits(int32_t index);

/* The support check and the workspace query: what gemmery_run would do with this call.
   It looks at the operands' addresses, never at their contents. */
GEMMERY_API gemmery_status gemmery_plan(const gemmery_call* call, gemmery_choice* choice);

/* Launches on the current device. It allocates nothing and never synchronises. */
GEMMERY_API gemmery_status gemmery_run(const gemmery_call* call);

/* For operands in host memory: allocates, copies, runs and waits. It ignores the call's stream
   and workspace. */
GEMMERY_API gemmery_status gemmery_run_host(const gemmery_call* call);

/* Why this thread's last call failed, as "rule: explanation". */
GEMMERY_API const char* gemmery_last_error(void);

/* The extent and the stride of an operand's axis, for any rank. */
static inline int64_t gemmery_extent(const gemmery_call* call, int operand, int axis) {
  return call->operands[operand + axis / GEMMERY_MAX_RANK * call->operand_count]
      .extent[axis % GEMMERY_MAX_RANK];
}

static inline int64_t gemmery_stride(const gemmery_call* call, int operand, int axis) {
  return call->operands[operand + axis / GEMMERY_MAX_RANK * call->operand_count]
      .stride[axis % GEMMERY_MAX_RANK];
}

static inline gemmery_tensor gemmery_matrix(const void* data, gemmery_dtype dtype, int64_t rows,
                                            int64_t columns, int64_t row_stride,
                                            int64_t column_stride) {
  gemmery_tensor matrix = {
      (void*)data, dtype, 2, {rows, columns, 0, 0}, {row_stride, column_stride, 0, 0}};
  return matrix;
}

#ifdef __cplusplus
}
#endif
#endif
