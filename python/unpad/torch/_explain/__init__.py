"""`explain`: where the time of the user's own calls went, and what to try next."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from .._bridge import check_model
from ._observer import Observer
from ._report import Report


@contextmanager
def explain(model: nn.Module) -> Iterator[Report]:
    """Watch the calls that the block makes, and give a report to print. `model` need not be accelerated.

    It has each recurrent module's calls, steps and share of the time, forward and backward; whether the engine ran,
    and why not; what looks like a loop written by hand; the most that could be gained; and what to try next.
    """
    check_model(model)
    observer = Observer(model)
    with observer.watching():
        yield Report(observer)
