"""A kernel that is launched with the attributes that its options name."""

from gemmery.authoring import GEMM, Family

FAMILY = Family(GEMM, ("sm_80", "sm_90a", "sm_100"), (), lambda point: "attributes")
