"""Puts off a process's first garbage collection. The tests start many processes that each import torch, and
collections take about a sixth of that time."""

import gc

_USUAL = gc.get_threshold()


def _resume(phase, info):
    if phase == "stop":
        gc.set_threshold(*_USUAL)
        gc.callbacks.remove(_resume)


gc.set_threshold(700_000)
gc.callbacks.append(_resume)
