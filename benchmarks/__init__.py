"""Each module times this plugin beside its peers in one run: `python -m benchmarks [NAME ...]`."""
