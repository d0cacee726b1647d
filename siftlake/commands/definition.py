"""The decorator that turns an implementation and its options class into a public function."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol, cast

from siftlake.commands.base import CommandOptions
from siftlake.commands.resources import collect_resources
from siftlake.devices import restrict_device


class Command[L, **P, R](Protocol):
    """A public function: the lake, then the fields of the command's options class."""

    def __call__(self, lake: L, *arguments: P.args, **keywords: P.kwargs) -> R: ...

    def validate(self, *arguments: P.args, **keywords: P.kwargs) -> None:
        """Raise SiftlakeError for every fault in the options that can be found without opening a lake."""


class _Decorator[**P, O](Protocol):
    def __call__[L, R](self, implementation: Callable[[L, O], R], /) -> Command[L, P, R]: ...


def define_command[**P, O: CommandOptions](
    options_class: Callable[P, O], validator: Callable[[O], object] | None = None
) -> _Decorator[P, O]:
    """Return a decorator for an implementation that takes `(lake, options)`.

    The decorated function takes `(lake, *arguments, **keywords)`. It builds an `options_class` from the arguments,
    passes it to `validator`, and then calls the implementation with FAISS restricted to the `device` argument. A call
    without one keeps the restriction of the command that made it.
    """

    def decorate[L, R](implementation: Callable[[L, O], R], /) -> Command[L, P, R]:
        def parse_options(*arguments: P.args, **keywords: P.kwargs) -> O:
            try:
                options = options_class(*arguments, **keywords)
            except TypeError as error:  # Python's message names the options class, which callers never see
                message = str(error).replace(options_class.__qualname__ + ".__init__", implementation.__name__)
                raise TypeError(message) from None
            options.check_bounds()
            if validator:
                validator(options)
            return options

        @wraps(implementation)
        def run_command(lake: L, *arguments: P.args, **keywords: P.kwargs) -> R:
            options = parse_options(*arguments, **keywords)
            with restrict_device(cast(str | None, keywords.get("device"))), collect_resources():
                return implementation(lake, options)

        signature = inspect.signature(implementation)
        parameters = [signature.parameters["lake"], *inspect.signature(options_class).parameters.values()]
        attributes: dict[str, Any] = {
            "validate": parse_options,
            "__signature__": signature.replace(parameters=parameters),
        }
        vars(run_command).update(attributes)
        return cast(Command[L, P, R], run_command)

    return decorate
