"""Run a function in a process of its own, which llama.cpp may abort."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def apart(function, *arguments, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()
