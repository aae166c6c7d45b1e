"""Recognise attention in a recording, whether torch's own or written by hand."""

from torchdoctor.worker.analyses.recording import RECURRENT, VIEWS, Node, Recording, reach

FUSED = {"scaled_dot_product_attention", "multi_head_attention_forward"}
PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}
MASKING = {"masked_fill", "where", "add", "sub", "mul", "setitem", "index_put", "baddbmm", *FUSED}
ON_SCORES = VIEWS | {"masked_fill", "where", "add", "sub", "mul", "div", "dropout", "tril", "triu", "setitem"}


def attentions(recording: Recording) -> list[Node]:
    """Each fused call, and each softmax between two products."""
    return [node for node in recording.nodes if node.name in FUSED or (node.name == "softmax" and by_hand(node))]


def by_hand(softmax: Node) -> list[Node]:
    """The calls from the scores to the weights, if these are attention's."""
    if softmax.value is None or softmax.value.dim() < 3 or softmax.value.shape[-2] < 2:
        return []
    before = reach(
        [softmax],
        lambda n: [
            p
            for p in n.parents
            if p.sources and _is_like(p, softmax) and n.name not in PRODUCTS and p.name in ON_SCORES | PRODUCTS
        ],
    )
    after = reach([softmax], lambda n: [user for user in n.users if user.name in ON_SCORES and _is_like(user, softmax)])
    is_scored = any(node.name in PRODUCTS for node in before)
    return before + after[1:] if is_scored and any(u.name in PRODUCTS for n in after for u in n.users) else []


def _is_like(node: Node, scores: Node) -> bool:
    return node.value is not None and node.value.numel() == scores.value.numel()


def mixes_steps(node: Node) -> bool:
    return node.name in FUSED | RECURRENT or (node.name == "softmax" and bool(by_hand(node)))
