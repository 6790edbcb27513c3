/* Multiplies two small bf16 matrices in host memory, through a bf16 rcr release for any arch. */
#include <gemmery.h>
#include <stdio.h>
#include <string.h>

enum { M = 2, N = 2, K = 3 };

static uint16_t to_bf16(float value) { /* exact for these values */
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits >> 16;
}

static float from_bf16(uint16_t half) {
  const uint32_t bits = (uint32_t)half << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

int main(void) {
  uint16_t x[M * K], w[N * K], y[M * N];
  for (int i = 0; i < M * K; ++i) x[i] = to_bf16(i + 1);
  for (int i = 0; i < N * K; ++i) w[i] = to_bf16(i - 1);

  /* y = x w', so B is w read as a column-major K x N matrix. */
  const gemmery_tensor operands[] = {gemmery_matrix(x, GEMMERY_BF16, M, K, K, 1),
                                     gemmery_matrix(w, GEMMERY_BF16, K, N, 1, K),
                                     gemmery_matrix(y, GEMMERY_BF16, M, N, N, 1)};
  const gemmery_call call = {.size = sizeof call, .operand_count = 3, .operands = operands};
  gemmery_choice choice = {.size = sizeof choice};

  /* With device pointers: give the call a stream and choice.workspace_bytes of workspace, and use
     gemmery_run. */
  if (gemmery_plan(&call, &choice) || gemmery_run_host(&call)) {
    fprintf(stderr, "%s\n", gemmery_last_error());
    return 1;
  }
  printf("%s gave", choice.kernel);
  for (int i = 0; i < M * N; ++i) printf(" %g", from_bf16(y[i]));
  printf("\n");
  return 0;
}
