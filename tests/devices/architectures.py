"""Train small versions of sixteen published architectures, and write their losses and whatever the simulator found.

python architectures.py cpu|cuda|mps OUTCOMES.json [NAME]
"""

import json
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import timm
import torch
import torchvision
import transformers
from device_driver import observe

STEPS = 4
TEXT = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2}
ATTENTION = {**TEXT, "intermediate_size": 64, "num_attention_heads": 4}


def classifier(build, size=32):
    def loss(model, device):
        images, labels = torch.randn(2, 3, size, size).to(device), torch.tensor([1, 3]).to(device)
        return torch.nn.functional.cross_entropy(model(images), labels)

    return lambda: (build(num_classes=5), loss)


def from_timm(name, size=32, **options):
    return classifier(lambda num_classes: timm.create_model(name, num_classes=num_classes, **options), size)


def swin(num_classes):
    return torchvision.models.SwinTransformer([4, 4], 16, [2, 2], [2, 4], [4, 4], num_classes=num_classes)


def faster_rcnn():
    def loss(model, device):
        target = {"boxes": torch.tensor([[8.0, 8, 48, 56]]).to(device), "labels": torch.tensor([1]).to(device)}
        return sum(model([image.to(device) for image in torch.rand(2, 3, 64, 64)], [target, target]).values())

    build = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn
    return build(weights_backbone=None, num_classes=3, min_size=64, max_size=64, rpn_post_nms_top_n_train=16), loss


def language_model(name, **config):
    def loss(model, device):
        tokens, mask = torch.randint(3, 64, (2, 12)), torch.arange(12) < torch.tensor([[12], [9]])
        return model(tokens.to(device), attention_mask=mask.long().to(device), labels=tokens.to(device)).loss

    def build():
        kind = getattr(transformers, name)
        return kind(kind.config_class(**config)), loss

    return build


def wav2vec2():
    def loss(model, device):
        return model(torch.randn(2, 1600).to(device), labels=torch.randint(1, 64, (2, 5)).to(device)).loss

    layers = {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 3), "num_conv_pos_embedding_groups": 4}
    return transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**ATTENTION, **layers, layerdrop=0.0)), loss


ARCHITECTURES = {
    "ResNet": classifier(torchvision.models.resnet18),
    "MobileNet": classifier(torchvision.models.mobilenet_v3_small),
    "ShuffleNet": classifier(torchvision.models.shufflenet_v2_x0_5),
    "Swin": classifier(swin),
    "Faster R-CNN": faster_rcnn,
    "ViT": from_timm("vit_tiny_patch16_224", img_size=32, depth=2),
    "ConvNeXt": from_timm("convnext_atto"),
    "EfficientNet": from_timm("efficientnet_b0"),
    "LeViT": from_timm("levit_128s", 64, img_size=64),
    "BERT": language_model("BertForMaskedLM", **ATTENTION),
    "GPT-2": language_model("GPT2LMHeadModel", vocab_size=64, n_embd=32, n_layer=2, n_head=4),
    "Llama": language_model("LlamaForCausalLM", **ATTENTION, num_key_value_heads=2),
    "T5": language_model(
        "T5ForConditionalGeneration", vocab_size=64, d_model=32, d_ff=64, num_layers=2, decoder_start_token_id=0
    ),
    "Mixtral": language_model("MixtralForCausalLM", **ATTENTION, num_key_value_heads=2, num_local_experts=4),
    "Mamba": language_model("MambaForCausalLM", **TEXT, state_size=4),
    "Wav2Vec2": wav2vec2,
}


def train(build, device):
    transformers.set_seed(0)
    model, loss_of = build()
    # The same arithmetic everywhere: CUDA's default, foreach, rounds differently.
    optimizer, losses = torch.optim.AdamW(model.to(device).train().parameters(), lr=1e-4, foreach=False), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := loss_of(model, device)).backward()
        optimizer.step()
        losses.append(loss.item())
    # torchvision has no autocast kernels for mps, so there its detection operators are handed mixed dtypes.
    if device == "cpu" or (device == "mps" and build is faster_rcnn):
        return {"losses": losses}
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(device, enabled=device == "cuda")
    optimizer.zero_grad()
    with torch.autocast(device):
        loss = loss_of(model, device)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    return {"losses": losses, "under autocast": loss.item()}


def main(device, output, only=""):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        faults = list if device == "cpu" else observe(device, True, folder)
        for name, build in ARCHITECTURES.items():
            if only in name:
                try:
                    outcomes[name] = train(build, device)
                except Exception:
                    outcomes[name] = {"error": traceback.format_exc()[-2000:]}
                outcomes[name]["faults"] = faults()
    Path(output).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
