"""Keeps the sharded tensors of one run the same on all ranks, although user code need not be.

An elementwise operation runs on the shards with no communication, so a rank cannot know whether the others run it too.
Each result therefore has a name that follows from how it was computed, and ranks compare a digest of all names in the
rank agreements that they hold anyway. Until then, a new tensor keeps its recipe, and an overwritten one its old shard,
so one rank alone can still read either. Afterwards, a tensor that only some ranks have is whole on those, and a weight
that only some have written is an error.
"""

import threading
from collections import Counter
from collections.abc import Callable
from itertools import count
from typing import Any
from weakref import WeakMethod, WeakValueDictionary

import torch
from torch import Tensor

from stoke_lightning.distributed.places import users_place
from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.distributed.turns import Post, Turns
from stoke_lightning.sharding.history import History
from stoke_lightning.sharding.layout import Layout, Replicated
from stoke_lightning.sharding.lockstep import Lockstep
from stoke_lightning.sharding.server import MissingShard, ShardServer, one_rank_write_error
from stoke_lightning.sharding.values import Content, Name, Recipe, SameAs, Value

# Limits on the old shards kept and on the depth of recipes. Past either, ranks compare their names at once.
_MOST_KEPT_BYTES, _MOST_RECIPES = 64 * 2**20, 100
_MODULUS = 2**62


class Ledger:
    def __init__(self, ranks: Ranks, turns: Turns, mark: "WeakMethod[Callable[[str, Any], list[Post] | None]]") -> None:
        """`mark` is a weak reference, so that a tensor which the user keeps does not keep the engine alive."""
        self.ranks, self.turns, self._mark = ranks, turns, mark
        self.history = History(None if turns.agreement is None or ranks.device.type == "cpu" else ranks.device)
        self._server = ShardServer(turns, ranks.rank, self.history)
        # Whether user code runs between the engine's collectives and its writes. It is the same on all ranks.
        self.users_step_code = False
        # Whether all ranks are known to run the same code, as in an optimizer's step.
        self.lockstep = False
        self.trace = Lockstep(turns)
        self.closed = False
        self._thread, self.reading_in_background = threading.get_ident(), threading.Lock()
        # The sum of the weights' keys.
        self.weights = 0
        self._serial = count(1)
        # The values that have a recipe, and those whose address was taken.
        self._derived: WeakValueDictionary[int, Value] = WeakValueDictionary()
        self._pinned: list[Value] = []
        self._whole: WeakValueDictionary[int, Value] = WeakValueDictionary()
        self._last_read: tuple[int, Name, Tensor] | None = None
        self._has_read = self._writing = False
        self._listed: list[Value] = []
        # Called as this rank enters a rank agreement.
        self.on_agreement: Callable[[], None] = lambda: None

    def close(self) -> None:
        self.closed, self.on_agreement, self._last_read = True, lambda: None, None
        self._pinned, self._listed = [], []
        self.history.forget()

    # Making values

    def hold(self, layout: Layout, local: Tensor) -> Value:
        """Register a weight, a gradient or optimizer state as the engine's. Every rank must call it."""
        return self.share(Value(self, layout, local, 0))

    def derive(self, local: Tensor, content: Content) -> Value:
        """The result of an operation. `content` need not have a recipe in lockstep."""
        value = Value(self, content.layout, local, content.name[0])
        if self.lockstep:
            self.share(value)
        else:
            self._become_copy(value, content)
        return value

    def share(self, value: Value) -> Value:
        """Register an existing value as the engine's. Every rank must call it."""
        value.key, value.held = hash((next(self._serial),)), True
        if value.recipe is not None:
            value.recipe = None
            del self._derived[id(value)]
        self.history.add(value)
        return value

    def drop(self, value: Value) -> None:
        """Forget the value. Its shard is kept for now if another rank may still read it."""
        self.history.remove(value, keep=not (self.lockstep or self.closed or (value.held and self._writing)))

    def make_whole(self, value: Value, whole: Tensor) -> None:
        """Unshard the value: from now on it is local to this rank, as a plain tensor is."""
        self.drop(value)
        self._derived.pop(id(value), None)
        value.layout, value.local = Replicated(value.layout.numel), whole
        value.held, value.recipe = False, None
        self._whole[id(value)] = value

    def wrap_whole(self, whole: Tensor) -> Value:
        """The value for `sharded.data = whole`, where `whole` is a plain tensor."""
        value = Value(self, Replicated(whole.numel()), whole.detach().contiguous().view(-1), 0)
        self._whole[id(value)] = value
        return value

    def whole_values(self) -> list[Value]:
        return list(self._whole.values())

    def values(self) -> list[Value]:
        return list(dict.fromkeys([*self.history.values(), *self._derived.values()]))

    # Reading

    def together(self, wish: str) -> bool:
        """Whether every rank is at this point with the same `wish`, so that they can run one collective."""
        if self.lockstep:
            self.trace.check()
            return True
        self._has_read = True
        wishes = self.turns.take(wish, self.weights)
        self.turns.diverged = wishes is None or len(set(wishes)) > 1
        return not self.turns.diverged

    def read(self, value: Value) -> Tensor:
        """The whole tensor, flat, on the device. The caller must not change it, or keep it past the next write."""
        if (whole := value.whole_here()) is not None:
            return whole
        self.check_readable(value)
        if self.lockstep:
            return self.gather(value)
        content = value.content
        # Repeated reads, such as of each row of one matrix, share one all-gather.
        if self._last_read is None or self._last_read[:2] != (self.turns.clock, content.name):
            self._last_read = None
            together = self.together(f"read {content.name}")
            self._last_read = self.turns.clock, content.name, self.gather(value) if together else self.alone(content)
        return self._last_read[2]

    def check_readable(self, value: Value) -> None:
        if value.lost is not None or self.closed:
            raise MissingShard(value.lost or "This state is sharded, and its run is over. Read it from a checkpoint.")

    @property
    def in_background(self) -> bool:
        """Whether this is not the training thread. Autograd's threads count as that one, which waits for them."""
        return threading.get_ident() != self._thread and torch._C._current_graph_task_id() == -1 and not self.closed

    def gather(self, value: Value) -> Tensor:
        if self.lockstep:
            self.trace.check()
        with torch.inference_mode(False), torch.no_grad():
            return value.layout.gather(value.local, self.ranks, value.local.dtype)

    def alone(self, content: Content, *, may_come: bool = True) -> Tensor:
        known: dict[Name, Tensor] = {}

        def whole(of: Content) -> Tensor:
            if of.name not in known:
                found = of.recipe(whole) if of.recipe else self._server.fetch(of, may_come=may_come)
                known[of.name] = found.to(self.ranks.device)
            return known[of.name]

        with torch.inference_mode(False), torch.no_grad():
            return whole(content)

    def pin(self, value: Value) -> Tensor:
        """A whole copy at a fixed address. It stands for the tensor until the engine next needs the shard."""
        if value.layout.spans and value.pinned is None:
            with torch.inference_mode(False):
                whole = self.read(value).clone()
            if value.held and not self.lockstep:
                value.pinned = whole
                self._pinned.append(value)
            else:
                self.make_whole(value, whole)
        return value.local if value.pinned is None else value.pinned

    def unpin(self) -> None:
        while self._pinned:
            value = self._pinned.pop()
            assert value.pinned is not None
            with self.history.lock:
                value.local.copy_(value.layout.take(value.pinned))
            value.pinned = self._last_read = None
            if value.copy is not None:
                value.copy.note_write(in_copy=False)

    # Writes by the user

    def before_overwriting(self, value: Value) -> None:
        """Call it before the user's write to a shard, and `overwrite` afterwards."""
        if self.lockstep:
            return
        nbytes = value.layout.numel * value.local.itemsize // max(len(value.layout.spans), 1) * value.shared
        full = self.history.kept_bytes + nbytes > _MOST_KEPT_BYTES or value.depth > _MOST_RECIPES
        if (full and self.together(f"write {value.name}")) or self.turns.agreement is None:
            self.agree_on("a write to a sharded tensor")
        elif value.shared:
            self.history.keep_copy(value, nbytes)

    def overwrite(self, value: Value, key: int, recipe: Recipe | None = None, *, source: Content | None = None) -> None:
        """Rename a shard that has changed: by the operation with digest `key`, or to a copy of `source`."""
        self._last_read = None
        if self.lockstep:
            if not value.held:
                self.share(value)
            return
        place = users_place() if value.shared else value.place
        if source is None:
            self._rename(value, (hash((key, value.serial)), 0), None if value.shared else recipe, place)
        elif not value.held:
            self._become_copy(value, source)
        elif source.origin == id(value) and source.name[1] == self.history.generation:  # restored from its own copy
            is_own = not isinstance(source.recipe, SameAs) or source.recipe.content.name != source.name
            self._rename(value, source.name, source.recipe if is_own else None, source.place)
        else:
            self._rename(value, (hash((key, source.name)), 0), SameAs(source), place)

    def _become_copy(self, value: Value, content: Content) -> None:
        self._rename(value, content.name, content.recipe or SameAs(content), content.place)
        value.origin = content.origin

    def _rename(self, value: Value, name: Name, recipe: Recipe | None, place: str) -> None:
        with self.history.lock:
            self.weights += (name[0] - value.key) * value.is_weight
            (value.key, value.generation), value.recipe, value.place, value.origin = name, recipe, place, 0
            self.history.note_written([value] if value.shared else [])
        if recipe is not None:
            self._derived[id(value)] = value
        elif value.shared:
            self._derived.pop(id(value), None)

    # Writes by the engine

    def before_write(self, label: str) -> None:
        """Every rank calls it before the engine changes weights or gradients, and `after_write` afterwards.

        A rank waits for the others only if it has cause to think that one of them may be reading.
        """
        self.unpin()
        self._thread = threading.get_ident()  # a `Stoke` object may train in another thread than it was built in
        waits = self._has_read or self.history.is_watched or len(self._derived) > 0
        mark = self._mark()
        assert mark is not None
        posts = mark(label, True if waits and not self.users_step_code else None)
        self._has_read, self._last_read = False, None
        if self.users_step_code or (posts is not None and all(post.note for post in posts)):
            self.agree_on(label)
        elif posts is not None:
            for value in list(self._derived.values()):
                if value.is_weight:
                    raise one_rank_write_error(value.place)
                self._keep_alone(value)
        self.history.forget_gradients()
        self._writing = True

    def after_write(self) -> None:
        self.history.next_generation()
        self._writing = False

    # Rank agreements

    def agree_on(self, call: str) -> None:
        if self.turns.agreement is not None:
            self.turns.agreement.agree_on(call)
        else:
            self.after_agreement(agreed=True)

    def before_agreement(self) -> int:
        self.unpin()
        self.on_agreement()
        self.turns.enter_agreement()
        # They must not be collected before the ranks have compared them.
        self._listed = self.values()
        return sum(value.key + value.generation * (not value.held) for value in self._listed) % _MODULUS

    def after_agreement(self, agreed: bool) -> None:
        if not agreed:
            self._settle_differences()
        confirmed = sorted(self._derived.values(), key=lambda value: value.name)
        with self.history.lock:
            self.history.note_written(confirmed)
            for value in confirmed:
                value.recipe, value.depth = None, 0
                if not value.shared:
                    value.serial = next(self._serial)
                    self.history.add(value)
            self._derived.clear()
            self.history.forget()
        self._listed, self._last_read = [], None
        self.turns.forget()

    def _settle_differences(self) -> None:
        agreement, values = self.turns.agreement, self._listed
        assert agreement is not None
        names = Counter((value.name, value.is_weight) for value in values)
        everyone = agreement.gather(names)
        odd = [v for v in values if any(its[key := (v.name, v.is_weight)] != names[key] for its in everyone)]
        problems = [str(one_rank_write_error(value.place)) for value in odd if value.is_weight and value.place]
        for value in () if any(value.is_weight for value in odd) else odd:
            try:
                self._keep_alone(value)
            except MissingShard as error:
                problems.append(str(error))
        if found := [problem for its in agreement.gather(problems[:1]) for problem in its]:
            raise MissingShard(found[0])

    def _keep_alone(self, value: Value) -> None:
        try:
            self.make_whole(value, self.alone(value.content, may_come=False).clone())
        except MissingShard as error:
            if value.held and value.place:
                raise
            # No harm is done unless the user reads it.
            self.history.remove(value, keep=True)
            self._derived.pop(id(value), None)
            value.recipe, value.lost = None, str(error)
