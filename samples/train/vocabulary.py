"""Both tokenizers, with vocabularies learnt from the prompts.

The trainers in `tokenizers` break ties in hash order, which no seed fixes, so they are not used.
"""

import json
import math
import re
import string
from collections import Counter
from itertools import pairwise
from pathlib import Path

from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTokenizer, T5Tokenizer

from .prompts import PROMPTS

CLIP_TOKENS = 77
T5_TOKENS = 16

_WORDS = Counter(re.findall("[a-z]+", " ".join(PROMPTS)))


def _byte_pair_merges() -> list[tuple[str, str]]:
    """Merges the commonest pair until every word is one token."""
    spelt = {f" {' '.join(word)}</w> ": count for word, count in _WORDS.items()}
    merges: list[tuple[str, str]] = []
    while True:
        pairs: Counter[tuple[str, str]] = Counter()
        for word, count in spelt.items():
            for pair in pairwise(word.split()):
                pairs[pair] += count
        if not pairs:
            return merges
        left, right = pairs.most_common(1)[0][0]
        merges.append((left, right))
        spelt = {w.replace(f" {left} {right} ", f" {left}{right} "): n for w, n in spelt.items()}


def make_clip_tokenizer(folder: Path) -> CLIPTokenizer:
    """Byte-level BPE in CLIP's order: bytes, word-final bytes, merges, start, end."""
    alphabet, merges = sorted(ByteLevel.alphabet()), _byte_pair_merges()
    tokens = alphabet + [f"{byte}</w>" for byte in alphabet] + ["".join(m) for m in merges]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    vocab = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=CLIP_TOKENS)
    tokenizer.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps(vocab, ensure_ascii=False) + "\n", "utf-8")
    lines = ["#version: 0.2", *(" ".join(merge) for merge in merges)]
    (folder / "merges.txt").write_text("\n".join(lines) + "\n", "utf-8")
    return tokenizer


def make_t5_tokenizer(folder: Path) -> T5Tokenizer:
    """Unigram over whole words, scored by frequency, with ASCII characters to spell the rest."""
    counts = Counter({f"▁{word}": count for word, count in _WORDS.items()})
    counts.update("▁" + string.ascii_letters + string.digits + string.punctuation)
    vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0)]
    vocab += [(piece, round(math.log(n / counts.total()), 4)) for piece, n in counts.most_common()]
    tokenizer = T5Tokenizer(vocab=vocab, extra_ids=0, model_max_length=T5_TOKENS)
    tokenizer.save_pretrained(folder)
    return tokenizer
