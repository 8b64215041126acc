"""Ways of turning a log density into weighted points with an error estimate. They never see a Gaussian process."""
