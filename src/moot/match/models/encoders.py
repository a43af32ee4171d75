"""Runs the common transformer encoders from their safetensors, with no PyTorch.

The layers become an ONNX graph, which runs without the GIL. The table of token vectors is most of
a multilingual model, so it stays in its file, and only the rows that a text needs are read.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from moot.match.arrays import Floats
from moot.match.models.graph import Graph

ARCHITECTURES = ("bert", "roberta", "xlm-roberta", "mpnet", "modernbert")

_MASKED = -1e9
_MPNET_DISTANCE = 128


class Encoder:
    """A function from the ids of up to `length` tokens to their vectors."""

    def __init__(self, weights: Path, config: dict[str, Any], length: int) -> None:
        layers = _Layers(weights, config, length)
        output = layers.modernbert() if config["model_type"] == "modernbert" else layers.bert()
        self._session, self._by_length = layers.graph.session(output), layers.by_length
        # The file is opened afresh, so that the pages of the layers' weights are released.
        self._file = _open(weights)
        self._table = self._file.get_slice(layers.table)

    def __call__(self, ids: list[int]) -> Floats:
        inputs = {name: make(len(ids)) for name, make in self._by_length.items()}
        inputs["tokens"] = np.concatenate([self._table[n : n + 1] for n in ids])
        floats = {name: np.ascontiguousarray(each, np.float32) for name, each in inputs.items()}
        tokens: Floats = self._session.run(None, floats)[0]
        return tokens


def _open(weights: Path) -> Any:
    return safe_open(weights, "np")


class _Layers:
    """Adds an encoder's layers to a graph. A value has a row for each token."""

    def __init__(self, weights: Path, config: dict[str, Any], length: int) -> None:
        self.graph = Graph()  # Importing onnx also teaches numpy the type bfloat16.
        self.by_length: dict[str, Callable[[int], NDArray[Any]]] = {}
        self._file = _open(weights)
        self._config = config
        self._names = set(self._file.keys())
        tables = ("embeddings.word_embeddings.weight", "embeddings.tok_embeddings.weight")
        self.table = next((name for name in self._names if name.endswith(tables)), tables[0])
        self._prefix = self.table.rpartition("embeddings.")[0].rpartition("embeddings.")[0]
        self._width, self._heads = config["hidden_size"], config["num_attention_heads"]
        self._head = self._width // self._heads
        self._tokens = self.graph.input("tokens", "n", self._width)
        self._places = np.arange(length)

    def bert(self) -> str:
        """BERT, and the encoders that differ from it only in how they mark positions."""
        add, config = self.graph, self._config
        if (scheme := config.get("position_embedding_type", "absolute")) != "absolute":
            raise ValueError(f"Moot cannot do its {scheme} positions")
        first = 0 if config["model_type"] == "bert" else config.get("pad_token_id", 1) + 1
        positions = self._tensor("embeddings.position_embeddings.weight")[first:]
        if mpnet := config["model_type"] == "mpnet":
            bias = self._relative_bias()
        else:
            bias, positions = (
                "",
                positions + self._tensor("embeddings.token_type_embeddings.weight")[0],
            )
        self.by_length["positions"] = lambda n: positions[:n]
        x = add("Add", self._tokens, add.input("positions", "n", self._width))
        x = self._norm(x, "embeddings.LayerNorm")
        *projections, output, norm = (
            ("attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm")
            if mpnet
            else ("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm")
        )
        for number in range(config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            q, k, v = (self._split(self._linear(x, f"{layer}.attention.{p}")) for p in projections)
            attended = self._linear(self._attend(q, k, v, bias), f"{layer}.attention.{output}")
            x = self._norm(add("Add", x, attended), f"{layer}.attention.{norm}")
            inner = self._activate(self._linear(x, f"{layer}.intermediate.dense"), "hidden_act")
            x = add("Add", x, self._linear(inner, f"{layer}.output.dense"))
            x = self._norm(x, f"{layer}.output.LayerNorm")
        return x

    def modernbert(self) -> str:
        """ModernBERT: rotary positions, gated layers, and attention that is mostly local."""
        add, config = self.graph, self._config
        far = abs(self._places[:, None] - self._places) > config["local_attention"] // 2
        self.by_length["window"] = lambda n: _MASKED * far[:n, :n]
        window = add.input("window", "n", "n")
        near, whole = self._rotation("local", "sliding"), self._rotation("global", "full")
        x = self._norm(self._tokens, "embeddings.norm")
        for number in range(config["num_hidden_layers"]):
            layer, local = f"layers.{number}", number % config["global_attn_every_n_layers"]
            normed = self._norm(x, f"{layer}.attn_norm") if number else x
            q, k, v = (
                self._split(self._linear(normed, f"{layer}.attn.Wqkv", n, 3)) for n in range(3)
            )
            rotate = near if local else whole
            attended = self._attend(rotate(q), rotate(k), v, window if local else "")
            x = add("Add", x, self._linear(attended, f"{layer}.attn.Wo"))
            normed = self._norm(x, f"{layer}.mlp_norm")
            inner, gate = (self._linear(normed, f"{layer}.mlp.Wi", n, 2) for n in range(2))
            gated = add("Mul", self._activate(inner, "hidden_activation"), gate)
            x = add("Add", x, self._linear(gated, f"{layer}.mlp.Wo"))
        return self._norm(x, "final_norm")

    def _tensor(self, name: str) -> Floats:
        return np.asarray(self._file.get_tensor(self._prefix + name), np.float32)

    def _bias(self, name: str) -> list[Floats]:
        present = f"{self._prefix}{name}.bias" in self._names
        return [self._tensor(f"{name}.bias")] if present else []

    def _linear(self, x: str, name: str, part: int = 0, parts: int = 1) -> str:
        """Apply a linear layer, or one of the equal `parts` of its output."""
        x = self.graph.product(x, np.split(self._tensor(f"{name}.weight"), parts)[part])
        for bias in self._bias(name):
            x = self.graph("Add", x, np.split(bias, parts)[part])
        return x

    def _norm(self, x: str, name: str) -> str:
        epsilon = self._config.get("norm_eps") or self._config["layer_norm_eps"]
        scale = self._tensor(f"{name}.weight")
        return self.graph("LayerNormalization", x, scale, *self._bias(name), epsilon=epsilon)

    def _activate(self, x: str, setting: str) -> str:
        match self._config[setting]:
            case "gelu":
                return self.graph("Gelu", x)
            case "gelu_new" | "gelu_pytorch_tanh":
                return self.graph("Gelu", x, approximate="tanh")
            case "silu":
                return self.graph("Mul", x, self.graph("Sigmoid", x))
            case other:
                raise ValueError(f"Moot cannot do its {other} activation")

    def _split(self, x: str) -> str:
        """Give each attention head a matrix of its own."""
        heads = self.graph("Reshape", x, [-1, self._heads, self._head])
        return self.graph("Transpose", heads, perm=[1, 0, 2])

    def _attend(self, q: str, k: str, v: str, bias: str) -> str:
        add = self.graph
        scores = add("Mul", add("MatMul", q, add("Transpose", k, perm=[0, 2, 1])), self._head**-0.5)
        mixed = add("MatMul", add("Softmax", add("Add", scores, bias) if bias else scores), v)
        return add("Reshape", add("Transpose", mixed, perm=[1, 0, 2]), [-1, self._width])

    def _relative_bias(self) -> str:
        """MPNet's bias by distance: a bucket for each short one, then buckets on a log scale."""
        table = self._tensor("encoder.relative_attention_bias.weight").T
        ahead, half = self._places - self._places[:, None], table.shape[1] // 2
        distance, exact = abs(ahead), half // 2
        scale = np.log2(np.maximum(distance, 1) / exact) / np.log2(_MPNET_DISTANCE / exact)
        far = np.minimum(exact + (scale * (half - exact)).astype(int), half - 1)
        buckets = half * (ahead > 0) + np.where(distance < exact, distance, far)
        self.by_length["bias"] = lambda n: table[:, buckets[:n, :n]]
        return self.graph.input("bias", self._heads, "n", "n")

    def _rotation(self, reach: str, layer_type: str) -> Callable[[str], str]:
        """Return a function that applies rotary positions to the heads' matrices."""
        add, config, half = self.graph, self._config, self._head // 2
        base = config.get(f"{reach}_rope_theta")
        base = base or config["rope_parameters"][f"{layer_type}_attention"]["rope_theta"]
        angles = self._places[:, None] * float(base) ** (-np.arange(half) / half)
        cosines, sines = np.tile(np.cos(angles), 2), np.hstack([-np.sin(angles), np.sin(angles)])
        self.by_length[f"{reach}-cos"] = lambda n: cosines[:n]
        self.by_length[f"{reach}-sin"] = lambda n: sines[:n]
        cos, sin = (add.input(f"{reach}-{each}", "n", self._head) for each in ("cos", "sin"))

        def rotate(x: str) -> str:
            halves = add("Slice", x, [half], [2 * half], [2]), add("Slice", x, [0], [half], [2])
            return add("Add", add("Mul", x, cos), add("Mul", add("Concat", *halves, axis=2), sin))

        return rotate
