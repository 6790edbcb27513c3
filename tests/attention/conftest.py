import pytest

from support import Project


def packaged(project, space):
    variant = {"head_dim": 64, "causal": [False, True], "cache": ["none", "contiguous"]}
    problem = {"batch": 1, "heads": 2, "kv_heads": 1, "q_len": 8, "kv_len": 8, "head_dim": 64}
    project.write_sweep(space, variant=variant, layout="r", problems=[problem])
    project.scons("package")
    return project.path("s/release")


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("attention"))
    project.devices = "stand_ins:untried_device"
    return packaged(project, {"family": "cpu_attention"})


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def device_release(request, device, tmp_path_factory):
    if device == "cpu":
        return request.getfixturevalue("release")
    space = {"family": "hopper_attention", "tile_q": 64, "tile_k": 128, "stages": "auto"}
    return packaged(Project(tmp_path_factory.mktemp("attention"), "sm_90a"), space)
