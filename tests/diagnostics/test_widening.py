import torch
from gpytorch import kernels

import torchbvm as bvm
from tests.zoo import PlainGP, sample_data, scaled


def test_the_widening_is_that_of_predicting_each_observation_from_the_others():
    x, y = sample_data(10)
    report = bvm.diagnose(PlainGP(x, y, scaled(kernels.MaternKernel())).double(), progress=False)
    models = list(map(report.problem.model_at, [report.mle.natural, *report.posterior.components()]))
    ratios = []
    for left_out in torch.eye(10, dtype=torch.bool):
        for model in models:
            model.set_train_data(x[~left_out], y[~left_out], strict=False)
        with torch.no_grad():
            plug_in, *laws = (model.likelihood(model.eval()(x[left_out])) for model in models)
            means, variances = (torch.cat([getattr(law, name) for law in laws]) for name in ("mean", "variance"))
            ratios.append(((variances.mean() + means.var(correction=0)) / plug_in.variance).sqrt())
    ratios = torch.cat(ratios)
    torch.testing.assert_close(report.widening, (float(ratios.median()), float(ratios.max())), rtol=1e-6, atol=0)
    assert report.widening.median > 1.1
    assert f"{ratios.median() - 1:+.0%} typically" in " ".join(str(report).split())
