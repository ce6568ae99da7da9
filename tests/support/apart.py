"""Two libllamas in one process may share one libggml, so each model runs in its own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def apart(function, *arguments, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()
