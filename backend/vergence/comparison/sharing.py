"""Gives the reference the engine's limits and settings, and the media that it has no reader for."""

from ..errors import RequestError
from ..inputs.adapted import AdaptedVision
from ..inputs.media.audio import read_samples
from ..inputs.media.video import open_video
from ..inputs.media.views import plan_video
from ..inputs.processor import about
from ..inputs.vision import PixelRange, VisionProcessor
from ..loaded import LoadedModel
from ..models.encoders.fbank import DITHER_SEED
from .question import Question, check_pixels


def share_settings(model: LoadedModel, question: Question, asked: tuple[int | None, int | None]) -> None:
    question.penalises_prompt = model.family.chat_format.penalises_prompt
    if vision := model.family.vision:
        pixels, _ = model.input_processor.pixel_range(*asked)
        if isinstance(vision, AdaptedVision):
            return _share_scaled_pictures(vision, question, pixels)
        assert isinstance(vision, VisionProcessor)
        if question.pictures:
            _share_pixel_limits(vision, question, pixels)
        for file in question.files_of("video"):
            with about("video", 1):
                _share_frames(vision, question, file, pixels, model.input_processor.video_tokens(1))
    if audio := model.family.audio:
        for file in question.files_of("audio"):
            samples, rate = read_samples(file, audio.most_seconds, [])
            dither = audio.dither if model.options.audio_dither is None else model.options.audio_dither
            question.sound = {"samples": samples, "rate": rate, "dither": dither, "seed": DITHER_SEED}


def _share_scaled_pictures(vision: AdaptedVision, question: Question, pixels: PixelRange) -> None:
    """The adapter's pixel limits act before the processor, so the reference gets what ours got."""
    vision, question.adapted = vision.for_images(len(question.pictures)), True
    question.pictures = [vision.handed(picture, vision.plan(picture.size, pixels)) for picture in question.pictures]


def _share_pixel_limits(vision: VisionProcessor, question: Question, pixels: PixelRange) -> None:
    plans = [vision.plan(picture.size, pixels) for picture in question.pictures]
    if any(plan.padding for plan in plans):
        raise RequestError("A picture is so thin that Vergence pads it, which the reference does not. Crop it.")
    first, *others = (vision.processor_settings(plan, pixels) for plan in plans)
    if any(settings != first for settings in others):
        raise RequestError(
            "Under this pixel limit the pictures get grids of different sizes, which transformers' processor cannot "
            "do in one request. Compare at one view, or at the checkpoint's own limit."
        )
    unraised = PixelRange(min(vision.own_range.least, pixels.least), pixels.most)
    for picture, plan in zip(question.pictures, plans, strict=True):
        usual = vision.plan(picture.size, unraised)
        if usual != plan and vision.processor_settings(usual, unraised) == first:
            raise RequestError("This model's own code has no setting for min_pixels. Compare without it.", "min_pixels")
    question.image_settings, question.most_pixels = first, pixels.most * len(plans)
    question.view_sizes = [view for plan in plans for view in plan.views]


def _share_frames(vision: VisionProcessor, question: Question, file: bytes, pixels: PixelRange, tokens: int) -> None:
    video = open_video(file)
    plan, _ = plan_video(vision, video, pixels, tokens)
    check_pixels(len(plan.indices) * video.size[0] * video.size[1])
    question.pictures, question.image_settings = list(video.frames(plan.indices)), plan.settings
    question.video = {
        "total_num_frames": video.count,
        "fps": video.rate,
        "duration": video.count / video.rate,
        "frames_indices": plan.indices,
    }
