"""Finding a model's tensors: other namings, all-in-one files, folders and the hub's cache."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from torch import nn

import flyweight as fw
import tiny_models
from originals import ORIGINALS, bfl_flux, convert_flux
from packed import KINDS, assert_holds, blocks, tree, values_of, write, write_gguf
from support import error, loaded, lora_for

QKV = "double_blocks.0.img_attn.qkv.weight"
SEPARATE = [f"transformer_blocks.0.attn.to_{part}.weight" for part in "qkv"]
FUSED_KINDS = [kind for kind in KINDS if kind != "convrot_1024"]


def under(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", ORIGINALS)
def test_either_naming_loads_into_the_other_as_diffusers_converts_it(name, file):
    build, original, converted = ORIGINALS[name]()
    assert_holds(loaded(build, write(file, original)), converted, 0)
    assert_holds(loaded(lambda: tree(original), write(file.with_name("b"), converted)), original, 0)


def test_fluxs_norms_may_be_called_weight_or_scale(file):
    original = bfl_flux()
    current = {name.replace("norm.scale", "norm.weight"): t for name, t in original.items()}
    assert_holds(loaded(tiny_models.flux, write(file, current)), convert_flux(original), 0)
    assert_holds(loaded(lambda: tree(original), file), original, 0)
    assert_holds(loaded(lambda: tree(current), write(file.with_name("b"), original)), current, 0)


def test_diffusers_former_names_for_attention(file):
    build, _, current = ORIGINALS["vae"]()
    former = current
    for new, old in {"q": "query", "k": "key", "v": "value", "out.0": "proj_attn"}.items():
        former = {name.replace(f"to_{new}", old): tensor for name, tensor in former.items()}
    assert_holds(loaded(build, write(file, former)), current, 0)


def test_wan_in_gguf_may_have_five_dimensions_or_fold_them(file):
    build, original, converted = ORIGINALS["wan"]()
    assert_holds(loaded(build, write_gguf(file, original)), converted, 0)
    folded = {n: t[0] if n.endswith("modulation") else t for n, t in original.items()}
    folded["patch_embedding.weight"] = original["patch_embedding.weight"].flatten(0, 1)
    assert_holds(loaded(build, write_gguf(file.with_name("b"), folded)), converted, 0)


@pytest.mark.parametrize("kind", ["q5_1", "fp8_e4m3", "convrot_64", "fp8_tiles"])
def test_a_quantized_bfl_file_runs_in_diffusers_and_takes_a_lora(kind, file):
    original = {
        name: KINDS[kind](t.shape) if t.dim() == 2 and t.shape[1] % 64 == 0 else t
        for name, t in bfl_flux().items()
    }
    model, plain = loaded(tiny_models.flux, write(file, original)), tiny_models.flux()
    plain.load_state_dict(convert_flux(values_of(original)))
    assert_holds(model, plain.state_dict())
    assert model.norm_out.linear.weight.format == original[QKV].format
    lora = lora_for(plain, ["transformer_blocks.0.attn.to_k", "norm_out.linear"])
    for each in (model, plain):
        fw.adapters(each).add(lora)
    assert error(tiny_models.run(model), tiny_models.run(plain)) < 2e-3


@pytest.mark.parametrize("kind", FUSED_KINDS)
@pytest.mark.parametrize("mmap", [True, False])
class TestFusedTensors:
    @staticmethod
    def check(tensors, expected, file, mmap):
        model = tree(expected)
        fw.load(model, write(file, tensors), mmap=mmap)
        assert_holds(model, expected)
        stored = next(iter(tensors.values()))
        x = torch.randn(20, stored.values.shape[1])
        for name, values in expected.items():
            layer = model.get_submodule(name.removesuffix(".weight"))
            assert layer.weight.format == stored.format
            assert error(layer(x), x.double() @ values.double().T) < 1e-3
        fw.save(model, saved := file.with_name("saved"))
        assert_holds(loaded(lambda: tree(expected), saved), expected)

    def test_cutting(self, kind, mmap, file):
        fused = KINDS[kind]((768, 256))
        self.check(
            {QKV: fused}, dict(zip(SEPARATE, fused.values.chunk(3), strict=True)), file, mmap
        )

    def test_joining(self, kind, mmap, file):
        parts = {name: KINDS[kind]((256, 256)) for name in SEPARATE}
        self.check(parts, {QKV: torch.cat([*values_of(parts).values()])}, file, mmap)


def test_a_cut_may_fall_inside_tiles(file):
    fused = KINDS["int8_tiles"]((600, 200))
    expected = dict(zip(SEPARATE, fused.values.chunk(3), strict=True))
    TestFusedTensors.check({QKV: fused}, expected, file, mmap=True)


def test_parts_that_are_stored_differently_still_join_exactly(file):
    for kinds in (["q4_0", "q8_0", "q4_0"], ["int8_rows", "int8_tensor", "convrot_16"]):
        parts = {name: KINDS[kind]((64, 64)) for name, kind in zip(SEPARATE, kinds, strict=True)}
        expected = {QKV: torch.cat([*values_of(parts).values()])}
        fw.load(model := tree(expected), write(file.with_name(kinds[0]), parts))
        assert_holds(model, expected)


def test_a_cut_may_fall_inside_blocks(file):
    fused = blocks("q8_0", (120, 40))
    expected = dict(zip(SEPARATE, fused.values.chunk(3), strict=True))
    assert_holds(loaded(lambda: tree(expected), write(file, {QKV: fused})), expected)


def test_a_model_that_takes_only_part_of_a_fused_tensor_is_told_so(file):
    write(file, {QKV: torch.randn(192, 64)})
    with pytest.raises(ValueError, match="no place for"):
        fw.load(tree(dict.fromkeys(SEPARATE[:2], torch.empty(64, 64))), file)


def test_a_file_of_the_other_naming_and_another_size(file):
    write(file, bfl_flux(96))
    with pytest.raises(ValueError, match="another size"):
        fw.load(tiny_models.flux(), file)
    write(file, bfl_flux())
    with pytest.raises(ValueError, match=r"no place for.*guidance_in"):
        fw.load(tiny_models.flux(guidance_embeds=False), file)
    with pytest.raises(ValueError, match="is missing"):
        fw.load(tiny_models.flux(num_layers=2), file)


class TestAllInOneFiles:
    @staticmethod
    def check(parts, extras, file):
        tensors = dict(extras)
        for prefix, (_, original, _) in parts.items():
            tensors |= under(prefix, original)
        write(file, tensors)
        for build, _, expected in parts.values():
            assert_holds(loaded(build, file), expected, 0)

    @staticmethod
    def encoder(build, prefix=""):
        state = build().state_dict()
        return (
            build,
            under(prefix, {n: t for n, t in state.items() if "embed_tokens" not in n}),
            state,
        )

    def test_flux(self, file):
        parts = {
            "model.diffusion_model.": ORIGINALS["flux"](),
            "vae.": ORIGINALS["vae"](),
            "text_encoders.clip_l.transformer.": self.encoder(tiny_models.clip, "text_model."),
            "text_encoders.t5xxl.transformer.": self.encoder(tiny_models.t5),
        }
        extras = {f"text_encoders.{n}.logit_scale": torch.ones(()) for n in ("clip_l", "t5xxl")}
        extras["text_encoders.clip_l.transformer.text_projection.weight"] = torch.ones(64, 64)
        self.check(parts, extras, file)

    def test_sdxl(self, file):
        first = self.encoder(lambda: tiny_models.clip(32), "text_model.")
        parts = {
            "model.diffusion_model.": ORIGINALS["sdxl_unet"](),
            "first_stage_model.": ORIGINALS["vae"](),
            "conditioner.embedders.0.transformer.": first,
            "conditioner.embedders.1.model.": ORIGINALS["open_clip"](),
        }
        self.check(parts, {"conditioner.embedders.1.model.logit_scale": torch.ones(())}, file)

    def test_sdxls_refiner(self, file):
        self.check({"conditioner.embedders.0.model.": ORIGINALS["open_clip"]()}, {}, file)

    def test_two_models_that_fit_are_not_guessed_between(self, file):
        tensors = {}
        for name in ("clip_l", "clip_g"):
            tensors |= under(f"text_encoders.{name}.transformer.", tiny_models.clip().state_dict())
        with pytest.raises(ValueError, match="fits both"):
            fw.load(tiny_models.clip(), write(file, tensors))


class TestFolders:
    @staticmethod
    def build(width=8):
        return nn.Sequential(nn.Linear(8, width))

    @pytest.fixture
    def states(self):
        return {
            "text_encoder": self.build(4).state_dict(),
            "transformer": self.build().state_dict(),
        }

    @pytest.fixture
    def pipeline(self, states, tmp_path):
        root = tmp_path / "a pipeline"
        for name, state in states.items():
            (root / name).mkdir(parents=True)
            (root / name / "config.json").write_text("{}")
            write(root / name / "model.safetensors", state)
            write(root / name / "model.fp16.safetensors", {n: -t.half() for n, t in state.items()})
        (root / "model_index.json").write_text('{"transformer": ["torch", "Sequential"]}')
        return root

    @pytest.fixture
    def cached(self, pipeline, tmp_path):
        """As the hub's cache keeps it: links to blobs without extensions, beside an old commit."""
        root = tmp_path / "hub" / "models--org--name"
        for folder in ("blobs", "refs", f"snapshots/{'0' * 40}"):
            (root / folder).mkdir(parents=True)
        (root / "refs/main").write_text("a" * 40)
        for number, path in enumerate(p for p in pipeline.rglob("*") if p.is_file()):
            link = root / "snapshots" / ("a" * 40) / path.relative_to(pipeline)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(shutil.copy(path, root / "blobs" / f"{number:064x}"))
        return root

    def test_the_subfolder_that_fits_is_taken(self, pipeline, cached, states):
        for path in (pipeline, cached, cached / "snapshots" / ("a" * 40)):
            assert_holds(loaded(self.build, path), states["transformer"], 0)
            assert_holds(loaded(lambda: self.build(4), path), states["text_encoder"], 0)

    @pytest.mark.parametrize("part", ["", "/transformer", "/transformer/model.safetensors"])
    def test_a_hub_reference_is_served_from_the_cache(self, part, cached, states, monkeypatch):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cached.parent))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert_holds(loaded(self.build, f"org/name{part}"), states["transformer"], 0)

    @pytest.mark.parametrize(
        "damage", ["no weights", "a cut file", "a missing shard", "a dead link"]
    )
    def test_a_partial_download_stops_only_the_model_that_it_touches(
        self, damage, pipeline, states
    ):
        folder = pipeline / "text_encoder"
        for path in folder.glob("*.safetensors"):
            path.unlink()
        if damage == "a cut file":
            (folder / "model.safetensors").write_bytes(b"\x10\0\0")
        elif damage == "a missing shard":
            index = {"weight_map": {"0.weight": "model-00001-of-00002.safetensors"}}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        elif damage == "a dead link":
            (folder / "model.safetensors").symlink_to("absent")
        assert_holds(loaded(self.build, pipeline), states["transformer"], 0)
        with pytest.raises((ValueError, FileNotFoundError), match="text_encoder"):
            fw.load(self.build(4), pipeline)

    def test_every_unreadable_model_is_named_when_none_fits(self, pipeline):
        for name in ("text_encoder", "transformer"):
            (pipeline / name / "model.safetensors").write_bytes(b"")
        with pytest.raises(ValueError, match=r"(?s)text_encoder.*empty.*transformer.*empty"):
            fw.load(self.build(), pipeline)

    def test_an_old_pipeline_keeps_its_one_model_beside_the_index(self, states, tmp_path):
        for name in ("model_index.json", "config.json"):
            (tmp_path / name).write_text("{}")
        write(tmp_path / "diffusion_pytorch_model.safetensors", states["transformer"])
        assert_holds(loaded(self.build, tmp_path), states["transformer"], 0)

    def test_two_subfolders_that_fit_are_not_guessed_between(self, pipeline):
        shutil.copytree(pipeline / "transformer", pipeline / "transformer_2")
        with pytest.raises(ValueError, match=r"fits both .*transformer.*transformer_2"):
            fw.load(self.build(), pipeline)

    def test_what_diffusers_saves_in_shards(self, tmp_path):
        model = tiny_models.flux()
        model.save_pretrained(tmp_path, max_shard_size="300KB")
        assert len(list(tmp_path.glob("*.safetensors"))) > 1
        assert_holds(loaded(tiny_models.flux, tmp_path), model.state_dict(), 0)
