"""transformers and PEFT: quiet loading, with their failures as short messages."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn

from gradcli.errors import InputError, listing, suggestion
from gradcli.loading.checkpoints import mismatch
from gradcli.loading.extras import require
from gradcli.loading.inputs import position_offset

# task: transformers' head, its table of architectures, and other names in common use.
# Where an architecture or a bare model type serves several tasks, the first is taken.
_TASKS = {
    "seq2seq": (
        "Seq2SeqLM",
        "SEQ_TO_SEQ_CAUSAL_LM",
        "seq2seq_lm seq_2_seq_lm text2text_generation translation summarization",
    ),
    "masked_lm": ("MaskedLM", "MASKED_LM", "mlm fill_mask"),
    "causal_lm": ("CausalLM", "CAUSAL_LM", "clm text_generation"),
    "image_classification": ("ImageClassification", "IMAGE_CLASSIFICATION", ""),
    "text_classification": (
        "SequenceClassification",
        "SEQUENCE_CLASSIFICATION",
        "sequence_classification seq_cls sentiment_analysis",
    ),
    "token_classification": ("TokenClassification", "TOKEN_CLASSIFICATION", "token_cls ner"),
}
_SPELLINGS = {word: task for task, row in _TASKS.items() for word in (task, *row[2].split())}
_DOWNLOAD_KEYS = (
    "revision",
    "subfolder",
    "token",
    "cache_dir",
    "local_files_only",
    "trust_remote_code",
)


def download_options(args: Mapping[str, Any]) -> dict[str, Any]:
    """The `args` that say where a model's files are, which its config and tokenizer need too."""
    if not isinstance(trusted := args.get("trust_remote_code", False), bool):
        raise InputError(  # the text `no` would count as true
            f"model.args.trust_remote_code: expected true or false, got {trusted!r}."
        )
    return {"trust_remote_code": False} | {key: args[key] for key in _DOWNLOAD_KEYS if key in args}


def saved_folder(checkpoint: Path | None) -> str | None:
    """The `save_pretrained` folder that `checkpoint` is, or is the weights file of."""
    if checkpoint is None:
        return None
    standard = re.fullmatch(r"(adapter_|pytorch_)?model\.(safetensors|bin)", checkpoint.name)
    folder = checkpoint.parent if standard and checkpoint.is_file() else checkpoint
    return str(folder) if (folder / "config.json").is_file() or is_adapter(str(folder)) else None


def is_adapter(folder: str) -> bool:
    return Path(folder, "adapter_config.json").is_file()


def has_processor(folder: str) -> bool:
    names = ("tokenizer_config.json", "tokenizer.json", "preprocessor_config.json")
    return any(Path(folder, name).is_file() for name in names)


def adapter_config(adapter: str) -> Any:
    peft = require("peft", "hf")
    with _loading("model.adapter", adapter):
        return peft.PeftConfig.from_pretrained(adapter)


def load_config(name: str, args: Mapping[str, Any]) -> Any:
    with _loading("model.hf", name) as transformers:
        return transformers.AutoConfig.from_pretrained(name, **download_options(args))


def task_of(core: nn.Module) -> str | None:
    """The task of a model's class, or of a class that it derives from."""
    return _task_of_classes([kind.__name__ for kind in type(core).mro()])


def chosen_task(task: str | None, name: str, adapter: str | None, args: Mapping[str, Any]) -> str:
    """The usual name of `task`, or else the task that the adapter or the model was saved for."""
    if task is not None:
        spelling = task.lower().replace("-", "_")
        if spelling not in _SPELLINGS:
            raise InputError(f"model.task: unknown task {task!r}. {suggestion(spelling, _TASKS)}")
        return _SPELLINGS[spelling]
    adapted = "" if adapter is None else adapter_config(adapter).task_type or ""
    if adapted.lower() in _SPELLINGS:
        return _SPELLINGS[adapted.lower()]
    config = load_config(name, args)
    classes = config.architectures or []
    found = _task_of_classes(classes)
    if found is None and all(kind.endswith(("Model", "PreTraining")) for kind in classes):
        found = next((task for task in _TASKS if config.model_type in _architectures(task)), None)
    if found is None:
        raise InputError(
            f"model.task: {name} is a {listing(classes) or config.model_type}, whose task is not "
            f"one that gradcli knows. Set task to one of {listing(list(_TASKS))}; or use a factory."
        )
    return found


def load_model(
    name: str, task: str, args: dict[str, Any], dtype: str | None, trust_pickle: bool, strict: bool
) -> tuple[nn.Module, list[str]]:
    """The model, and the names of its newly initialised weights, which `strict` forbids."""
    options = {"dtype": dtype or "float32"} | download_options(args) | args
    options |= {"weights_only": not trust_pickle, "ignore_mismatched_sizes": True}
    with _loading("model.hf", name, args) as transformers:
        head = getattr(transformers, f"AutoModelFor{_TASKS[task][0]}")
        model, report = head.from_pretrained(name, **options | {"output_loading_info": True})
    missing, resized = sorted(report["missing_keys"]), sorted(report["mismatched_keys"])
    if (missing and strict) or (resized and (strict or not args.get("ignore_mismatched_sizes"))):
        shapes = [f"{key} {list(has)} for the model's {list(needs)}" for key, has, needs in resized]
        raise mismatch(name, missing, [], shapes)
    return model, missing + [key for key, *_ in resized]


def with_adapter(model: Any, adapter: str, fresh: list[str]) -> tuple[nn.Module, list[str]]:
    """`model` under a trainable adapter, and those `fresh` weights that the adapter leaves."""
    peft = require("peft", "hf")
    with _loading("model.adapter", adapter), warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*missing adapter keys")
        wrapped = peft.PeftModel.from_pretrained(
            model, adapter, is_trainable=True, torch_device="cpu"
        )
    saved = getattr(wrapped.active_peft_config, "modules_to_save", None) or []
    return wrapped, [key for key in fresh if not any(f"{head}." in key for head in saved)]


def fresh_notes(name: str, fresh: list[str]) -> list[str]:
    note = (
        f"{name} has no weights for {listing(fresh, 6)}: they are newly initialised and untrained."
    )
    return [note] if fresh else []


def label_names(config: Any) -> list[str] | None:
    names = [str(name) for _, name in sorted((config.id2label or {}).items())]
    return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def position_count(core: Any) -> int | None:
    count = getattr(core.config.get_text_config(), "max_position_embeddings", None)
    return count - position_offset(core) if count and count > 0 else None


def load_tokenizer(name: str, **options: Any) -> Any:
    """The tokenizer of a hub id or a folder. `options` go to `from_pretrained`."""
    with _loading("data.tokenizer", name) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **download_options(options))
    # From a config alone, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(
            f"data.tokenizer: {name} has no tokenizer files. "
            "Set data.tokenizer to the id or folder of the model's tokenizer."
        )
    return tokenizer


def load_image_processor(name: str, **options: Any) -> Callable[[Any], Tensor]:
    with _loading("model.hf", name) as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(
            name, **download_options(options)
        )
    return lambda image: processor(image.convert("RGB"), return_tensors="pt")["pixel_values"][0]


def rejected_argument(error: TypeError, args: Mapping[str, Any]) -> str | None:
    """The key of `args` that `error` complains of."""
    return next((key for key in args if f"unexpected keyword argument {key!r}" in str(error)), None)


@contextmanager
def failures(place: str, name: str, args: Mapping[str, Any]) -> Iterator[None]:
    """Word what a library raises while it fetches and builds `name` as an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except SafetensorError as error:
        raise InputError(
            f"{place}: the weights of {name} are damaged ({error}). Save or copy them again."
        ) from None
    except (OSError, ValueError, RuntimeError, TypeError, Warning) as error:
        key = rejected_argument(error, args) if isinstance(error, TypeError) else None
        if key is not None:
            raise InputError(f"model.args.{key}: {name} has no such argument. Remove it.") from None
        cause = " ".join(str(error).split("\n\n")[0].split("\n")[:2])
        cause = re.split(r"(?<=\w\.) ", " ".join(cause.split()))[0][:300].rstrip(".")
        if "trust_remote_code" in str(error):
            remedy = "Set `trust_remote_code: true` in model.args if you trust its code."
        elif isinstance(error, OSError):
            remedy = "Check the id or the folder, and that the hub can be reached."
        else:
            remedy = "Check its name, and that the task and `args` suit it."
        raise InputError(f"{place}: cannot load {name} ({cause}). {remedy}") from None


@contextmanager
def no_download_bars() -> Iterator[None]:
    utils = require("huggingface_hub.utils", "hf")
    with ExitStack() as stack:
        if not utils.are_progress_bars_disabled():
            utils.disable_progress_bars()
            stack.callback(utils.enable_progress_bars)
        yield


@contextmanager
def _loading(place: str, name: str, args: Mapping[str, Any] | None = None) -> Iterator[Any]:
    """Yield transformers, silenced, with its failures worded."""
    transformers = require("transformers", "hf")
    logging = transformers.utils.logging
    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        with failures(place, name, args or {}):
            yield transformers


def _architectures(task: str) -> Mapping[str, Any]:
    tables = require("transformers.models.auto.modeling_auto", "hf")
    return getattr(tables, f"MODEL_FOR_{_TASKS[task][1]}_MAPPING_NAMES")


def _task_of_classes(classes: list[str]) -> str | None:
    for task, (head, *_) in _TASKS.items():
        known = _architectures(task).values()
        if any(kind in known or kind.endswith((f"For{head}", f"With{head}")) for kind in classes):
            return task
    return None
