"""Executors and checkpoints change where and when replicates are computed, never what they are."""

import contextlib
import functools
import os
import shutil
import signal
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
from gpytorch import priors

import torchbvm as bvm
from tests.studies.processes import preloaded
from tests.studies.test_bootstrap import run, small_model
from torchbvm.studies import bootstrap as module

REPLICATES, CHUNK = 48, 2


def study(model=None, replicates=REPLICATES, **options):
    return run(model or small_model(), replicates, **{"chunk_size": CHUNK} | options)


usual = functools.cache(study)


def assert_usual(result):
    assert result.theta.equal(usual().theta)
    assert result.log_likelihood.equal(usual().log_likelihood)


def chunks(folder):
    return list(folder.glob("replicates-*.safetensors"))


def wait_for_chunks(folder, still_running):
    while len(chunks(folder)) < 2:
        assert still_running()
        time.sleep(0.01)


@pytest.fixture
def computed(monkeypatch):
    """The indices of the replicates that this process computes."""
    seen, simulated = [], module.simulated

    def spy(problem, truth, seed, indices):
        seen.extend(indices)
        return simulated(problem, truth, seed, indices)

    usual()
    monkeypatch.setattr(module, "simulated", spy)
    return seen


def test_threads():
    with ThreadPoolExecutor(3) as executor:
        assert_usual(study(executor=executor))


def test_processes():
    with ProcessPoolExecutor(1, preloaded()) as executor:
        result = study(replicates=4, executor=executor)
        assert result.theta.equal(usual().theta[:4])
        model = small_model()
        model.covar_module.register_prior("prior", priors.GammaPrior(2.0, 1.0), lambda kernel: kernel.outputscale)
        with pytest.raises(bvm.ArgumentError, match="cannot be sent to another process"):
            study(model, executor=executor)


def test_a_dask_cluster_that_loses_a_worker(tmp_path):
    import dask
    from distributed import Client, LocalCluster

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": preloaded().get_start_method()}),
        LocalCluster(**options) as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor(1) as background,
    ):
        victim = next(iter(client.run(os.getpid).values()))
        running = background.submit(study, small_model(), executor=client.get_executor(), checkpoint=tmp_path)
        wait_for_chunks(tmp_path, lambda: not running.done())
        os.kill(victim, signal.SIGKILL)
        assert len(chunks(tmp_path)) < REPLICATES // CHUNK
        assert_usual(running.result(timeout=300))


def until_interrupted(model_path, folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        study(torch.load(model_path, weights_only=False), checkpoint=folder)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_study_resumes(ending, tmp_path, computed):
    folder = tmp_path / "study"
    torch.save(small_model(), tmp_path / "model.pt")
    process = preloaded().Process(target=until_interrupted, args=(tmp_path / "model.pt", folder), daemon=True)
    process.start()
    wait_for_chunks(folder, process.is_alive)
    os.kill(process.pid, ending)
    process.join()
    kept = CHUNK * len(chunks(folder))
    assert_usual(study(checkpoint=folder))
    assert computed == list(range(kept, REPLICATES)) != []


def test_a_failure_cancels_what_has_not_started(monkeypatch):
    started = []

    def interrupted(*arguments):
        started.append(arguments)
        time.sleep(0.05)
        raise KeyboardInterrupt

    monkeypatch.setattr(module, "simulated", interrupted)
    with ThreadPoolExecutor(1) as executor, pytest.raises(KeyboardInterrupt):
        study(executor=executor)
    assert len(started) < REPLICATES // CHUNK


@pytest.fixture(scope="module")
def four_replicates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    study(replicates=4, checkpoint=folder)
    return folder


@pytest.fixture
def finished(four_replicates, tmp_path):
    """The checkpoint of a whole study, to spoil."""
    return shutil.copytree(four_replicates, tmp_path / "study")


def test_chunks_may_be_missing_overlap_or_change_size(tmp_path, computed):
    first = study(replicates=8, checkpoint=tmp_path)
    (tmp_path / "replicates-2.safetensors").unlink()
    (tmp_path / "replicates-6.safetensors").unlink()
    (tmp_path / "replicates-5.safetensors").write_bytes((tmp_path / "replicates-4.safetensors").read_bytes())
    torch.testing.assert_close(study(replicates=8, checkpoint=tmp_path, chunk_size=3).theta, first.theta)
    assert computed[8:] == [2, 3, 6, 7]


def with_other_targets():
    model = small_model()
    model.train_targets[3] += 0.01
    return model


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        (lambda: {"seed": 1}, r"seed \(0 there, 1 here\)"),
        (lambda: {"replicates": 6}, r"replicates \(4 there, 6 here\)"),
        (lambda: {"model": bvm.Problem(small_model(), fixed="covar_module.outputscale")}, "parameters"),
        (lambda: {"model": with_other_targets()}, "model or data"),
        (lambda: {"model": bvm.Problem(small_model(), prior={"covar_module": bvm.Box(0.01, 50.0)})}, "bounds"),
    ],
)
def test_another_studys_checkpoint_is_refused_and_kept(options, difference, finished):
    files = {path: path.read_bytes() for path in finished.iterdir()}
    with pytest.raises(bvm.CheckpointError, match=f"{finished.name} belongs to another study.* its {difference}"):
        study(**{"replicates": 4, "checkpoint": finished} | options())
    assert {path: path.read_bytes() for path in finished.iterdir()} == files


def test_a_damaged_checkpoint_is_named(finished):
    damaged = finished / "replicates-2.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-9])
    with pytest.raises(bvm.CheckpointError, match=r"replicates-2\.safetensors.*Delete that file"):
        study(replicates=4, checkpoint=finished)
    (finished / "study.safetensors").unlink()
    with pytest.raises(bvm.CheckpointError, match="has lost its study"):
        study(replicates=4, checkpoint=finished)
