"""Sentence embeddings from a small ONNX model, on one CPU thread."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy
from numpy.typing import NDArray

REPOSITORY = "Xenova/all-MiniLM-L6-v2"  # sentence-transformers' model as ONNX; Apache-2.0
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
FILES = ("tokenizer.json", "onnx/model_quantized.onnx")  # 24 MB
MOST_TOKENS = 64  # the time grows with them, and a reason or a finding begins with its point

Vectors = NDArray[numpy.float32]


class Embedder(Protocol):
    name: str  # vectors are stored under it

    def __call__(self, texts: Sequence[str]) -> Vectors:
        """One unit vector for each text."""


class SentenceModel:
    def __init__(self, tokenizer: Path, weights: Path) -> None:
        import onnxruntime
        from tokenizers import Tokenizer

        self.name = f"{REPOSITORY}@{tokenizer.parent.name[:12]}"
        self._tokenizer = Tokenizer.from_file(str(tokenizer))
        self._tokenizer.enable_truncation(MOST_TOKENS)
        self._tokenizer.no_padding()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(str(weights), options, ["CPUExecutionProvider"])

    def __call__(self, texts: Sequence[str]) -> Vectors:
        """One at a time: the model quantises by batch, so a text's vector would depend on its neighbours."""
        return numpy.stack([self._embed(text) for text in texts])

    def _embed(self, text: str) -> Vectors:
        ids = numpy.array([self._tokenizer.encode(_without_numbers(text)).ids], numpy.int64)
        inputs = {"input_ids": ids, "attention_mask": numpy.ones_like(ids), "token_type_ids": numpy.zeros_like(ids)}
        mean = self._session.run(None, inputs)[0][0].mean(axis=0)
        return mean / numpy.linalg.norm(mean)


def _without_numbers(text: str) -> str:
    """Sizes and line numbers take many tokens, and say nothing of the kind of trouble."""
    return re.sub(r"\b\d[\d,.]*\b|[\ud800-\udfff]", " ", text[:4000])


def sentence_model(download: bool = False) -> SentenceModel | None:
    """The model from the Hugging Face cache, or None without its extra, or if it cannot or may not be fetched."""
    paths = []
    try:
        import huggingface_hub

        for name in FILES:
            cached = huggingface_hub.try_to_load_from_cache(REPOSITORY, name, revision=REVISION)
            if not isinstance(cached, str) and not download:
                return None
            paths.append(Path(huggingface_hub.hf_hub_download(REPOSITORY, name, revision=REVISION)))
        return SentenceModel(*paths)
    except Exception:  # the hub's client, the tokenizer and onnxruntime share no narrower class
        return None
