"""Tiny Hugging Face models with seeded random weights, other than those of tests/support/llms.py."""

import base64
import io
import json
import string
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from PIL import Image

from tests.support import llms

SPEECH = Path(__file__).with_name("speech.wav")  # "The weather is nice today.", synthesised at 16 kHz
_VOCABULARY = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "?"),
    *string.ascii_lowercase,
    *(f"##{letter}" for letter in string.ascii_lowercase),
]
_LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
# Wide initial weights make every input matter to the answer.
_SHAPE = _LAYERS | {"initializer_range": 0.5}
_TEXT = _SHAPE | {"vocab_size": len(_VOCABULARY), "max_position_embeddings": 64}
_VISION = _SHAPE | {"image_size": 32, "patch_size": 8}
_AUDIO = _SHAPE | {
    "conv_dim": (8, 8),
    "conv_stride": (20, 16),
    "conv_kernel": (20, 16),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
_SQUARE = {"height": 32, "width": 32}
_CROPPED = {"size": {"shortest_edge": 32}, "crop_size": _SQUARE}


def save(folder, cls, settings, *processors):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        cls(cls.config_class(**settings)).save_pretrained(folder)
    for processor in processors:
        processor.save_pretrained(folder)
    return folder


def assert_same(found, wanted):
    """Compares an answer in JSON with what a pipeline returned."""
    if isinstance(wanted, Image.Image):
        np.testing.assert_array_equal(Image.open(io.BytesIO(base64.b64decode(found))), wanted)
    elif isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        for name in wanted:
            assert_same(found[name], wanted[name])
    elif isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, np.ndarray | np.floating | torch.Tensor | float):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5, equal_nan=False)
    else:
        assert found == wanted


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tokenizer(*, gives_types=True):
    """One token for each letter."""
    names = ["input_ids", *["token_type_ids"] * gives_types, "attention_mask"]
    vocabulary = {word: at for at, word in enumerate(_VOCABULARY)}
    return tf.BertTokenizer(vocabulary, model_max_length=64, model_input_names=names)


def bert(folder, head="Model", **settings):
    return save(folder, getattr(tf, f"Bert{head}"), _TEXT | settings, tokenizer())


def qwen(folder, head):
    settings = _TEXT | {"num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 8}
    words = tf.TokenizersBackend(
        tokenizer_object=tokenizer().backend_tokenizer, pad_token="[PAD]", model_max_length=64
    )
    return save(folder, getattr(tf, f"Qwen3{head}"), settings, words)


def vit(folder, head="Model"):
    return save(folder, getattr(tf, f"ViT{head}"), _VISION, tf.ViTImageProcessorPil(size=_SQUARE))


def yolos(folder):
    settings = _VISION | {"image_size": [32, 32], "num_detection_tokens": 4}
    processor = tf.YolosImageProcessorPil(size={"shortest_edge": 32, "longest_edge": 64})
    return save(folder, tf.YolosForObjectDetection, settings, processor)


def clip(folder):
    settings = {"text_config": _TEXT | {"eos_token_id": 3, "bos_token_id": 2}, "vision_config": _VISION}
    return save(folder, tf.CLIPModel, settings, tokenizer(), tf.CLIPImageProcessorPil(**_CROPPED))


def owl(folder):
    settings = {"text_config": _TEXT, "vision_config": _VISION, "projection_dim": 16}
    processor = tf.OwlViTImageProcessorPil(size=_SQUARE)
    return save(folder, tf.OwlViTForObjectDetection, settings, tokenizer(), processor)


def segformer(folder, **settings):
    settings |= {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    processor = tf.SegformerImageProcessorPil(size=_SQUARE)
    return save(folder, tf.SegformerForSemanticSegmentation, settings | {"decoder_hidden_size": 8}, processor)


def depth(folder):
    backbone = tf.Dinov2Config(**_VISION, out_indices=[1, 2], reshape_hidden_states=False)
    settings = {"backbone_config": backbone, "patch_size": 8, "reassemble_hidden_size": 16}
    settings |= {"neck_hidden_sizes": [8, 8], "reassemble_factors": [2, 1], "fusion_hidden_size": 8}
    settings |= {"initializer_range": 0.3, "depth_estimation_type": "metric"}
    return save(folder, tf.DepthAnythingForDepthEstimation, settings, tf.DPTImageProcessorPil(size=_SQUARE))


def superglue(folder):
    detector = {"encoder_hidden_sizes": [8] * 4, "decoder_hidden_size": 8, "keypoint_decoder_dim": 65}
    detector |= {"model_type": "superpoint", "descriptor_decoder_dim": 16, "initializer_range": 0.3}
    settings = {"keypoint_detector_config": detector, "hidden_size": 16, "keypoint_encoder_sizes": [8]}
    settings |= {"gnn_layers_types": ["self", "cross"], "initializer_range": 0.3}
    processor = tf.SuperGlueImageProcessorPil(size={"height": 64, "width": 64})
    return save(folder, tf.SuperGlueForKeypointMatching, settings, processor)


def layoutlm(folder):
    return save(folder, tf.LayoutLMForQuestionAnswering, _TEXT, tokenizer())


def llava(folder):
    words = llms.tokenizer()
    words.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = (
        "{% for message in messages %}{% for part in message.content %}"
        "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endfor %}"
    )
    images = tf.CLIPImageProcessorPil(**_CROPPED)
    processor = tf.LlavaProcessor(images, words, 8, "default", template, num_additional_image_tokens=1)
    text = _TEXT | {"model_type": "llama", "vocab_size": 258, "max_position_embeddings": 512}
    settings = {"text_config": text, "vision_config": _VISION, "image_token_index": 257}
    return save(folder, tf.LlavaForConditionalGeneration, settings, processor)


def decider(folder):
    """A chat model that has one token for each answer."""
    words = llms.tokenizer()
    words.add_tokens(["Yes", "No"])
    llms.tiny(folder, config={"vocab_size": len(words), "max_position_embeddings": 1024})
    words.save_pretrained(folder)


def tapas(folder):
    words = tokenizer().get_vocab() | {"[EMPTY]": len(_VOCABULARY)}
    settings = _TEXT | {"vocab_size": len(words), "num_aggregation_labels": 0}
    save(folder, tf.TapasForQuestionAnswering, settings)
    (folder / "vocab.txt").write_text("\n".join(sorted(words, key=words.get)))
    tf.TapasTokenizer(folder / "vocab.txt", model_max_length=64).save_pretrained(folder)


def sam(folder):
    vision = {"hidden_size": 16, "output_channels": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 32, "patch_size": 8, "num_pos_feats": 8, "mlp_dim": 16, "window_size": 2}
    settings = {
        "vision_config": vision,
        "prompt_encoder_config": {"hidden_size": 16, "image_size": 32, "patch_size": 8},
        "mask_decoder_config": {"hidden_size": 16, "mlp_dim": 16, "num_attention_heads": 2},
    }
    processor = tf.SamImageProcessorPil(size={"longest_edge": 32}, pad_size=_SQUARE)
    return save(folder, tf.SamModel, settings, processor)


def wav2vec(folder, head):
    settings = _AUDIO | {"vocab_size": 28}
    save(folder, getattr(tf, f"Wav2Vec2{head}"), settings, tf.Wav2Vec2FeatureExtractor())
    letters = ["<pad>", "|", *string.ascii_uppercase]
    (folder / "vocab.json").write_text(json.dumps({one: at for at, one in enumerate(letters)}))
    tf.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    return folder


def whisper(folder):
    words = tf.WhisperTokenizer({letter: at for at, letter in enumerate(string.ascii_lowercase)}, [])
    words.add_special_tokens({"additional_special_tokens": ["<|startoftranscript|>", "<|notimestamps|>"]})
    end, start, plain = words.convert_tokens_to_ids(
        ["<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>"]
    )
    ids = {"eos_token_id": end, "pad_token_id": end, "bos_token_id": end, "decoder_start_token_id": start}
    settings = {"vocab_size": plain + 1502, "d_model": 8, "begin_suppress_tokens": None, **ids}
    for half in ("encoder", "decoder"):
        settings |= {f"{half}_layers": 1, f"{half}_attention_heads": 1, f"{half}_ffn_dim": 8}
    save(folder, tf.WhisperForConditionalGeneration, settings, words, tf.WhisperFeatureExtractor())
    tf.GenerationConfig(no_timestamps_token_id=plain, **ids).save_pretrained(folder)
    return folder


def clap(folder):
    audio = {"spec_size": 64, "num_mel_bins": 16, "patch_embeds_hidden_size": 8, "hidden_size": 16}
    audio |= {"depths": [1, 1], "num_attention_heads": [1, 1], "window_size": 4}
    extractor = tf.ClapFeatureExtractor(
        16, 16_000, max_length_s=3, frequency_max=8000, truncation="rand_trunc"
    )
    settings = {"text_config": _TEXT, "audio_config": audio}
    return save(folder, tf.ClapModel, settings, tokenizer(gives_types=False), extractor)


def vits(folder):
    settings = _LAYERS | {"vocab_size": len(_VOCABULARY), "ffn_dim": 8, "flow_size": 8, "spectrogram_bins": 8}
    settings |= {"upsample_initial_channel": 16, "upsample_rates": [2], "upsample_kernel_sizes": [4]}
    settings |= {"noise_scale": 0.0, "noise_scale_duration": 0.0, "posterior_encoder_num_wavenet_layers": 1}
    return save(folder, tf.VitsModel, settings, tokenizer(gives_types=False))


def videomae(folder):
    processor = tf.VideoMAEImageProcessorPil(**_CROPPED)
    return save(folder, tf.VideoMAEForVideoClassification, _VISION | {"num_frames": 2}, processor)
