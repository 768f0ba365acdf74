"""A JAX call as check_grad sees it: a function from a list of arrays to a list of arrays."""

from collections.abc import Sequence
from typing import Any

from edgewise._backends.jax.arguments import is_inexact, upcast
from edgewise._backends.jax.arrays import is_array, is_floating, is_ref
from edgewise._backends.jax.journal import JaxJournal
from edgewise._core.dtypes import Precision
from edgewise._core.outputs import results_in
from edgewise._core.report import Unchecked


class FlatCall:
    """A function from the differentiated arrays to the floating-point results."""

    def __init__(self, journal: JaxJournal) -> None:
        self.journal, arguments = journal, journal.arguments
        self._varied = arguments.differentiated()
        self.inputs = [(arguments.place(i), arguments.arrays[i]) for i in self._varied]
        self.result_paths: list[str] = []
        self.unchecked = [
            Unchecked(
                str(arguments.place(position)),
                f"its arrays cannot be perturbed, because {type(leaf).__name__} is not a pytree "
                "or has fewer than 16 bits. Register the class as a pytree, or exclude the "
                "argument with `argnums`",
            )
            for position, leaf in enumerate(arguments.leaves)
            if not arguments.is_part_of_fn(position)
            and journal.call.selects(arguments.place(position).argnum)
            if not is_inexact(leaf) and not is_ref(leaf)
            if any(is_array(x) and is_floating(x) for _, x in results_in(journal, leaf, []))
        ]

    def __call__(self, arrays: Sequence[Any], at_least: Precision | None = None) -> list[Any]:
        """The other arrays that fn gets are upcast to `at_least`."""
        arguments, closed = self.journal.arguments, list[Unchecked]()
        others = {i: x for i, x in arguments.arrays.items() if i not in self._varied}
        others = {i: upcast(x, at_least) for i, x in others.items()}
        returned, _ = arguments.invoke(others | dict(zip(self._varied, arrays, strict=True)))
        found = [pair for pair in results_in(self.journal, returned, closed) if is_inexact(pair[1])]
        self.unchecked += [item for item in closed if item not in self.unchecked]
        self.result_paths = [path for path, _ in found]
        return [leaf for _, leaf in found]
