"""Copies a call to the workers and its value back, as pickles in the job's private folder."""

import contextlib
import dataclasses
import linecache
import marshal
import pickle
import shutil
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import cloudpickle
import keras

from neurst_like import files
from neurst_like.errors import ConfigError, TrainingError
from neurst_like.launch.spawn.keras_objects import KerasReducer, save_weights_in

_PICKLE, _SETTING = "objects.pickle", "setting.pickle"
_KERAS_SETTINGS = ("floatx", "epsilon", "image_data_format", "dtype_policy")


@dataclasses.dataclass(frozen=True)
class _Setting:
    """What the call takes for granted about its process.

    Attributes:
        sources: The lines of each cell or file whose code is copied. Tracebacks show them, and
            AutoGraph needs them to convert an `if` on a tensor.
    """

    path: list[str]
    argv: list[str]
    sources: dict[str, list[str]]
    keras_settings: dict[str, Any]

    def apply(self) -> None:
        sys.path[:], sys.argv[:] = self.path, self.argv
        for name, lines in self.sources.items():  # With no time, an entry is never dropped.
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        for name, value in self.keras_settings.items():
            getattr(keras.config, f"set_{name}")(value)


class Exchange:
    """The caller writes the call and reads the value. A worker has an `Exchange` of its own."""

    def __init__(self, folder: Path) -> None:
        self._call, self._value = folder / "call", folder / "value"
        # The functions and classes that were copied, in the same order on both sides. They return
        # by their index: cloudpickle would replace the methods of the caller's class with copies,
        # which no longer see the caller's globals.
        self._definitions: list[Any] = []

    def write_call(self, function: Callable[..., Any], args: tuple) -> None:
        problem = "spawn can't copy an argument, or a variable that the function uses"
        advice = "Make that object inside the function."
        with _explained(problem, advice), _created(self._call) as file:
            pickler = _Pickler(file, KerasReducer(self._call, to_workers=True))
            pickler.dump((function, args))
            self._definitions = copied = [*pickler.definitions]
            registered = keras.saving.get_custom_objects().items()
            pickler.dump((copied, {name: each for name, each in registered if each in copied}))
            setting = _Setting(
                sys.path,
                sys.argv,
                pickler.sources,
                {name: getattr(keras.config, name)() for name in _KERAS_SETTINGS},
            )
            (self._call / _SETTING).write_bytes(pickle.dumps(setting))

    def read_call(self) -> tuple[Callable[..., Any], tuple]:
        problem = "A worker can't rebuild an argument, or a variable that the function uses"
        with _explained(problem), (self._call / _PICKLE).open("rb") as file:
            pickle.loads((self._call / _SETTING).read_bytes()).apply()
            unpickler = pickle.Unpickler(file)
            call = unpickler.load()
            self._definitions, registered = unpickler.load()
        for name, each in registered.items():  # So that the caller can open the files we save.
            keras.saving.get_custom_objects()[name] = each
            if ">" in name:
                keras.saving.register_keras_serializable(*name.split(">", 1))(each)
        for each in self._definitions:  # So that plain pickle finds them, as in the caller.
            if each.__module__ == "__main__" and each.__qualname__.isidentifier():
                setattr(sys.modules["__main__"], each.__qualname__, each)
        return call

    def remove_call(self) -> None:
        shutil.rmtree(self._call, ignore_errors=True)

    def write_value(self, value: Any) -> None:
        try:
            with _explained("spawn can't copy the function's value"), _created(self._value) as file:
                reducer = KerasReducer(self._value, to_workers=False)
                _Pickler(file, reducer, self._definitions).dump(value)
        except ConfigError:
            save_weights_in(value, self._value)
            raise

    def read_value(self) -> Any:
        if not self._value.exists():
            raise TrainingError("The function called sys.exit() on the chief, so it has no value.")
        problem = "spawn can't rebuild the function's value"
        with _explained(problem), (self._value / _PICKLE).open("rb") as file:
            return _Unpickler(file, self._definitions).load()

    def saved_models(self) -> list[str]:
        """The files that hold the weights of the models in the value."""
        return sorted(str(path) for path in self._value.glob("model-*"))


class _Pickler(cloudpickle.Pickler):
    """Pickles any of `known` as its index.

    Attributes:
        definitions: The functions and classes that it has copied, since they can't be imported.
        sources: The lines of their files.
    """

    def __init__(self, file: IO[bytes], reducer: KerasReducer, known: Sequence[Any] = ()) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []
        self.sources: dict[str, list[str]] = {}
        self._reducer = reducer
        self._indices = {id(each): index for index, each in enumerate(known)}

    def persistent_id(self, obj: Any) -> int | None:
        return self._indices.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):  # cloudpickle would drop the name of its file.
            self.sources[obj.co_filename] = linecache.getlines(obj.co_filename)
            return marshal.loads, (marshal.dumps(obj),)
        if (reduced := super().reducer_override(obj)) is NotImplemented:
            return self._reducer.reduce(obj)
        self.definitions.append(obj)
        return reduced


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], known: Sequence[Any]) -> None:
        super().__init__(file)
        self._known = known

    def persistent_load(self, index: int) -> Any:
        return self._known[index]


@contextlib.contextmanager
def _created(folder: Path) -> Iterator[IO[bytes]]:
    with files.writing(folder):
        folder.mkdir()
        with (folder / _PICKLE).open("wb") as file:
            yield file


@contextlib.contextmanager
def _explained(problem: str, advice: str = "") -> Iterator[None]:
    """Pickling runs the objects' own code, which may raise anything."""
    try:
        yield
    except TrainingError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip()}"
        raise ConfigError(f"{problem}. {cause}\n{advice}".strip()) from error
