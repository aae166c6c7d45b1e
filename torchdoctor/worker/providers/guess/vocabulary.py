"""What argument names usually mean."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Scale:
    """One consistent set of sizes. Later ones satisfy more constraints: equal widths, more divisors, oddness."""

    channels_in: int
    features_in: int
    width: int
    classes: int
    image: int
    patch: int
    heads: int
    list_length: int


SCALES = (
    Scale(channels_in=3, features_in=16, width=32, classes=10, image=32, patch=4, heads=4, list_length=4),
    Scale(channels_in=32, features_in=32, width=32, classes=32, image=32, patch=4, heads=1, list_length=2),
    Scale(channels_in=96, features_in=96, width=96, classes=10, image=64, patch=8, heads=2, list_length=3),
    Scale(channels_in=3, features_in=256, width=256, classes=10, image=224, patch=16, heads=8, list_length=5),
    Scale(channels_in=3, features_in=3, width=3, classes=3, image=27, patch=3, heads=1, list_length=3),
)

VOCABULARY = 100
_COUNT = r"(n|num|nb|no|number_of)_?"
_NUMBERS: list[tuple[str, Callable[[Scale], float]]] = [
    (r".*drop.*|dp(_.*)?|p|.*_(p|prob|probability)|.*smoothing", lambda _: 0.1),
    (r".*((?<!st)eps|epsilon)", lambda _: 1e-5),
    (r".*log.*_min|min_log.*", lambda _: -5),
    (r".*_(min|low)|lr|.*_lr|learning_rate|.*(decay|std|init\w*_range)", lambda _: 0.01),
    (r".*(momentum|alpha|beta(\d|_\w+)?|gamma|lambda|lamb|lam|tau|temperature|temp|sigma|margin|threshold|slope|coef\w*)",
     lambda _: 0.5),
    (r"(mask|keep).*_(ratio|rate)", lambda _: 0.5),
    (r".*(pad\w*_(idx|id|index|token\w*)|ignore_index|pad_?idx)|seed|.*rank|gpu|.*_id|.*_idx|index|idx", lambda _: 0),
    (r".*(stride|dilation|groups?|ngpu|world_size|padding)s?|pad|s", lambda _: 1),
    (r".*(kernel|filter_size|k_?size|window).*|k|ks", lambda _: 3),
    (r"(?!.*head_?(dim|size|width)|(d|dim)_.*).*heads?(_num|_count)?|h", lambda scale: scale.heads),
    (r".*patch_?(size|height|width|len)", lambda scale: scale.patch),
    (r".*(img|image|im|pic)_?(size|height|width|res\w*|dim)|.*resolution|height", lambda scale: scale.image),
    (r".*batch_?(size)?|bs|bsz", lambda _: 3),
    (r".*(vocab|token|word|alphabet|symbol|char|user|item|embeddings|dict).*(?<!_dim)(?<!emb_size)|v",
     lambda _: VOCABULARY),
    (r".*(seq\w*|len|length|positions?|position_embeddings|block_size|ctx|context\w*|timesteps|horizon)", lambda _: 64),
    (r"(?!.*(size|dim|width|unit)).*(layer|block|depth|level|stack|repeat|stage|step|iter|hop|scale|factor|ratio|mult|"
     r"(en|de)coders?|expan|reduction|top_?k|order|degree).*|n|r", lambda _: 2),
    (r".*experts?", lambda _: 4),
    (rf".*(class|label|categor|action|tag).*|{_COUNT}cls", lambda scale: scale.classes),
    (r"(\w+_)?(in|input|img|image)_?(channels?|chans?|chs?|c|nc|planes)|c_?in|nc|c1|channels?_(in|img)",
     lambda s: s.channels_in),
    (rf"({_COUNT}|d_|dim_)?(in|inp|input|inputs|obs|state)(_?(features?|feats?|size|dims?))?", lambda s: s.features_in),
]  # fmt: skip
_SETTINGS = re.compile(r"(\w+_)?(configs?|cfgs?|conf|args|opts?|options|params|hparams|hps|hp|settings)")
_FLAG = re.compile(
    r"(use|is|has|with|do|add|return|apply|enable|no|need|share|tie)_.*|.*_first|"
    r"(.*_)?(bias|bidirectional|bidir|pretrained|residual|causal|affine|inplace|verbose|training|bn|cuda|bilinear)"
)


def number_for(name: str, scale: Scale) -> float:
    return scale.width if (number := known_number(name, scale)) is None else number


def known_number(name: str, scale: Scale) -> float | None:
    lowered = name.lower().strip("_")
    return next((value(scale) for pattern, value in _NUMBERS if re.fullmatch(pattern, lowered)), None)


def is_interval(name: str) -> bool:
    return bool(re.fullmatch(r"(.*_)?(bounds|range|limits|betas)", name.lower()))


def is_settings(name: str) -> bool:
    return bool(_SETTINGS.fullmatch(name.lower()))


def is_flag(name: str) -> bool:
    return bool(_FLAG.fullmatch(name.lower()))


Role = Literal["mask", "lengths", "labels", "time", "state", "adjacency", "edges", "tokens", "image", "number", "any"]
_ROLES: list[tuple[str, Role]] = [
    (r".*mask.*|.*padding|is_pad.*", "mask"),
    (r"(.*_)?(len|lens|length|lengths|seqlens?)", "lengths"),
    (r"edge_index|edges", "edges"),
    (r"(batch|dataloader|layer)_(idx|nb)", "number"),
    (r"adj.*|a|a_hat|laplacian", "adjacency"),
    (r"(.*_)?(labels?|targets?|gt|truth|true|class|classes)|y", "labels"),
    (r"t|time|times|timesteps?|time_steps?|sigma|noise_level", "time"),
    (r"(prev_|last_|init_|initial_)?(hiddens?|hidden_state|[hc](x|_?0|_prev)|hc|cell|states?|carry)", "state"),
    (r".*(token|_ids?|word|char|sentence|text|caption|indices).*|ids?|idx|users?|items?", "tokens"),
    (r".*(img|image|pixel|frame|photo|picture).*", "image"),
    (r"(n|num|max)_.*|.*_(size|ratio|rate|prob|scale)|temperature|alpha|beta|steps?|epoch|start_pos|depth", "number"),
]


def role_of(name: str) -> Role:
    return next((role for pattern, role in _ROLES if re.fullmatch(pattern, name.lower())), "any")
