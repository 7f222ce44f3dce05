"""Finding, reading, routing and reporting."""

import copy
import json
from types import SimpleNamespace

import diffusers
import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import save_file

import flyweight as fw
from support import error, lora_for, quantized_pair, same, small_net, snapshot, with_lora
from tiny_models import clip, flux, gpt2, run, t5, unet, wan
from vectors import CASES

Q = "transformer_blocks.0.attn.to_q"
CLIP_Q = "encoder.layers.0.self_attn.q_proj"
T5_Q = "encoder.block.0.layer.0.SelfAttention.q"


def respelled(lora, prefix, down="lora_A.weight", up="lora_B.weight", flat=False):
    result = {}
    for key, value in lora.items():
        layer, suffix = key[: -len(".lora_A.weight")], down if "lora_A" in key else up
        result[f"{prefix}{layer.replace('.', '_') if flat else layer}.{suffix}"] = value
    return result


def pipeline(**components):
    """All that Flyweight asks of a pipeline."""
    return SimpleNamespace(components=components)


def text_lora(layer, prefix, width=64):
    return respelled(
        {
            f"{layer}.lora_A.weight": torch.randn(2, width),
            f"{layer}.lora_B.weight": torch.randn(width, 2),
        },
        prefix,
        flat=True,
    )


@pytest.mark.parametrize(
    "spelling",
    [
        ("",),
        ("model.diffusion_model.",),
        ("module._orig_mod.",),
        ("transformer.base_model.model.", "lora_A.default.weight", "lora_B.default.weight"),
        ("unet.", "lora.down.weight", "lora.up.weight"),
        ("base_model.model.", "lora_A", "lora_B"),
        ("lora_transformer_", "lora_down.weight", "lora_up.weight", True),
        ("lycoris_", "lora_down.weight", "lora_up.weight", True),
    ],
)
def test_one_delta_under_any_names(spelling):
    model = flux()
    lora = lora_for(model, [Q, "transformer_blocks.0.attn.to_out.0"])
    expected = run(with_lora(model, lora))
    fw.adapters(model).add(respelled(lora, *spelling), strict=True)
    assert error(run(model), expected) < 1e-5


@pytest.mark.parametrize(
    ("build", "config"),
    [
        (
            t5,
            peft.LoraConfig(
                r=4,
                lora_alpha=9,
                target_modules=["q", "wi_0"],
                use_rslora=True,
                alpha_pattern={r"1\.layer.*\.q": 2},
                init_lora_weights=False,
            ),
        ),
        (
            gpt2,
            peft.LoraConfig(
                r=4,
                target_modules=["c_proj"],
                fan_in_fan_out=True,
                use_dora=True,
                init_lora_weights=False,
            ),
        ),
        (
            clip,
            peft.LoraConfig(
                r=4,
                target_modules=["fc1"],
                modules_to_save=["final_layer_norm"],
                init_lora_weights=False,
            ),
        ),
        (
            unet,
            peft.LoHaConfig(
                r=4,
                alpha=2,
                target_modules=["to_q", "conv1"],
                use_effective_conv2d=True,
                init_weights=False,
            ),
        ),
        (unet, peft.LoKrConfig(r=2, alpha=3, target_modules=["to_q", "conv1"], init_weights=False)),
        (wan, peft.LoKrConfig(r=64, alpha=16, target_modules=["to_q"], init_weights=False)),
        (
            unet,
            peft.IA3Config(
                target_modules=["to_k", "conv1", "conv2", "time_emb_proj"],
                feedforward_modules=["conv2", "time_emb_proj"],
                init_ia3_weights=False,
            ),
        ),
    ],
)
def test_peft_folders_give_pefts_outputs(build, config, tmp_path):
    model, plain = quantized_pair(build(), "int8")
    trained = peft.get_peft_model(plain, config).eval()
    with torch.no_grad():
        for parameter in trained.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    trained.save_pretrained(tmp_path)
    before = run(model)
    fw.adapters(model).add(tmp_path, strict=True)
    assert error(run(model), run(plain)) < 1e-3 < error(before, run(plain)) / 10


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("tokens", [1, 77, 1000])  # the most rebuild the weight
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 1e-3), (torch.bfloat16, 8e-3)]
)
def test_a_large_loha_matches_float64(mode, tokens, dtype, tolerance):
    model, plain = quantized_pair(torch.nn.Sequential(torch.nn.Linear(1000, 1300)), "int8")
    a1, b1 = torch.randn(1300, 8) * 10, torch.randn(8, 1000) / 3000
    a2, b2 = torch.randn(1300, 6) * 100, torch.randn(6, 1000) / 1000
    factors = {"w1_a": a1, "w1_b": b1, "w2_a": a2, "w2_b": b2}
    fw.adapters(model).add({f"0.hada_{name}": value for name, value in factors.items()}, 2)
    delta = (a1.double() @ b1.double()) * (a2.double() @ b2.double())
    x = torch.randn(tokens, 1000).to(dtype)
    with mode():
        expected = x.double() @ (plain[0].weight + 2 * delta).T + plain[0].bias
        assert error(model(x), expected) < tolerance


def test_a_peft_file_without_its_config_is_refused(tmp_path):
    model = small_net()
    save_file(
        respelled(lora_for(model, ["0"]), "base_model.model."),
        tmp_path / "adapter_model.safetensors",
    )
    with pytest.raises(FileNotFoundError, match=r"adapter_config\.json"):
        fw.adapters(model).add(tmp_path)
    config = json.dumps({"r": 4, "lora_alpha": 8}, indent=1).replace("\n", "\r\n")
    (tmp_path / "adapter_config.json").write_text(config, encoding="utf-8-sig")
    assert fw.adapters(model).add(tmp_path).scales == [2]


class TestReports:
    def test_every_tensor_is_applied_or_skipped_with_one_warning(self):
        model = small_net()
        good = lora_for(model, ["0"])
        bad = {
            "9.lora_A.weight": torch.ones(2, 2),
            "9.lora_B.weight": torch.ones(2, 2),
            "0.mystery": torch.ones(1),
            "3.lora_A.weight": torch.ones(2, 100),
            "3.lora_B.weight": torch.ones(40, 2),
            "1.lokr_w1": torch.ones(2, 2),
            "2.lora_up.weight": torch.ones(2, 2),
        }
        before, expected = snapshot(model), snapshot(with_lora(model, good))
        with pytest.raises(ValueError, match=r"0\.mystery"):
            fw.adapters(model).add(good | bad, strict=True)
        assert same(snapshot(model), before)
        with pytest.warns(fw.AdapterWarning, match=r"\[2, 100\].*\[40, 128\]") as caught:
            report = fw.adapters(model).add(good | bad)
        assert len(caught) == 1
        assert sorted(report.applied) == sorted(good)
        assert sorted(key for keys in report.skipped.values() for key in keys) == sorted(bad)
        assert report.skipped["the layer's set of tensors is incomplete or of an unknown kind"] == [
            "1.lokr_w1",
            "2.lora_up.weight",
        ]
        torch.testing.assert_close(snapshot(model), expected)

    def test_no_match_says_what_the_file_is_for(self):
        with pytest.raises(ValueError, match=r"matches nothing.*for Wan.*model is FLUX\.1"):
            fw.adapters(flux()).add(CASES["wan_musubi"].adapter)

    @pytest.mark.parametrize(
        ("source", "kind", "cause"),
        [
            (lambda m: m.state_dict(), ValueError, "not an adapter"),
            (lambda m: lora_for(m, ["0"], size=float("nan")), ValueError, "NaN"),
            (
                lambda m: lora_for(m, ["0"]) | {"0.lora_down.weight": torch.ones(4, 96)},
                ValueError,
                "ambiguous",
            ),
            (
                lambda m: lora_for(m, ["0"]) | {"0.lora_B.weight": torch.ones(128, 5)},
                ValueError,
                "differ in rank",
            ),
            (
                lambda m: (lora := lora_for(m, ["0"])) | respelled(lora, "transformer."),
                ValueError,
                "ambiguous",
            ),
            (
                lambda m: lora_for(m, ["0"]) | {"0.lora_E": torch.ones(4, 1)},
                ValueError,
                "unknown kind",
            ),
            (lambda m: {"0.lora_A.weight": "text"}, TypeError, "str"),
            (lambda m: {}, ValueError, "matches nothing"),
            (lambda m: None, TypeError, "NoneType"),
            (lambda m: "absent.safetensors", FileNotFoundError, "absent"),
        ],
    )
    def test_a_wrong_adapter_names_the_cause_and_changes_nothing(self, source, kind, cause):
        model = small_net()
        before = list(model.parameters())
        with pytest.raises(kind, match=cause):
            fw.adapters(model).add(source(model))
        assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
        assert not fw.adapters(model)

    def test_a_key_converter_renames_and_its_errors_surface(self):
        model = small_net()
        lora = {
            key.replace("lora_", "factor_"): value
            for key, value in respelled(lora_for(model, ["0"]), "net.").items()
        }
        with pytest.raises(ZeroDivisionError):
            fw.adapters(model).add(lora, convert_key=lambda key: 1 / 0)
        report = fw.adapters(model).add(
            lora, convert_key=lambda key: key[4:].replace("factor_", "lora_")
        )
        assert report.parameters == ["0.weight"]


class TestRouting:
    @pytest.mark.parametrize("t5_prefix", ["lora_te2_", "lora_te3_"])
    def test_a_flux_pipeline_takes_all_three_parts(self, t5_prefix):
        pipe = diffusers.FluxPipeline(None, None, clip(), None, t5(), None, flux())
        lora = (
            respelled(lora_for(pipe.transformer, [Q]), "transformer.")
            | text_lora(f"text_model.{CLIP_Q}", "lora_te1_")
            | text_lora(T5_Q, t5_prefix)
        )
        report = fw.adapters(pipe).add(lora, name="a", strict=True)
        assert [name.split(".")[0] for name in report.parameters] == [
            "text_encoder",
            "text_encoder_2",
            "transformer",
        ]
        assert list(fw.adapters(pipe.transformer)) == ["a"]
        fw.quantize(pipe, "int8")
        pipe.to(torch.bfloat16)
        assert (pipe.dtype, pipe.device.type) == (torch.bfloat16, "cpu")
        assert fw.adapters(pipe).merge().merged == 3
        fw.adapters(pipe).remove("a")
        assert not fw.adapters(pipe.text_encoder_2)

    def test_two_clips_are_told_apart_by_number(self):
        pipe = pipeline(text_encoder=clip(), text_encoder_2=clip(), text_encoder_3=None)
        (name,) = fw.adapters(pipe).add(text_lora(CLIP_Q, "lora_te2_")).parameters
        assert name.startswith("text_encoder_2.")

    def test_a_fallback_is_reported_and_never_doubles_up(self):
        pipe = pipeline(text_encoder=clip())
        with pytest.warns(fw.AdapterWarning, match="text_encoder_2 layers went to text_encoder"):
            fw.adapters(pipe).add(text_lora(CLIP_Q, "lora_te2_"))
        with pytest.warns(fw.AdapterWarning, match="component that the model lacks"):
            report = fw.adapters(pipe).add(
                text_lora(CLIP_Q, "lora_te1_") | text_lora(CLIP_Q, "lora_te2_")
            )
        assert all(key.startswith("lora_te1_") for key in report.applied)

    def test_ambiguity_is_an_error(self):
        with pytest.raises(ValueError, match="ambiguous"):
            fw.adapters(clip()).add(text_lora(CLIP_Q, "lora_te1_") | text_lora(CLIP_Q, "lora_te2_"))
        with pytest.raises(ValueError, match="ambiguous"):
            fw.adapters(pipeline(text_encoder=clip(), text_encoder_2=clip())).add(
                text_lora(CLIP_Q, "lora_te3_")
            )


def test_comfyui_patch_tables_keep_each_strength_and_replace_each_other():
    model, plain = quantized_pair(small_net(), "fp8_e4m3", keep="3.")
    lora, change = lora_for(plain, ["0"], alpha=2), torch.randn(40, 128)
    adapter = SimpleNamespace(
        name="lora", weights=(lora["0.lora_B.weight"], lora["0.lora_A.weight"], 2, None, None, None)
    )
    table = {
        "diffusion_model.0.weight": [
            (0.1, adapter, 1.0, None, None),
            (1.0, adapter, 1.0, None, None),
        ],
        "diffusion_model.3.weight": [
            (0.5, ("diff", (change,))),
            (2.0, ("diff", (change[:8],)), 1.0, (0, 32, 8), None),
        ],
        "diffusion_model.3.bias": [(3.0, (torch.ones(40),))],
    }
    expected = snapshot(with_lora(plain, lora, 1.1))
    expected["3.weight"] += 0.5 * change + torch.cat([torch.zeros(32, 128), 2 * change[:8]])
    expected["3.bias"] += 3
    for _ in range(2):
        fw.adapters(model).add(table, strict=True)
        torch.testing.assert_close(snapshot(model), expected)
    with pytest.raises(ValueError, match="model_as_lora"):
        fw.adapters(model).add({"diffusion_model.0.weight": [(1.0, ("model_as_lora", (change,)))]})
    fw.adapters(model).add({})
    assert same(snapshot(model), snapshot(plain))


class TestReferences:
    @pytest.fixture
    def downloads(self, monkeypatch, tmp_path):
        """Stands in for the hub: it has one file, and lists the requests for it."""
        requests = []
        save_file(lora_for(small_net(), ["0"]), remote := tmp_path / "remote")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(
            huggingface_hub, "list_repo_files", lambda *_, **__: ["README.md", "ink.safetensors"]
        )
        monkeypatch.setattr(
            huggingface_hub,
            "hf_hub_download",
            lambda *request, **_: requests.append(request) or str(remote),
        )
        monkeypatch.chdir(tmp_path)
        return requests

    @pytest.mark.parametrize(
        "reference",
        [
            "org/repo",
            "org/repo/ink.safetensors",
            "https://huggingface.co/org/repo/resolve/main/ink.safetensors?download=true",
        ],
    )
    def test_a_hub_reference_is_downloaded(self, reference, downloads):
        assert fw.adapters(small_net()).add(reference).reference == reference
        assert downloads == [("org/repo", "ink.safetensors")]

    def test_folders_and_the_cache_come_first(self, downloads, tmp_path):
        repo = tmp_path / "cache" / "models--org--repo"
        for folder in (repo / "refs", repo / "snapshots" / "abc", tmp_path / "loras" / "org"):
            folder.mkdir(parents=True)
        (repo / "refs" / "main").write_text("abc")
        (repo / "snapshots" / "abc" / "ink.safetensors").symlink_to(tmp_path / "remote")
        (tmp_path / "loras" / "org" / "pen.safetensors").symlink_to(tmp_path / "remote")
        stack = fw.adapters(small_net())
        assert stack.add("org/repo/ink.safetensors").name == "ink"
        assert stack.add("org/pen", search_paths=tmp_path / "loras").name == "pen"
        for typo in ("loras/typo", "nowhere/typo.safetensors", "./org/repo"):
            with pytest.raises(FileNotFoundError):
                stack.add(typo)
        assert not downloads


class TestDiffusersOwnCalls:
    @pytest.mark.parametrize("order", ["quantize first", "adapt first"])
    def test_are_right_or_name_the_call_to_use(self, order):
        pipe = diffusers.FluxPipeline(None, None, None, None, None, None, flux())
        _, plain = quantized_pair(copy.deepcopy(pipe.transformer), "fp8_e4m3")
        first, second = lora_for(plain, [Q, "x_embedder"]), lora_for(plain, [Q], rank=2)
        if order == "quantize first":
            fw.quantize(pipe.transformer, "fp8_e4m3")
        pipe.load_lora_weights(respelled(first, "transformer."), "first")
        pipe.load_lora_weights(respelled(second, "transformer."), "second")
        fw.quantize(pipe.transformer, "fp8_e4m3")
        pipe.set_adapters(["first", "second"], [0.5, 2.0])
        expected = run(with_lora(with_lora(plain, first, 0.5), second, 2.0))
        assert error(run(pipe.transformer), expected) < 1e-3

        for options in ({}, {"safe_fusing": True}):
            with pytest.raises(RuntimeError, match=r"fw\.adapters.*merge"):
                pipe.fuse_lora(**options)
            assert error(run(pipe.transformer), expected) < 1e-3
        pipe.unload_lora_weights()
        assert error(run(pipe.transformer), run(plain)) < 1e-3
        assert pipe.transformer.x_embedder.weight.format == "fp8_e4m3"

    def test_and_flyweights_stack_add_up(self):
        pipe = diffusers.FluxPipeline(None, None, None, None, None, None, flux())
        _, plain = quantized_pair(pipe.transformer, "int8")
        loras = [lora_for(plain, [Q]) for _ in range(3)]
        fw.adapters(pipe).add(loras[0])
        pipe.load_lora_weights(respelled(loras[1], "transformer."))
        fw.adapters(pipe).add(loras[2])
        assert (
            error(
                run(pipe.transformer),
                run(with_lora(with_lora(with_lora(plain, loras[0]), loras[1]), loras[2])),
            )
            < 1e-3
        )
        fw.adapters(pipe).clear()
        assert error(run(pipe.transformer), run(with_lora(plain, loras[1]))) < 1e-3
