"""Sparsity and SelectiveGrad, against a plain loop that chooses its masks with NumPy."""

from collections import OrderedDict

import lightning as L
import pytest
import torch

from examples.digits import Classifier, Digits
from stoke_lightning import StokeCheckpointIO
from stoke_lightning.callbacks import Checkpoint, LoadCheckpointStates, SelectiveGrad, Sparsity
from tests.support.callbacks.masks import (
    GMP,
    RECIPE,
    RIGL,
    SELECTED,
    STATIC,
    assert_as_plain,
    maskers,
    new_rows,
    plain,
    top,
    train_masked,
)
from tests.support.logs import logged
from tests.support.models.two_optimizers import Gan, step_two
from tests.support.models.variations import Overflows
from tests.support.oracle import Net, Recipe, global_batches, snapshot
from tests.support.runs.checkpoints import FIXTURES
from tests.support.training import SHARDED, Model, assert_identical, assert_matches, fit, make_trainer


@pytest.mark.parametrize("strategy", ["auto", "ddp", "stoke_ddp", "stoke_horovod", *SHARDED])
def test_masks_weights_and_logs_are_those_of_a_plain_loop(run, strategy, tmp_path):
    assert_as_plain(run(train_masked, strategy, None, tmp_path, save=tmp_path / "a.ckpt"))
    shares = [0.2, 0.2, 0.6704, 0.6704, 0.7952, 0.8, 0.8, 0.8]
    assert logged(tmp_path, f"sparsity/target/net.{GMP}") == pytest.approx(dict(enumerate(shares)))
    zeros = [round(91 * share) / 91 for share in shares]
    assert logged(tmp_path, f"sparsity/actual/net.{GMP}") == pytest.approx(dict(enumerate(zeros)))
    assert logged(tmp_path, "sparsity/actual")[7] == pytest.approx((73 + 133 + 155) / 533)
    assert logged(tmp_path, "sparsity/target")[7] == pytest.approx((0.8 * 91 + 1.3 * 221) / 533)
    saved, masks = torch.load(tmp_path / "a.ckpt", weights_only=True), plain()[1]
    moments = [state["exp_avg_sq"] for state in saved["optimizer_states"][0]["state"].values()]
    for name in (GMP, RIGL, STATIC):
        mask = masks[f"net.{name}"]
        assert torch.equal(next(moment for moment in moments if moment.shape == mask.shape) != 0, mask)


@pytest.mark.parametrize("strategy", SHARDED)
def test_masters_are_masked_under_half_precision_weights(run, strategy):
    for state, masks in run(train_masked, strategy, "stoke_apex_o2"):
        for name in (GMP, RIGL, STATIC):
            assert torch.equal(state[name] != 0, masks[f"net.{name}"])
        assert torch.equal(state[SELECTED] != Net().embedding.weight, masks[f"net.{SELECTED}"])


@pytest.mark.parametrize(
    ("first", "second", "size", "kind"),
    [
        ("stoke_fsdp", "stoke_oss_sddp", 3, "folder"),
        ("stoke_oss", "stoke_deepspeed_zero3", 2, "file"),
        ("stoke_deepspeed_zero2", "stoke_single", 1, "file"),
        ("stoke_ddp", "stoke_fairscale_fsdp", 3, "file"),
    ],
)
def test_a_resume_under_another_strategy_and_world_size(ranks, first, second, size, kind, tmp_path):
    path = tmp_path / "a.ckpt"
    ranks(2)(train_masked, first, save=path, max_steps=4, plugins=[StokeCheckpointIO(kind)])
    assert_as_plain(ranks(size)(train_masked, second, resume=path))


@pytest.mark.parametrize("strategy", ["auto", "stoke_single"])
def test_a_resume_from_the_very_step_of_a_change_does_not_repeat_it(strategy, tmp_path):
    def make():
        return [*maskers(), Checkpoint(tmp_path, every_n_steps=2, resume=False)]

    # Equal batches, since Lightning's own strategies start the loader again.
    def train(resume=None):
        trainer = make_trainer(strategy, None, RECIPE, callbacks=make(), enable_checkpointing=True)
        loader = torch.utils.data.DataLoader(global_batches(1) * 4, batch_size=None)
        trainer.fit(model := Model(RECIPE), loader, loader, ckpt_path=resume)
        return snapshot(model)

    assert_identical(train(), train(tmp_path / "checkpoint_2.ckpt"))


def test_a_stored_file_of_format_2_resumes_with_its_masks():
    assert_as_plain([train_masked("stoke_single", resume=FIXTURES / "version2-masks.ckpt")])


def by_chance():
    return [
        Sparsity(0.5, "set", "*hidden*weight", init_method="random", seed=3, update_every=3),
        SelectiveGrad("*features.weight", select="random", fraction=0.5),
    ]


def test_random_masks_are_the_same_at_any_world_size(ranks):
    state, masks = train_masked("stoke_single", make=by_chance)
    for size, strategy in ((2, "stoke_deepspeed_zero1"), (3, "stoke_fsdp")):
        for other_state, other_masks in ranks(size)(train_masked, strategy, make=by_chance):
            assert_identical(masks, other_masks)
            torch.testing.assert_close(other_state, state)


class KeepsMasks(L.Callback):
    def __init__(self, callback):
        self.callback, self.seen = callback, []

    def on_train_batch_end(self, trainer, module, *_):
        self.seen.append((self.callback.masks[f"net.{STATIC}"], module.net.hidden[2].weight.detach().clone()))


def test_set_swaps_the_smallest_for_random_others():
    def history(algorithm, seed, **settings):
        sparsity = Sparsity(0.5, algorithm, f"*{STATIC}", init_method="random", seed=seed, **settings)
        fit("stoke_single", recipe=Recipe(batches=2, epochs=1), callbacks=[sparsity, keeper := KeepsMasks(sparsity)])
        return keeper.seen

    (first, _), (second, weights) = history("set", 0, update_every=2, end_step=2)
    unchanged = history("static", 0)[1][1]
    assert (int(first.sum()), int(second.sum())) == (111, 111)
    assert torch.equal(first & second, top(unchanged, 111 - 33, first).view(first.shape))
    assert not weights[~(first & second)].any()
    assert not torch.equal(first, history("static", 1)[0][0])
    assert 0.3 < (second & ~first).flatten()[:110].sum() / 33 < 0.7


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_a_change_that_is_due_at_an_overflow_waits_for_the_next_step(optimizer):
    sparsity = Sparsity(0.5, "rigl", f"*{STATIC}", update_every=3, end_step=100)
    recipe, keeper = Recipe(optimizer, batches=5, epochs=1), KeepsMasks(sparsity)
    fit("stoke_single", "stoke_amp", recipe, Overflows, callbacks=[sparsity, keeper])
    masks = [mask for mask, _ in keeper.seen]
    assert [torch.equal(mask, masks[0]) for mask in masks] == [True, True, True, False, False]


def test_another_sparsity_takes_effect_on_a_resume_and_masks_are_a_part(tmp_path):
    path, name = tmp_path / "a.ckpt", f"net.{STATIC}"

    def masks(*callbacks, **arguments):
        return train_masked("stoke_single", make=lambda: callbacks, **arguments)[1][name]

    before = masks(Sparsity(0.5, init_method="random"), save=path, max_steps=2)
    after = masks(Sparsity(0.8), resume=path)
    assert int(after.sum()) == 44 and not (after & ~before).any()
    assert torch.equal(masks(Sparsity(0.5), LoadCheckpointStates("masks"), resume=path), before)


class SparseEmbedding(Model):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.net.head.weight = torch.nn.Parameter(self.net.head.weight.detach().clone())
        self.net.embedding.sparse = True

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize(("strategy", "model"), [("stoke_fsdp", Model), ("stoke_single", SparseEmbedding)])
def test_a_users_mask(run, strategy, model):
    for state in run(fit, strategy, None, RECIPE, model, callbacks=[SelectiveGrad("*embedding*", mask=new_rows)]):
        assert (state[SELECTED] != Net().embedding.weight).any(1).tolist() == [False] * 8 + [True] * 3


def mask_a_gan(strategy):
    model, callbacks = (
        Gan(),
        [Sparsity(0.5, params="*generator*weight"), SelectiveGrad("*critic.0.weight", select="smallest")],
    )
    model.clip_gradients = lambda optimizer, *_: L.LightningModule.clip_gradients(model, optimizer, 0.1, "norm")
    make_trainer(strategy, max_epochs=3, callbacks=callbacks).fit(model)
    return snapshot(model)


def test_several_optimizers_that_clip_by_hand(run):
    start, expected = snapshot(Gan()), mask_a_gan("auto")
    moved = expected["gan.critic.0.weight"] != start["gan.critic.0.weight"]
    assert torch.equal(moved.flatten(), ~top(start["gan.critic.0.weight"], 35 - 4))
    assert int((expected["gan.generator.0.weight"] == 0).sum()) == 32
    for state in run(mask_a_gan, "stoke_fsdp"):
        torch.testing.assert_close(state, expected)


def test_rigl_grows_by_the_dense_gradient_when_another_optimizer_steps_after_the_clip():
    clipped, unclipped = (Sparsity(0.5, "rigl", "*hidden*weight", update_every=2) for _ in range(2))
    step_two([clipped], clips=True), step_two([unclipped])
    assert_identical(clipped.masks, unclipped.masks)


def test_only_the_masked_weights_must_be_stepped_through_lightning():
    with pytest.raises(RuntimeError, match="called directly, where Sparsity"):
        step_two([Sparsity(params="*hidden*weight")], plain=True)
    step_two([Sparsity(params="*features.weight")], plain=True)


class Wrapper(torch.optim.Optimizer):
    """As timm's Lookahead, it leaves out `Optimizer.__init__`, so torch calls no hook around its step."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state, self.defaults = inner, inner.param_groups, inner.state, {}
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = OrderedDict(), OrderedDict()

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self):
        self.inner.zero_grad()


class Wraps(Model):
    def configure_optimizers(self):
        return Wrapper(super().configure_optimizers())


@pytest.mark.parametrize("strategy", ["auto", "stoke_oss"])
def test_an_optimizer_that_wraps_another(run, strategy):
    assert_matches(plain()[0], run(fit, strategy, None, RECIPE, Wraps, callbacks=maskers()))


def test_a_digits_model_that_is_90_percent_sparse_reaches_90_percent():
    L.seed_everything(0)
    model, sparsity = Classifier(), Sparsity(0.9, "gmp", update_every=10)
    trainer = make_trainer("stoke_single", max_epochs=8, check_val_every_n_epoch=8, callbacks=[sparsity])
    trainer.fit(model, Digits(64))
    for layer in model.net[::2]:
        assert (layer.weight == 0).float().mean() == pytest.approx(0.9, abs=1e-3)
    print(f"accuracy {trainer.callback_metrics['accuracy']:.3f}")
    assert trainer.callback_metrics["accuracy"] >= 0.9


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [Sparsity(1)], "sparsity=1 is not valid"),
        (lambda: [Sparsity(0.5, "prune")], "'static', 'gmp', 'set', 'rigl'"),
        (lambda: [Sparsity(drop_fraction=0.1)], "`drop_fraction` has no effect with algorithm='static'"),
        (lambda: [Sparsity(0.5, "gmp", initial_sparsity=0.6)], "only prunes"),
        (lambda: [Sparsity(0.5, "set")], "would never change.*update_every=100.*step 9"),
        (lambda: [Sparsity(params="fc*")], r"'fc\*' in `params` matches nothing.*net\.head\.weight"),
        (lambda: [Sparsity(), SelectiveGrad("*features*")], r"both have a mask for \['net.features.weight'\]"),
        (lambda: [SelectiveGrad(mask=lambda *_: torch.ones(2).bool())], r"broadcasts to \(13, 7\).*shape \(2,\)"),
        (lambda: [SelectiveGrad(mask=new_rows, fraction=0.5)], "no effect beside `mask`"),
    ],
)
def test_bad_settings_are_refused_before_a_weight_changes(make, message):
    model = Model()
    with pytest.raises(ValueError, match=message):
        make_trainer("stoke_single", callbacks=make()).fit(model)
    assert_identical(snapshot(model.net), snapshot(Net()))
