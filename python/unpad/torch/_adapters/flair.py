"""Flair's character language models, which run over the spaces that pad a batch of sentences.

A language model's own methods return the padding's outputs too, so they stay. `FlairEmbeddings` never reads those.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._call import State
from .adapter import Adapter, Declined, Draw, layer_obstacle, require_cpu, require_no_dropout

_EMBEDDINGS = "flair.embeddings.token"
_MODELS = "flair.models.language_model"


def _view(module: nn.Module, **attributes: object) -> Any:
    """An object that is `module` in all but `attributes`, so that the module itself never changes."""
    view = object.__new__(type(module))
    vars(view).update(vars(module), **attributes)
    return view


def _represent(model: Any, strings: Sequence[str], start_marker: str, end_marker: str, *arguments: object) -> Any:
    """The model's own `get_representation`, which calls the layer for one chunk of time after another."""
    remaining = torch.tensor([len(start_marker) + len(string) + len(end_marker) for string in strings], device="cpu")
    outputs: list[Tensor] = []

    def run_chunk(x: Tensor, state: State) -> Any:
        lengths = remaining.clamp(0, len(x))
        remaining.sub_(len(x))
        return model.rnn(x, state, lengths=lengths)

    def forward(*inputs: object, **options: object) -> tuple[Tensor, State]:
        """Keeps the output from the library, which would copy it even if there is only one chunk."""
        output, state = _view(model, rnn=run_chunk).forward(*inputs, **options)
        outputs.append(output)
        return output[:0], state

    _view(model, forward=forward).get_representation(strings, start_marker, end_marker, *arguments)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _overruns(embeddings: Any, sentence: Any) -> bool:
    """Whether its tokens end after its text does, as when the last is white space. Flair then reads the padding."""
    text = sentence.to_tokenized_string() if embeddings.tokenized_lm else sentence.to_plain_string()
    gaps = sum(embeddings.tokenized_lm or token.whitespace_after > 0 for token in sentence.tokens[:-1])
    return bool(sum(len(token.text) for token in sentence.tokens) + gaps > len(text))


def _add_embeddings(embeddings: Any, sentences: Sequence[object]) -> Any:
    model = embeddings.lm
    require_cpu(model.encoder.weight)
    require_no_dropout(model.rnn)
    if any(_overruns(embeddings, sentence) for sentence in sentences):
        raise Declined("a sentence's tokens end after its text, where Flair reads the padding")
    unpadded = _view(model, get_representation=lambda *arguments: _represent(model, *arguments))
    own = sys.modules[_EMBEDDINGS].FlairEmbeddings._add_embeddings_internal
    return own(_view(embeddings, lm=unpadded), sentences)


def _obstacle(embeddings: Any) -> str | None:
    model, stock = embeddings.lm, sys.modules[_MODELS].LanguageModel
    for name in ("forward", "get_representation"):
        if name in vars(model) or getattr(type(model), name) is not getattr(stock, name):
            return f"its language model overrides {name}"
    if reason := layer_obstacle("language model's layer", model.rnn):
        return reason
    return "its language model is bidirectional" if model.rnn.bidirectional else None


def _probe(embeddings: Any, _draw: Draw) -> object:
    sentences = [sys.modules["flair.data"].Sentence(words) for words in (["a"], ["To", "be", "?"], ["in", "it"])]
    embeddings.chars_per_chunk = 4
    embeddings._add_embeddings_internal(sentences)
    return [token.get_embedding() for sentence in sentences for token in sentence]


ADAPTERS = {
    f"{_EMBEDDINGS}.FlairEmbeddings": Adapter(
        "_add_embeddings_internal", _add_embeddings, _probe, _obstacle, is_rebuilt=True
    )
}
