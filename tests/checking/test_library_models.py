"""`from_pretrained` with an empty cache, and Lightning modules with no forward. `make trainers` installs both."""

import os

import pytest
from command import torchdoctor, write_files

pytestmark = pytest.mark.slow
CLASSIFIER = """
from torch import nn
from transformers import {loader}

class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = {loader}.from_pretrained({name!r}, num_hidden_layers=1)
        self.head = nn.Linear(self.body.config.hidden_size, 2)

    def forward(self, input_ids, attention_mask):
        return self.head(self.body(input_ids, attention_mask).pooler_output)
"""
STEPS_ONLY = """
import lightning
import torch
from torch import nn

class Plain(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(12, 4)

    def training_step(self, batch, batch_idx):
        x, y = batch
        self.log("loss", loss := nn.functional.cross_entropy(self.net(x), y))
        return loss

class Weighted(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.weights = nn.Linear(12, 4), torch.ones(4)

    def training_step(self, batch):
        x, y = batch
        return nn.functional.cross_entropy(self.net(x), y, weight=self.weights)

class Manual(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.automatic_optimization = nn.Linear(12, 4), False

    def training_step(self, batch):
        self.optimizers().step()

class Stepless(lightning.LightningModule):
    pass
"""


def checked(folder, loader, name, source=CLASSIFIER):
    write_files(folder, {"model.py": source.format(loader=loader, name=name)})
    environment = {**os.environ, "HF_HOME": str(folder / "cache"), "HF_HUB_CACHE": str(folder / "cache")}
    report = torchdoctor("check", "model.py", "--format", "json", cwd=folder, env=environment).json
    assert {found["severity"] for found in report["findings"]} <= {"note"}  # it gives BERT no mask
    return report["targets"][0]


@pytest.mark.parametrize("loader", ["AutoModel", "BertModel"])
def test_the_checkpoint_that_the_defaults_describe(loader, tmp_path):
    target = checked(tmp_path, loader, "bert-base-uncased")
    assert (target["status"], target["parameters"]) == ("checked", 31_517_186), target["reason"]
    assert any("the defaults of `BertConfig`" in note for note in target["notes"])


def test_a_checkpoint_is_guessed(tmp_path):
    source = CLASSIFIER.replace("(self):", "(self, model_name):").replace("{name!r}", "model_name")
    assert checked(tmp_path, "AutoModel", None, source)["status"] == "checked"


def test_any_other_needs_its_config(tmp_path):
    target = checked(tmp_path, "AutoModel", "bert-large-uncased")
    assert target["status"] == "not_checked" and "hf download bert-large-uncased config.json" in target["reason"]


def test_a_config_is_enough(tmp_path):
    write_files(tmp_path, {"tiny/config.json": '{"model_type": "bert", "hidden_size": 24, "vocab_size": 50}'})
    assert checked(tmp_path, "AutoModel", "tiny")["status"] == "checked"


def test_a_training_step_stands_in_for_forward(tmp_path):
    write_files(tmp_path, {"model.py": STEPS_ONLY})
    report = torchdoctor("check", "model.py", "--format", "json", cwd=tmp_path).json
    statuses = {target["name"]: target["status"] for target in report["targets"]}
    assert statuses == {"Plain": "checked", "Weighted": "checked", "Manual": "not_checked", "Stepless": "not_checked"}
    assert "torchdoctor run" in report["targets"][2]["reason"]
    assert [(found["rule"], found["line"]) for found in report["findings"]] == [("unregistered-tensor", 19)]
