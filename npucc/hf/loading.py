"""Loads a Hugging Face model by its id or from a folder."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from npucc.hf import checkpoint, compressed_tensors
from npucc.hf.dummy_inputs import DummyInputs
from npucc.hf.meta_init import meta_init
from npucc.options.config import WeightLoading
from npucc_ir.diagnostics import Code, NpuccError, describe, error


class Checkpoint(NamedTuple):
    model: Any
    loaders: Mapping[str, checkpoint.Loader] = {}
    float_modules: Collection[str] = ()  # those that a quantized one lists as ignored
    missing: Collection[str] = ()  # the weights that it lacks; only training may read them


def load(source: str, weights: WeightLoading, trust: bool) -> Checkpoint:
    if Path(source).is_dir() and not (Path(source) / "config.json").is_file():
        raise error(
            Code.UNREADABLE_FILE, f"can't read {Path(source) / 'config.json'}: No such file"
        )
    checkpoint.require_shards_inside(Path(source))
    with quiet():
        try:
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust)
        except Exception as failure:
            if "trust_remote_code" in str(failure):
                raise _needs_trust(source) from None
            message = (
                f"{source} is no folder or Hugging Face model that can be read:"
                f" {describe(failure, 200)}"
            )
            raise error(Code.BAD_SOURCE, message) from failure
        try:
            return _load_model(source, _model_class(source, config, trust), config, weights)
        except NpuccError:
            raise
        except Exception as failure:
            message = f"can't load the model {source}: {describe(failure, 300)}"
            help = "--dry-run needs only its config.json" if weights != "none" else ""
            raise error(Code.BAD_SOURCE, message, help=help) from failure


def can_generate(model: Any) -> bool:
    is_generative = hasattr(model, "can_generate") and model.can_generate()
    return (
        is_generative
        and not model.config.is_encoder_decoder
        and model.main_input_name == "input_ids"
    )


def dummy_inputs_for(
    model: Any, source: str, page: tuple[int, int] | None = None, whole_pictures: bool = False
) -> DummyInputs:
    takes_pictures = source and DummyInputs(model, None).takes("pixel_values")
    processor = load_image_processor(source) if takes_pictures else None
    if whole_pictures:
        keep_pictures_whole(processor)
    return DummyInputs(model, processor, page)


def keep_pictures_whole(processor: Any) -> None:
    """Stop a processor from cutting a picture into a dozen tiles."""
    if hasattr(processor, "do_image_splitting"):
        processor.do_image_splitting = False


def load_tokenizer(source: str) -> Any:
    """The model's tokenizer, or None. Without its files Transformers would make up an empty one."""
    tokenizer = _optional(transformers.AutoTokenizer, source)
    is_real = tokenizer is not None and len(tokenizer) > len(tokenizer.all_special_ids) + 1
    return tokenizer if is_real else None


def load_processor(source: str) -> Any:
    """The model's processor for pictures and text, or None. Some need torchvision, for videos."""
    processor = _optional(transformers.AutoProcessor, source)
    return processor if hasattr(processor, "image_processor") else None


def load_feature_extractor(source: str) -> Any:
    """What prepares sound for the model, or None."""
    extractor = _optional(transformers.AutoFeatureExtractor, source)
    return extractor if hasattr(extractor, "sampling_rate") else None


def _optional(auto_class: Any, source: str) -> Any:
    try:
        with quiet():
            return auto_class.from_pretrained(source, trust_remote_code=False)
    except Exception:
        return None


def _needs_trust(source: str) -> NpuccError:
    message = f"{source} is defined by Python code that comes with it, which can do anything"
    return error(Code.UNSAFE_FILE, message, help="if you trust where it came from, pass --trust")


def _load_model(source: str, cls: Any, config: Any, weights: WeightLoading) -> Checkpoint:
    quantized = compressed_tensors.quantization_of(config)
    if quantized is None and weights != "none":
        model, loading = cls.from_pretrained(source, dtype="auto", output_loading_info=True)
        loaders = checkpoint.streamed_weights(source, model) if weights == "streamed" else {}
        return Checkpoint(model.eval(), loaders, missing=_spoilt(model, loading["missing_keys"]))
    model = _empty(cls, config).eval()
    if quantized is None:
        return Checkpoint(model)
    ignored = compressed_tensors.ignored_modules(quantized, model)
    if weights == "none":
        return Checkpoint(model, compressed_tensors.promised(quantized, model), ignored)
    return Checkpoint(
        model, compressed_tensors.fill(source, model, quantized, weights == "whole"), ignored
    )


def _model_class(source: str, config: Any, trust: bool) -> Any:
    remote = [c for auto, c in getattr(config, "auto_map", {}).items() if "AutoModel" in auto]
    wanted = [each for each in remote if each.rpartition(".")[2] in (config.architectures or ())]
    if remote and trust:
        return get_class_from_dynamic_module((wanted or remote)[0], source)
    if wanted and not hasattr(transformers, wanted[0].rpartition(".")[2]):
        raise _needs_trust(source)
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    by_type = (
        mapping[type(config)]
        for mapping in (
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
            transformers.MODEL_MAPPING,
        )
        if type(config) in mapping
    )
    found = next(filter(None, named), None) or next(by_type, None)
    if found is None:
        raise LookupError(f"Transformers has no model class for {config.model_type}")
    return found[0] if isinstance(found, tuple) else found


def _spoilt(model: Any, missing: Collection[str]) -> list[str]:
    """Put NaN in place of the noise in missing weights, so that no use of one goes unseen."""
    for name, tensor in model.state_dict().items():
        if name in missing and tensor.is_floating_point():
            tensor.fill_(math.nan)
    return sorted(missing)


def _empty(cls: Any, config: Any) -> Any:
    with meta_init():
        return cls._from_config(config)


def load_image_processor(source: str) -> Any:
    if Path(source).is_dir() and not any(Path(source).glob("*processor_config.json")):
        return None
    try:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        with quiet():
            return AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, ImportError):
        return None


@contextmanager
def quiet() -> Iterator[None]:
    """Silence Transformers. npucc shows its own progress, and diagnoses what matters."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
