"""Work on another thread, for as long as Python allows it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


def submit(
    pool: ThreadPoolExecutor, function: Callable[..., Result], *args: object
) -> Future[Result]:
    """`pool.submit`, which runs `function` right here once the program has begun to exit.

    Pools take no work from then on, but the last background save, or one from `atexit`, must end.
    """
    try:
        return pool.submit(function, *args)
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
    future: Future[Result] = Future()
    try:
        future.set_result(function(*args))
    except Exception as error:
        future.set_exception(error)
    return future
