"""The maximum likelihood estimate, the information, the posterior and the evidence of a problem."""
