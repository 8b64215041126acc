"""A user's model as a pure function, with its parameters and priors. The only code that knows GPyTorch."""
