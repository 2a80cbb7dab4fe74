"""Libraries that only some recipes need."""

from importlib import import_module
from types import ModuleType

from gradcli.errors import InputError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or name the command that installs `extra` (hf or vision)."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"This recipe needs {error.name or module}, which is not installed. "
            f'Install gradcli with its {extra} extra: in a checkout, pip install ".[{extra}]".'
        ) from None
