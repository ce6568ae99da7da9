"""Building and observing on the workers of a Dask cluster."""
