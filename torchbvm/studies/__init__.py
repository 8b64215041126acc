"""The analysis repeated over simulated data sets, as batches."""
