"""What a file's source says about precision and about mps."""

import pytest

from torchdoctor.source import environment, precisions

FALLBACK = "PYTORCH_ENABLE_MPS_FALLBACK"


@pytest.mark.parametrize(
    ("source", "dtypes"),
    [
        ("torch.autocast('cuda')", {"float16"}),
        ("amp.autocast(enabled=use_amp)", {"float16"}),
        ("torch.autocast(device, torch.bfloat16)", {"bfloat16"}),
        ("t = torch.bfloat16 if new else torch.float16; autocast('cuda', dtype=t)", {"float16", "bfloat16"}),
        ("L.Trainer(precision='bf16-mixed')", {"bfloat16"}),
        ("pl.Trainer(precision=16)", {"float16"}),
        ("TrainingArguments(fp16=True, bf16=False)", {"float16"}),
        ("Accelerator(mixed_precision='bf16')", {"bfloat16"}),
        ("torch.autocast('cuda', enabled=False)", set()),
        ("torch.cuda.amp.autocast(False)", set()),
        ("torch.autocast('cpu')", set()),
        ("torch.autocast('cuda', dtype=torch.float32); x.half()", set()),
        ("torch.set_printoptions(precision=16)", set()),
        ("x.dtype == torch.float16  # autocast", set()),
    ],
)
def test_the_precisions_that_a_file_asks_for(source, dtypes, tmp_path):
    (file := tmp_path / "train.py").write_text(source)
    assert precisions.autocast_in(str(file)) == dtypes


@pytest.mark.parametrize(
    ("source", "in_time"),
    [
        (f"import os\nos.environ['{FALLBACK}'] = '1'\nimport torch", True),
        (f"import os\nif mac:\n    os.environ.setdefault('{FALLBACK}', '1')\nfrom torch import nn", True),
        (f"import os, torch\nos.environ['{FALLBACK}'] = '1'", False),
        (f"from torchvision import models\ndef main():\n    os.environ['{FALLBACK}'] = '1'", False),
        (f"os.environ['{FALLBACK}'] = '0'\nimport torch", None),
        (f"print(os.environ.get('{FALLBACK}', '1'))", None),
    ],
)
def test_the_fallback_counts_only_before_torch_loads(source, in_time, tmp_path):
    (file := tmp_path / "train.py").write_text(source)
    assert environment.is_set_before_torch(str(file), FALLBACK) is in_time
