"""What a checkpoint calls the tensors of a model of transformers'. Its modules often have newer names."""

import functools
from typing import Any

from torch import Tensor

from ..errors import SetupError


class StoredNames:
    def __init__(self, model: Any) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self.tensors: dict[str, Tensor] = model.state_dict()
        steps, self._prefix = get_model_conversion_mapping(model), model.base_model_prefix
        self._steps = [
            [one for one in steps if isinstance(one, kind)]
            for kind in (loading.WeightRenaming, loading.WeightConverter)
        ]
        self._rename, self.published = loading.rename_source_key, dict[str, str]()
        self.in_model = functools.cache(self._in_model)
        # First as this release would save them; then as the first release did, wherever that loads alike.
        for conversions in (None, get_model_conversion_mapping(model, add_legacy=False)):
            model._weight_conversions = conversions
            saved = loading.revert_weight_conversion(model, dict(self.tensors))
            self.published |= {own: name for name in saved if (own := self.in_model(name))}

    def of(self, name: str) -> str:
        """For a tensor that must be read."""
        if name not in self.published:
            raise SetupError(f"transformers rearranges {name} as it loads, which the adapter cannot do")
        return self.published[name]

    def as_published(self, stored: str) -> str | None:
        return self.published.get(self.in_model(stored) or "")

    def _in_model(self, stored: str) -> str | None:
        """None if no tensor takes it as it is."""
        name, converter = self._rename(stored, *self._steps, self._prefix, self.tensors)
        if converter is None and name not in self.tensors:
            name = stored
        return name if converter is None and name in self.tensors else None
