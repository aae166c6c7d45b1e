"""Published training scripts, unmodified, on small made-up data. The folder `CHECKOUTS` holds them."""

import os
import pickle
import shutil
import struct
from pathlib import Path

import numpy
import pytest
from command import torchdoctor

pytestmark = pytest.mark.slow
SMALL_GPT = "--n_layer=2 --n_head=2 --n_embd=32 --block_size=16 --eval_iters=4 --eval_interval=5 --dropout=0.1"
SMALL_WORDS = "--accel --data ../text --emsize 16 --nhid 16 --epochs 2"
SCRIPTS = [
    ("examples/mnist/main.py", "--batch-size 8"),
    ("examples/mnist_rnn/main.py", "--accel --batch-size 8"),
    ("examples/vae/main.py", "--batch-size 20"),
    ("examples/siamese_network/main.py", "--batch-size 8 --test-batch-size 20"),
    ("examples/dcgan/main.py", "--accel --dataset fake --batchSize 8 --ngf 8 --ndf 8"),
    ("examples/regression/main.py", ""),
    ("examples/word_language_model/main.py", SMALL_WORDS),
    ("examples/word_language_model/main.py", f"{SMALL_WORDS} --model Transformer --use-optimizer --lr 0.001"),
    ("nanoGPT/train.py", f"--dataset=tiny --gradient_accumulation_steps=2 {SMALL_GPT}"),
    ("nanoGPT/train.py", f"--dataset=tiny --gradient_accumulation_steps=1 --dtype=float16 {SMALL_GPT}"),
]


@pytest.fixture(scope="module")
def checkouts(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("public"), numpy.random.default_rng(0)
    for name in "examples", "nanoGPT":
        shutil.copytree(Path(os.environ["CHECKOUTS"], name), root / name, ignore=shutil.ignore_patterns(".git"))
    digits, text, tokens = root / "examples/data/MNIST/raw", root / "examples/text", root / "nanoGPT/data/tiny"
    for folder in digits, text, tokens, root / "examples/vae/results":
        folder.mkdir(parents=True, exist_ok=True)
    for part, count in ("train", 400), ("t10k", 40):
        images, labels = random.bytes(count * 28 * 28), bytes(index % 10 for index in range(count))
        (digits / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, count, 28, 28) + images)
        (digits / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, count) + labels)
    for part in "train", "valid", "test":
        (text / f"{part}.txt").write_text(" ".join(f"w{word}" for word in random.integers(50, size=3000)))
    for part in "train", "val":
        random.integers(50, size=3000, dtype=numpy.uint16).tofile(tokens / f"{part}.bin")
    (tokens / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 50}))
    return root


@pytest.mark.parametrize(("script", "arguments"), SCRIPTS)
def test_no_false_alarm(script, arguments, checkouts):
    path, before = checkouts / script, sorted(checkouts.rglob("*"))
    result = torchdoctor("run", path.name, "--steps", 12, "--format", "json", "--", *arguments.split(), cwd=path.parent)
    (target,) = result.json["targets"]
    found = [(finding["severity"], finding["rule"]) for finding in result.json["findings"]]
    found = [each for each in found if each != ("note", "starved-device")]  # it follows the machine's load
    # Only names say that this script puts its steps first.
    expected = [("note", "sequence-first")] if "Transformer" in arguments else []
    assert (target["status"], found) == ("checked", expected), (target["reason"], result.err[-2000:])
    assert not [note for note in target["notes"] if "could not" in note]
    assert target["run"]["counted_by"] == "update" and len(target["run"]["steps"]) >= 8
    assert sorted(checkouts.rglob("*")) == before
