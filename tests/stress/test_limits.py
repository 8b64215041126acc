"""Input past a limit is refused before it takes memory, as a process that has little of it shows."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from gpytorch import kernels

import torchbvm as bvm
from tests.zoo import F64, PlainGP, scaled
from torchbvm import quadrature as bq
from torchbvm.numerics import free_memory

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="caps on memory are read on Linux only")


def points(n, d=2):
    return torch.rand(n, d, dtype=F64)


def model(n, d=2):
    x = points(n, d)
    return PlainGP(x, (5 * x[:, 0]).sin() + 0.1 * torch.randn(n), scaled(kernels.RBFKernel(ard_num_dims=d))).double()


def refusals(gibibytes):
    """Most of these would fit a large machine, so that it is the cap that they must heed."""
    small, wide, large, huge = model(20), model(20, 600), model(3000), model(200_000)
    posterior = bvm.posterior(small, progress=False)
    prediction, wider = bvm.predict(posterior, points(100)), bvm.predict(posterior, points(8000), components=1)
    mixture, square, kernel = posterior.to_botorch(), bq.Uniform([0, 0], [1, 1]), kernels.MaternKernel(0.5)
    process = psutil.Process()
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + int(gibibytes * 2**30), psutil.RLIM_INFINITY))
    for call, message in [
        (lambda: bvm.diagnose(large), r"3,000 observations.*Vecchia"),
        (lambda: bvm.diagnose(huge), r"200,000 observations.*Vecchia"),
        (lambda: bvm.standard_errors(large), "3,000 observations"),
        (lambda: bvm.diagnose(wide), r"603 free parameters.*fixed="),
        (lambda: bvm.Problem(huge, likelihood=bvm.Vecchia(100)), "100 neighbors"),
        (lambda: bvm.simulate(small, [3000]), "3,000 observations"),
        (lambda: bvm.assumptions(small, sizes=[3000], design="uniform"), "3,000 observations"),
        (lambda: bvm.bootstrap(small, 10**7), "replicates"),
        (lambda: bvm.NUTS(draws=10**7), "draws times chains"),
        (lambda: bvm.Importance(ess=10**7), "ess"),
        (lambda: bvm.Grid(max_nodes=10**8), "max_nodes"),
        (lambda: posterior.sample(10**8), "100,000,000 draws"),
        (lambda: bvm.predict(posterior, points(10**6)), "1,000,000 points.*in parts"),
        (lambda: prediction.sample(10**6), "1,000,000 draws of 100"),
        (lambda: wider.sample(1), "Joint draws of 8,000"),
        (lambda: mixture.posterior(points(2000)), r"2,000 points.*\(m, 1, d\)"),
        (lambda: bq.integrate(large, square), "3,000 observations"),
        (lambda: bq.interpolate(kernel, points(10**5), points(10**5, 1)), "100,000 nodes"),
        (lambda: bq.interpolate(kernel, points(5000), points(5000, 1)), "5,000 nodes need"),
        (lambda: bq.interpolate(kernel, points(100), points(100, 1)).cardinal(points(10**6)), "1,000,000 points"),
        (lambda: bq.integrate((points(3000), points(3000, 1)), square), "3,000 nodes need"),
        (lambda: bq.integrate(pytest.fail, square, max_evals=3000), "3,000 nodes need"),
        (lambda: bq.worst_case_error(kernel, square, points(5000)), "5,000 nodes need"),
        (lambda: bq.condition(kernel, [(bq.Value(points(5000)), points(5000, 1))]), "5,000 nodes need"),
        (lambda: bq.mercer(kernel, square, nodes=5000), "5,000 nodes need"),
        (lambda: bq.greedy_nodes(kernel, square, 5000), "5,000 nodes need"),
        (lambda: bq.sobol(square, 2**24), "16,777,216 points need"),
        (lambda: bq.Gaussian([0] * 30_000, 1), "columns is 30,000"),
    ]:
        with pytest.raises(bvm.TooLargeError, match=message):
            call()
    assert bvm.diagnose(model(60), progress=False).posterior.converged


def test_refusals_under_a_cap_on_the_address_space():
    command = [sys.executable, "-c", f"from {__name__} import refusals; refusals(0.75)"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_the_cap_of_a_container_counts(tmp_path, monkeypatch, request):
    used = psutil.Process().memory_info()
    (tmp_path / "own").write_text("0::/jobs/mine\n")
    (tmp_path / "jobs" / "mine").mkdir(parents=True)
    (tmp_path / "jobs" / "mine" / "memory.max").write_text("max\n")
    (tmp_path / "jobs" / "memory.max").write_text(f"{used.rss - used.shared + 2**29}\n")
    monkeypatch.setattr(free_memory, "_OWN_GROUP", tmp_path / "own")
    monkeypatch.setattr(free_memory, "_GROUPS", tmp_path)
    free_memory._group_caps.cache_clear()
    request.addfinalizer(free_memory._group_caps.cache_clear)
    with pytest.raises(bvm.TooLargeError, match=r"cpu has 0\.5 GiB free"):
        bvm.Problem(model(2000), device="cpu")
