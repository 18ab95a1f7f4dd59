"""Keeps the garbage collector's full passes short, and keeps them coming."""

import gc


def freeze_heap() -> None:
    """Hides today's objects, among them all of torch and transformers, from the collector."""
    gc.freeze()
    # Python puts off a full pass until the objects that have grown old number a quarter of those that the last one saw.
    # This one sees none. Without it, the cycles of closed connections would pile up for thousands of requests.
    gc.collect()
