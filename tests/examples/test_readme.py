"""The commands that no other test takes from the README are parsed, since other tests train with their parts."""

import os

import yaml

from tests.support.examples import commands, execute
from tests.support.scripts import ROOT


def trainer_of(*words):
    return yaml.safe_load("\n".join(execute(ROOT, *words, "--print_config")))["trainer"]


def test_later_settings_override_earlier_ones():
    precisions = [trainer_of(*words)["precision"] for words in commands("Backends")]
    assert precisions == ["stoke_apex", "bf16-mixed", "stoke_bf16"]


def test_each_launcher_gets_its_variables_and_a_trainer_of_two_nodes():
    strategies = []
    for words in commands("Two nodes"):
        start = words.index("-m")
        launcher = ROOT / words[start - 1]
        assert words[0] == "sbatch" or os.access(launcher, os.X_OK)
        text, given = launcher.read_text(), {word.partition("=")[0] for word in words[:start] if "=" in word}
        assert text.count(":?") == len(given) and all(f"${{{name}:?" in text for name in given)
        trainer = trainer_of(*words[start + 1 :])
        assert (trainer["num_nodes"], trainer["devices"]) == (2, 1)
        strategies.append(trainer["strategy"])
    assert strategies == ["stoke_oss_sddp", "stoke_horovod", "stoke_oss_sddp"]
