"""Train a part-of-speech tagger on CoNLL-U files, and print its test accuracy and training time.

    python examples/tag_words.py en_ewt-ud-train.conllu en_ewt-ud-test.conllu [--plain] [--autocast] [--layer-norm]

The model is ordinary PyTorch, and one line accelerates it. `--plain` leaves that line out.
`--layer-norm` replaces both LSTMs by a layer-normalised one with recurrent dropout, which PyTorch does not have.
It runs through `unpad.torch.scan`, or with `--plain` in a loop over the steps.

Any Universal Dependencies treebank will do, as text or compressed with xz. The documented figures are for
UD English-EWT (https://github.com/UniversalDependencies/UD_English-EWT, CC BY-SA 4.0), annotated by
Natalia Silveira, Timothy Dozat, Sebastian Schuster and the others named in its README.
"""

import argparse
import lzma
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import unpad.torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence
from tqdm import tqdm

Sentence = list[tuple[str, str]]
"""Each word with its tag."""

UNKNOWN = 0
BATCH = 32
# Web addresses run to hundreds of characters. A word's ends tell its tag.
KEPT_AT_EACH_END = 12
RECURRENT_DROPOUT = 0.1
STOCK_BILSTM = partial(nn.LSTM, bidirectional=True)


def read_sentences(path: Path) -> list[Sentence]:
    sentences: list[Sentence] = [[]]
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            fields = line.rstrip("\n").split("\t")
            if not line.strip():
                sentences.append([])
            elif not line.startswith("#") and (len(fields) != 10 or not fields[1]):
                raise ValueError(f"{path}:{number} is not CoNLL-U, which has ten fields between tabs.")
            # Ranges such as 3-4 and empty nodes such as 8.1 are not words.
            elif fields[0].isdigit():
                sentences[-1].append((fields[1], fields[3]))
    if not any(sentences):
        raise ValueError(f"{path} has no sentences.")
    return [sentence for sentence in sentences if sentence]


def numbered(items: Iterable[str], least_count: int) -> dict[str, int]:
    common = [item for item, count in Counter(items).items() if count >= least_count]
    return {item: number for number, item in enumerate(common, UNKNOWN + 1)}


class Batch(NamedTuple):
    words: PackedSequence
    spellings: PackedSequence
    """One sequence of characters for each row of `words.data`."""
    tags: Tensor
    """One for each row of `words.data`."""


class Vocabulary:
    def __init__(self, sentences: list[Sentence]) -> None:
        words, tags = zip(*(token for sentence in sentences for token in sentence), strict=True)
        # What occurs once stays unknown, so that the model learns what to do with the unknown.
        self.words = numbered(map(str.lower, words), 2)
        self.characters = numbered("".join(words), 2)
        self.tags = numbered(tags, 1)

    def spelling(self, word: str) -> list[int]:
        ends = word[:KEPT_AT_EACH_END] + word[KEPT_AT_EACH_END:][-KEPT_AT_EACH_END:]
        return [self.characters.get(character, UNKNOWN) for character in ends]

    def encode(self, sentence: Sentence) -> Tensor:
        """`[words, 3 + longest spelling]`: each word's number, tag and length, then its characters."""
        rows = []
        for word, tag in sentence:
            spelling = self.spelling(word)
            numbers = [self.words.get(word.lower(), UNKNOWN), self.tags.get(tag, UNKNOWN), len(spelling)]
            rows.append(numbers + spelling + [UNKNOWN] * (2 * KEPT_AT_EACH_END - len(spelling)))
        return torch.tensor(rows)


def collate(sentences: list[Tensor]) -> Batch:
    packed = pack_sequence(sentences, enforce_sorted=False)
    rows = packed.data
    spellings = pack_padded_sequence(rows[:, 3:], rows[:, 2], batch_first=True, enforce_sorted=False)
    return Batch(packed._replace(data=rows[:, 0]), spellings, rows[:, 1])


State = tuple[Tensor, Tensor]


class NormLstm(nn.Module):
    """One direction of a layer-normalised LSTM. Each sequence drops the same units of `h` at all of its steps."""

    def __init__(self, inputs: int, units: int, reverse: bool) -> None:
        super().__init__()
        self.units, self.reverse = units, reverse
        self.from_input = nn.Linear(inputs, 4 * units, bias=False)
        self.from_state = nn.Linear(units, 4 * units, bias=False)
        self.gate_norm = nn.LayerNorm(4 * units)
        self.cell_norm = nn.LayerNorm(units)

    def step(self, state: State, product: Tensor, kept: Tensor) -> tuple[State, Tensor]:
        h, c = state
        i, f, g, o = self.gate_norm(product + self.from_state(h * kept)).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * self.cell_norm(c).tanh()
        return (h, c), h

    def forward(self, xs: PackedSequence, plain: bool) -> tuple[Tensor, Tensor]:
        """The output for each row of `xs.data`, and each sequence's last."""
        zeros = self.from_state.weight.new_zeros(len(xs.sorted_indices), self.units)
        kept = nn.functional.dropout(zeros + 1, RECURRENT_DROPOUT, self.training)
        if plain:
            return self.loop(xs, zeros, kept[xs.sorted_indices])
        (last, _), ys = unpad.torch.scan(
            lambda state, x: self.step(state, self.from_input(x), kept), (zeros, zeros), xs, reverse=self.reverse
        )
        return ys.data, last

    def loop(self, xs: PackedSequence, zeros: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
        """The same in PyTorch, with care: one product for all inputs, and no padding."""
        order = -1 if self.reverse else 1
        state, last, ys = (zeros, zeros), zeros, []
        for product in self.from_input(xs.data).split(xs.batch_sizes.tolist())[::order]:
            running = len(product)
            if joining := running - len(state[0]):
                # A negative number cuts off the sequences that have ended.
                state = tuple(nn.functional.pad(part, (0, 0, 0, joining)) for part in state)
            state, y = self.step(state, product, kept[:running])
            last = torch.cat([y, last[running:]])
            ys.append(y)
        return torch.cat(ys[::order]), last[xs.unsorted_indices]


class NormBiLstm(nn.Module):
    """It is called as `nn.LSTM` is, and gives no final `c`."""

    def __init__(self, inputs: int, units: int, plain: bool) -> None:
        super().__init__()
        self.plain = plain
        self.directions = nn.ModuleList(NormLstm(inputs, units, reverse) for reverse in (False, True))

    def forward(self, xs: PackedSequence) -> tuple[PackedSequence, tuple[Tensor, None]]:
        ys, lasts = zip(*(direction(xs, self.plain) for direction in self.directions), strict=True)
        return xs._replace(data=torch.cat(ys, 1)), (torch.stack(lasts), None)


class Tagger(nn.Module):
    def __init__(self, vocabulary: Vocabulary, bilstm: Callable[[int, int], nn.Module] = STOCK_BILSTM) -> None:
        super().__init__()
        self.characters = nn.Embedding(len(vocabulary.characters) + 1, 32)
        self.speller = bilstm(32, 64)
        self.words = nn.Embedding(len(vocabulary.words) + 1, 64, max_norm=1.0)
        self.reader = bilstm(64 + 2 * 64, 128)
        self.tags = nn.Linear(2 * 128, len(vocabulary.tags) + 1)

    def forward(self, words: PackedSequence, spellings: PackedSequence) -> Tensor:
        """The scores of each tag, for each row of `words.data`."""
        _, (spelled, _) = self.speller(spellings._replace(data=self.characters(spellings.data)))
        features = torch.cat([self.words(words.data), *spelled], 1)
        return self.tags(self.reader(words._replace(data=features))[0].data)


def train(model: Tagger, sentences: list[Tensor], epochs: int, autocast: bool) -> None:
    loader = torch.utils.data.DataLoader(sentences, BATCH, shuffle=True, collate_fn=collate)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, epochs * len(loader))
    for epoch in range(epochs):
        progress = tqdm(loader, f"epoch {epoch + 1} of {epochs}", unit="batch")
        for words, spellings, tags in progress:
            with torch.autocast("cpu", enabled=autocast):
                loss = nn.functional.cross_entropy(model(words, spellings), tags)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            progress.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)


@torch.inference_mode()
def accuracy(model: Tagger, sentences: list[Tensor]) -> float:
    loader = torch.utils.data.DataLoader(sentences, BATCH, collate_fn=collate)
    right = torch.cat([model(words, spellings).argmax(1) == tags for words, spellings, tags in loader])
    return right.float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path, help="a CoNLL-U file to learn from")
    parser.add_argument("test", type=Path, help="a CoNLL-U file to measure accuracy on")
    parser.add_argument("--plain", action="store_true", help="run on PyTorch alone, for comparison")
    parser.add_argument("--autocast", action="store_true", help="train with products in bf16")
    parser.add_argument("--layer-norm", action="store_true", help="use layer norm and recurrent dropout in the LSTMs")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1.")
    try:
        training, test = read_sentences(options.train), read_sentences(options.test)
    except (OSError, ValueError, EOFError, lzma.LZMAError) as error:
        parser.error(str(error))

    vocabulary = Vocabulary(training)
    encoded = [vocabulary.encode(sentence) for sentence in training]
    torch.manual_seed(options.seed)
    model = Tagger(vocabulary, partial(NormBiLstm, plain=options.plain) if options.layer_norm else STOCK_BILSTM)
    if not (options.plain or options.layer_norm):
        model = unpad.torch.accelerate(model)

    start = time.perf_counter()
    train(model, encoded, options.epochs, options.autocast)
    seconds = time.perf_counter() - start
    score = accuracy(model.eval(), [vocabulary.encode(sentence) for sentence in test])
    print(f"{'PyTorch' if options.plain else 'unpad'}: test accuracy {score:.2%}, trained in {seconds:.1f} s")


if __name__ == "__main__":
    main()
