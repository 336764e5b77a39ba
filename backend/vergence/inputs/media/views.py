"""Fits a video to its share of the context, and says how a picture was resized."""

from bisect import bisect_right
from typing import Protocol

from ..protocol import Footage, ImagePlan, PixelRange, Size, VideoPlan

_ALL_FRAMES = 2**20
_MARKUP_TOKENS = 16  # allowed for the words and markers around each of a video's frames


class PlansVideo(Protocol):
    def plan_video(
        self, video: Footage, pixels: PixelRange, tokens: int, most_frames: int, fps: float | None = None
    ) -> VideoPlan: ...


def plan_video(
    processor: PlansVideo, video: Footage, pixels: PixelRange, tokens: int, fps: float | None = None
) -> tuple[VideoPlan, list[str]]:
    """The model's own choice of frames, or as many as `tokens` hold. The notices go on from the video's name."""

    def with_frames(most: int) -> VideoPlan:
        plan = processor.plan_video(video, pixels, tokens, most, fps)
        return processor.plan_video(video, pixels, tokens - markup_tokens(plan), most, fps)

    def markup_tokens(plan: VideoPlan) -> int:
        return 0 if plan.times else _MARKUP_TOKENS * len(plan.indices) // plan.together

    def cost(plan: VideoPlan) -> int:
        return plan.tokens + markup_tokens(plan)

    plan, cause = with_frames(_ALL_FRAMES), ""
    if cost(plan) > tokens:
        fitting = bisect_right(range(1, len(plan.indices)), tokens, key=lambda most: cost(with_frames(most)))
        plan, cause = with_frames(max(1, fitting)), ", as many as the context holds"
    shown = len(set(plan.indices))
    dropped = [f"was shown as {shown:,} of its {video.count:,} frames{cause}."] if shown < video.count else []
    return plan, dropped + describe_changes(video.size, plan.frame)


def describe_changes(size: Size, plan: ImagePlan, drawn: bool = False) -> list[str]:
    tiles = "" if len(plan.views) == 1 else f" and shown as {len(plan.views)} views"
    if drawn:
        return ["is a PDF page, drawn at {}x{}".format(*plan.drawn_size) + f"{tiles}."]
    how, about = "cropped and resized" if plan.cropped else "resized", "about " * plan.approximate
    resized = "was {} from {}x{} to {}{}x{}{}.".format(how, *size, about, *plan.resizes[-1], tiles)
    if plan.padding:
        return [resized, "was too thin for the model, and was padded with white."]
    return [resized] if plan.resizes[-1] != size else []
