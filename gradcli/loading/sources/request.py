"""What a source has to know: the data section, and the model and loss that the data is for."""

from dataclasses import dataclass
from pathlib import Path

from gradcli.loading.models import LoadedModel
from gradcli.recipe.decoding import read_text
from gradcli.recipe.schema import DataSection, LossSection


@dataclass(frozen=True)
class Request:
    """`notes` collects what the user should know about how the data was read."""

    data: DataSection
    model: LoadedModel
    loss: LossSection
    trust_pickle: bool
    notes: list[str]

    @property
    def path(self) -> Path:
        return getattr(self.data, self.data.source)

    def lines(self) -> str:
        """The text, with a line feed after its last line too."""
        text = self.text()
        return text if text.endswith("\n") else f"{text}\n"

    def text(self) -> str:
        return read_text(
            self.path,
            self.data.encoding,
            "Set data.encoding to the file's: Windows often saves cp1252 or utf-16.",
        )
