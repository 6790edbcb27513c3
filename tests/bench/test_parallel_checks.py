from stand_ins import events
from support import faulty

PROBLEMS = ",".join(f"{m}x32x32" for m in (8, 16, 24, 32, 40, 48))


def test_untimed_trials_share_the_device_and_timed_ones_have_it_alone(project):
    project.devices = "stand_ins:shared_device"
    project.write_sweep(faulty(), problems=PROBLEMS)
    project.scons("package")
    log = events(project)
    started = [event.problem for event in log if event.what == "start"]
    assert len(started) == len(set(started)) == 1 + 6 + 6 + 1
    assert len({event.device for event in log}) > 1

    running = set()
    for event in log:
        running ^= {event.problem}
        assert len(running) < 2 or not any("new inputs" in each for each in running)


def test_a_fault_that_any_worker_finds_in_the_library_stops_the_release(project):
    project.devices = "stand_ins:shared_device"
    project.write_sweep(faulty("wrong_when_linked"), problems=PROBLEMS)
    assert "the linked library failed its check" in project.scons("package", succeeds=False).stderr
    assert not list(project.path("s/release").rglob("*.so"))
