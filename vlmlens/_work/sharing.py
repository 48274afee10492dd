"""Sharing a call's rows among processes, and resuming it from the journal.

Both rest on the call's fingerprint. Processes share only a call that they all make with the same arguments, so a
script that gives each process its own rows gets its own results. Only a call's outermost loops are shared.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar, cast

from vlmlens._work import journal
from vlmlens._work.fingerprint import fingerprint
from vlmlens._work.processes import are_in_step, exchanged, meet, rank_and_count
from vlmlens._work.progress import progress

Function = TypeVar("Function", bound=Callable[..., Any])
Found = TypeVar("Found")
Item = TypeVar("Item")


@dataclass(frozen=True)
class _Call:
    fingerprint: str | None = None
    is_shared: bool = False
    loops: Counter[str] = field(default_factory=Counter)  # how many it has begun, by what they do


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


def shareable(function: Function) -> Function:
    @wraps(function)
    def sharing(*args: Any, **options: Any) -> Any:
        if _call.get() is not None or not (journal.is_open() or are_in_step()):
            return function(*args, **options)
        settings = {name: value for name, value in options.items() if name != "memory"}  # which changes no result
        known_as = fingerprint((function.__qualname__, args, settings))
        with _inside(_Call(known_as, known_as is not None and are_in_step() and meet(known_as))):
            return function(*args, **options)

    return cast(Function, sharing)


def alone() -> AbstractContextManager[None]:
    """Inside this block, each process does all the work that it is given."""
    return _inside(_Call())


def own_share(items: Sequence[Item]) -> Sequence[Item]:
    rank, processes = rank_and_count() if _present().is_shared else (0, 1)
    return items[len(items) * rank // processes : len(items) * (rank + 1) // processes]


def from_each_process(work: Callable[[], Found]) -> list[Found]:
    """What `work` gives in every process that shares this call. If it fails in one, it fails in all."""
    is_shared = _present().is_shared
    with alone():
        if not is_shared:
            return [work()]
        try:
            own = work()
        except Exception as error:
            exchanged((None, str(error) or repr(error)))
            raise
        found, errors = zip(*exchanged((own, None)), strict=True)
    if any(errors):
        raise ValueError(next(filter(None, errors)))
    return list(found)


def spread(total: int, step: Callable[[range], tuple[int, Found]], doing: str) -> list[Found]:
    """Work through `range(total)`. `step` is given what is left, and returns how many it did and what it found.

    What it finds must be storable, and on the CPU.
    """
    call = _present()
    call.loops[doing] += 1
    name = call.fingerprint and f"{doing.lower().replace(' ', '-')}-{call.fingerprint}-{call.loops[doing]}-"
    share = own_share(range(total))

    def work() -> list[Found]:
        kept = {int(entry.removeprefix(name)): entry for entry in journal.entries(name)} if name else {}
        found = []
        done = 0
        with progress(doing, total=len(share)) as bar:
            while done < len(share):
                start = share[done]
                chunk = journal.recalled(kept[start]) if start in kept else None
                if chunk is None or done + chunk[0] > len(share):
                    chunk = step(range(start, min([share[-1] + 1, *(later for later in kept if later > start)])))
                    if name:
                        journal.keep(f"{name}{start}", chunk)
                found.append(chunk[1])
                done += chunk[0]
                bar.update(chunk[0])
        return found

    return [value for own in from_each_process(work) for value in own]


def _present() -> _Call:
    return _call.get() or _Call()


@contextmanager
def _inside(call: _Call) -> Iterator[None]:
    outer = _call.set(call)
    try:
        yield
    finally:
        _call.reset(outer)
