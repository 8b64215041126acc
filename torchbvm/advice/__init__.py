"""What would help where standard errors cannot be trusted, computed for the problem in hand."""
