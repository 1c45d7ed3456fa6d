"""Skip-gram beside gensim. On every side each example draws five noise words of its own.

gensim's pass over the text to build its vocabulary is not timed; fastemb's hashing and counting is.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import skip_gram
from gensim.models import Word2Vec
from skip_gram import DIM, NEGATIVES

from fastemb import Bags, Collection, hash_keys, optim

from ..._targets import Target
from ._race import Contender, Job

Lines = list[list[str]]

_VOCABULARY, _TOPICS, _LINE_WORDS, _TOPIC_WORDS = 50_000, 50, 1000, 50
_STEP_WORDS = 2048
_TARGETS = 1 + NEGATIVES  # in an example, of which the first is the true one


def planted_text(words: int, seed: int) -> Lines:
    """Zipf words. The topic changes every 50, and about half of them are its own."""
    rng = np.random.default_rng(seed)
    weights = 1 / np.arange(1, _VOCABULARY + 1)
    ranks = rng.choice(_VOCABULARY, words, p=weights / weights.sum())
    topics = rng.integers(_TOPICS, size=words // _TOPIC_WORDS + 1).repeat(_TOPIC_WORDS)[:words]
    on_topic = (ranks >= _TOPICS) & (rng.random(words) < 0.8)
    ranks = np.where(on_topic, ranks - ranks % _TOPICS + topics, ranks)
    text = [f"w{rank}" for rank in ranks.tolist()]
    return [text[start : start + _LINE_WORDS] for start in range(0, words, _LINE_WORDS)]


def _keys_of(lines: Lines) -> np.ndarray:
    return hash_keys(list(itertools.chain.from_iterable(lines)))


def _with_borrow(lines: Lines, epochs: int) -> Collection:
    model = skip_gram.make_model()
    skip_gram.train(model, _keys_of(lines), epochs)
    return model


@numba.njit(parallel=True, fastmath=True, cache=True)
def _gradients(
    inputs: np.ndarray, firsts: np.ndarray, outputs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the loss's slope for each score, and its gradient for each input row."""
    errors, grads = np.empty(len(outputs), np.float32), np.zeros_like(inputs)
    for word in numba.prange(len(inputs)):
        own, first, last = inputs[word], firsts[word], firsts[word + 1]
        for target in range(first, last):
            row, score = outputs[target], np.float32(0)
            for j in range(DIM):
                score += own[j] * row[j]
            errors[target] = score
        for target in range(first, last):
            errors[target] = 1 / (1 + np.exp(-errors[target])) - (target % _TARGETS == 0)
        grad = grads[word]
        for target in range(first, last):
            row, error = outputs[target], errors[target]
            for j in range(DIM):
                grad[j] += error * row[j]
    return errors, grads


def _with_two_verbs(lines: Lines, epochs: int) -> Collection:
    # A frequent word's gradients add up within a step, which plain descent could not bear.
    model = skip_gram.make_model(optim.RowwiseAdagrad(0.1, initial_accumulator=0.1))
    words, targets = model.tables["words"], model.tables["targets"]
    for batch, _ in skip_gram.batches(_keys_of(lines), epochs, _STEP_WORDS):
        # A word's examples lie together, so its row is read once for them all.
        starts = np.append(0, 1 + np.flatnonzero(batch["words"][1:] != batch["words"][:-1]))
        word_keys, target_keys = batch["words"][starts], batch["targets"].ravel()
        inputs, firsts = words.lookup(word_keys), np.append(starts * _TARGETS, len(target_keys))
        errors, grads = _gradients(inputs, firsts, targets.lookup(target_keys))
        # A target's gradient is its error times the input row, which is what a weighted bag gives.
        targets.apply_gradients(Bags(target_keys, firsts, weights=errors), inputs)
        words.apply_gradients(word_keys, grads)
    return model


def _check_that_two_verbs_repeat(lines: Lines) -> None:
    threads, results = numba.get_num_threads(), []
    for count in 1, threads:
        numba.set_num_threads(count)
        tables = _with_two_verbs(lines, 1).tables.values()
        results.append([table.retrieve().values.tobytes() for table in tables])
    if results[0] != results[1]:
        sys.exit(f"the two verbs gave other bits on {threads} threads than on one")


def _gensim(name: str, lines: Lines, epochs: int, **source: Any) -> Contender:
    def prepare() -> Word2Vec:
        model = Word2Vec(
            vector_size=DIM,
            window=skip_gram.WINDOW,
            negative=NEGATIVES,
            alpha=skip_gram.LEARNING_RATE,
            sample=skip_gram.FREQUENT,
            sg=1,
            min_count=1,
            workers=numba.get_num_threads(),
        )
        model.build_vocab(lines)
        return model

    def train(model: Word2Vec) -> Word2Vec:
        model.train(**source, total_words=model.corpus_total_words, epochs=epochs)
        return model

    return Contender(name, train, prepare)


def _score(held_out: np.ndarray, model: Collection | Word2Vec) -> float:
    if isinstance(model, Word2Vec):
        keys, theirs, model = hash_keys(model.wv.index_to_key), model, skip_gram.make_model()
        model.tables["words"].assign(keys, theirs.wv.vectors)
        model.tables["targets"].assign(keys, theirs.syn1neg)
    return skip_gram.held_out_auc(model, held_out)


def make_job(words: int, epochs: int, folder: Path) -> Job:
    lines, path = planted_text(words, seed=0), folder / "text.txt"
    path.write_text("".join(" ".join(line) + "\n" for line in lines))
    _with_borrow(lines[:100], 1)  # compiles, as does the check
    _check_that_two_verbs_repeat(lines[:100])

    def run(loop: Callable[[Lines, int], Collection]) -> Callable[[None], Collection]:
        return lambda _: loop(lines, epochs)

    return Job(
        f"Skip-gram: {words:,} words, {epochs} epochs",
        peers=[
            _gensim("gensim, lists", lines, epochs, corpus_iterable=lines),
            _gensim("gensim, corpus_file", lines, epochs, corpus_file=str(path)),
        ],
        ours=[
            Contender("fastemb, borrow", run(_with_borrow), target=Target(1.7)),
            Contender("fastemb, two verbs", run(_with_two_verbs), races=False, target=Target(1.1)),
        ],
        score=functools.partial(_score, _keys_of(planted_text(100_000, seed=1))),
    )
