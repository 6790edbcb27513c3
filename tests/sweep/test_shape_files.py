"""Problems from other tools' files, and rows that say which kernels they are for."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemmery.contracts.signature import Signature
from gemmery.errors import InputError
from gemmery.pipeline.selection import select
from gemmery.pipeline.settings import read_settings
from gemmery.progress import Progress
from gemmery.sweep.documents import Entry, read_text
from gemmery.sweep.problems import read_problems
from support import ROOT, shared_file

SAMPLES = ROOT / "tests/sweep/shape_files"
SPACE = {"family": "tile", "tile_m": 64, "tile_n": 64, "tile_k": 128}
VARIANTS = [
    {},
    {"batching": "batched"},
    {"op": ["Bias", "BiasGelu"]},
    {"scales": ["tensor", "rowcol"], "output": "bf16"},
]


class Notes(Progress):
    def __init__(self):
        super().__init__()
        self.lines = []

    def note(self, text):
        self.lines.append(text)


@pytest.fixture(scope="module")
def routed(tmp_path_factory):
    """Each task in words, in the order of the problems, and all that the user is told."""
    folder = tmp_path_factory.mktemp("shape_files")

    def route(problems, name="p.csv", variant=({},), **variables):
        if isinstance(problems, str):
            (folder / name).write_text(problems)
            problems = folder / name
        sweep = {"dtype": "bf16", "layout": "rcr", "variant": variant, "spaces": SPACE}
        (folder / "s.json").write_text(json.dumps(sweep))
        given = {"sweep": str(folder / "s.json"), "arch": "gfx942", "problems": str(problems)}
        selection = select(read_settings(given | variables), ROOT, notes := Notes())
        tasks = sorted(selection.tasks(), key=lambda task: task.index)
        assert {kernel.kind for kernel in selection.kernels} == {
            (task.operation.name, task.case.dtype, task.case.layout) for task in tasks
        }
        words = [
            " ".join((t.operation.name, str(t.case), *(f"{k}={v}" for k, v in t.problem.pins)))
            for t in tasks
        ]
        return words, "\n".join(notes.lines).replace(f"{problems.parent}/", "")

    return route


@pytest.fixture(scope="module")
def routed_widely(routed):
    return lambda problems, **options: routed(
        problems, variant=VARIANTS, dtype="bf16,fp16,fp8", layout="rcr,rrr,crr,ccr", **options
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tunableop_results0.csv", [
            "gemm bf16 rcr 4x80x32", "gemm fp16 crr 24x40x16",
            "gemm_multid_BiasGelu_d1 bf16 rcr 12x64x32", "gemm_multid_Bias_d1 bf16 rcr 12x64x32",
            "gemm_batched bf16 rrr 24x16x32@6", "gemm_scales_rowcol_to_bf16 fp8 rcr 16x128x256",
        ]),
        ("hipblaslt_calls.log", [
            "gemm bf16 rcr 4x80x32", "gemm_multid_BiasGelu_d1 bf16 rcr 12x64x32",
            "gemm_batched bf16 rrr 24x16x32@6",
        ]),
        ("hipblaslt_output.txt", ["gemm bf16 rcr 4x80x32", "gemm fp16 crr 24x40x16"]),
        ("hipblaslt_table.csv", ["gemm bf16 rcr 4x80x32", "gemm_multid_Bias_d1 fp16 ccr 24x40x16"]),
        ("hipblaslt_profile.yaml", [
            "gemm bf16 rcr 4x80x32", "gemm_scales_tensor_to_bf16 fp8 rcr 16x128x256",
        ]),
        ("aiter_untuned.csv", [
            "gemm bf16 rcr 4x80x32", "gemm_batched bf16 rcr 4x80x32",
            "gemm_multid_Bias_d1 bf16 rcr 12x64x32",
        ]),
        ("own.csv", [
            "gemm bf16 rcr 4x80x32", "gemm_batched bf16 rcr 4x80x32",
            "gemm_multid_BiasGelu_d1 bf16 rcr 12x64x32", "gemm_multid_Bias_d1 bf16 rcr 12x64x32",
            "gemm_batched fp16 rrr 24x16x32@6",
        ]),
    ],
)  # fmt: skip
def test_each_row_goes_to_the_kernels_that_serve_it(routed_widely, name, expected):
    tasks, notes = routed_widely(SAMPLES / name)
    assert (tasks, "ignored" in notes) == (expected, False)


def test_the_reference_samples(routed, routed_widely):
    def file(name):
        return shared_file(f"cases/files/{name}")

    assert routed(file("aiter_batched.csv"), variant={"batching": "batched"}) == (
        [f"gemm_batched bf16 rcr {s}" for s in ("1x48x64@4", "32x48x64@4", "32x48x64@8")], "",
    )  # fmt: skip
    assert routed(file("aiter_tuned.csv"), dtype="fp8")[0] == [
        "gemm fp8 rcr 1x48x512 split_k=1",
        "gemm fp8 rcr 16x48x512 split_k=8",
    ]
    for name in ("hipblaslt_bench.csv", "hipblaslt_bench.yaml"):
        assert routed_widely(file(name))[0] == ["gemm bf16 rcr 8x96x64", "gemm fp16 crr 8x96x64"]
    tasks, _ = routed_widely(file("tunableop_untuned0.csv"))
    assert list(dict.fromkeys(task.partition(" ")[2] for task in tasks)) == [
        "bf16 rcr 8x48x64", "bf16 rcr 16x96x64", "fp16 rrr 8x64x48", "bf16 rcr 16x32x64@4",
    ]  # fmt: skip


def test_rows_that_the_sweep_cannot_serve_are_counted_and_named(routed):
    tasks, notes = routed(SAMPLES / "tunableop_results0.csv")
    assert tasks == ["gemm bf16 rcr 4x80x32"]
    assert notes.splitlines() == [
        "tunableop_results0.csv: no selected kernel serves 5 of the 6 problems, "
        "which are left out:",
        "  24x40x16 (line 4): it needs dtype=fp16 and layout=crr",
        "  12x64x32 (line 5): it needs the variant `op: Bias`",
        "  24x16x32@6 (line 6): it needs layout=rrr; a batch needs the variant `batching: batched`",
        "  16x128x256 (line 7): it needs dtype=fp8 and the variant `output: bf16` and the "
        "variant `scales: rowcol`",
        "  4x8x32 (line 8): it needs fp32 (no kernel has it)",
    ]
    with pytest.raises(InputError, match=r"(?s)serves 4 of the 4 problems.*it needs dtype=fp8"):
        routed(SAMPLES / "aiter_tuned.csv")


def test_verbose_names_every_unserved_row(routed):
    text = "M,N,K,dtype\n" + "".join(f"{m},8,8,fp16\n" for m in range(1, 31)) + "1,1,1,\n"
    assert "(line 21), and 10 more" in routed(text)[1]
    assert "30x8x8 (line 31): it needs" in routed(text, verbose="1")[1]


def test_kernels_that_no_problem_is_for_are_left_out(routed):
    tasks, notes = routed("M,N,K,dtype\n1,2,3,half\n", dtype="bf16,fp16")
    assert (tasks, notes) == (
        ["gemm fp16 rcr 1x2x3"],
        "No problem is for gemm bf16 rcr, so those kernels are left out.",
    )


def test_rows_that_come_to_the_same_task_count_once(routed):
    text = "M,N,K,dtype,layout,bias\n1,2,3,,,\n1,2,3,BF16,rcrr,0\n"
    assert routed(text) == (["gemm bf16 rcr 1x2x3"], "")


def test_a_tools_headings_may_be_retitled(routed):
    text = "Trans A,Trans B,M,N,K,A Type,Batch Count\nT,N,2,1,3,bf16_r,1\n"
    assert routed(text) == (["gemm bf16 rcr 1x2x3"], "")
    assert routed("Kernel Id,M,N,K,Split K\n5,1,2,64,3\n")[0] == ["gemm bf16 rcr 1x2x64 split_k=8"]


@pytest.mark.parametrize("name", ["GemmTunableOp_Half_TN", "hipblaslt-bench -m 9 -n 9 -k 9"])
def test_a_table_that_quotes_a_tool_is_still_a_table(routed, name):
    assert routed(f"name,M,N,K\n{name},1,2,3\n") == (["gemm bf16 rcr 1x2x3"], "")


def test_aiters_split_k_is_an_exponent_only_for_its_composable_kernel_rows(routed):
    tasks, notes = routed(SAMPLES / "aiter_tuned.csv", dtype="fp8")
    assert [task.split()[-1] for task in tasks] == ["split_k=1", "split_k=8", "split_k=3"]
    assert "splitK is read as an exponent" in notes
    assert "2x64x1024 (line 5): it needs int8" in notes
    for text in ("M,N,K,splitK\n1,2,64,3\n", "M,N,K,outdtype,splitK\n1,2,64,torch.bfloat16,3\n"):
        assert routed(text) == (["gemm bf16 rcr 1x2x64 split_k=3"], "")
    with pytest.raises(InputError, match=r"line 2: splitK is 0.*exponent"):
        routed("M,N,K,splitK\n1,2,64,0\n")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("M,N,K,Batch\n1,2,3,4\n", "p.csv"),
        ("b;m;n;k\n4,0;1;2;3\n", "p.csv"),
        ("M,N,K,batch,batch_count\n1,2,3,4,4\n", "p.csv"),
        ('[{"M": 1, "N": 2, "K": 3, "batch": 4}]', "p.json"),
        ("problems: {M: 1, N: 2, K: 3, B: 4}", "p.yaml"),
    ],
)
def test_a_batch_by_any_of_its_names(routed, text, name):
    assert routed(text, name, {"batching": "batched"}) == (["gemm_batched bf16 rcr 1x2x3@4"], "")


@pytest.mark.parametrize(
    ("text", "name", "ignored"),
    [
        (
            "M,N,K,bacth,Batch Size,spilt_k,Precision,transA,owner,unfilled\n1,2,3,4,4,2,x,T,me,\n",
            "p.csv",
            "'bacth' (resembles batch), 'Batch Size' (resembles batch), 'spilt_k' (resembles "
            "split_k), 'Precision' (resembles dtype), 'transA' (resembles layout), 'owner'",
        ),
        (
            "M,N,K,dtype,layout,batch,bias\n1,2,3,mixed,TN,small,4096\n",
            "p.csv",
            "'bias' where it is '4096', 'batch' where it is 'small', 'dtype' where it is 'mixed', "
            "'layout' where it is 'TN'",
        ),
        (
            "M,N,K,dtype,dtype,\n1,2,3,bf16,fp16,9\n",
            "p.csv",
            "'dtype (column 5)' (resembles dtype), '(column 6)'",
        ),
        ("M,N,K,batch,batch_count\n1,2,3,4,1\n", "p.csv", "'batch' where it is '4'"),
        (
            '{"dtype": "fp16", "problems": [{"M": 1, "N": 2, "K": 3, "layuot": ["rrr"]}]}',
            "p.json",
            "'dtype' (resembles a problem's own dtype), 'layuot' (resembles layout)",
        ),
        (
            "hipblaslt-bench -m 2 -n 1 -k 3 --transA T --lda 8 --ldb 3 --beta -1 --alpha 1 "
            "--gradient -r bf16_r -i 9",
            "p.log",
            "'lda', 'beta', 'gradient'",
        ),
        ("GemmTunableOp_BFloat16_TN,tn_2_1_3_ld_3_9_2_new_1", "p.csv", "'ldb', 'suffix'"),
    ],
)
def test_nothing_is_dropped_in_silence(routed, text, name, ignored):
    assert routed(text, name) == (["gemm bf16 rcr 1x2x3"], f"{name}: ignored {ignored}.")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("-n 0", "a size is 0"),
        ("--b_type f16_r", "A and B have different dtypes, bf16_r and f16_r"),
        ("-r f6_r", "there is no dtype f6_r"),
        ("--grouped_gemm", "the row is of a grouped GEMM"),
        ("--scaleA 3 --scaleB 3", "no variant has scaleA 3 with scaleB 3"),
        ("--activation_type swish", "it needs the variant `op: Silu`"),
        ("--d_type f32_r", "it needs the variant `output: fp32`"),
    ],
)
def test_a_call_that_nothing_serves_does_not_spoil_its_log(routed, flags, reason):
    call = "hipblaslt-bench -m 2 -n 1 -k 3 --transA T -r bf16_r"
    tasks, notes = routed(f"{call}\n{call} {flags}\n", "p.log")
    assert (tasks, f"(line 2): {reason}" in notes) == (["gemm bf16 rcr 1x2x3"], True), notes


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("GemmTunableOp_Half_TN,tn_2_1_3\nGemmTunableOp_Half_TN,tn_2_1", "line 2: .* not a row"),
        ("Op_Half_TN,tn_2_1_3\nGemmTunableOp_Half_TN,tn_2_1_3", "line 1: .* not a row"),
        ("GemmTunableOp_Half_TN,tn_2_1_3\nGemmTunab", "line 2: .* not a row"),
        ("hipblaslt-bench --api_method c -m 2 -n 1 -k 3", "line 1: the logged command is cut"),
        ("- { function: matmul, M: 2, N: 1, K: 3", "line 1: the logged problem is cut short"),
        ("hipblaslt-bench -m 2 -n 1 -k 3 --transA X", "line 1: transA and transB are N or T"),
        ("cu_num,M,N,K,splitK\n80,1,2,3,40\n", "line 2: AITER's splitK is an exponent"),
        ("M;N;K;batch\n1;2;3;4.000\n", "line 2, column BATCH: .*thousands separator"),
    ],
)
def test_a_damaged_row_is_refused_by_its_line(routed, text, words):
    with pytest.raises(InputError, match=f"p.csv: {words}"):
        routed(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["décodeur", "Größe", "año 16\u00d74096", "“q” €", "ø"])
def test_text_as_excel_saves_it(tmp_path, encoding, name):
    text = f"name;M;N;K\r\n{name};16;4096;512\r\n"
    (tmp_path / "p.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "p.csv") == text


@given(st.text(st.characters(max_codepoint=0xD7FF)))
def test_any_utf_8_reads_as_it_always_has(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_bytes(text.encode())
    assert read_text(path) == text


def test_another_operations_sizes_may_take_the_names_of_aliases(tmp_path):
    class Named(Signature):
        sizes = ("batch", "B")

        def operands(self, case):
            return ()

    (tmp_path / "p.csv").write_text("batch,B,dtype,bias\n2,3,float32,1\n")
    notes = []
    [problem] = read_problems(Entry("p.csv", "problems="), tmp_path, Named(), notes.append)
    assert (problem.extents, problem.batch, problem.demand.dtype) == ((2, 3), 1, "fp32")
    assert notes == [f"{tmp_path}/p.csv: ignored 'bias'."]
