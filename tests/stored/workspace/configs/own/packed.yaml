dtype: bf16
variant:
  - {weights: [int4_g128, int4_g64, int4_g32, int8, fp8, mxfp4, nvfp4]}
  - {weights: int4_g32, layer: gated}
problems: 4x64x128
spaces: [{family: cpu_quantized}]
