"""Where the records of a `torch.save` file lie in its content, found without building or running anything."""

import io
import pickle
from collections import Counter, OrderedDict, defaultdict
from math import prod
from typing import Any, NamedTuple

from stoke_lightning.checkpoint.tree import Place, is_bulk


class _Storage(NamedTuple):
    record: str
    numel: int


class _Tensor:
    def __init__(self, storage: _Storage, offset: int, shape: Any, strides: Any, _: bool, __: Any, flags: Any = None):
        dense = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        in_order = all(size == 1 or found == wanted for size, found, wanted in zip(shape, strides, dense, strict=True))
        self.record, self.is_all_of_it = (
            storage.record,
            in_order and not (offset or flags) and prod(shape) == storage.numel,
        )


class _Other:
    """Any other object. It keeps what it is given, since that may hold a tensor."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "_Other":
        self = super().__new__(cls)
        vars(self)["given"] = [args, kwargs]
        return self

    def __call__(self, *args: Any) -> "_Other":
        vars(self)["given"].append(args)
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


class _Scanner(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self.uses: Counter[str] = Counter()

    def find_class(self, module: str, name: str) -> Any:
        return {"collections.OrderedDict": OrderedDict, "torch._utils._rebuild_tensor_v2": _Tensor}.get(
            f"{module}.{name}", _Other
        )

    def persistent_load(self, identity: Any) -> _Storage:
        storage = _Storage(f"data/{identity[2]}", identity[4])
        self.uses[storage.record] += 1
        return storage


class Places:
    def __init__(self, pickled: bytes) -> None:
        # By record. In a place, None stands for a step through anything but a dict or a list.
        self._found: dict[str, list[tuple[Any, _Tensor]]] = defaultdict(list)
        scanner = _Scanner(pickled)
        self._uses = scanner.uses
        # The content, with placeholders for all but plain values.
        self.outline: Any = None
        try:
            self.outline = scanner.load()
            self._visit(self.outline, (), set())
        except Exception:  # then no record has a name or is deferred, and torch says what is wrong with the pickle
            self._found.clear()

    def _visit(self, value: Any, place: Any, above: set[int]) -> None:
        if isinstance(value, _Tensor):
            self._found[value.record].append((place, value))
        elif isinstance(value, (dict, list, tuple, set, _Other)) and id(value) not in above:
            above.add(id(value))
            is_plain = isinstance(value, (dict, list))
            content = vars(value) if isinstance(value, _Other) else value
            for key, item in content.items() if isinstance(content, dict) else enumerate(content):
                self._visit(item, (*place, key if is_plain and type(key) in (str, int) else None), above)

    def name(self, record: str) -> str:
        if not self._found.get(record):
            return f"its record {record}"
        return ".".join(str(key) for key in self._found[record][0][0] if key is not None)

    def deferrable(self) -> dict[str, list[Place]]:
        """The records that only whole, plain tensors use, and only where loading copies them."""
        return {
            record: [place for place, _ in found]
            for record, found in self._found.items()
            if len({id(tensor) for _, tensor in found}) == self._uses[record]
            and all(tensor.is_all_of_it and is_bulk(place) and None not in place for place, tensor in found)
        }
