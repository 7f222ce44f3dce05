"""CLIP's and T5's tokenizers give the ids of transformers, and explain files they cannot use."""

import base64
import json
import random
import shutil
import struct
import time
import unicodedata
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers
from transformers import CLIPTokenizer, T5Tokenizer

from flyweight import _core

FRAGMENTS = [
    *["a photo of a cat", "An Astronaut riding a HORSE, 35mm f/1.8", "(masterpiece:1.2), [x]!!"],
    *["café naïve Ångström", unicodedata.normalize("NFD", "café naïve Việt 한글"), "q\u0307\u0323"],
    *["İstanbul ΟΔΟΣ STRAẞE ǅ", "ﬁne ① ½ ㍿ Ｆｕｌｌ ｶﾞ ™ …", "\u0301", "ª\u0301", "가\u11a7"],
    *["夕暮れの東京タワー", "一只猫，坐着。", "고양이", "кошка", "قطة ﷺ", "क्षत्रिय \u0958", "น้ำ"],
    *["👩‍👩‍👧‍👦", "🏳️‍🌈", "👍🏽", "🇯🇵🇫", "1️⃣", "\U0010ffff", "\ufffd"],
    *[" ", "   ", "\t", "\n", "\r\n", "\xa0", "\u2003", "\u3000", "\u2028", "\x85", "▁", "▁▁a"],
    *["\0", "\x01", "\x0b", "\x1c", "\x7f", "\xad", "\u200b", "\u200d", "\u202e", "\ufeff"],
    *["1234567890", "3.14", "٣٤", "Ⅷ", "x²", "it's", "WE'LL", "I’d", "''s", "'", "o'clock", "'re"],
    *["<|startoftext|>", "<|endoftext|>", "<|ENDOFTEXT|>!", "<|endoftext", "</w>", "&amp;", "_"],
    *["</s>", "<pad>", "<unk>", "＜unk＞", "<extra_id_0>", "<extra_id_99>", "<extra_id_100>"],
    *["<toy>", "<TOY>", "<toy>2", "sks", "Big  Style", "<strip>"],
]
ADDED = [
    "<toy>",
    "<toy>2",
    "big style",
    AddedToken("sks", single_word=True, normalized=False),
    AddedToken("<strip>", lstrip=True, rstrip=True, normalized=False),
]
REFERENCES = {"clip": CLIPTokenizer, "t5": T5Tokenizer}
CONFIG = "tokenizer_config.json"
END = "<|endoftext|>"


def mixed_prompts():
    chance = random.Random(0)
    mixed = [
        chance.choice(["", " "]).join(chance.choices(FRAGMENTS, k=chance.randint(2, 9)))
        for _ in range(400)
    ]
    return ["", *FRAGMENTS, *mixed, "a cat " * 400, "ab" * 1000]


PROMPTS = mixed_prompts()


def tokenize(kind, folder, prompts=PROMPTS, length=77):
    return _core.tokenize(kind, folder, [prompt.encode() for prompt in prompts], length)


def assert_matches(reference, kind, folder, prompts=PROMPTS, length=77):
    whole = reference(prompts).input_ids
    fitted = reference(prompts, padding="max_length", truncation=True, max_length=length).input_ids
    results = tokenize(kind, folder, prompts, length)
    for prompt, result, ids, all_ids in zip(prompts, results, fitted, whole, strict=True):
        assert result == (ids, max(0, len(all_ids) - length)), ascii(prompt)


def assert_reads_as_transformers(kind, folder):
    assert_matches(REFERENCES[kind].from_pretrained(folder), kind, folder)


def edit_json(path, edit):
    content = json.loads(path.read_bytes())
    edit(content)
    path.write_text(json.dumps(content))


def train_clip(folder):
    """Only the bytes in the text get a form that ends a word, so some prompts have unknowns."""
    tokenizer = CLIPTokenizer().backend_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<|startoftext|>", END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        end_of_word_suffix="</w>",
        show_progress=False,
    )
    tokenizer.model = models.BPE()
    tokenizer.train_from_iterator(PROMPTS[:-1], trainer)
    tokenizer.model.save(str(folder))


def train_t5(folder):
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.UnigramTrainer(
        vocab_size=150,
        special_tokens=["<pad>", "</s>", "<unk>"],
        unk_token="<unk>",
        show_progress=False,
    )
    tokenizer.train_from_iterator(FRAGMENTS[:8], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A folder for each form of each tokenizer, by "<kind>-<form>"."""
    names = ["clip-pair", "clip-json", "t5-json", "t5-spiece", "t5-small"]
    made = {name: tmp_path_factory.mktemp(name) for name in names}
    train_clip(made["clip-pair"])
    CLIPTokenizer.from_pretrained(made["clip-pair"]).save_pretrained(made["clip-json"])
    train_t5(made["t5-small"])
    for name in ["tokenizer.json", CONFIG, "special_tokens_map.json"]:
        shutil.copy(hf_hub_download("google/flan-t5-small", name), made["t5-json"])
    shutil.copy(hf_hub_download("google/flan-t5-small", "spiece.model"), made["t5-spiece"])
    return made


@pytest.fixture(scope="module")
def references(folders):
    return {
        kind: reference.from_pretrained(folders[f"{kind}-json"])
        for kind, reference in REFERENCES.items()
    }


@pytest.fixture
def copy_of(folders, tmp_path):
    return lambda name: Path(shutil.copytree(folders[name], tmp_path / name))


def kind_of(name):
    return name.partition("-")[0]


@pytest.mark.parametrize("name", ["clip-pair", "clip-json", "t5-json", "t5-spiece"])
@pytest.mark.parametrize("length", [2, 77])
def test_ids_match_transformers(folders, references, name, length):
    assert_matches(references[kind_of(name)], kind_of(name), folders[name], length=length)


def test_a_small_t5_without_a_normalizer(folders):
    assert_reads_as_transformers("t5", folders["t5-small"])


# Each library knows another version of Unicode, so these are the characters of an old one.
OLD_CHARACTERS = st.characters(codec="utf-8", max_codepoint=0x1FFFF).filter(
    lambda character: unicodedata.ucd_3_2_0.category(character) != "Cn"
)
ANY_PROMPT = st.lists(OLD_CHARACTERS | st.sampled_from(FRAGMENTS)).map("".join)


@given(prompts=st.lists(ANY_PROMPT, min_size=8, max_size=8))
def test_any_text_matches_transformers(folders, references, prompts):
    assert_matches(references["clip"], "clip", folders["clip-pair"], prompts)
    assert_matches(references["t5"], "t5", folders["t5-spiece"], prompts)


@pytest.mark.parametrize("name", ["clip-json", "t5-small"])
@pytest.mark.parametrize("listed_in_config", [False, True])
def test_added_tokens(copy_of, name, listed_in_config):
    folder = copy_of(name)
    tokenizer = REFERENCES[kind_of(name)].from_pretrained(folder)
    tokenizer.add_tokens(ADDED)
    tokenizer.save_pretrained(folder)
    if listed_in_config:
        added = {id: token.__getstate__() for id, token in tokenizer.added_tokens_decoder.items()}
        edit_json(folder / CONFIG, lambda config: config.update(added_tokens_decoder=added))
    assert_reads_as_transformers(kind_of(name), folder)


@pytest.mark.parametrize(
    "files",
    [
        {CONFIG: {"pad_token": "!", "model_max_length": 1e30}},
        {CONFIG: {"pad_token": "_"}, "special_tokens_map.json": {"pad_token": "!"}},
        {CONFIG: {"added_tokens_decoder": {}}, "special_tokens_map.json": {"pad_token": "!"}},
        {"special_tokens_map.json": {"eos_token": {"content": "<toy>", "normalized": True}}},
        {"special_tokens_map.json": {"eos_token": {"content": END, "normalized": True}}},
        {CONFIG: {"additional_special_tokens": ["sks", "<toy>"]}},
        {"added_tokens.json": {"<toy>": 5001, "sks": 5000}},
    ],
)
@pytest.mark.parametrize("name", ["clip-pair", "t5-small"])
def test_settings_have_the_same_precedence(copy_of, name, files):
    folder = copy_of(name)
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    assert_reads_as_transformers(kind_of(name), folder)


def test_merges_written_as_lines_in_tokenizer_json(copy_of, folders):
    def join(tokenizer):
        tokenizer["model"]["merges"] = [" ".join(pair) for pair in tokenizer["model"]["merges"]]

    folder = copy_of("clip-json")
    edit_json(folder / "tokenizer.json", join)
    assert tokenize("clip", folder) == tokenize("clip", folders["clip-pair"])


@pytest.mark.parametrize("name", ["clip-pair", "clip-json", "t5-small"])
def test_byte_order_marks_windows_lines_and_links(folders, tmp_path, name):
    for number, file in enumerate(folders[name].iterdir()):
        blob = tmp_path / str(number)
        blob.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
        (tmp_path / file.name).symlink_to(blob.name)
    assert tokenize(kind_of(name), tmp_path) == tokenize(kind_of(name), folders[name])


@pytest.mark.parametrize("name", ["clip-pair", "t5-spiece"])
def test_a_megabyte_without_spaces_is_quick(folders, name):
    prompts = ["photo" * 200_000, "a" + "\u0301\u0323" * 250_000]
    start = time.process_time()
    results = tokenize(kind_of(name), folders[name], prompts)
    assert time.process_time() - start < 20  # quadratic time would take many minutes
    assert results[0][1] > 100_000


DAMAGES = {
    "empty": (lambda content: b"", "cut short"),
    "cut": (lambda content: content[: len(content) // 2], "cut short"),
    "binary": (lambda content: bytes(range(255, 0, -1)), "malformed"),
    "nested": (lambda content: b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "malformed"),
    "list": (lambda content: b"[1, 2]", "malformed"),
    "pointer": (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("clip-pair", "vocab.json"),
        ("clip-pair", "merges.txt"),
        ("clip-json", "tokenizer.json"),
        ("clip-json", CONFIG),
        ("t5-small", "tokenizer.json"),
        ("t5-spiece", "spiece.model"),
    ],
)
def test_damaged_files_are_named(copy_of, name, file, damage):
    path = copy_of(name) / file
    change, message = DAMAGES[damage]
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{file} .*{message}"):
        tokenize(kind_of(name), path.parent)


def test_merges_cut_at_the_end_of_a_line(copy_of):
    path = copy_of("clip-pair") / "merges.txt"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-10]))
    with pytest.raises(ValueError, match=r"merges\.txt .*no merge makes"):
        tokenize("clip", path.parent)


def test_missing_files(copy_of, tmp_path):
    with pytest.raises(ValueError, match=r"absent has no tokenizer\.json and no spiece\.model"):
        tokenize("t5", tmp_path / "absent")
    folder = copy_of("clip-pair")
    (folder / "merges.txt").unlink()
    with pytest.raises(ValueError, match=r"merges\.txt cannot be read: No such file"):
        tokenize("clip", folder)
    (folder / "tokenizer.json").symlink_to("never-downloaded")
    with pytest.raises(ValueError, match=r"tokenizer\.json cannot be read"):
        tokenize("clip", folder)


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("t5", "clip-json", "tokenizer.json is not T5's"),
        ("t5", "clip-pair", "no spiece.model"),
        ("clip", "t5-small", "tokenizer.json is not CLIP's"),
        ("clip", "t5-spiece", "no vocab.json"),
        ("bert", "t5-small", "no tokenizer 'bert'"),
    ],
)
def test_the_wrong_kind(folders, kind, name, message):
    with pytest.raises(ValueError, match=message):
        tokenize(kind, folders[name])


@pytest.mark.parametrize(
    "config",
    [{"padding_side": "left"}, {"extra_ids": 10**12}, {"added_tokens_decoder": {"one": "a"}}],
)
def test_settings_that_cannot_be_followed(copy_of, config):
    folder = copy_of("t5-small")
    (folder / CONFIG).write_text(json.dumps(config))
    with pytest.raises(ValueError, match=CONFIG):
        tokenize("t5", folder)


def character_map(offset, replacements):
    """Replaces "a" by the text at `offset`."""
    units = [0] * 256
    units[ord("a")] = (ord("a") ^ 1) << 10 | 1 << 8 | ord("a")
    units[1] = 1 << 31 | offset
    return struct.pack("<257I", 1024, *units) + replacements


def with_character_map(folder, content):
    normalizer = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(content).decode()}
    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer.update(normalizer=normalizer))
    return folder


def test_a_character_map_is_applied(copy_of):
    folder = with_character_map(copy_of("t5-small"), character_map(0, b"o\0"))
    replaced, written = tokenize("t5", folder, ["cat", "cot"])
    assert replaced == written


@pytest.mark.parametrize(
    "content",
    [
        b"\x01",
        struct.pack("<I", 0),
        struct.pack("<II", 2**32 - 4, 0),
        struct.pack("<II", 4, 2**32 - 1),
        character_map(2**31 - 1, b"o\0"),
        character_map(0, b"o"),
        character_map(0, b"\xff\0"),
        character_map(1, "é\0".encode()),
        character_map(0, b"o" * 10_000 + b"\0"),
    ],
    ids=range(9),
)
def test_broken_character_maps(copy_of, content):
    folder = with_character_map(copy_of("t5-small"), content)
    with pytest.raises(ValueError, match=r"tokenizer\.json .*precompiled_charsmap"):
        tokenize("t5", folder, ["cat"])


@pytest.mark.parametrize(
    "bad", [b"\xff", b"\xc3", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"]
)
def test_invalid_utf8(folders, bad):
    with pytest.raises(ValueError, match="not valid UTF-8 at byte 3"):
        _core.tokenize("clip", folders["clip-pair"], [b"cat" + bad], 77)


@pytest.mark.parametrize("length", [-1, 1, 2**62])
def test_impossible_lengths(folders, length):
    with pytest.raises(ValueError, match=f"must be from 2 to .*, not {length}"):
        tokenize("clip", folders["clip-pair"], length=length)
