"""Opens files of `torch.save` without running their code, on any version of torch.

Such a file is a pickle, which may call any function. `weights_only` is meant to prevent that, but
before torch 2.6 it is off by default, takes no further classes, and has a known hole. So we give
`torch.load` an unpickler that finds only the names on a list.
"""

import inspect
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import IO

import torch
from torch._weights_only_unpickler import _get_allowed_globals

from .shadow import shadow

# Under the protocol that torch uses, pickle gives the built-in types their names of Python 2.
_PLAIN_DATA = (
    *("__builtin__.set", "__builtin__.list", "__builtin__.dict", "__builtin__.long"),
    *("collections.Counter", "collections.defaultdict", "_codecs.encode"),
)
_allowed: set[str] = set(_PLAIN_DATA)


class RefusedPickle(pickle.UnpicklingError):
    """A file asks for something that is not on the list. The message is its name."""


def allow_classes(classes: Iterable[type | Callable[..., object]]) -> None:
    """Lets our commands open checkpoints that hold these classes or functions.

    Example:
        >>> onmt_gradlog.opennmt.allow_classes([my_fork.Schedule])
    """
    _allowed.update(map(_name_of, classes))


@contextmanager
def loading_safely() -> Iterator[None]:
    """Inside, every call of `torch.load` opens only tensors, plain data and allowed classes."""
    plain = inspect.unwrap(torch.load)

    def load(file: object, *args: object, **kwargs: object) -> object:
        kwargs |= {"pickle_module": _PICKLE, "weights_only": False}
        with shadow(torch.jit, load=_refuse_script):  # `torch.load` hands such archives on.
            return plain(file, *args[:1], **kwargs)

    vars(load)["__wrapped__"] = plain
    with shadow(torch, load=load):
        yield


class _Unpickler(pickle.Unpickler):
    """Refuses a name before its module is even imported."""

    def find_class(self, module: str, name: str) -> object:
        full_name = f"{module}.{name}"
        if full_name not in _allowed and full_name not in _allowed_by_torch():
            raise RefusedPickle(full_name)
        return super().find_class(module, name)


def _load_one(file: IO[bytes], encoding: str = "ASCII") -> object:
    return _Unpickler(file, encoding=encoding).load()


_PICKLE = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=_load_one)


def _allowed_by_torch() -> set[str]:
    """Its own tensors, and whatever a fork has given to `add_safe_globals`."""
    has_list = hasattr(torch.serialization, "get_safe_globals")
    added = torch.serialization.get_safe_globals() if has_list else []
    names = (entry[1] if isinstance(entry, tuple) else _name_of(entry) for entry in added)
    return {*_get_allowed_globals(), *names}


def _name_of(entry: type | Callable[..., object]) -> str:
    return f"{entry.__module__}.{entry.__qualname__}"


def _refuse_script(*args: object, **kwargs: object) -> None:
    raise RefusedPickle("TorchScript program")
