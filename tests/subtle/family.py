"""A GEMM with subtle faults. They are run-time options, so that one compile serves them all."""

from gemmery.authoring import GEMM, Family, Parameter

FAULTS = (
    "none", "keeps_b_by_address", "keeps_b_by_its_first_element", "skips_addresses_seen",
    "skips_unless_poisoned", "skips_every_seventh", "remembers_results", "passes_through_fp16",
    "flushes_small_inputs", "clamps", "clamps_when_tall", "turns_nan_to_zero", "reads_past_a",
    "reads_before_b", "ignores_beta", "ignores_beta_when_tall", "ignores_alpha_when_tall",
    "ignores_ldc_when_tall", "takes_lda_for_ldb", "aligns_b", "fills_the_gaps_of_c",
    "truncates_odd_columns", "works_elsewhere", "uses_the_default_stream", "never_joins",
    "works_elsewhere_unless_captured", "skips_when_captured", "flushes_tiny_results",
)  # fmt: skip

FAMILY = Family(
    operation=GEMM,
    variants=("batched",),
    archs=("cpu", "sm_90a"),
    parameters=(Parameter("built_in", default="none", choices=FAULTS),),
    options=(Parameter("fault", default="none", choices=FAULTS),),
    spell=lambda point: "subtle_{built_in}".format(**point),
    template_values=lambda point: {"faults": FAULTS},
    general={},
)
