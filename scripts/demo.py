"""Error bars for the hyperparameters of two models of real data, and whether to trust them."""

from series import co2_model, nile_model

import torchbvm

EXAMPLES = {
    "Yearly flow of the Nile, 1871 to 1970 (Cobb, 1978)": nile_model,
    "Monthly CO2 at Mauna Loa, 1958 to 2001 (Keeling and Whorf, 2004)": lambda: co2_model().with_priors(),
}

if __name__ == "__main__":
    for title, build in EXAMPLES.items():
        print(f"\n{title}\n{'=' * len(title)}\n", flush=True)
        print(torchbvm.diagnose(build()), flush=True)
