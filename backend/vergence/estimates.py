"""Answers "what would happen if" for a loaded model, without running anything."""

from dataclasses import replace
from typing import Any

from .costs import Costs
from .errors import RequestError, SetupError
from .inputs.vision import ImagePlan, PixelRange, Size, Vision
from .loaded import LoadedModel
from .startup import Decisions, decide
from .worker.loading import ops_for


class Estimator:
    def __init__(self, model: LoadedModel) -> None:
        self._model, self.costs = model, Costs(model)

    def image(self, size: Size, min_pixels: int | None = None, max_pixels: int | None = None) -> ImagePlan:
        """How a picture of this width and height would be resized and cut, and the tokens that it would take."""
        vision, pixels = self._vision(min_pixels, max_pixels)
        return vision.plan(size, pixels)

    def processor_settings(self, size: Size, max_pixels: int | None = None) -> dict[str, object]:
        """The keywords with which transformers' processor would give that picture the same pixels."""
        vision, pixels = self._vision(None, max_pixels)
        return vision.processor_settings(vision.plan(size, pixels), pixels)

    def memory(self, largest_image_tokens: int, tokens: int) -> int:
        """The bytes of `info.memory_budget` that a prompt would need, weights included."""
        decisions = self._model.decisions
        return decisions.planner.need(largest_image_tokens, tokens, decisions.memory.max_length)

    def why_not(self, **changes: Any) -> str | None:
        """Why this model could not start on this hardware with these options changed; None if it could."""
        try:
            setup = self._decide(changes).setup
            for dtype in (setup.dtype, setup.vision_dtype):
                ops_for(setup, dtype, self._model.device)
        except SetupError as error:
            return f"{str(error.__cause__ or error).rstrip('.')}."
        return None

    def weights(self, **changes: Any) -> int:
        """The bytes of one rank's weights with these options changed. Raises `SetupError` if it could not start so."""
        return self._decide(changes).memory.weights

    def _decide(self, changes: dict[str, Any]) -> Decisions:
        model = self._model
        return decide(
            replace(model.options, **changes), model.checkpoint, model.family, model.device.type, model.hardware
        )

    def _vision(self, min_pixels: int | None, max_pixels: int | None) -> tuple[Vision, PixelRange]:
        if not (vision := self._model.family.vision):
            raise RequestError("This model takes text only.")
        return vision, self._model.input_processor.pixel_range(min_pixels, max_pixels)[0]
