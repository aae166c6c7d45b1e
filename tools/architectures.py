"""Small members of many model families, each as the file that a user would write."""

from pathlib import Path

TORCHVISION = """
alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet mnasnet0_5 mobilenet_v2
mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t
swin_v2_t video.mc3_18 video.r2plus1d_18 video.r3d_18
"""
TIMM = """
coat_lite_tiny convit_tiny convmixer_768_32 convnext_atto convnextv2_atto crossvit_tiny_240 cs3darknet_focus_s
deit_tiny_patch16_224 dla46_c dpn68 edgenext_xx_small efficientvit_b0 efficientvit_m0 ese_vovnet19b_dw fastvit_t8
fbnetc_100 focalnet_tiny_srf gernet_s ghostnet_050 ghostnetv2_100 hardcorenas_a hgnetv2_b0 inception_next_atto
lcnet_035 legacy_seresnet18 levit_128s mambaout_femto mixnet_s mobilenetv4_conv_small mobileone_s0 mobilevit_xxs
mobilevitv2_050 pit_ti_224 poolformer_s12 pvt_v2_b0 repghostnet_050 repvgg_a0 repvit_m0_9 res2net50_48w_2s resnest14d
resnet10t rexnet_100 selecsls42 semnasnet_050 skresnet18 starnet_s050 test_byobnet test_efficientnet test_nfnet
test_vit tinynet_e visformer_tiny xcit_nano_12_p16_224
"""
TEXT = """
albert bert big_bird biogpt bloom camembert codegen convbert deberta deberta-v2 distilbert electra ernie falcon gemma
gpt2 gpt_bigcode gpt_neox granite llama mistral mobilebert mpnet olmo opt phi qwen2 qwen3 roberta roformer stablelm
starcoder2 xlm-roberta
"""
VISION = """
beit deit dinov2 vit
"""
_SMALL = "hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64"
_FOR_TEXT = "vocab_size=100, pad_token_id=0, num_key_value_heads=4"
_EXTRA = {"codegen": "rotary_dim=4", "convbert": "embedding_size=32", "gemma": "head_dim=8"}


def write_files(folder: Path) -> list[Path]:
    sources = {
        ("torchvision", name): f"import torchvision\n\nmodel = torchvision.models.{name}()"
        for name in TORCHVISION.split()
    }
    sources |= {("timm", name): f"import timm\n\nmodel = timm.create_model({name!r})" for name in TIMM.split()}
    for name in *TEXT.split(), *VISION.split():
        sizes = ", ".join(
            filter(None, (_SMALL, _FOR_TEXT if name in TEXT.split() else "image_size=32", _EXTRA.get(name)))
        )
        sources["transformers", name] = (
            "from transformers import AutoConfig, AutoModel\n\n"
            f"model = AutoModel.from_config(AutoConfig.for_model({name!r}, {sizes}))"
        )
    for (library, name), source in sources.items():
        (folder / f"of_{library}").mkdir(exist_ok=True)
        (folder / f"of_{library}" / f"{name.replace('.', '_')}_model.py").write_text(source + "\n")
    return sorted(folder.iterdir())
