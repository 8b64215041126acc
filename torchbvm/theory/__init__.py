"""The theorem's own assumptions and constants, measured for a model and its inputs."""
