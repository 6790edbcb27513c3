"""The Python reference, and the examples on the manual's pages for tasks."""

import doctest
import inspect
import re
import shlex
import shutil

import pytest

import gemmery
from gemmery import authoring
from shown_output import assert_shows
from support import ROOT


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page(name), re.MULTILINE | re.DOTALL)


def entries(heading):
    """Map each name that opens an item in a section of the reference to its shown signature."""
    [section] = [x for x in page("python-api").split("\n## ") if x.startswith(f"{heading}\n")]
    terms = re.findall(r"^- ((?:`[^`]+`(?:, )?)+)", section, re.MULTILINE)
    return dict(re.findall(r"`(\w+)([^`]*)`", " ".join(terms)))


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


@pytest.mark.parametrize(
    ("heading", "owner", "names"),
    [
        ("The gemmery module", gemmery, gemmery.__all__),
        ("Library", gemmery.Library, [name for name in dir(gemmery.Library) if name[0] != "_"]),
        ("The gemmery.authoring module", authoring, authoring.__all__),
    ],
)
def test_the_reference_has_every_public_name_and_its_signature(heading, owner, names):
    shown = entries(heading)
    assert set(shown) == set(names)
    for name, signature in shown.items():
        member = getattr(owner, name)
        if signature or (inspect.isfunction(member) and owner is not authoring):
            assert signature == signature_of(member), name


@pytest.mark.parametrize("name", ["declare_operation", "declare_variants", "Tensor"])
def test_every_argument_of_a_declaration_is_explained(name):
    explained = re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page("operations"))))
    assert set(inspect.signature(getattr(authoring, name)).parameters) <= set(explained)


def test_the_pages_quote_the_shipped_examples():
    examples = ROOT / "examples"
    sweep = (examples / "existing/smooth/smooth.yaml").read_text()
    whole, excerpt = blocks("existing-kernels", "yaml")
    assert whole == sweep
    assert excerpt in (examples / "existing/bias_gelu/bias_gelu.yaml").read_text()
    assert blocks("triton", "yaml") == [(examples / "existing/softmax/softmax.yaml").read_text()]
    family = (examples / "families/my_rms_norm/family.py").read_text()
    assert blocks("operations", "python")[0] in family.replace("my_rms_norm", "norm")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("own-kernels", marks=pytest.mark.slow),
        # Other tests in CI already package these two examples.
        pytest.param("existing-kernels", marks=pytest.mark.exhaustive),
        pytest.param("operations", marks=pytest.mark.exhaustive),
    ],
)
def test_the_commands_print_what_the_page_shows(project, name):
    shutil.copytree(ROOT / "examples/existing", project.folder / "examples/existing")
    steps = re.split(r"^\$ ", "".join(blocks(name, "console")), flags=re.MULTILINE)[1:]
    assert steps
    for step in [*steps, *"".join(blocks(name, "sh")).splitlines()]:
        command, *shown = step.splitlines()
        program, *arguments = shlex.split(command, comments=True)
        run = getattr(project, program)(*arguments, succeeds="why" not in arguments)
        assert_shows("\n".join(shown), run.output)


@pytest.mark.slow
def test_the_op_and_the_sweep_of_variants_work_as_written(project):
    [sweep], [functor] = blocks("variants", "yaml"), blocks("variants", "cpp")
    (project.folder / "kernels/ops/mine.hpp").write_text(functor)
    (project.folder / "kernels/ops/mine.py").write_text(blocks("variants", "python")[0])
    (project.folder / "configs/s.yaml").write_text(sweep.replace("BiasSilu", "Floor"))
    assert project.scons("only=*Floor*", "bench").did["measured"] == 1


def run_example(text, names):
    example = doctest.DocTestParser().get_doctest(text, names, "example", None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example, clear_globs=False)
    assert result.attempted
    assert not result.failed
    return example.globs


@pytest.mark.slow
@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("name", "sweep", "kernel"),
    [
        ("attention", "attention", "attention_h64_causal_bf16*"),
        ("quantized", "quantized", "quantized_int4_g128_linear_bf16*"),
        ("variants", "multi_d", "*BiasGelu*"),
    ],
)
def test_the_calls_return_what_the_page_shows(project, monkeypatch, name, sweep, kernel):
    """The one kernel that the example calls stands in for the sweep's whole release."""
    assert f"scons sweep={sweep} package" in page(name)
    project.scons(f"sweep={sweep}", f"only={kernel}", "kernels")
    [library] = project.libraries()
    monkeypatch.setattr(gemmery, "load", {f"build/cpu/{sweep}/release": gemmery.load(library)}.get)
    run_example(*blocks(name, "pycon"), {})


@pytest.mark.slow
@pytest.mark.needs("torch")
def test_the_model_is_recorded_and_accelerated_as_the_page_shows(project, monkeypatch):
    recording, accelerating = blocks("models", "pycon")
    monkeypatch.chdir(project.folder)
    names = run_example(recording, {})
    project.scons("sweep=model.yaml", "max_kernels=1", "package")
    # Who runs each layer depends on the times.
    run_example(re.sub(r"(?<=runs )\d(?= of)|(^    .*\n)+", "...", accelerating, flags=re.M), names)
